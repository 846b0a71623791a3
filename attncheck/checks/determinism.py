"""`determinism`: repeats are bitwise equal, and a call leaves nothing behind that changes the next."""

from collections.abc import Iterator
from typing import Any

from attncheck.checks.trial import Outcome, Trial, differing
from attncheck.expected import Expected
from attncheck.inputs import Problem

_REPEATS = {"cuda": 6}  # races need a few tries; on a CPU, one repeat before and one after the other calls


def determinism(trial: Trial) -> Outcome:
    promise = trial.backend.deterministic_backward
    gradients = (promise == "always" or (promise == "flag" and trial.case.deterministic)) and trial.has_gradients
    first = trial.training_outputs if gradients else trial.inference_outputs

    def repeat(context: str) -> Outcome | None:
        names = differing(trial.run(gradients=gradients), first)
        return Outcome("fail", f"{', '.join(names)} changed {context}") if names else None

    for _ in range(_REPEATS.get(trial.backend.device.type, 1)):
        if failure := repeat("between two identical calls"):
            return failure
    for what, problem, axes in _other_calls(trial):
        if (got := trial.run_variant(problem, **axes)) is None:
            continue
        # A plan that is cached by shape gives stable results, and wrong ones for the call that differs otherwise.
        if problem.shape == trial.problem.shape:
            expected = trial.expected if problem is trial.problem else Expected(problem)
            if not (verdict := trial.judge(got, expected=expected)).ok:
                trial.require_right(trial.inference_outputs)
                return Outcome.of(verdict, got, expected, f"in the next call, with {what}")
        if failure := repeat(f"after a call with {what}"):
            return failure
    return _other_gradient_strides(trial) or Outcome("pass", "" if gradients else "forward only")


def _other_gradient_strides(trial: Trial) -> Outcome | None:
    """Returns a failure if the backward keeps the strides of the dO that it saw first."""
    if trial.case.do_layout != "contiguous" or not trial.has_gradients:
        return None
    got = trial.run_variant(trial.problem, {"gradients": True}, do_layout="permuted")
    outcome = (
        None
        if got is None
        else trial.agrees(got, trial.training_outputs, "in the next call, with other strides for dO")
    )
    return outcome if outcome and outcome.status != "pass" else None


def _other_calls(trial: Trial) -> Iterator[tuple[str, Problem, dict[str, Any]]]:
    problem, case = trial.problem, trial.case
    forward = problem.replace(do=None)
    scale = problem.softmax_scale * 0.5 or 0.25
    yield "another scale", forward.replace(scale=scale, independent_rows=False), {"scale": scale}
    yield "other values", forward.with_values(-problem.v), {}
    if case.layout in ("contiguous", "bshd", "bhsd"):
        current = trial.backend.layout if case.layout == "contiguous" else case.layout
        yield "other strides", problem, {"layout": "bhsd" if current == "bshd" else "bshd"}
    if case.storage == "dense" and min(case.q_len, case.kv_len) > 1 and case.index_lists == "none":
        yield "another shape", forward.part(rows=slice(case.q_len // 2), keys=slice(case.kv_len // 2)), {}
