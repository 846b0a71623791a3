"""Prepares backends whose Triton kernels run on a CPU, under Triton's interpreter."""

import functools
import os
import sys

import torch

from attncheck.backends import interpreter_work
from attncheck.backends.base import Backend
from attncheck.inputs import DTYPES

MAX_SCORES = 2**19  # the interpreter takes about a second for this many, forward and backward


@functools.cache
def unreliable_dtypes() -> frozenset[torch.dtype]:
    """Patches the interpreter's bf16 and fp8 arithmetic for this process, and returns the dtypes that stay wrong."""
    from attncheck.kernels import interpreter

    return interpreter.repair()


def enabled() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def launches() -> int:
    """Returns the number of interpreted launches so far.

    Call it after a kernel's import and before its first launch.
    """
    if not enabled() or "triton" not in sys.modules:
        return 0
    from attncheck.kernels import interpreter

    unreliable_dtypes()
    return interpreter.launches()


def mark_interpreted(backend: Backend) -> None:
    """Makes the backend decline the cases that the interpreter is too slow for, or miscomputes."""
    backend.interpreted, backend.max_scores = True, min(backend.max_scores, MAX_SCORES)
    interpreter_work.count_loads()
    wrong = "|".join(name for name, dtype in DTYPES.items() if dtype in unreliable_dtypes())
    if wrong:
        backend.limits = {f"dtype={wrong}": "Triton's interpreter miscomputes this dtype", **backend.limits}
    backend.check_limits = {"compile": "Triton's interpreter cannot be compiled", **backend.check_limits}
    backend.promises = ()
