"""The reference as Triton kernels, for speed on a GPU. `ref.py` and `noise.py` define what it must compute.

It shares no code with `attncheck.kernels`, which it judges. Importing this module does not import Triton.
"""

import functools
import math
import os
from typing import TYPE_CHECKING

import torch

from attncheck.inputs import Problem

if TYPE_CHECKING:
    from attncheck.fused_ref.reference import Reference

_DIMS = (16, 32, 64, 128, 256)
_MAX_GRID = 65_535  # CUDA's limit for sequences and for heads
_MAX_LENGTH = 2**30  # the sum of two positions fits in 32 bits
_LARGE_SCORES = 2**31  # one such problem takes the plain reference about as long as the kernels take to load
_TUNED_FOR = (9, 0)  # Hopper. Most other GPUs lack its shared memory or its float64 tensor cores


def reference_for(problem: Problem, *, common: bool) -> "Reference | None":
    """None where the plain reference is to be used. Only a large or a `common` kind of problem repays compiling.

    ATTNCHECK_FUSED_REF=0 is never, and 1 is whenever the kernels cover the problem.
    """
    setting = os.environ.get("ATTNCHECK_FUSED_REF")
    repays = (common or math.prod(problem.shape) >= _LARGE_SCORES) and _is_tuned_for(problem.q.device)
    if setting == "0" or not (setting == "1" or repays) or not (runs_on(problem.q.device) and covers(problem)):
        return None
    try:
        from attncheck.fused_ref.reference import Reference

        return Reference(problem)
    except ImportError:  # no Triton, or one that cannot build the kernels here
        if setting == "1":
            raise
        return None


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get("TRITON_INTERPRET", "0") == "0"


@functools.cache
def _is_tuned_for(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) == _TUNED_FOR


def covers(problem: Problem) -> bool:
    """Half-precision attention with any lengths, grouped heads, a scale, a causal mask and a window."""
    batch, heads, q_len, kv_len = problem.shape
    tensors = (problem.q, problem.k, problem.v, *([] if problem.do is None else [problem.do]))
    return (
        problem.dtype in (torch.float16, torch.bfloat16)
        and all(x.dtype == problem.dtype for x in tensors)
        and problem.q.shape[-1] == problem.v.shape[-1] in _DIMS
        and all(0 < size <= _MAX_GRID for size in (batch, heads))
        and all(0 < size <= _MAX_LENGTH for size in (q_len, kv_len))
        and not (problem.chunk or problem.softcap or problem.dropout or problem.quantize)
        and all(x is None for x in (problem.mask, problem.bias, problem.alibi, problem.sinks, problem.keep))
    )
