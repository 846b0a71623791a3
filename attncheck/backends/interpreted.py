"""Triton kernels on a CPU, under Triton's interpreter."""

import functools
import os
import sys

import torch

from attncheck.backends.base import Backend
from attncheck.inputs import DTYPES

MAX_SCORES = 2**19  # the interpreter takes about a second for this many, forward and backward


@functools.cache
def unreliable_dtypes() -> frozenset[torch.dtype]:
    """Mends the interpreter's bf16 and fp8 arithmetic for every kernel in this process; returns what stays wrong."""
    from attncheck.kernels import interpreter

    return interpreter.repair()


def enabled() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def launches() -> int:
    """Interpreted launches so far. Call it before a kernel's first launch, once its module is imported."""
    if not enabled() or "triton" not in sys.modules:
        return 0
    from attncheck.kernels import interpreter

    unreliable_dtypes()
    return interpreter.launches()


def mark_interpreted(backend: Backend) -> None:
    """Keeps the backend from the cases that the interpreter is too slow for, or gets wrong by itself."""
    backend.interpreted, backend.max_scores = True, min(backend.max_scores, MAX_SCORES)
    wrong = "|".join(name for name, dtype in DTYPES.items() if dtype in unreliable_dtypes())
    if wrong:
        backend.limits = {f"dtype={wrong}": "Triton's interpreter miscomputes this dtype", **backend.limits}
    backend.check_limits = {"compile": "Triton's interpreter cannot be compiled", **backend.check_limits}
    backend.promises = ()
