"""Tells a deliberate refusal from an accident, by what was raised and where."""

import dis
import re
import traceback
from enum import Enum, auto
from types import TracebackType
from typing import cast

_NOT_ITS_OWN = ("attncheck", "torch", "triton", "einops", "numpy")


class Origin(Enum):
    """Where an exception comes from."""

    CHECK = auto()  # an `assert`, a `raise` or a native check that turns the call down
    NATIVE = auto()  # compiled code raised, and its words do not say whether on purpose
    MISMATCH = auto()  # tensors whose shapes or strides do not fit an operation
    IN_PLACE = auto()  # autograd met code that overwrites its tensors, or that leaves torch
    COMPILER = auto()  # a compiler gave up, or its kernel needs more than the chip has
    DEVICE = auto()  # the device or a vendor's library reported a fault
    ACCIDENT = auto()  # anything else, such as a NameError or a wrong backward


_MAX_REASON = 240  # characters
_DEVICE = re.compile(
    r"CUDA error|HIP error|(CUBLAS|CUDNN)_STATUS_(?!NOT_SUPPORTED)|Triton Error|INTERNAL ASSERT FAILED"
    r"|illegal memory access|device-side assert"
)
_COMPILERS = ("triton.compiler", "triton.language", "triton.backends", "triton.runtime", "torch._inductor")
_INTERPRETERS = ("triton.runtime.interpreter", "attncheck.kernels.language_names")
_COMPILER_FAILURES = {"BackendCompilerFailed", "InternalTorchDynamoError", "TorchRuntimeError"}  # dynamo's wrappers
_IN_PLACE = re.compile(
    r"modified by an inplace operation|leaf Variable that requires grad|is being modified inplace"
    r"|out=\.\.\. arguments don't support automatic differentiation|Can't call numpy\(\) on Tensor that requires grad"
)
# What autograd says of a wrong backward, and what a kernel says of its own wrong results.
_WRONG_RESULT = re.compile(
    r"returned an (invalid gradient|incorrect number of gradients)|returned a gradient different than None"
    r"|backward through the graph a second time|Mismatch in shape: grad_output|does not require grad and does not have"
    r"|are not (close|equal)!|\b(NaNs?|nan values|non-?finite|not finite)\b"
)
_MISMATCH = re.compile(
    r"must match the (existing )?size|Sizes of tensors must match|is invalid for input of size|shape mismatch"
    r"|shapes cannot be multiplied|Expected size for first two dimensions|doesn't match the broadcast shape"
    r"|(not|n't) (be )?broadcast|view size is not compatible|out of (bounds|range) for|cannot reshape|Shape mismatch"
    r"|does not match the shape of the indexed|mismatch in its core dimension|Expected reduction dim"
)
# Words with which a check turns a call down. `TORCH_CHECK_TYPE` and `TORCH_CHECK_VALUE` share their types with
# Python's own accidents, so those need the stricter words.
_DECLINES = re.compile(r"support|not (yet )?implemented|must be contiguous", re.IGNORECASE)
# How native libraries with exceptions of their own, such as ONNX Runtime and XLA, name a refusal.
_FOREIGN_REFUSALS = re.compile(r"invalid.?argument|not.?implemented|unimplemented|not.?supported|unsupported", re.I)
_DEMANDS = re.compile(r"\b(must|only|requires?|expected|should|needs?|cannot|no (available|viable))\b", re.IGNORECASE)


def describe(error: BaseException) -> str:
    """Returns the exception in one line. A bare assert is described by its source."""
    while type(error).__name__ == type(error.__cause__).__name__ == "InterpreterError":  # one for each jit function
        error = cast(BaseException, error.__cause__)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines and error.__traceback__:
        lines = [traceback.extract_tb(error.__traceback__)[-1].line or ""]
    # Triton's compile errors quote the source first and give the cause last.
    text = (lines or [""])[-1 if type(error).__module__.startswith("triton") else 0]
    if text.endswith(":") and len(lines) > 1:  # a heading, as torch.compile's errors have
        text = " ".join(lines[:2])
    return f"{type(error).__name__}: {text}".removesuffix(": ")[:_MAX_REASON]


def of_the_kernel(error: BaseException) -> BaseException:
    """Returns what a kernel raised under Triton's interpreter, whose traceback has its line; else the error itself."""
    while type(error).__name__ == "InterpreterError" and error.__cause__ is not None:
        error = error.__cause__
    return error


def own_lines(error: BaseException) -> list[tuple[str, int]]:
    """Returns the file and line of each frame of the backend's own code that the error passed through."""
    return [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(of_the_kernel(error).__traceback__)
        if frame.f_globals.get("__name__", "attncheck").partition(".")[0] not in _NOT_ITS_OWN
    ]


def depth_of(error: BaseException) -> tuple[bool, list[int]]:
    """Returns a key for how far a call came in the backend's code. The furthest is the best understood call."""
    return of_the_kernel(error) is not error, [line for _, line in own_lines(error)]


def origin_of(error: BaseException) -> Origin:
    """Returns the origin of an exception. One that only wraps another has the origin of that other."""
    chain = _chain(error)
    if any(_DEVICE.search(str(each)) for each in chain):
        return Origin.DEVICE
    if any(map(_is_static_assert, chain)):
        return Origin.CHECK
    if any(map(_is_from_compiler, chain)):
        return Origin.COMPILER
    if len(chain) > 1 and not _translates(error, chain[1]):
        return origin_of(chain[1])

    text, last = str(error), _innermost(error)
    if _IN_PLACE.search(text):
        return Origin.IN_PLACE
    if last is None or _WRONG_RESULT.search(text):
        return Origin.ACCIDENT
    raised_in_python = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    if raised_in_python and not _module_of(last).startswith("einops"):  # einops raises a mismatch from Python
        return Origin.CHECK
    if _MISMATCH.search(text):
        return Origin.MISMATCH
    if isinstance(error, NotImplementedError):
        return Origin.CHECK
    if type(error) is RuntimeError:
        return Origin.CHECK if _DECLINES.search(text) or _DEMANDS.search(text) else Origin.NATIVE
    if _FOREIGN_REFUSALS.search(f"{type(error).__name__} {text}") and type(error).__module__ != "builtins":
        return Origin.CHECK
    checked = type(error) in (TypeError, ValueError) and _DECLINES.search(text) and "operand type" not in text
    return Origin.CHECK if checked else Origin.ACCIDENT


def says_unsupported(error: BaseException) -> bool:
    """Returns whether the exception says in so many words that something is not supported."""
    return isinstance(error, NotImplementedError) or bool(_DECLINES.search(str(error)))


def is_from_triton(error: BaseException) -> bool:
    """Returns whether Triton turned a kernel down, as opposed to crashing on it."""
    return type(error).__module__.startswith("triton") and type(error).__name__ != "PTXASError"


def is_beyond_the_interpreter(error: BaseException) -> bool:
    """Returns whether a kernel uses what only Triton's compiler has, such as inline assembly."""
    cause = _chain(error)[-1]
    if isinstance(cause, AttributeError):  # an instruction that it lacks
        return type(cause.obj).__name__ == "InterpreterBuilder"
    last = _innermost(cause)
    return isinstance(cause, NotImplementedError) and last is not None and _module_of(last) in _INTERPRETERS


def comes_from_torch_cuda(error: BaseException) -> bool:
    """Returns whether the line that raised uses `torch.cuda`, as one does that reads the GPU's random generator."""
    frames = traceback.extract_tb(error.__traceback__)
    return bool(frames) and "torch.cuda." in (frames[-1].line or "")


def asserts_statically(error: BaseException) -> bool:
    """Returns whether a `tl.static_assert` failed."""
    return any(map(_is_static_assert, _chain(error)))


def _chain(error: BaseException) -> list[BaseException]:
    """Returns the exception and those that were being handled when it was raised, outermost first."""
    chain = [error]
    while (inner := chain[-1].__cause__ or chain[-1].__context__) is not None and inner not in chain:
        if inner.__traceback__ and _module_of(inner.__traceback__).startswith("attncheck.checks"):
            break  # the harness was handling this one when it called the backend
        chain.append(inner)
    return chain


def _translates(outer: BaseException, inner: BaseException) -> bool:
    """Returns whether a handler turned an expected failure, such as a lookup in a table of configs, into a refusal."""
    own_words = str(outer).replace(str(inner), "") if str(inner) else str(outer)
    if isinstance(inner, NameError):
        return False
    expected = isinstance(inner, KeyError) and not isinstance(outer, RuntimeError)
    return expected or isinstance(outer, NotImplementedError) or bool(_DECLINES.search(own_words))


def _is_from_compiler(error: BaseException) -> bool:
    last = _innermost(error)
    modules = (type(error).__module__, _module_of(last) if last else "")
    named = type(error).__name__ in _COMPILER_FAILURES or "PassManager::run failed" in str(error)
    return named or any(module.startswith(_COMPILERS) for module in modules)


def _is_static_assert(error: BaseException) -> bool:
    """Under the interpreter, `tl.static_assert` is a plain assert."""
    if type(error).__name__ == "CompileTimeAssertionFailure":
        return True
    last = _innermost(error)
    return isinstance(error, AssertionError) and last is not None and "static_assert" in last.tb_frame.f_code.co_name


def _innermost(error: BaseException) -> TracebackType | None:
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    return last


def _module_of(entry: TracebackType) -> str:
    return entry.tb_frame.f_globals.get("__name__", "")
