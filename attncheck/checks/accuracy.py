"""`forward`, `lse` and `backward`: the results are within the rule."""

from collections.abc import Collection

import torch
from torch import Tensor

from attncheck.attention.problem import GRADIENTS
from attncheck.budget.precision import Precision
from attncheck.checks.trial import Outcome, Trial, differing
from attncheck.errors import CannotJudge
from attncheck.expected import Expected
from attncheck.inputs import Outputs
from attncheck.tolerance import Rule


def forward(trial: Trial) -> Outcome:
    outcome = Outcome.of(trial.judge(trial.inference_outputs), trial.inference_outputs, trial.expected)
    if outcome.status == "pass" and (doubt := proves_nothing(trial.expected, trial.rule, trial.precision, ["out"])):
        raise CannotJudge(doubt, "proves_nothing")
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
    got = trial.training_outputs
    names = [name for name in GRADIENTS if name in got.tensors()]
    outcome = Outcome.of(trial.judge(got, names), got, trial.expected)
    if outcome.status != "pass":
        return outcome
    if change := _output_change(trial, got, "when gradients are asked for"):
        return change
    if doubt := proves_nothing(trial.expected, trial.rule, trial.precision, names):
        raise CannotJudge(doubt, "proves_nothing")
    return outcome


def _output_change(trial: Trial, got: Outputs, context: str) -> Outcome | None:
    """A failure if the output is wrong here and right in an inference call; libraries have a path for each."""
    if "inference_outputs" in vars(trial) and not differing(got, trial.inference_outputs):
        return None
    verdict = trial.judge(got, ["out"])
    if verdict.ok or not trial.judge(trial.inference_outputs).ok:
        return None
    return Outcome.of(verdict, got, trial.expected, context)


def _wrong_dead_lse(trial: Trial, got: Tensor) -> str:
    allowed, problem = trial.backend.dead_lse, trial.problem
    if not allowed or problem.sinks is not None or problem.ignore_rows is not None:
        return ""
    found = got[~trial.expected.has_keys & problem.used_queries()[:, None]].float()
    wrong = found[~torch.isin(found, found.new_tensor(allowed))]
    if not len(wrong):
        return ""
    declared = " or ".join(f"{value:g}" for value in allowed)
    return f"lse is {wrong[0].item():g} in rows without keys, where the backend's convention is {declared}"


def proves_nothing(expected: Expected, rule: Rule, precision: Precision, names: Collection[str]) -> str:
    """Returns why a pass of these tensors would prove nothing, or "": a trivial wrong answer would pass too."""
    if "out" in names and (decoy := rule.once(_passing_decoy, expected, precision)):
        return f"proves nothing: {decoy} would pass too"
    gradients = tuple(name for name in GRADIENTS if name in names)
    zeros_pass = bool(gradients) and rule.once(_zero_gradients_pass, expected, precision, gradients)
    return "proves nothing: all-zero gradients would pass too" if zeros_pass else ""


def _zero_gradients_pass(rule: Rule, expected: Expected, precision: Precision, names: tuple[str, ...]) -> bool:
    truth = expected.truth.tensors()
    passes = all(rule.passes_zeros(name, expected, precision) for name in names)
    return passes and any(truth[name].any() for name in names)


def _passing_decoy(rule: Rule, expected: Expected, precision: Precision) -> str:
    problem, truth = expected.problem, expected.truth.out
    if not truth.numel() or not problem.k.numel():
        return ""
    if rule.passes_zeros("out", expected, precision) and _is_wrong(torch.zeros_like(truth), expected):
        return "an all-zero output"
    mean = _mean_of_v(expected)
    return "the mean of V" if rule.passes("out", mean, expected, precision) and _is_wrong(mean, expected) else ""


def _is_wrong(decoy: Tensor, expected: Expected) -> bool:
    """A decoy that is no further from the truth than the output dtype can tell is the true answer."""
    problem = expected.problem
    distance = (decoy - expected.truth.out).masked_fill(~expected.judged("out"), 0).abs().max()
    return bool(distance > torch.finfo(problem.out_dtype).eps * problem.v.abs().max())


def _mean_of_v(expected: Expected) -> Tensor:
    """Shaped like the output, with zeros in rows that see no key."""
    problem = expected.problem
    if problem.kv_lens is None:
        mean = problem.v.mean(1, keepdim=True, dtype=torch.float64)
    else:
        used = problem.used_keys()[..., None, None]
        mean = problem.v.where(used, 0).sum(1, keepdim=True, dtype=torch.float64) / used.sum(1, True).clamp(min=1)
    return mean.repeat_interleave(problem.group, 2) * expected.has_keys.transpose(1, 2)[..., None]
