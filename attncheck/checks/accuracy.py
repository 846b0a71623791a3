"""`forward`, `lse` and `backward`: the results are within the rule."""

import torch
from torch import Tensor

from attncheck.checks.trial import Outcome, Trial, differing
from attncheck.errors import CannotJudge
from attncheck.expected import Expected
from attncheck.inputs import Outputs
from attncheck.inputs.problem import GRADIENTS
from attncheck.precision import Precision
from attncheck.tolerance import Rule


def forward(trial: Trial) -> Outcome:
    outcome = Outcome.of(trial.judge(trial.plain), trial.plain, trial.expected)
    if outcome.status == "pass":
        require_evidence(trial.expected, trial.rule, trial.precision)
    return outcome


def lse(trial: Trial) -> Outcome:
    got = trial.run(return_lse=True)
    assert got.lse is not None
    outcome = Outcome.of(trial.judge(got, ["lse"]), got, trial.expected)
    if outcome.status == "pass" and (reason := _wrong_dead_lse(trial, got.lse)):
        outcome.status, outcome.reason = "fail", reason
    if outcome.status == "pass":
        return _output_change(trial, got, "when the LSE is asked for") or outcome
    return outcome


def backward(trial: Trial) -> Outcome:
    got = trial.trained
    names = [name for name in GRADIENTS if name in got.tensors()]
    outcome = Outcome.of(trial.judge(got, names), got, trial.expected)
    if outcome.status != "pass":
        return outcome
    if change := _output_change(trial, got, "when gradients are asked for"):
        return change
    truth = trial.expected.truth.tensors()
    if all(trial.rule.passes(n, torch.zeros_like(truth[n]), trial.expected, trial.precision) for n in names) and any(
        truth[name].any() for name in names
    ):
        raise CannotJudge("proves nothing: all-zero gradients would pass too")
    return outcome


def _output_change(trial: Trial, got: Outputs, context: str) -> Outcome | None:
    """A failure if the output is wrong here and right in an inference call; libraries have a path for each."""
    if "plain" in vars(trial) and not differing(got, trial.plain):
        return None
    verdict = trial.judge(got, ["out"])
    if verdict.ok or not trial.judge(trial.plain).ok:
        return None
    return Outcome.of(verdict, got, trial.expected, context)


def _wrong_dead_lse(trial: Trial, got: Tensor) -> str:
    allowed, problem = trial.backend.dead_lse, trial.problem
    if not allowed or problem.sinks is not None or problem.ignore_rows is not None:
        return ""
    found = got[~trial.expected.live & problem.used_queries()[:, None]].float()
    wrong = found[~torch.isin(found, found.new_tensor(allowed))]
    if not len(wrong):
        return ""
    declared = " or ".join(f"{value:g}" for value in allowed)
    return f"lse is {wrong[0].item():g} in rows without keys, where the backend's convention is {declared}"


def require_evidence(expected: Expected, rule: Rule, precision: Precision) -> None:
    """Raises `CannotJudge` if an output that took no attention at all would pass without being the true answer."""
    problem, truth = expected.problem, expected.truth.out
    if not truth.numel() or not problem.k.numel():
        return
    used = problem.used_keys()[..., None, None]
    mean = (problem.v.double() * used).sum(1, keepdim=True) / used.sum(1, keepdim=True).clamp(min=1)
    mean = mean.repeat_interleave(problem.group, 2) * expected.live.transpose(1, 2)[..., None]
    # A decoy that is no further from the truth than the output dtype can tell is the true answer.
    resolution = torch.finfo(problem.out_dtype).eps * problem.v.abs().max()
    for name, decoy in (("an all-zero output", torch.zeros_like(truth)), ("the mean of V", mean)):
        if rule.passes("out", decoy, expected, precision):
            distance = (decoy - truth).masked_fill(~expected.judged("out"), 0).abs().max()
            if distance > resolution:
                raise CannotJudge(f"proves nothing: {name} would pass too")
