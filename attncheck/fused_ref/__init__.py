"""The reference as Triton kernels, for speed on a GPU. `ref.py` and `noise.py` define what it must compute.

It shares no code with `attncheck.kernels`, which it judges. Importing this module does not import Triton.
"""

import functools
import importlib.util
import math
import os
from typing import TYPE_CHECKING

import torch

from attncheck.attention.random import Draw
from attncheck.inputs import Problem

if TYPE_CHECKING:
    from attncheck.fused_ref.reference import Reference

_SWITCH = "ATTNCHECK_FUSED_REF"  # 0: never; 1: whenever the kernels cover the problem
_OPTIONS = ("causal", "window")  # the kernels cover these, and any other takes the plain reference
_DIMS = (16, 32, 64, 128, 256)
_MAX_GRID = 65_535  # CUDA's limit for sequences and for heads
_MAX_LENGTH = 2**30  # the sum of two positions fits in 32 bits
_LARGE_SCORES = 2**28  # one such problem takes the plain reference about as long as the kernels take to load
_TUNED_FOR = (9, 0)  # Hopper. Most other GPUs lack its shared memory or its float64 tensor cores


def reference_for(problem: Problem, *, worth_fusing: bool) -> "Reference | None":
    """Returns None where the plain reference is to be used. Only large or frequent problems repay compiling."""
    if not (
        _wanted(problem.q.device, repays=worth_fusing or math.prod(problem.shape) >= _LARGE_SCORES) and covers(problem)
    ):
        return None
    from attncheck.fused_ref.reference import Reference, build_error

    if (error := build_error(problem)) and os.environ.get(_SWITCH) == "1":
        raise RuntimeError(f"the fused reference cannot be built: {error}")
    return None if error else Reference(problem)


def source_for(device: torch.device, *, worth_fusing: bool) -> type[Draw]:
    """Returns the quicker of two sources of the same inputs."""
    if not _wanted(device, repays=worth_fusing):
        return Draw
    from attncheck.fused_ref import draws

    return draws.FusedDraw if draws.builds_on(device) else Draw


def _wanted(device: torch.device, *, repays: bool) -> bool:
    setting = os.environ.get(_SWITCH)
    return (setting == "1" or (setting != "0" and repays and _is_tuned_for(device))) and runs_on(device)


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get("TRITON_INTERPRET", "0") == "0"


@functools.cache
def _is_tuned_for(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and not torch.version.hip
    return (
        nvidia and torch.cuda.get_device_capability(device) == _TUNED_FOR and bool(importlib.util.find_spec("triton"))
    )


def covers(problem: Problem) -> bool:
    """Returns True for half-precision attention with lengths, grouped heads, a scale, a causal mask and a window."""
    batch, heads, q_len, kv_len = problem.shape
    tensors = (problem.q, problem.k, problem.v, *([] if problem.do is None else [problem.do]))
    return (
        problem.dtype in (torch.float16, torch.bfloat16)
        and all(x.dtype == problem.dtype for x in tensors)
        and problem.q.shape[-1] == problem.v.shape[-1] in _DIMS
        and all(0 < size <= _MAX_GRID for size in (batch, heads))
        and all(0 < size <= _MAX_LENGTH for size in (q_len, kv_len))
        and all(option.name in _OPTIONS for option in problem.options)
        and not (problem.dropout or problem.quantize)
        and problem.keep is None
    )
