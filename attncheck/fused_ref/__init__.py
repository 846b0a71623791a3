"""The reference as Triton kernels, for speed on a GPU. `ref.py` and `noise.py` define what it must compute.

It shares no code with `attncheck.kernels`, which it judges. Importing this module does not import Triton.
"""

import os

import torch

from attncheck.inputs import Problem

_DIMS = (16, 32, 64, 128, 256)
_MAX_GRID = 65_535  # CUDA's limit for sequences and for heads
_MAX_LENGTH = 2**30  # the sum of two positions fits in 32 bits


def enabled(device: torch.device) -> bool:
    """Only on request: these kernels have run under the interpreter and been compiled for sm_90, and no more."""
    return device.type == "cuda" and os.environ.get("ATTNCHECK_FUSED_REF") == "1"


def covers(problem: Problem) -> bool:
    """Half-precision attention with any lengths, grouped heads, a scale, a causal mask and a window."""
    batch, heads, q_len, kv_len = problem.shape
    tensors = (problem.q, problem.k, problem.v, *([] if problem.do is None else [problem.do]))
    return (
        enabled(problem.q.device)
        and problem.dtype in (torch.float16, torch.bfloat16)
        and all(x.dtype == problem.dtype for x in tensors)
        and problem.q.shape[-1] == problem.v.shape[-1] in _DIMS
        and all(0 < size <= _MAX_GRID for size in (batch, heads))
        and all(0 < size <= _MAX_LENGTH for size in (q_len, kv_len))
        and not (problem.chunk or problem.softcap or problem.dropout or problem.quantize)
        and all(x is None for x in (problem.mask, problem.bias, problem.alibi, problem.sinks, problem.keep))
    )
