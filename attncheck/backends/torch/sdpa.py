"""Adapters for `scaled_dot_product_attention`, each pinned to one back end so that it cannot fall back."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from attncheck.backends.base import Backend
from attncheck.backends.inline import inline
from attncheck.cases import Case
from attncheck.errors import Unsupported
from attncheck.inputs import Call, Outputs
from attncheck.inputs.storage import Malformed

_COMMON = ("dense", "gqa", "empty", "causal", "top_left", "bottom_right", "scale", "dropout")
_MASKS = ("mask", "bias", "bias_grad")
_LIMITS = {
    "mask!=none,bias!=none; mask!=none,causal!=none; bias!=none,causal!=none": "takes one of mask, bias and causal",
    "storage=packed,causal!=none,square=false": "nested tensors have no declared causal alignment",
    "storage=packed,lengths=empty; storage=packed,layout!=contiguous": "nested tensors are contiguous and not empty",
}
_LSE_LIMITS = {"scores=0; storage=packed": "saves no LSE for this input"}


@contextmanager
def deterministic_mode(on: bool) -> Iterator[None]:
    """Turns on torch's global deterministic mode, which is how its kernels get a deterministic backward."""
    if not on:
        yield
        return
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def deterministic_source(case: Case) -> list[str]:
    """Returns the line of a script that stands for `deterministic_mode`, if the case needs it."""
    return ["torch.use_deterministic_algorithms(True)"] if case.deterministic else []


def _operands(call: Call, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Returns SDPA's query, key, value and mask."""
    query, key, value = (x.transpose(1, 2) for x in (q, k, v))
    attn_mask = call.bias if call.mask is None else call.mask
    return query, key, value, attn_mask


def _sdpa(
    call: Call, kernel: SDPBackend, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None
) -> Tensor | None:
    lower_right = call.causal == "bottom_right" and not query.is_nested and query.shape[-2] != key.shape[-2]
    if lower_right:
        from torch.nn.attention.bias import causal_lower_right

        attn_mask = causal_lower_right(query.shape[-2], key.shape[-2])
    with torch.nn.attention.sdpa_kernel(kernel):
        out = torch.nn.functional.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=attn_mask,
            dropout_p=call.dropout,
            is_causal=call.is_causal and not lower_right,
            scale=call.scale,
            enable_gqa=call.q.shape[-2] != call.k.shape[-2] and query.ndim < 5,
        )
    return out  # noqa: RET504, since `inline` needs the return outside the `with`


class _Sdpa(Backend):
    kernel: SDPBackend
    layout = "bhsd"
    precision = "fused"
    limits = _LIMITS
    lse_limits: Mapping[str, str] = _LSE_LIMITS
    refusals = (
        "No available kernel",
        "No viable backend",
        "invalid dtype for bias",
        "not implemented for jagged layout",
    )
    deterministic_backward = "flag"
    _node = ""

    def forward(self, call: Call) -> Outputs:
        if torch.compiler.is_compiling():
            return Outputs(self._attend(call))
        # The LSE is what the kernel saves for its backward, so asking for it means asking for a gradient.
        if call.return_lse and not call.q.requires_grad:
            call = call.replace(q=call.q.detach().requires_grad_())
        with deterministic_mode(call.case.deterministic), torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns about each back end that is switched off
            out = self._attend(call)
        node = _fused_node(out)
        self._node = "" if node is None else node.name().removesuffix("Backward0")
        return Outputs(out, _saved_lse(node, call) if call.return_lse else None)

    def _attend(self, call: Call) -> Tensor:
        q, k, v = _nested(call) if call.case.storage == "packed" else (call.q, call.k, call.v)
        query, key, value, attn_mask = _operands(call, q, k, v)
        if call.case.layout in ("3d", "5d"):
            query, key, value = (_to_form(x, call) for x in (query, key, value))
            if attn_mask is not None:
                attn_mask = _to_form(attn_mask.expand(call.q.shape[0], call.q.shape[2], -1, -1), call)
        out = _sdpa(call, self.kernel, query, key, value, attn_mask)
        if out is None:
            raise Malformed("SDPA returned None")
        if out.is_nested:
            return out.transpose(1, 2).values()
        if out.ndim != 4:
            out = out.reshape(call.q.shape[0], call.q.shape[2], *out.shape[-2:])
        return out.transpose(1, 2)

    def backward(self, call: Call, outputs: Outputs) -> Outputs:
        with deterministic_mode(call.case.deterministic):
            return super().backward(call, outputs)

    def dispatched(self) -> str:
        return self._node

    def script(self, case: Case, *, lse: bool, gradients: bool) -> str | None:
        if lse or case.storage != "dense" or case.layout in ("3d", "5d"):
            return None
        lines = [
            *deterministic_source(case),
            f"kernel = torch.nn.attention.SDPBackend.{self.kernel.name}",
            inline(_operands, case, into="query, key, value, attn_mask"),
            inline(_sdpa, case, into="out"),
            "out = out.transpose(1, 2)",
        ]
        return "\n".join(lines)


def _nested(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """Returns packed q, k and v as nested tensors (B, S, H, D)."""

    def nest(x: Tensor, offsets: Tensor | None, lengths: list[int]) -> Tensor:
        return torch.nested.nested_tensor_from_jagged(x, offsets, min_seqlen=min(lengths), max_seqlen=max(lengths))

    queries, keys = [pair[0] for pair in call.lengths], [pair[1] for pair in call.lengths]
    q = nest(call.q, call.cu_seqlens_q, queries)
    return q, nest(call.k, call.cu_seqlens_k, keys), nest(call.v, call.cu_seqlens_k, keys)


def _to_form(x: Tensor, call: Call) -> Tensor:
    """Returns (B, H, S, D) as (B·H, S, D) for the layout `3d`, and as (B, Hk, H / Hk, S, D) for `5d`."""
    if call.case.layout == "3d":
        return x.flatten(0, 1)
    return x.unflatten(1, (call.k.shape[2], x.shape[1] // call.k.shape[2]))


def _fused_node(out: Tensor) -> torch.autograd.graph.Node | None:
    node = out.grad_fn
    while node is not None and "Attention" not in node.name():
        node = node.next_functions[0][0] if node.next_functions else None
    return node


def _saved_lse(node: torch.autograd.graph.Node | None, call: Call) -> Tensor:
    lse = getattr(node, "_saved_logsumexp", getattr(node, "_saved_log_sumexp", None))
    if lse is None:
        raise Unsupported("saves no LSE for this input")
    batch, q_len, heads, _ = call.q.shape
    # cuDNN has a trailing axis, and the efficient kernel pads the rows; it also saves (B, H, rows) for 3-D input.
    return lse.reshape(batch, heads, -1)[..., :q_len]


class Math(_Sdpa):
    """Computes in float32 whatever the input dtype."""

    kernel = SDPBackend.MATH
    features = (*_COMMON, *_MASKS, "v_dim")
    limits = _LIMITS | {"scores>268435456": "keeps every score in memory"}
    lse_limits = Backend.lse_limits
    deterministic_backward = "always"


class SdpaFlash(_Sdpa):
    """Runs FlashAttention 2 on a GPU, and torch's own tiled kernel on a CPU."""

    kernel = SDPBackend.FLASH_ATTENTION

    def setup(self) -> None:
        if self.device.type == "cuda":
            self.dtypes, self.features = ("fp16", "bf16"), (*_COMMON, "packed")
            self.limits = _LIMITS | {"dim>256": "dim is at most 256"}
            self.dead_lse = (math.inf,)
        else:
            self.features = (*(f for f in _COMMON if f != "dropout"), "mask", "bias")
            self.precision = "fused+half_grads+half_sum"
            self.dead_lse = (0.0,)


class Efficient(_Sdpa):
    """Runs the CUTLASS kernel that torch took from xformers."""

    kernel = SDPBackend.EFFICIENT_ATTENTION
    devices = ("cuda",)
    features = (*_COMMON, *_MASKS, "v_dim", "packed")
    dead_lse = (0.0, -math.inf, math.inf)


class Cudnn(_Sdpa):
    kernel = SDPBackend.CUDNN_ATTENTION
    devices = ("cuda",)
    dtypes = ("fp16", "bf16")
    features = (*_COMMON, "mask", "bias", "v_dim")
    deterministic_backward = "never"

    def versions(self) -> dict[str, str]:
        return {"cudnn": str(torch.backends.cudnn.version())}
