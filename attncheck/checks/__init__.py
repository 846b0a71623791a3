"""The checks: one file for each property. `run_check` is the way in."""

import importlib
import traceback
from collections.abc import Callable

from attncheck.backends.refusal import of_the_kernel
from attncheck.cases.checks import CHECKS
from attncheck.checks.trial import BackendError, Outcome, Trial
from attncheck.errors import CannotJudge, Unsupported, is_out_of_memory
from attncheck.inputs.storage import Malformed

__all__ = ["CHECKS", "Outcome", "Trial", "outcome_of", "run_check"]


def run_check(trial: Trial, name: str) -> Outcome:
    """Runs one check. Whatever the backend does becomes a status; an exception that gets out is the harness's."""
    check = CHECKS[name]
    module, _, function = check.function.partition(":")

    def run() -> Outcome:
        if reason := trial.backend.check_limits.get(name):
            raise Unsupported(reason)
        trial.require(trial.case, lse=check.needs_lse, gradients=check.needs_gradients)
        return getattr(importlib.import_module(f"{__name__}.{module}"), function)(trial)

    return outcome_of(run)


def outcome_of(check: Callable[[], Outcome]) -> Outcome:
    """Returns a check's outcome, or the one that stands for what the backend raised."""
    try:
        return check()
    except Unsupported as reason:
        return Outcome("unsupported", str(reason))
    except CannotJudge as reason:
        return Outcome("skipped", str(reason), code=reason.code)
    except Malformed as reason:
        return Outcome("fail", str(reason), code="malformed")
    except BackendError as wrapped:
        error = of_the_kernel(wrapped.error)
        # The first frames are the harness's own, or the interpreter's.
        frames = traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        return Outcome("error", str(wrapped), traceback="".join(frames)[-4000:], code=type(wrapped.error).__name__)
    except (RuntimeError, MemoryError, OSError) as error:
        if not is_out_of_memory(error):
            raise
        return Outcome("skipped", "not enough memory for the inputs and the reference", code="out_of_memory")
