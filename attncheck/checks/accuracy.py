"""`forward`, `lse` and `backward`: the results are within the rule."""

from torch import Tensor

from attncheck import ref
from attncheck.attention.problem import GRADIENTS
from attncheck.checks.trial import Outcome, Trial, differing
from attncheck.expected import Expected
from attncheck.inputs import Outputs
from attncheck.tolerance import Answer, judge


def forward(trial: Trial) -> Outcome:
    got = trial.inference_outputs
    (verdict,) = judge(trial.rule, [Answer(got, trial.expected, trial.precision)])
    return Outcome.of(verdict, got, trial.expected)


def lse(trial: Trial) -> Outcome:
    got = trial.run(return_lse=True)
    assert got.lse is not None
    expected = trial.expected
    if trial.case.sinks and not trial.backend.sink_in_lse:
        expected = Expected(trial.problem.replace(sinks=None, do=None))
    # The diagnosis reads every tensor, and an output that has the sink does not answer a problem that lacks it.
    shown = got if expected is trial.expected else got.replace(out=expected.truth.out)
    outcome = Outcome.of(trial.judge(got, ["lse"], expected), shown, expected)
    if outcome.status == "pass" and (reason := _wrong_dead_lse(trial, got.lse, expected)):
        outcome.status, outcome.reason = "fail", reason
    if outcome.status == "pass":
        return _output_change(trial, got, "when the LSE is asked for") or outcome
    return outcome


def backward(trial: Trial) -> Outcome:
    got = trial.training_outputs
    names = [name for name in GRADIENTS if name in got.tensors()]
    (verdict,) = judge(trial.rule, [Answer(got, trial.expected, trial.precision, names)])
    change = _output_change(trial, got, "when gradients are asked for") if verdict.ok else None
    return change or Outcome.of(verdict, got, trial.expected)


def _output_change(trial: Trial, got: Outputs, context: str) -> Outcome | None:
    """Returns a failure if the output is wrong here but right in an inference call, which may take another path."""
    if "inference_outputs" in vars(trial) and not differing(got, trial.inference_outputs):
        return None
    verdict = trial.judge(got, ["out"])
    if verdict.ok or not trial.judge(trial.inference_outputs).ok:
        return None
    return Outcome.of(verdict, got, trial.expected, context)


def _wrong_dead_lse(trial: Trial, got: Tensor, expected: Expected) -> str:
    allowed, problem = trial.backend.dead_lse, expected.problem
    if not allowed or problem.sinks is not None or problem.ignore_rows is not None or ref.all_see_keys(problem):
        return ""
    is_wrong = ~expected.has_keys & problem.used_queries()[:, None]
    for value in allowed:
        is_wrong &= got.float() != value
    wrong = got[is_wrong]
    if not len(wrong):
        return ""
    declared = " or ".join(f"{value:g}" for value in allowed)
    return f"lse is {wrong[0].item():g} in rows without keys, where the backend's convention is {declared}"
