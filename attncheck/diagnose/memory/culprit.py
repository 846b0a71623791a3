"""Picks, from a kernel's bad accesses, the first one that changes its results."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass

from attncheck.backends import interpreted
from attncheck.cases.checks import CHECKS
from attncheck.checks import Trial
from attncheck.checks.trial import BackendError, differing
from attncheck.diagnose.allocations import MARKER, FilledAllocations, takes_marker
from attncheck.diagnose.memory.checker import Access, Checker, TooSlow
from attncheck.errors import CannotJudge, Unsupported
from attncheck.inputs import Outputs, gather
from attncheck.inputs.layouts import FILLER
from attncheck.inputs.storage import Malformed

_MAX_TRIED = 6  # bad loads whose effect is tested, at one more run each
_WORDS = {
    "reads outside": "loads from outside {}",
    "writes outside": "stores outside {}",
    "reads unwritten": "loads elements of {} that were never written",
    "reads unused": "loads slots of {} that no sequence uses",
}


@dataclass
class _Run:
    checker: Checker
    outputs: Outputs | None = None  # as the kernel returned them; None if it did not finish
    results: Outputs | None = None  # in the problem's shapes


def _run(trial: Trial, check: str, deadline: float, poisoned: Access | None = None) -> _Run:
    gradients = CHECKS[check].judges_gradients and not trial.declined(trial.case, gradients=True)
    call = trial.store(
        gradients=gradients and trial.problem.do is not None,
        return_lse=CHECKS[check].needs_lse,
        unused=MARKER if trial.case.cache == "none" and not trial.problem.fp8 else FILLER,
    )
    run = _Run(Checker(call, deadline, poisoned))
    with suppress(TooSlow, BackendError, Unsupported, CannotJudge, Malformed):
        with run.checker.watching(), FilledAllocations(MARKER):
            run.outputs = trial.execute(call)
        run.results = gather(run.outputs, call, trial.problem)
    return run


def _line(access: Access) -> str:
    inside = access.file.startswith(os.getcwd() + os.sep)
    return f"{os.path.relpath(access.file) if inside else access.file}:{access.line}"


def _describe(access: Access, checker: Checker) -> str:
    text = f"{_line(access)} {_WORDS[access.kind].format(access.argument)} (first at {checker.bad[access]})"
    if access.kind == "reads unwritten" and (stores := checker.stores.get(checker.allocations[access])):
        text += f", which {' and '.join(map(_line, stores))} should have stored"
    return text


def _unwritten_result(run: _Run) -> str:
    if run.outputs is None or run.results is None:
        return ""
    for name, x in run.results.tensors().items():
        stores = run.checker.stores.get(getattr(run.outputs, name).untyped_storage().data_ptr())
        if stores and takes_marker(x) and (missed := int((x == MARKER).sum())):
            lines = " and ".join(map(_line, stores))
            return (
                f"{lines} should store all of {next(iter(stores)).argument}, and {missed:,} elements are never written"
            )
    return ""


def first_bad_access(trial: Trial, check: str, seconds: float, *, crashed: bool) -> str | None:
    """Returns the line and what it does, "" if none is found, or None if the backend launches no Triton kernel.

    Right kernels load values that they then discard, so a load counts only if poisoning it changes the results. After
    a crash, a load outside its tensor counts in any case.
    """
    interpreted.launches()  # mends the interpreter before it is watched
    deadline = time.monotonic() + seconds
    run = _run(trial, check, deadline)
    if not run.checker.launches:
        return None if run.results else ""
    for number, access in enumerate(run.checker.bad):
        if access.kind == "writes outside":
            return _describe(access, run.checker)
        if run.results and number < _MAX_TRIED:
            poisoned = _run(trial, check, deadline, access).results
            if poisoned and differing(poisoned, run.results):
                return _describe(access, run.checker)
    outside = [access for access in run.checker.bad if access.kind == "reads outside"]
    return _describe(outside[0], run.checker) if outside and crashed else _unwritten_result(run)
