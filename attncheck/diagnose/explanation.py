"""Diagnoses wrong tensors without calling the kernel."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch

from attncheck.budget.precision import Precision
from attncheck.diagnose import mistakes
from attncheck.diagnose.accumulator import half_accumulator
from attncheck.diagnose.evidence import Evidence
from attncheck.diagnose.fitting import Fit, fit, on_excerpt
from attncheck.diagnose.locate import locate
from attncheck.diagnose.mistakes.breakdowns import BLANK
from attncheck.diagnose.pictures import error_pictures
from attncheck.diagnose.rounding import half_cast, half_precision_dots, undeclared_class
from attncheck.expected import Expected
from attncheck.inputs import Outputs
from attncheck.results.model import Picture
from attncheck.tolerance import Rule

_MIN_FITTED = 16  # wrong elements; a free number, or one of many candidates, can fit fewer by chance
_MAX_RIVALS = 3  # more fitting mistakes than this say nothing


@dataclass
class Diagnosis:
    location: str = ""  # where the wrong elements are, and their pattern
    cause: str = ""  # short key of the one mistake that fits; "" if none does, or several
    text: str = ""  # the cause in words, or the few that fit equally; "" if none fits
    pictures: list[Picture] = field(default_factory=list)


def explain(got: Outputs, expected: Expected, rule: Rule, precision: Precision, *, hint: str = "") -> Diagnosis:
    """Returns where `got` is wrong and which known mistake fits. `hint` is a cause to try first; it wins a tie."""
    evidence = Evidence(got, expected, rule, precision)
    return conclude(evidence, fitting_mistakes(evidence, hint))


@torch.no_grad()
def fitting_mistakes(e: Evidence, hint: str = "", among: Collection[str] | None = None) -> list[Fit]:
    """Returns the best fit of each cause, from the first tier in which any fits. `among` limits the causes."""
    if not e.wrong or not math.prod(e.problem.shape):
        return []

    def fits_in(tier: Iterable[mistakes.Family], causes: Collection[str] | None) -> list[Fit]:
        hypotheses = (hypothesis for family in tier for hypothesis in family(e))
        return best_of_each(fit(h, e) for h in hypotheses if causes is None or h.cause in causes)

    plenty = sum(int((e.excess[name] > 1).sum()) for name in e.targets) >= _MIN_FITTED
    for tier in mistakes.TIERS if plenty else (mistakes.EXACT,):
        if hint and (hinted := fits_in(tier, [hint])) and not any(mistakes.breakdowns.blank(e)):
            return hinted
        if fits := fits_in(tier, among):
            return fits
    found: Fit | None
    if text := half_accumulator(e):
        found = on_excerpt("half_accumulator", text, e)
    else:
        found = half_cast(e) or half_precision_dots(e) or undeclared_class(e)
    return [found] if found and (among is None or found.cause in among) else []


def best_of_each(fits: Iterable[Fit | None]) -> list[Fit]:
    """Returns the best fit of each cause. The earlier wins a near tie, since families list the likelier first."""
    best: dict[str, Fit] = {}
    for found in fits:
        if found and (found.cause not in best or found.misfit < 0.9 * best[found.cause].misfit):
            best[found.cause] = found
    return list(best.values())


def in_words(fits: list[Fit]) -> tuple[str, str]:
    """Returns the cause and its text."""
    if all(found.cause == BLANK for found in fits) or len(fits) > _MAX_RIVALS:
        return "", ""
    if len(fits) == 1:
        return fits[0].cause, fits[0].text
    listed = "; ".join(f"({number}) {found.text}" for number, found in enumerate(fits, 1))
    return "", f"this case cannot tell these apart: {listed}"


@torch.no_grad()
def conclude(e: Evidence, fits: list[Fit], *, pictures: bool = True) -> Diagnosis:
    if not e.wrong:
        return Diagnosis()
    return Diagnosis(locate(e), *in_words(fits), error_pictures(e) if pictures else [])
