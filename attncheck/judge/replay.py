"""Runs a backend on a user's inputs, under the strides that they had."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attncheck.attention.formats import DTYPE_NAMES
from attncheck.attention.tensors import bits
from attncheck.backends.base import Backend
from attncheck.cases import Case
from attncheck.checks.trial import Trial
from attncheck.errors import Unsupported, UsageError
from attncheck.inputs import Outputs, Problem, gather, store
from attncheck.inputs.tensor_files import MAX_BYTES
from attncheck.judge.reading import Reading


def replay(backend: Backend, reading: Reading, strides: Mapping[str, Sequence[int]]) -> Outputs:
    """Returns the backend's outputs in the problem's shapes, with gradients if there is a dO. Raises like `Trial`."""
    problem, given = reading.problem, reading.given
    if problem.dropout:
        raise Unsupported("a replay would draw another dropout mask")
    if not problem.fp8:
        problem = problem.replace(**{n: _narrowed(getattr(problem, n), problem.dtype) for n in ("q", "k", "v", "do")})
    case = _case(problem, reading)
    trial = Trial(backend, case)
    trial.require(case)
    gradients = problem.do is not None and not trial.declined(case, gradients=True)
    lse = "lse" in given and not trial.declined(case, lse=True)
    call = store(problem, case, backend.layout, gradients=gradients, return_lse=lse)
    for name, original in reading.stored.items():
        fresh = getattr(call, name)
        if case.paged and name != "q":  # the user's own pool, with whatever its unused slots hold
            fresh, call.page_table = original.to(fresh.dtype), given["page_table"].int()
        if original.shape[-fresh.ndim :] == fresh.shape and original.numel() == fresh.numel():
            steps = strides.get(name, original.stride())[-fresh.ndim :]
            setattr(call, name, _restrided(fresh, steps).requires_grad_(gradients))
    return gather(trial.execute(call), call, problem)


def _narrowed(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if x is not None and x.dtype != dtype and (x.isfinite() & (x.to(dtype).to(x.dtype) != x)).any():
        raise Unsupported("float64, mixed dtypes and quantised caches are not replayed")
    return None if x is None else x.to(dtype)


def _case(problem: Problem, reading: Reading) -> Case:
    """Returns a case with the problem's sizes and options, to ask whether a backend supports them."""
    batch, heads, q_len, kv_len = problem.shape
    axes: dict[str, Any] = {"scale": problem.scale}
    for option in problem.options:
        axes |= option.as_axes(problem)
    if "page_table" in reading.given:
        axes |= {"storage": "packed_paged" if problem.q_lens else "paged", "page_size": reading.stored["k"].shape[1]}
    elif problem.q_lens or problem.kv_lens:
        axes["storage"] = "packed" if problem.q_lens else "padded"
    if problem.descales is None:
        axes["descale"] = "none"
    elif any(descale.ndim == 2 for descale in problem.descales):
        axes["descale"] = "head"
    try:
        return Case(
            DTYPE_NAMES[problem.dtype],
            batch,
            q_len,
            kv_len,
            heads,
            kv_heads=problem.k.shape[2],
            dim=problem.q.shape[3],
            v_dim=problem.v.shape[3],
            lengths="ragged" if all(queries == keys for queries, keys in problem.lengths) else "uneven",
            quantize="none" if problem.quantize is None else DTYPE_NAMES[problem.quantize],
            **axes,
        )
    except UsageError as error:
        raise Unsupported(str(error)) from None


def _restrided(x: Tensor, strides: Sequence[int]) -> Tensor:
    """Returns the same values in fresh memory under these strides, with zeros between them."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, strides, strict=False))
    if len(strides) != x.ndim or min(strides) < 0 or span * x.element_size() > MAX_BYTES:
        raise UsageError(f"the saved strides {list(strides)} do not suit a tensor of shape {tuple(x.shape)}")
    moved = bits(x).new_zeros(max(span, 0)).as_strided(x.shape, tuple(strides))
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    moved[distinct] = bits(x)[distinct]
    if not torch.equal(moved, bits(x)):
        raise UsageError(f"the saved strides {list(strides)} overlap where the values differ")
    return moved.view(x.dtype)
