"""Tests a hypothesis. It must come close on a few rows, then on all, then conform, and differ from the truth."""

import dataclasses
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from attncheck import ref
from attncheck.diagnose.evidence import BY_KEY, BY_QUERY, Evidence, by_row, largest_at
from attncheck.diagnose.excerpt import Prediction
from attncheck.diagnose.hypothesis import Hypothesis, slab
from attncheck.expected import Expected
from attncheck.inputs import Outputs, Problem

_SCREEN_ROWS = 4
_MAX_UNSCREENED = {"cpu": 2**21, "cuda": 2**27}  # scores up to which each hypothesis gets a whole backward
_CLOSE = 0.5  # a hypothesis gets a budget only if it leaves at most this share of the wrong elements' error
_TELLING = 2.0  # an element tells a hypothesis from the truth where they are this many σ apart
_REMAINING = 0.3  # the share of that distance by which the results may miss the hypothesis, over those elements


@dataclass
class Fit:
    cause: str
    text: str
    misfit: float  # the distance from the hypothesis, as a share of the hypothesis's distance from the truth


def fit(hypothesis: Hypothesis | Prediction, e: Evidence) -> Fit | None:
    if isinstance(hypothesis, Prediction):
        assert e.excerpt is not None
        misfit = e.excerpt.misfit(hypothesis.results)
        return None if misfit is None else on_excerpt(hypothesis.cause, hypothesis.text, e, misfit)
    if hypothesis.only and not set(e.targets) <= set(hypothesis.only):
        return None
    # Rows that are unrelated under the right options need not be so under others.
    changes = {"independent_rows": False, "do": hypothesis.problem.do if e.backward else None}
    if hypothesis.problem is not e.problem:
        hypothesis = dataclasses.replace(hypothesis, problem=hypothesis.problem.replace(**changes))
    if _screened(hypothesis, e) and (misfit := _confirmed(hypothesis, e)) is not None:
        return Fit(hypothesis.cause, _scope(hypothesis, e) + hypothesis.text, misfit)
    if (
        e.backward
        and hypothesis.plain
        and hypothesis.problem.shape == e.problem.shape
        and _screened(hypothesis, e, saved=True)
    ):
        stale = _from_saved(hypothesis, e.expected.truth)
        if (misfit := _confirmed(stale, e)) is not None:
            return Fit(hypothesis.cause, f"the forward is right; {_matches(e)} {hypothesis.text}", misfit)
    return None


def on_excerpt(cause: str, text: str, e: Evidence, misfit: float = 0.0) -> Fit:
    """Returns the fit of a cause that was tested on one head."""
    assert e.excerpt is not None
    return Fit(cause, f"{_matches(e) if e.backward else 'matches'} {text}{e.excerpt.place}", misfit)


def _matches(e: Evidence) -> str:
    return f"{', '.join(e.targets)} {'matches' if len(e.targets) == 1 else 'match'}"


def _scope(hypothesis: Hypothesis, e: Evidence) -> str:
    if not e.backward:
        return "matches "
    forward = Expected(hypothesis.problem.replace(do=None))
    everywhere = hypothesis.only or e.rule.passes("out", hypothesis.undo("out", e.got.out), forward, e.precision)
    return f"{_matches(e)} " if everywhere else f"the forward is right; {_matches(e)} "


def _from_saved(hypothesis: Hypothesis, saved: Outputs) -> Hypothesis:
    """Returns the hypothesis that only the backward makes the mistake, with the output and LSE of a right forward.

    Its P is r times the hypothesis's own, with r = exp(L - saved L), which equals a dO that is r times as large.
    Its Δ comes from the saved output, which adds P · r · dO · (O - saved O) to dS.
    """
    problem = hypothesis.problem
    own = ref.truth(problem.replace(do=None))
    assert problem.do is not None and own.lse is not None and saved.lse is not None
    do = problem.do * by_row("lse", (own.lse - saved.lse).exp().nan_to_num(0, posinf=0))
    shift = (do * (own.out - saved.out)).sum(-1, keepdim=True).transpose(1, 2)  # (B, H, Sq, 1)
    q, k, v, _ = ref.operands(problem, torch.float64)
    dq, dk = torch.zeros_like(q), torch.zeros_like(k)
    dbias = q.new_zeros((1, 1, 1, 1) if problem.bias is None else problem.bias.shape)
    for block in ref.blocks(problem):
        exact = ref.exact_forward(block, q, k, v)
        ds = exact.p * shift[block.at_rows]
        ref.add_reduced(block, dbias, ds)
        ds = ds * problem.softmax_scale * exact.slope(block)
        dq[block.at_rows] = ref.per_kv_head(ds, k[block.at_keys])
        dk[block.at_keys] += (ds.mT @ q[block.at_rows]).unflatten(1, (-1, problem.group)).sum(2)
    added = {"dq": dq.transpose(1, 2), "dk": dk.transpose(1, 2), "dbias": dbias}
    adjusted = {name: (-x).add for name, x in added.items()}
    return dataclasses.replace(hypothesis, problem=problem.replace(do=do), adjusted=adjusted)


def _is_close(got: Tensor, predicted: Tensor, truth: Tensor, wrong: Tensor) -> bool:
    remaining, error = (x.where(wrong, 0).norm() for x in (got - predicted, (got - truth).nan_to_num(math.inf)))
    return bool(remaining.isfinite() & (remaining <= _CLOSE * error))


def _screened(hypothesis: Hypothesis, e: Evidence, *, saved: bool = False) -> bool:
    """Returns whether the worst rows of one tensor come close. This costs little and rules out most hypotheses."""
    name, problem = e.targets[0], hypothesis.problem
    if name not in BY_QUERY:
        return problem is e.problem or math.prod(problem.shape) <= _MAX_UNSCREENED.get(problem.q.device.type, 0)
    excess = by_row(name, hypothesis.move(name, e.excess[name]))
    sequence, row = largest_at(excess)[:2] if name in hypothesis.moved else e.worst[:2]
    at = slice(sequence, sequence + 1), slice(max(row + 1 - _SCREEN_ROWS, 0), row + 1)
    few = dataclasses.replace(hypothesis, problem=slab(problem, sequence, at[1]))
    got, truth = (by_row(name, hypothesis.undo(name, x))[at] for x in (e.wrong[name].value, e.wrong[name].truth))
    if saved:
        whole = e.expected.truth
        assert whole.lse is not None
        few = _from_saved(few, Outputs(whole.out[at], whole.lse[at[0], :, at[1]]))
        got, truth = few.undo(name, got), few.undo(name, truth)
    predicted = ref.truth(few.problem if e.backward else few.problem.replace(do=None))
    wrong = (excess[at] > 1) & ~_excused(name, got, predicted)
    if name in hypothesis.exempt:
        wrong &= ~by_row(name, hypothesis.exempt[name])[at]
    return _is_close(got, by_row(name, predicted.tensors()[name]), truth, wrong)


def _excused(name: str, got: Tensor, predicted: Outputs) -> Tensor:
    """Returns the elements (B, S, H, D) that may be lost because the mistake leaves their row without keys."""
    assert predicted.lse is not None
    return by_row("lse", predicted.lse == -math.inf) & (~got.isfinite() | (name == "lse"))


def _confirmed(hypothesis: Hypothesis, e: Evidence) -> float | None:
    """Returns the misfit, if every target conforms under the hypothesis and the truth would not."""
    expected = e.expected if hypothesis.problem is e.problem else Expected(hypothesis.problem)
    names = [name for name in e.targets if _comparable(name, hypothesis.problem, e.problem, expected.truth)]
    pairs = {name: _aligned(name, hypothesis, e, expected.truth) for name in names}
    if not names or not all(_is_close(*pair) for pair in pairs.values()):
        return None
    if not all(e.rule.passes(name, got, expected, e.precision) for name, (got, *_) in pairs.items()):
        return None
    # The LSE and the output come from one softmax.
    if names == ["lse"] and not hypothesis.only:
        out = _aligned("out", hypothesis, e, expected.truth)[0]
        if not e.rule.passes("out", out, expected, e.precision):
            return None
    if hypothesis.exempt and hypothesis.problem is e.problem:
        return 0.0

    distance = missed = 0.0
    for name, (got, predicted, truth, wrong) in pairs.items():
        sigma = expected.bound(name, e.precision)
        if sigma[wrong].isinf().double().mean() > _CLOSE:  # under this hypothesis, rounding could do anything there
            return None
        apart = ((predicted - truth) / sigma).nan_to_num(0, posinf=0, neginf=0)
        telling = apart.abs() > _TELLING
        distance += float(apart[telling].square().sum())
        missed += float(((got - predicted) / sigma)[telling].square().sum())
    return math.sqrt(missed / distance) if distance and missed <= _REMAINING**2 * distance else None


def _comparable(name: str, supposed: Problem, asked: Problem, predicted: Outputs) -> bool:
    """Returns whether the hypothesis predicts this tensor. It may drop the bias or the sinks, and their gradients."""
    if name == "dbias" and supposed.bias is not None and asked.bias is not None:
        return name in predicted.tensors() and supposed.bias.shape == asked.bias.shape
    return name in predicted.tensors()


def _aligned(name: str, hypothesis: Hypothesis, e: Evidence, outputs: Outputs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the result, the prediction, the truth and the wrong elements, arranged as in the hypothesis's problem.

    At elements that the hypothesis does not cover, the first three all hold the prediction.
    """
    predicted = outputs.tensors()[name]
    got, truth = (hypothesis.undo(name, x.tensors()[name]) for x in (e.got, e.expected.truth))
    uncovered = ~hypothesis.move(name, e.expected.judged(name)) | hypothesis.exempt.get(name, False)
    wrong = hypothesis.move(name, e.excess[name]) > 1 if name in e.excess else torch.zeros_like(uncovered)
    if name in BY_QUERY:
        excused = _excused(name, by_row(name, got), outputs)
        uncovered = uncovered | (excused[..., 0].transpose(1, 2) if name == "lse" else excused)
    elif name in BY_KEY:
        uncovered = uncovered | ~e.problem.used_keys()[..., None, None]

    corner = tuple(slice(size) for size in got.shape)  # a hypothesis may add keys

    def completed(x: Tensor, rest: Tensor) -> Tensor:
        rest = rest.clone()
        rest[corner] = torch.where(uncovered, rest[corner], x)
        return rest

    nowhere = torch.zeros_like(predicted, dtype=torch.bool)
    return completed(got, predicted), predicted, completed(truth, predicted), completed(wrong, nowhere)
