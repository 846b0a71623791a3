"""Finds the smallest, plainest case that still fails in the same way."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from attncheck.cases import Case
from attncheck.cases.axes import AXES
from attncheck.cases.checks import CHECKS
from attncheck.cases.derived import distinct_lengths
from attncheck.cases.moves import Changes
from attncheck.results.model import Result
from attncheck.search.engine import Experiment, Observation, OutOfTime, Search

# The steps that save most time come first, since they make all later ones cheaper.
_ORDER = sorted(AXES, key=lambda name: (name not in ("batch", "heads"), AXES[name].is_size))


def _steps(axis: str, case: Case) -> Iterator[Changes]:
    yield from AXES[axis].simpler(axis, case)
    if axis == "batch" and len(sequences := distinct_lengths(case)) > 1:  # the fault may lie in a shorter sequence
        yield from ({"batch": 1, "q_len": queries, "kv_len": keys} for queries, keys in sorted(sequences))


def descend(case: Case, first: Callable[[Iterable[Case]], Case | None], axes: Iterable[str] = _ORDER) -> Iterator[Case]:
    """Yields ever simpler cases. `first` chooses the next among the steps along one axis, or returns None."""
    taken, before, order = {case}, None, [axis for axis in _ORDER if axis in axes]
    while before != case:
        before = case
        for axis in order:
            while step := first(c for c in map(case.changed, _steps(axis, case)) if c and c not in taken):
                taken.add(case := step)
                yield case


def shrink(search: Search, failure: Result, allowed: Callable[[Case], bool] = lambda case: True) -> Case:
    """Drops options and lowers sizes until no single step keeps the failure and its cause, or the time is up."""
    shrinker, smallest = _Shrinker(search, failure, allowed), Case.parse(failure.case)
    with suppress(OutOfTime):
        shrinker.start_from(smallest)
        for smallest in descend(smallest, shrinker.first):  # noqa: B020
            shrinker.start_from(smallest)
    return smallest


def _symptom(result: Result) -> tuple[str, frozenset[str]]:
    """Returns the status, with the tensors that fail or the type of the exception."""
    if result.status == "error":
        return result.status, frozenset([result.code])
    return result.status, frozenset(name for name, measured in result.measurements.items() if not measured.ok)


class _Shrinker:
    def __init__(self, search: Search, failure: Result, allowed: Callable[[Case], bool]) -> None:
        self._search, self._failure, self._allowed = search, failure, allowed
        self._causes: frozenset[str] = frozenset()  # all that fit the smallest case so far

    def start_from(self, case: Case) -> None:
        if self._failure.cause:
            self._causes = self._search.observe([self._experiment(case)])[0].causes

    def first(self, cases: Iterable[Case]) -> Case | None:
        usable = (case for case in cases if CHECKS[self._failure.check].applies(case) and self._allowed(case))
        step = self._search.first(map(self._experiment, usable), self._fails_alike)
        return step.case if step else None

    def _experiment(self, case: Case) -> Experiment:
        return Experiment(case, self._failure.check, "causes" if self._failure.cause else "status")

    def _fails_alike(self, seen: Observation) -> bool:
        """Returns whether the symptom is the same, and the cause is at least as clear as it was."""
        cause = self._failure.cause
        is_as_clear = not cause or (cause in seen.causes and seen.causes <= self._causes | {cause})
        return is_as_clear and _symptom(seen.result) == _symptom(self._failure)
