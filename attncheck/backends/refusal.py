"""Telling a deliberate refusal from an accident."""

import dis
import re
from types import TracebackType

_MAX_REASON = 240  # characters
# Faults of the device, a library or a compiler, whatever type of exception carries them.
_BREAKDOWN = re.compile(
    r"CUDA error|HIP error|CUBLAS_STATUS|CUDNN_STATUS|Triton Error|INTERNAL ASSERT FAILED|PassManager::run failed"
)
# What autograd says about code that was not written for it.
_IN_PLACE = re.compile(
    r"modified by an inplace operation|leaf Variable that requires grad|is being modified inplace"
    r"|out=\.\.\. arguments don't support automatic differentiation|Can't call numpy\(\) on Tensor that requires grad"
)
# `TORCH_CHECK_TYPE` and `TORCH_CHECK_VALUE` share their types with Python's own accidents, but not these words.
_DECLINES = re.compile(
    r"unsupported ScalarType|is not supported|not implemented for|only supports?\b|must be contiguous"
)
_COMPILERS = ("triton.compiler", "triton.language", "triton.backends", "triton.runtime", "torch._inductor")


def describe(error: BaseException) -> str:
    """One line. A bare assert is described by its source."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines and error.__traceback__:
        import traceback

        lines = [traceback.extract_tb(error.__traceback__)[-1].line or ""]
    # Triton's compile errors quote the source first and give the cause last.
    text = (lines or [""])[-1 if type(error).__module__.startswith("triton") else 0]
    return f"{type(error).__name__}: {text}".removesuffix(": ")[:_MAX_REASON]


def is_deliberate(error: BaseException) -> bool:
    """Whether an `assert`, a `raise` or a `TORCH_CHECK` turned the call down."""
    if _asserts_statically(error):
        return True
    last = _innermost(error)
    if last is None or is_breakdown(error) or works_in_place(error):
        return False
    raised_in_python = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    checked = type(error) in (TypeError, ValueError) and bool(_DECLINES.search(str(error)))
    return raised_in_python or checked or type(error) in (RuntimeError, NotImplementedError)


def is_breakdown(error: BaseException) -> bool:
    """Whether the device, a library or a compiler gave up, rather than the caller's own code."""
    last = _innermost(error)
    module = last.tb_frame.f_globals.get("__name__", "") if last else ""
    return bool(_BREAKDOWN.search(str(error))) or (module.startswith(_COMPILERS) and not _asserts_statically(error))


def works_in_place(error: BaseException) -> bool:
    """Whether autograd failed on code that overwrites its tensors, or that leaves torch."""
    return bool(_IN_PLACE.search(str(error)))


def _asserts_statically(error: BaseException) -> bool:
    causes = [error]
    while (cause := causes[-1].__cause__) is not None and cause not in causes:
        causes.append(cause)
    return any(type(cause).__name__ == "CompileTimeAssertionFailure" or _is_static_assert(cause) for cause in causes)


def _innermost(error: BaseException) -> TracebackType | None:
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    return last


def _is_static_assert(error: BaseException) -> bool:
    """`tl.static_assert` under the interpreter, where it is a plain assert."""
    last = _innermost(error)
    return isinstance(error, AssertionError) and last is not None and "static_assert" in last.tb_frame.f_code.co_name
