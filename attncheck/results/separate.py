"""Finds the simplest selector that tells failing cases from passing ones."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_

from attncheck.results.clauses import FIELDS, Criterion, FieldTable
from attncheck.results.ids import case_of

MAX_CLAUSES = 3
MAX_ALTERNATIVES = 3
_MAX_CANDIDATES = 32  # clauses whose every triple is tried
_BEAM = 6  # first clauses from which an alternative is grown
_MIN_SUPPORT = 2  # failures for each clause of an alternative; with fewer it fits by chance
_MIN_NARROWING = 0.75  # each clause of an inexact selector must leave at most this share of the passes
_LUCKY_PASSES = 0.35  # passes for each failure that are put down to values which hide the fault

_Conjunction = tuple[Criterion, ...]


@dataclass(frozen=True)
class Separation:
    """A selector that holds for every failure. It is exact if it holds for none of the passes."""

    alternatives: tuple[_Conjunction, ...] = ()
    passing: int = 0  # passes for which it also holds

    def nearly_exact(self, failures: int) -> bool:
        return bool(self.alternatives) and self.passing <= _LUCKY_PASSES * failures

    @property
    def fields(self) -> set[str]:
        return {clause.field for clauses in self.alternatives for clause in clauses}

    @cached_property
    def text(self) -> str:
        return ";".join(",".join(clause.text() for clause in clauses) for clauses in self.alternatives)


class Separator:
    """Separates sets of cases drawn from `ids`."""

    def __init__(self, ids: Iterable[str]) -> None:
        self._ids = dict.fromkeys(ids)

    @cached_property
    def _table(self) -> FieldTable:
        return FieldTable({case_id: case for case_id in self._ids if (case := case_of(case_id))})

    def set_of(self, ids: Iterable[str]) -> int:
        return self._table.set_of(ids)

    def validated(self, failing: Sequence[str], passing: Sequence[str]) -> Separation:
        """Returns a selector that was fitted to half of the failures and holds for the other half too, or none."""
        failures, passes = self.set_of(failing), self.set_of(passing)
        for fitted in (failing[::2], failing[1::2]):
            found = self.separate(fitted, passes) if len(fitted) >= _MIN_SUPPORT else Separation()
            held = reduce(or_, (_within(clauses, failures) for clauses in found.alternatives), 0)
            if held == failures and found.nearly_exact(len(failing)):
                return found
        return Separation()

    def separate(self, failing: Collection[str], passes: int) -> Separation:
        """Returns the simplest selector found that holds for `failing` and not for `passes`, a set from `set_of`."""
        table = self._table
        if not (passes and failing and all(case_id in table for case_id in failing)):
            return Separation(passing=passes.bit_count())
        failures = table.set_of(failing)
        clauses = sorted(table.general + table.around(failing), key=lambda clause: clause.cost)
        # Some cases hide a fault by luck. To list those one by one would fit the suite and say nothing of the kernel.
        clauses = [c for c in clauses if not c.is_exception or 2 * (passes & ~c.cases).bit_count() > passes.bit_count()]
        necessary = _useful([clause for clause in clauses if clause.cases & failures == failures], passes)
        best = [_narrowest(necessary, passes, size) for size in range(MAX_CLAUSES + 1)]
        if exact := [conjunction for conjunction in best if not _within(conjunction, passes)]:
            return Separation((_in_id_order(exact[0]),))
        alternatives = _cover(clauses, failures, passes)
        simple = Separation((best[1],), _within(best[1], passes).bit_count())
        if best[1] and simple.nearly_exact(len(failing)) and not 0 < sum(map(len, alternatives)) <= MAX_CLAUSES:
            return simple
        if alternatives:
            return Separation(tuple(map(_in_id_order, alternatives)))
        chosen: _Conjunction = ()
        for longer in best[1:]:
            if _within(longer, passes).bit_count() > _MIN_NARROWING * _within(chosen, passes).bit_count():
                break
            chosen = longer
        return Separation((_in_id_order(chosen),) if chosen else (), _within(chosen, passes).bit_count())


def _within(clauses: _Conjunction, cases: int) -> int:
    for clause in clauses:
        cases &= clause.cases
    return cases


def _in_id_order(clauses: _Conjunction) -> _Conjunction:
    return tuple(sorted(clauses, key=lambda clause: FIELDS.index(clause.field)))


def _useful(clauses: list[Criterion], passes: int) -> list[Criterion]:
    """Leaves out each clause that excludes no more passes than a cheaper one does."""
    kept: list[Criterion] = []
    for clause in clauses:
        left = clause.cases & passes
        if left != passes and not any(other.cases & passes | left == left for other in kept):
            kept.append(clause)
    return sorted(kept, key=lambda clause: (clause.cases & passes).bit_count())[:_MAX_CANDIDATES]


def _narrowest(clauses: list[Criterion], passes: int, size: int) -> _Conjunction:
    def rank(conjunction: _Conjunction) -> tuple[int, int]:
        return _within(conjunction, passes).bit_count(), sum(clause.cost for clause in conjunction)

    return min(itertools.combinations(clauses, size), key=rank, default=())


def _cover(clauses: list[Criterion], failures: int, passes: int) -> list[_Conjunction]:
    """Returns a few conjunctions that hold for no pass and together cover every failure, or none if it fails."""
    alternatives: list[_Conjunction] = []
    left = failures
    while left and len(alternatives) < MAX_ALTERNATIVES:
        grown = (_grow(first, clauses, left, passes) for first in _by_gain(clauses, left, passes)[:_BEAM])
        sound = [each for each in grown if each and _within(each, failures).bit_count() >= _MIN_SUPPORT * len(each)]
        if not sound:
            return []
        best = min(sound, key=lambda each: (-_within(each, left).bit_count(), sum(clause.cost for clause in each)))
        alternatives.append(best)
        left &= ~_within(best, left)
    return [] if left else alternatives


def _grow(first: Criterion, clauses: list[Criterion], failures: int, passes: int) -> _Conjunction:
    grown: _Conjunction = (first,)
    while _within(grown, passes):
        ranked = _by_gain(clauses, _within(grown, failures), _within(grown, passes))
        if len(grown) == MAX_CLAUSES or not ranked:
            return ()
        grown += (ranked[0],)
    return grown


def _by_gain(clauses: list[Criterion], failures: int, passes: int) -> list[Criterion]:
    """Returns the clauses that raise the share of failures, by Quinlan's FOIL gain. The cheaper wins a tie."""
    before = failures.bit_count() / (failures | passes).bit_count()
    gains: dict[tuple[int, int], tuple[float, Criterion]] = {}
    for clause in clauses:
        if hit := clause.cases & failures:
            passing = clause.cases & passes
            hits = hit.bit_count()
            gain = hits * math.log(hits / (hits + passing.bit_count()) / before)
            if gain > 0:
                gains.setdefault((hit, passing), (gain, clause))
    return [clause for _, clause in sorted(gains.values(), key=lambda pair: -pair[0])]
