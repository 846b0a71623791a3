"""The checks: one file for each property. `run_check` is the way in."""

import traceback
from collections.abc import Callable

from attncheck.checks import accuracy, bounds, determinism, dropout, invariance, mask, merge, refusal, runtime
from attncheck.checks.trial import BackendError, Outcome, Trial
from attncheck.errors import CannotJudge, OutOfMemory, Unsupported, is_out_of_memory
from attncheck.inputs.storage import Malformed

__all__ = ["CHECKS", "Outcome", "Trial", "run_check"]

CHECKS: dict[str, Callable[[Trial], Outcome]] = {
    "forward": accuracy.forward,
    "lse": accuracy.lse,
    "backward": accuracy.backward,
    "dropout": dropout.dropout,
    "mask": mask.mask,
    "determinism": determinism.determinism,
    "bounds": bounds.bounds,
    "invariance": invariance.invariance,
    "merge": merge.merge,
    "stream": runtime.stream,
    "graph": runtime.graph,
    "compile": runtime.compiled,
    "checkpoint": runtime.checkpoint,
    "refusal": refusal.refusal,
}


def run_check(trial: Trial, name: str) -> Outcome:
    """Whatever the backend does becomes a status. An exception that gets out is a fault of the harness."""
    try:
        if reason := trial.backend.check_limits.get(name):
            raise Unsupported(reason)
        trial.require(trial.case, lse=name in ("lse", "merge"), gradients=name in ("backward", "checkpoint"))
        return CHECKS[name](trial)
    except Unsupported as reason:
        return Outcome("unsupported", str(reason))
    except CannotJudge as reason:
        return Outcome("skipped", str(reason), out_of_memory=isinstance(reason, OutOfMemory))
    except Malformed as reason:
        return Outcome("fail", str(reason))
    except BackendError as wrapped:
        error = wrapped.error
        # The first frames are the harness's own.
        frames = traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        return Outcome("error", str(wrapped), traceback="".join(frames)[-4000:])
    except (RuntimeError, MemoryError, OSError) as error:
        if not is_out_of_memory(error):
            raise
        return Outcome("skipped", "not enough memory for the inputs and the reference", out_of_memory=True)
