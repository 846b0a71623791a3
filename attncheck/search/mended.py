"""Tells whether a limit that a contract lists is still there."""

from collections.abc import Collection, Iterable

from attncheck.cases import Case, Selector
from attncheck.cases.fair import FAIR_CLASSES
from attncheck.results.model import FAULTS
from attncheck.search.engine import Experiment
from attncheck.search.limits import Domain

_SAMPLES = 16  # of the fair classes, for each alternative of a selector
_OWN_CASES = 6  # of the run
_MAX_SCORES = 2**22


def is_mended(domain: Domain, limit: str, others: Collection[str], cases: Iterable[Case]) -> bool:
    """Returns whether cases inside a limit, and outside the other ones, pass. It stops at the first that does not."""
    samples = [case for fair in FAIR_CLASSES for base in domain.anchors.values() for case in domain.samples(fair, base)]
    own = sorted(
        (c for c in cases if c.scores <= _MAX_SCORES and not c.dropout), key=lambda c: (c.values != "normal", -c.scores)
    )
    elsewhere = [Selector.cached(text) for text in others]
    tried: list[Experiment] = []
    for alternative in Selector.cached(limit).alternatives:
        for candidates, most in ((samples, _SAMPLES), (own, _OWN_CASES)):
            inside = (
                c for c in candidates if alternative.matches(c) and not any(each.matches(c) for each in elsewhere)
            )
            tried += [Experiment(case, ignores_contract=True) for case in list(dict.fromkeys(inside))[:most]]
    passes = 0
    for experiment in tried:  # one at a time, since each may cost a worker
        status = domain.search.observe([experiment])[0].result.status
        if status in FAULTS:
            return False
        passes += status == "pass"
    return passes > 0
