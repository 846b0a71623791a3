"""The public functions, and the torch custom ops behind them."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from attncheck.kernels import append, hopper, options
from attncheck.kernels.append import NewRows
from attncheck.kernels.backward import backward
from attncheck.kernels.decode import decode
from attncheck.kernels.forward import forward
from attncheck.kernels.launch import require_runnable
from attncheck.kernels.options import TENSOR_OPTIONS, Options, lse_shape, measure, output_dtype
from attncheck.kernels.quantize import quantize as quantize_inputs


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool | str | None = None,
    window: tuple[int, int] = (-1, -1),
    chunk: int = 0,
    mask: Tensor | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    kv_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    page_table: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    quantize: str | None = None,
    splits: int = 0,
    return_lse: bool = False,
    kv_leftpad: Tensor | None = None,
    shared_kv: bool = False,
    index_lists: Tensor | None = None,
    list_block: int = 1,
    tree: Tensor | None = None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
) -> Any:
    """Computes attention of q (B, Sq, H, D) over k (B, Sk, Hk, D) and v (B, Sk, Hk, Dv).

    Returns the output (B, Sq, H, Dv), or with `return_lse` also the float32 natural-log LSE (B, H, Sq). Both are
    differentiable in q, k, v, bias and sinks. With `k_new`, the call first writes into k and v. docs/kernel.md defines
    every option, and says which are forward only.
    """
    seed_tensor, alignment, left, right = _flat(causal, window, seed)
    o = Options(  # by position, since this many keywords are slow
        bias, sinks, mask, alibi_slopes, seed_tensor, cu_seqlens_q, cu_seqlens_k, kv_lens, kv_starts, page_table,
        q_descale, k_descale, v_descale, k_scale, v_scale, kv_leftpad, index_lists, tree, alignment, left, right, chunk,
        scale, softcap, dropout, max_seqlen_q, max_seqlen_k, quantize, splits, list_block, shared_kv,
    )  # fmt: skip
    o = _checked(q, k, v, o, causal, seed)
    if shared_kv and not _is_traced(q) and not _is_leading_part(v, k):
        raise ValueError(f"with shared_kv, v must be the view k[..., :{v.shape[-1]}]")
    if k_new is not None or v_new is not None or rotary_cos is not None or rotary_sin is not None:
        q = _after_append(q, k, v, NewRows(k_new, v_new, rotary_cos, rotary_sin, rotary_interleaved), o)
    if _is_traced(q):
        out, lse = torch.ops.attncheck.attention(q, k, v, *o)
    elif torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, bias, sinks)):
        out, lse = _Eager.apply(q, k, v, *o)
    else:
        out, lse = _forward(q, k, v, *o)
    return (out, lse) if return_lse else out


def attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, **same_options: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """Returns dq, dk, dv, dbias and dsinks of `attention(q, k, v, **same_options)`, which gave `out` and `lse`.

    For fp8 inputs the gradients are bfloat16, and with respect to the dequantised values.
    """
    same_options.pop("return_lse", None)
    if same_options.get("dropout") and same_options.get("seed") is None:
        raise ValueError("with dropout, attention_backward needs the seed that the forward pass used")
    causal, seed = same_options.pop("causal", None), same_options.pop("seed", None)
    seed_tensor, alignment, left, right = _flat(causal, same_options.pop("window", (-1, -1)), seed)
    o = Options(causal=alignment, left=left, right=right, seed=seed_tensor, **same_options)
    o = _checked(q, k, v, o, causal, seed)
    options.check_backward(q, k, o)
    out_shape = (*q.shape[:-1], v.shape[-1])
    options.expect("dout", dout, (output_dtype(q),), out_shape)
    options.expect("out", out, (output_dtype(q),), out_shape)
    options.expect("lse", lse, (torch.float32,), lse_shape(q))
    if not dout.device == out.device == lse.device == q.device:
        raise ValueError(f"dout, out and lse must be on q's device, {q.device}")
    with torch.no_grad():
        dq, dk, dv, dbias, dsinks = _gradients(dout, None, out, lse, True, q, k, v, *o)
    return dq, dk, dv, None if o.bias is None else dbias, None if o.sinks is None else dsinks


def _flat(causal: bool | str | None, window: Any, seed: object) -> tuple[Tensor | None, str | None, int, int]:
    """Returns the seed, the alignment and the window's sides as `Options` holds them."""
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise ValueError(f"window must be a pair (left, right), not {window!r}")
    alignment = ("top_left" if causal else None) if isinstance(causal, bool) else causal
    return seed if isinstance(seed, Tensor) else None, alignment, window[0], window[1]


def _checked(q: Tensor, k: Tensor, v: Tensor, o: Options, causal: bool | str | None, seed: object) -> Options:
    """Raises unless the call is valid, and gives dropout its seed. `causal` and `seed` are as the caller wrote them."""
    options.check(q, k, v, o)
    if causal is True and not _lengths_are_equal(q, k, o):
        raise ValueError(
            "causal=True is ambiguous unless queries and keys have equal lengths: "
            "give the alignment, causal='top_left' or causal='bottom_right'"
        )
    if o.dropout and o.seed is None:
        o = o._replace(seed=_seed_on(q.device, seed))
    return o


def _lengths_are_equal(q: Tensor, k: Tensor, o: Options) -> bool:
    """Returns whether queries and keys are known to have equal lengths, without reading the device."""
    if o.kv_lens is not None or o.cu_seqlens_q is not o.cu_seqlens_k:
        return False
    return q.shape[-3] == k.shape[-3]


def _is_leading_part(v: Tensor, k: Tensor) -> bool:
    same_steps = all(size == 1 or a == b for size, a, b in zip(v.shape, v.stride(), k.stride(), strict=True))
    return v.numel() == 0 or (v.data_ptr() == k.data_ptr() and same_steps)


def _after_append(q: Tensor, k: Tensor, v: Tensor, new: NewRows, o: Options) -> Tensor:
    """Writes the new keys and values into the cache, and returns the queries that attend to it."""
    append.check(q, k, v, new, o)
    rotated = (torch.ops.attncheck.append if _is_traced(q) else _append)(q, k, None if o.shared_kv else v, *new, *o)
    return q if new.rotary_cos is None else rotated


def _seed_on(device: torch.device, seed: Any) -> Tensor:
    """Returns the seed as a tensor on the device, so that each replay of a CUDA graph can draw a new one."""
    if seed is None:
        return torch.randint(2**62, (1,), device=device)
    if not isinstance(seed, (int, torch.SymInt)):
        raise TypeError(f"seed must be an int or an int64 tensor, not {type(seed).__name__}")
    wrapped: Any = seed if -(2**63) <= seed < 2**63 else (seed + 2**63) % 2**64 - 2**63
    return torch.full((1,), wrapped, dtype=torch.int64, device=device)


def _is_traced(x: Tensor) -> bool:
    """Returns whether a compiler, a mode or a tensor subclass must see the custom op. Other calls skip its overhead."""
    return torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta or is_in_torch_dispatch_mode()


def _gradients(dout: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return (torch.ops.attncheck.attention_backward if _is_traced(dout) else _backward)(dout, *args)


def _forward(q: Tensor, k: Tensor, v: Tensor, *flat_options: Any) -> tuple[Tensor, Tensor]:
    o = Options(*flat_options)
    sizes, dtype = measure(q, k, v, o), output_dtype(q)
    if q.is_cpu:
        options.check_offsets(q, k, o, sizes)
    if o.quantize:
        q, k, v, o = quantize_inputs(q, k, v, o, sizes)
    require_runnable(q, k)
    if hopper.takes((q, k, v), o, sizes):
        return hopper.launchers().forward(q, k, v, o, sizes)
    if options.needs_decode_kernel(o):
        return decode(q, k, v, o, sizes)
    return forward(q, k, v, o, sizes, dtype)


def _append(q: Tensor, k: Tensor, v: Tensor | None, *flat: Any) -> Tensor:
    count = len(NewRows._fields)
    return append.append(q, k, v, NewRows(*flat[:count]), Options(*flat[count:]))


def _backward(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, wants_dbias: bool, q: Tensor, k: Tensor, v: Tensor,
    *flat_options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    o = Options(*flat_options)
    sizes = measure(q, k, v, o)
    options.check_backward(q, k, o)
    if q.is_cpu:
        options.check_offsets(q, k, o, sizes)
    if o.quantize:
        q, k, v, o = quantize_inputs(q, k, v, o, sizes)
    q, k, v = (x.to(out.dtype) for x in (q, k, v))  # fp8 codes are exact in half precision
    require_runnable(q)
    gradients: tuple[Tensor | None, ...]
    if dlse is None and hopper.takes((q, k, v, dout, out), o, sizes):
        gradients = *hopper.launchers().backward(dout, q, k, v, out, lse, o, sizes), None, None
    else:
        gradients = backward(dout, dlse, q, k, v, out, lse, o, sizes, wants_dbias)
    return tuple(lse.new_empty(0) if x is None else x for x in gradients)  # an op cannot return None


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *flat_options: Any) -> tuple[Tensor, Tensor]:
    v_dim = measure(q, k, v, Options(*flat_options)).v_dim
    return q.new_empty((*q.shape[:-1], v_dim), dtype=output_dtype(q)), q.new_empty(lse_shape(q), dtype=torch.float32)


def _fake_append(
    q: Tensor, k: Tensor, v: Tensor | None, k_new: Tensor, v_new: Tensor | None, rotary_cos: Tensor | None, *rest: Any
) -> Tensor:
    return q.new_empty(0 if rotary_cos is None else q.shape)


def _fake_backward(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, wants_dbias: bool, q: Tensor, k: Tensor, v: Tensor,
    bias: Tensor | None, sinks: Tensor | None, *rest: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    extras = (lse.new_empty(0) if x is None else x.new_empty(x.shape) for x in (bias if wants_dbias else None, sinks))
    return (*(out.new_empty(x.shape) for x in (q, k, v)), *extras)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors = 3 + TENSOR_OPTIONS
    ctx.save_for_backward(*output, *inputs[:tensors])
    ctx.numbers = inputs[tensors:]
    ctx.set_materialize_grads(False)


@once_differentiable
def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    wanted = ctx.needs_input_grad
    if tensors[0].dtype in options.FP8 and any(wanted[:3]):
        raise TypeError("autograd would round the gradients of fp8 inputs to fp8: use attention_backward")
    dout = torch.zeros_like(out) if dout is None else dout
    gradients = _gradients(dout, dlse, out, lse, wanted[3], *tensors, *ctx.numbers)
    return tuple(gradients[n] if n < len(gradients) and needed else None for n, needed in enumerate(wanted))


class _Eager(torch.autograd.Function):
    """Applies the custom op's autograd formula without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, *gradients)


def _register() -> None:
    types: dict[Any, str] = {Tensor | None: "Tensor?", str | None: "str?", int: "SymInt", int | None: "SymInt?"}
    types |= {float: "float", float | None: "float?", bool: "bool"}
    flat_options, new_rows = (
        ", ".join(f"{types[kind]} {name}" for name, kind in fields.__annotations__.items())
        for fields in (Options, NewRows)
    )
    caches = "Tensor q, Tensor(a!) k, Tensor(b!)? v"
    inputs = f"Tensor q, Tensor k, Tensor v, {flat_options}"
    results = "Tensor dout, Tensor? dlse, Tensor output, Tensor lse, bool wants_dbias"
    for name, schema, real, fake in (
        ("attention", f"({inputs}) -> (Tensor, Tensor)", _forward, _fake_forward),
        ("attention_backward", f"({results}, {inputs}) -> ({', '.join(['Tensor'] * 5)})", _backward, _fake_backward),
        ("append", f"({caches}, {new_rows}, {flat_options}) -> Tensor", _append, _fake_append),
    ):
        torch.library.define(f"attncheck::{name}", schema, tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(f"attncheck::{name}", "default", real)
        torch.library.register_fake(f"attncheck::{name}", fake)
    torch.library.register_autograd("attncheck::attention", _differentiate, setup_context=_save)


_register()
