"""Mistakes in the last step, between a right softmax and the result."""

import math
from collections.abc import Iterator

import torch

from attncheck import ref
from attncheck.attention.problem import GRADIENTS
from attncheck.diagnose.evidence import Evidence, by_row
from attncheck.diagnose.hypothesis import LEAST_CHANGE, Hypothesis, divided_by
from attncheck.diagnose.mistakes.breakdowns import row_maxima

_CHANCE = 1e-6  # a dropout mask that keeps everything with a lower probability than this was not drawn
_MIN_FITTED_ROWS = 4  # in fewer, any mistake in the denominator looks like a constant factor


def lse_forms(e: Evidence) -> Iterator[Hypothesis]:
    if e.targets != ["lse"]:
        return
    p, ln2 = e.problem, math.log(2)
    top, scale = row_maxima(p).nan_to_num(neginf=0), p.softmax_scale or 1.0
    log_sum = (e.wrong["lse"].truth - top).masked_fill(~e.expected.judged("lse"), 0)
    forms = (
        ("lse_base_2", "an LSE in base 2: multiply it by ln 2 for the natural log", lambda x: x * ln2),
        ("lse_base_2", "an LSE whose maximum is in base 2 and whose log is natural", lambda x: x - top / ln2 + top),
        ("lse_base_2", "an LSE whose maximum is natural and whose log is in base 2", lambda x: (x - top) * ln2 + top),
        ("lse_without_max", "an LSE without the row's maximum: it is log(l), not m + log(l)", lambda x: x + top),
        ("lse_unscaled", "an LSE in units of unscaled scores: multiply it by the scale", lambda x: x * scale),
        ("lse_unscaled", "an LSE whose maximum is of the unscaled scores", lambda x: x - top / scale + top),
        ("lse_sum", "an LSE that is the row's maximum alone: log(l) is missing", lambda x: x + log_sum),
        ("lse_sum", "an LSE of m - log(l), not m + log(l)", lambda x: x + 2 * log_sum),
        ("lse_sum", "an LSE of m + l, not m + log(l)", lambda x: x - log_sum.exp() + log_sum),
        ("lse_negated", "the LSE with its sign flipped", lambda x: -x),
    )
    for cause, text, undo in forms:
        yield Hypothesis(cause, text, p, adjusted={"lse": undo}, only=("lse",))
    yield Hypothesis("lse_unscaled", "the LSE of the unscaled scores", p.replace(scale=1.0), only=("lse",))
    if p.sinks is not None:
        yield Hypothesis("ignored_sinks", "an LSE that leaves out the sink", p.replace(sinks=None), only=("lse",))


def dropout_rescale(e: Evidence) -> Iterator[Hypothesis]:
    p = e.problem
    if p.keep is None or not p.dropout:
        return
    kept = p.keep[ref.visibility(p)]
    all_kept = bool(kept.all())
    if all_kept or e.backward:
        yield Hypothesis(
            "ignored_dropout", "attention without dropout: it is ignored", p.replace(dropout=0.0, keep=None)
        )
    if not all_kept or (1 - p.dropout) ** len(kept) > _CHANCE:
        text = f"dropout without its rescale: what is kept must be divided by 1 - p = {1 - p.dropout:g}"
        yield Hypothesis("missing_dropout_rescale", text, p.replace(dropout=0.0))


def group_sums(e: Evidence) -> Iterator[Hypothesis]:
    p, names = e.problem, ("dk", "dv")
    if p.group == 1 or p.do is None:
        return
    member = torch.arange(p.shape[1], device=p.q.device)[:, None] % p.group
    for which, index in (("first", 0), ("last", p.group - 1)):
        text = f"the {which} query head of each group alone: dK and dV are not summed over the group"
        yield Hypothesis("group_not_summed", text, p.replace(do=p.do * (member == index)), only=names)
    text = "the mean over each group of query heads: dK and dV must be summed over the group"
    yield Hypothesis("group_not_summed", text, p, adjusted=dict.fromkeys(names, divided_by(1 / p.group)), only=names)


def fitted_factors(e: Evidence) -> Iterator[Hypothesis]:
    if e.flat:
        return
    p, factors = e.problem, {}
    for name in e.targets:
        comparison = e.wrong[name]
        weighted = comparison.truth / e.expected.bound(name, e.precision).double().square()
        factors[name] = float((weighted * comparison.value).sum() / (weighted * comparison.truth).sum())
    name = e.targets[0]
    rows = e.wrong_rows(name) if by_row(name, e.excess[name]).ndim == 4 else e.excess[name] > 1
    if rows.sum() < _MIN_FITTED_ROWS or not all(2.0**-20 < abs(factor) < 2.0**20 for factor in factors.values()):
        return
    if all(abs(factor - 1) <= LEAST_CHANGE for factor in factors.values()):
        return
    text = ", ".join(f"the true {name} times {factor:.4g}" for name, factor in factors.items())
    meanings = {"the scale is missing": 1 / (p.softmax_scale or 1), "the scale is applied twice": p.softmax_scale}
    meanings |= {"a factor ln 2 is missing": 1 / math.log(2)}
    for meaning, value in meanings.items():
        if value != 1 and all(math.isclose(factor, value, rel_tol=5e-3) for factor in factors.values()):
            text += f": {meaning}"
    cause = "gradient_factor" if name in GRADIENTS else "constant_factor"
    adjusted = {name: divided_by(factor) for name, factor in factors.items()}
    yield Hypothesis(cause, text, p, adjusted=adjusted, only=tuple(factors))


def fitted_lse_offset(e: Evidence) -> Iterator[Hypothesis]:
    if e.targets == ["lse"] and not e.flat:
        offset = float((e.wrong["lse"].value - e.wrong["lse"].truth)[e.expected.judged("lse")].median())
        text = f"the true LSE {'plus' if offset > 0 else 'minus'} {abs(offset):.4g} in every row"
        yield Hypothesis("lse_offset", text, e.problem, adjusted={"lse": lambda x: x - offset}, only=("lse",))
