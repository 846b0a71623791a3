"""From a logical problem to packed, padded, gappy or paged tensors, and from a backend's outputs back."""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from attncheck.attention.problem import Outputs, Problem
from attncheck.cases import Case
from attncheck.cases.rng import Rng
from attncheck.inputs import quantize
from attncheck.inputs.build import shared_pages
from attncheck.inputs.call import Call
from attncheck.inputs.layouts import FILLER, Allocator

_SPARE_PAGES = 2
_OPTIONS = ("causal", "window", "chunk", "predicate", "scale", "softcap", "dropout")
_SAME_SIZE_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Malformed(Exception):
    """A backend's output is missing, or has the wrong type, shape, dtype or device."""


def bits(x: Tensor) -> Tensor:
    """The same memory as integers, which compare exactly and, unlike fp8, support every indexing operation."""
    return x.detach().view(_SAME_SIZE_INTEGER[x.element_size()])


def plain_tensor(x: Tensor) -> Tensor:
    """Returns the values of a tensor subclass as an ordinary tensor, so that its overrides cannot sway a verdict."""
    if type(x) is Tensor:
        return x
    with torch._C.DisableTorchFunctionSubclass():
        return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x.detach())


def store(
    problem: Problem,
    case: Case,
    order: str = "bshd",
    *,
    gradients: bool = False,
    return_lse: bool = False,
    guarded: bool = False,
    unused: float = FILLER,
) -> Call:
    """Fresh tensors for one call, stored as the case says. Sizes and options come from the problem alone.

    `order` is the backend's own memory order. `guarded` surrounds each tensor with NaN, and `unused` is what a cache
    holds in slots that no sequence uses.
    """
    allocator = Allocator(order, math.nan if guarded else FILLER, guarded)
    q_slots, q_room, metadata = _place_queries(problem, case)
    k_slots, k_room, key_metadata = _place_keys(problem, case)
    metadata |= key_metadata

    def queries(x: Tensor) -> Tensor:
        return x if q_slots is None else _scatter(x, problem.used_queries(), q_slots, q_room, unused)

    def keys(x: Tensor) -> Tensor:
        return x if k_slots is None else _scatter(x, problem.used_keys(), k_slots, k_room, unused)

    q, k, v = problem.q, problem.k, problem.v
    if problem.fp8:
        descales = problem.descales or (None, None, None)
        q, k, v = (quantize.to_codes(x, d, problem.dtype) for x, d in zip((q, k, v), descales, strict=True))
        metadata |= {f"{name}_descale": _copy(d) for name, d in zip("qkv", descales, strict=True)}
    if case.cache != "none":
        (k, k_scale), (v, v_scale) = (quantize.encode_cache(x, case.cache) for x in (k, v))
        if k_scale is not None and v_scale is not None:
            metadata |= {"k_scale": keys(k_scale)[..., 0], "v_scale": keys(v_scale)[..., 0]}

    # Packed tensors and pages are token-major in every library; a packed tensor is laid out as a batch of one.
    q_order = "bshd" if case.packed_queries else order
    k_order = order if case.storage in ("dense", "padded") else "bshd"
    q, k, v = allocator.qkv(case.layout, queries(q), keys(k), keys(v), native=(q_order, k_order, k_order))
    call = Call(case, q, k, v, problem.lengths, return_lse=return_lse, slots=(q_slots, k_slots), **metadata)
    if gradients:
        assert problem.do is not None
        call.do = allocator.output_gradient(case.do_layout, queries(problem.do), q_order)
    _drop_batch_axis(call, ("q", "do") if case.packed_queries else ())
    _drop_batch_axis(call, ("k", "v", "k_scale", "v_scale") if case.storage in ("packed", "gappy") else ())
    _add_options(call, problem, allocator)
    for name in ("q", "k", "v", "sinks", *(("bias",) if problem.bias_grad else ())):
        if (x := getattr(call, name)) is not None:
            setattr(call, name, x.detach().requires_grad_(gradients))
    call.buffers = allocator.buffers
    return call


def _copy(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.clone()


def _drop_batch_axis(call: Call, names: tuple[str, ...]) -> None:
    for name in names:
        if (x := getattr(call, name)) is not None:
            setattr(call, name, x[0])


def _add_options(call: Call, problem: Problem, allocator: Allocator) -> None:
    for name in _OPTIONS:
        setattr(call, name, getattr(problem, name))
    call.alibi, call.sinks = _copy(problem.alibi), _copy(problem.sinks)
    if problem.mask is not None:
        call.mask = allocator.matrix(problem.mask)
    if problem.bias is not None:
        call.bias = allocator.matrix(problem.bias, permuted=call.case.bias_layout == "permuted")


# Where each used row goes in the flattened first two axes (None: it stays), those two sizes, and the metadata.
_Placement = tuple[Tensor | None, tuple[int, int], dict[str, Any]]


def _int32(numbers: list[int] | list[list[int]], problem: Problem) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int32, device=problem.q.device)


def _place_queries(problem: Problem, case: Case) -> _Placement:
    if not case.packed_queries:
        return None, (0, 0), {}
    offsets = [0, *accumulate(queries for queries, _ in problem.lengths)]
    slots = torch.arange(offsets[-1], device=problem.q.device)
    return slots, (1, offsets[-1]), {"cu_seqlens_q": _int32(offsets, problem)}


def _place_keys(problem: Problem, case: Case) -> _Placement:
    if case.storage == "dense":
        return None, (0, 0), {}
    batch, _, _, kv_len = problem.shape
    lens = [keys for _, keys in problem.lengths]
    position = torch.arange(kv_len, device=problem.q.device)
    metadata = {"kv_lens": _int32(lens, problem)}
    if case.paged:
        table, pages = _page_table(lens, case)
        metadata["page_table"] = _int32(table, problem)
        page = metadata["page_table"][:, (position // case.page_size).clamp(max=len(table[0]) - 1)]
        slots = page.long() * case.page_size + position % case.page_size
        return slots[problem.used_keys()], (pages, case.page_size), metadata

    if case.storage == "padded":
        starts, room = [b * kv_len for b in range(batch)], (batch, kv_len)
    elif case.storage == "packed":
        starts, room = [0, *accumulate(lens)], (1, sum(lens))
        metadata = {"cu_seqlens_k": _int32(starts, problem)}
    else:  # gappy: unused rows before, between and after the sequences
        starts = list(accumulate((keys + 1 + (5 * b + 2) % 11 for b, keys in enumerate(lens)), initial=3))
        room = (1, starts[-1])
        metadata["kv_starts"] = _int32(starts[:-1], problem)
    return (_int32(starts[:batch], problem)[:, None] + position)[problem.used_keys()], room, metadata


def _page_table(lens: list[int], case: Case) -> tuple[list[list[int]], int]:
    """Each sequence's pages, filled up with a spare one, and the size of the pool."""
    needed = [-(-keys // case.page_size) for keys in lens]
    shared = min(shared_pages(case), max(needed))
    total = shared + sum(max(count - shared, 0) for count in needed) + _SPARE_PAGES
    free = iter(range(total) if case.pages == "ordered" else Rng(case.seed, "pages", total).shuffled(range(total)))
    prefix = [next(free) for _ in range(shared)]
    rows = [prefix[:count] + [next(free) for _ in range(count - shared)] for count in needed]
    spare = next(free)
    return [row + [spare] * (max(*needed, 1) - len(row)) for row in rows], total


def _scatter(x: Tensor, used: Tensor, slots: Tensor, room: tuple[int, int], unused: float) -> Tensor:
    """The used rows of x (B, S, ...) at their slots in a tensor (*room, ...)."""
    if x.is_floating_point():
        pool = torch.full((math.prod(room), *x.shape[2:]), unused, dtype=x.dtype, device=x.device)
    else:  # int4 words, whose halves then read as `unused` wherever they are taken for a scale or shift
        halves = (math.prod(room), *x.shape[2:-1], 2 * x.shape[-1])
        pool = torch.full(halves, unused, dtype=torch.float16, device=x.device).view(torch.int32)
    bits(pool)[slots] = bits(x)[used]
    return pool.unflatten(0, room)


def gather(outputs: Outputs, call: Call, problem: Problem) -> Outputs:
    """A backend's outputs in the problem's shapes, with zeros past each sequence's end. Raises `Malformed`."""
    batch, heads, q_len, _ = problem.shape
    q_slots, k_slots = call.slots
    shapes = {name: x.shape for name, x in call.differentiable().items()}
    shapes["out"] = torch.Size((*call.q.shape[:-1], problem.v.shape[-1]))
    if call.return_lse:
        shapes["lse"] = torch.Size((batch, heads, q_len) if q_slots is None else (heads, len(q_slots)))

    gathered = {}
    for name, shape in shapes.items():
        x = _validated(name, getattr(outputs, name), shape, call, problem).detach()
        if name == "lse" and q_slots is not None:
            x = _unscatter(x.T, problem.used_queries(), q_slots, 1).transpose(1, 2)
        elif name in ("out", "dq") and q_slots is not None:
            x = _unscatter(x, problem.used_queries(), q_slots, 1)
        elif name in ("dk", "dv") and k_slots is not None:
            x = _unscatter(x, problem.used_keys(), k_slots, x.ndim - 2)
        gathered[name] = x
    return Outputs(**gathered, keep=outputs.keep)


def _validated(name: str, x: object, shape: torch.Size, call: Call, problem: Problem) -> Tensor:
    if not isinstance(x, Tensor):
        raise Malformed(f"{name} is missing" if x is None else f"{name} is a {type(x).__name__}, not a tensor")
    x = plain_tensor(x)
    if x.shape != shape:
        raise Malformed(f"{name} has shape {tuple(x.shape)}, expected {tuple(shape)}")
    if x.device != call.q.device:
        raise Malformed(f"{name} is on {x.device}, the inputs on {call.q.device}")
    source = {"dbias": call.bias, "dsinks": call.sinks}.get(name)
    dtype = problem.out_dtype if source is None else source.dtype
    # The LSE has no dtype of its own, and libraries differ on which wider dtype fp8 inputs give.
    free = name == "lse" or (problem.fp8 and source is None)
    if x.dtype != dtype and not (free and x.is_floating_point()):
        raise Malformed(f"{name} has dtype {x.dtype}, expected {dtype}")
    return x.float() if x.element_size() == 1 else x


def _unscatter(x: Tensor, used: Tensor, slots: Tensor, row_axes: int) -> Tensor:
    rows = x.flatten(0, row_axes - 1)
    logical = rows.new_zeros((*used.shape, *rows.shape[1:]))
    logical[used] = rows[slots]
    return logical
