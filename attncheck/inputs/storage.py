"""From a logical problem to the tensors of a call, and from a backend's outputs back."""

import math
from typing import Any

import torch
from torch import Tensor

from attncheck.attention.formats import CACHES
from attncheck.attention.formats.cache import CacheFormat, Encoded
from attncheck.attention.formats.floats import FloatFormat
from attncheck.attention.modifiers.index_lists import HOLE, listed_keys
from attncheck.attention.problem import Outputs, Problem
from attncheck.attention.tensors import plain_tensor, uploaded
from attncheck.cases import Case
from attncheck.inputs.append import before_rope, new_keys, new_rows
from attncheck.inputs.call import Call, CallWithLargeMask
from attncheck.inputs.layouts import FILLER, Allocator
from attncheck.inputs.placements import STORAGES, Placement, RowMap

_MAX_WRITTEN_MASK = 2**28  # scores; a larger predicate becomes a tensor only for a backend that asks
_FAR_PAST = 2**20  # slots


class Malformed(Exception):
    """A backend's output is missing, or has the wrong type, shape, dtype or device."""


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
    """Returns fresh tensors for one call, stored as the case says. Sizes and options come from the problem alone.

    `order` is the backend's own memory order. `guarded` surrounds each tensor with NaN, and `unused` is what a cache
    holds in slots that no sequence uses. Under `guarded`, so do the slots that no index list names.
    """
    allocator = Allocator(order, math.nan if guarded else FILLER, guarded)
    of_queries, of_keys = placements = STORAGES[case.storage]
    (queries, q_metadata), (keys, k_metadata) = (_place(placement, problem, case) for placement in placements)
    stored: dict[str, Any] = q_metadata | k_metadata
    filled = keys.only(listed_keys(problem)) if guarded and problem.index_lists is not None else keys

    q, k, v = before_rope(problem, "q"), before_rope(problem, "k"), problem.v
    if case.append:
        filled = filled.only(~new_keys(problem))
        stored |= _appended(problem, k, queries, of_queries, allocator)
    if problem.fp8:
        descales = problem.descales or (None, None, None)
        q, k, v = (FloatFormat(problem.dtype).encode(x, d) for x, d in zip((q, k, v), descales, strict=True))
        stored |= {f"{name}_descale": d.clone() for name, d in zip("qkv", descales, strict=True) if d is not None}
    if case.cache != "none":
        cache = CACHES[case.cache]
        encoded = _encoded(cache, problem)
        k, v = encoded["k"].codes, encoded["v"].codes
        for name, (_, scale, descale) in encoded.items():
            if scale is not None:
                scale = _handed(filled.scatter(scale, unused), of_keys)
                stored[f"{name}_scale"] = scale if cache.block else scale[..., 0]
            if descale is not None:
                stored[f"{name}_descale"] = descale

    q_order, k_order = ("bshd" if placement.token_major else order for placement in placements)
    placed = queries.scatter(q, unused), filled.scatter(k, unused), filled.scatter(v, unused)
    orders = q_order, k_order, k_order
    if case.layout_of == "all":
        q, k, v = allocator.qkv(case.layout, *placed, native=orders)
    else:
        q, k, v = (
            allocator.alone(case.layout_for(name), x, native, None if rows.used is None else rows.taken())
            for name, x, native, rows in zip("qkv", placed, orders, (queries, keys, keys), strict=True)
        )
    if case.layout_of == "out" and not gradients:
        blank = q.new_full((*q.shape[:3], problem.v.shape[-1]), allocator.filler, dtype=problem.out_dtype)
        stored["out_buffer"] = _handed(allocator.alone(case.layout, blank, q_order), of_queries)
    if case.layout_of == "table" and case.paged:
        stored["page_table"] = allocator.table(stored["page_table"], case.layout)
    inputs = _handed(q, of_queries), _handed(k, of_keys), _handed(v, of_keys)
    is_large = problem.predicate is not None and problem.mask is None and math.prod(problem.shape) > _MAX_WRITTEN_MASK
    kind = CallWithLargeMask if is_large else Call
    call = kind(case, *inputs, list(problem.lengths), return_lse=return_lse, rows=(queries, keys), **stored)
    if gradients:
        assert problem.do is not None
        do = allocator.output_gradient(case.do_layout, queries.scatter(problem.do, unused), q_order)
        call.do = _handed(do, of_queries)
    _add_options(call, problem, allocator)
    for name in ("q", "k", "v", "sinks", *(("bias",) if problem.bias_grad else ())):
        if (x := getattr(call, name)) is not None:
            setattr(call, name, x.detach().requires_grad_(gradients))
    if problem.shared_kv:
        call.v = call.k[..., : call.v.shape[-1]]
    call.buffers = allocator.buffers
    return call


def _place(placement: Placement, problem: Problem, case: Case) -> tuple[RowMap, dict[str, Tensor]]:
    side = "qk".index(placement.side)
    room, lists = placement.arrange([pair[side] for pair in problem.lengths], problem.shape[2 + side], case)
    if not lists:
        return RowMap(room), {}
    metadata = {name: uploaded(x, problem.q.device, torch.int32) for name, x in lists.items()}
    return placement.rows(metadata, room, problem.used_keys() if side else problem.used_queries()), metadata


def _handed(x: Tensor, placement: Placement) -> Tensor:
    return x if placement.has_batch_axis else x[0]


def _encoded(cache: CacheFormat, problem: Problem) -> dict[str, Encoded]:
    k, channels = cache.encode(problem.k, "k"), problem.v.shape[-1]
    if not problem.shared_kv:
        return {"k": k, "v": cache.encode(problem.v, "v")}
    scale = None if k.scale is None else k.scale[..., : cache.groups_in(channels)]
    return {"k": k, "v": Encoded(k.codes[..., :channels], scale, k.descale)}


def _appended(
    problem: Problem, k: Tensor, queries: RowMap, placement: Placement, allocator: Allocator
) -> dict[str, Any]:
    """Returns the fields of a call that hold the new keys and values, and their RoPE."""
    order = "bshd" if placement.token_major else allocator.order
    k_new, v_new = (
        _handed(allocator.copy(queries.scatter(new_rows(problem, x), 0), order), placement) for x in (k, problem.v)
    )
    fields: dict[str, Any] = {"k_new": k_new, "v_new": k_new[..., : v_new.shape[-1]] if problem.shared_kv else v_new}
    if rotary := problem.rotary:
        fields |= {"rotary_cos": allocator.table(rotary.cos), "rotary_sin": allocator.table(rotary.sin)}
        fields["rotary_interleaved"] = rotary.interleaved
    return fields


def _add_options(call: Call, problem: Problem, allocator: Allocator) -> None:
    call.scale, call.dropout = problem.scale, problem.dropout
    layout = call.case.layout_for("mask")
    for option in problem.options:
        value = option.value
        if option.axes == "bhqk":
            value = allocator.matrix(
                value, layout, permuted=option.name == "bias" and call.case.bias_layout == "permuted"
            )
        elif option.by_query:
            value = _stored_lists(value, call, allocator)
        elif option.kind == "tensor":
            value = value.clone()
        setattr(call, option.name, value)
    if problem.predicate is not None and not isinstance(call, CallWithLargeMask):
        written = call.written_predicate()
        call.mask = allocator.matrix(written if problem.mask is None else written & problem.mask, layout)
        call.predicate = problem.predicate if problem.mask is None else None


def _stored_lists(lists: Tensor, call: Call, allocator: Allocator) -> Tensor:
    if call.case.list_invalid == "past":  # two holes in three: the first slot past the pool, and one far past it
        entry = torch.arange(lists.shape[-1], device=lists.device)
        past = math.prod(call.rows[1].room) + entry % 3 // 2 * _FAR_PAST
        lists = torch.where((lists == HOLE) & (entry % 3 > 0), past.int(), lists)
    lists = allocator.alone(call.case.layout_for("table"), call.rows[0].scatter(lists, 0), "bshd")
    return _handed(lists, STORAGES[call.case.storage][0])


def with_batch_axis(name: str, call: Call) -> Tensor:
    """Returns the call's "k" or "v" as a view whose first two axes are its room."""
    x = getattr(call, name)
    return x if STORAGES[call.case.storage][1].has_batch_axis else x[None]


def logical_rows(name: str, x: Tensor, call: Call) -> Tensor:
    """Returns a tensor that is stored like the call's q, k or v, or its LSE, in the problem's shape."""
    side = name in ("k", "v", "dk", "dv")
    rows, has_batch_axis = call.rows[side], STORAGES[call.case.storage][side].has_batch_axis
    x = x if has_batch_axis else x[None]
    return rows.gather(x.transpose(1, 2)).transpose(1, 2) if name == "lse" else rows.gather(x)


def gather(outputs: Outputs, call: Call, problem: Problem) -> Outputs:
    """Returns a backend's outputs in the problem's shapes, with zeros past each sequence's end. Raises `Malformed`."""
    shapes = {name: x.shape for name, x in call.differentiable().items()}
    shapes["out"] = torch.Size((*call.q.shape[:-1], problem.v.shape[-1]))
    if call.return_lse:
        *batch, length, heads, _ = call.q.shape
        shapes["lse"] = torch.Size((*batch, heads, length))

    if call.out_buffer is not None:
        outputs = outputs.replace(out=call.out_buffer)
    gathered = {}
    for name, shape in shapes.items():
        x = _validated(name, getattr(outputs, name), shape, call, problem).detach()
        gathered[name] = x if name in ("dbias", "dsinks") else logical_rows(name, x, call)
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
