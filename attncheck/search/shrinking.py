"""Finds the smallest, plainest case that still fails in the same way."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from attncheck.cases import Case
from attncheck.cases.axes import AXES
from attncheck.cases.checks import CHECKS
from attncheck.errors import UsageError
from attncheck.results.model import Result
from attncheck.search.engine import Experiment, Observation, OutOfTime, Search

# The steps that save most time come first, since they make all later ones cheaper.
_ORDER = sorted(AXES, key=lambda name: (name not in ("batch", "heads"), AXES[name].is_size))
_SHRUNK = ("fail", "error")  # each step on a crash or a hang would cost a worker


@dataclass(frozen=True)
class Investigation:
    """What a closer look at one failure found."""

    result: Result  # with its diagnosis and smallest case
    script: str = ""  # source text


def investigate(search: Search, result: Result, seconds: float) -> Investigation:
    """Explains a failure, shrinks it for up to `seconds` and writes its script. A crash is not run again."""
    smallest = case = Case.parse(result.case)
    if result.status in _SHRUNK:
        (again,) = search.observe([Experiment(case, result.check, "status" if result.pictures else "diagnosis")])
        if again.result.status != result.status:
            return Investigation(result)
        if not result.pictures:
            found = again.result
            result = replace(
                result, location=found.location, cause=found.cause, diagnosis=found.diagnosis, pictures=found.pictures
            )
        if seconds > 0:
            with search.at_most(seconds):
                smallest = shrink(search, result)
            result = replace(result, smallest=smallest.id)
    if result.status in ("fail", "crash") and result.cause in ("", "never_written", "uninitialised_memory"):
        with suppress(OutOfTime):
            (seen,) = search.observe([Experiment(smallest, result.check, accesses_after=result.status)])
            result = replace(result, location="; ".join(filter(None, (seen.result.location, result.location))))
    return Investigation(result, search.script(replace(result, case=smallest.id)))


def shrink(search: Search, failure: Result) -> Case:
    """Drops options and lowers sizes until no single step keeps the failure and its cause, or the time is up."""
    shrinker = _Shrinker(search, failure)
    with suppress(OutOfTime):
        shrinker.run()
    return shrinker.best


def _symptom(result: Result) -> tuple[str, frozenset[str]]:
    """Returns the status, with the tensors that fail or the type of the exception."""
    if result.status == "error":
        return result.status, frozenset([result.code])
    return result.status, frozenset(name for name, measured in result.measurements.items() if not measured.ok)


class _Shrinker:
    def __init__(self, search: Search, failure: Result) -> None:
        self._search, self._failure = search, failure
        self.best = Case.parse(failure.case)
        self._taken = {self.best}
        self._causes: frozenset[str] = frozenset()  # all that fit the best case

    def run(self) -> None:
        if self._failure.cause:
            self._causes = self._search.observe([self._experiment(self.best)])[0].causes
        before = None
        while before != self.best:
            before = self.best
            for axis in _ORDER:
                while step := self._search.first(self._steps(axis), self._fails_alike):
                    self.best, self._causes = step.case, self._search.observe([step])[0].causes
                    self._taken.add(step.case)

    def _experiment(self, case: Case) -> Experiment:
        return Experiment(case, self._failure.check, "causes" if self._failure.cause else "status")

    def _steps(self, axis: str) -> Iterator[Experiment]:
        for changes in AXES[axis].simpler(axis, self.best):
            with suppress(UsageError):
                case = self.best.replace(**changes)
                if case not in self._taken and CHECKS[self._failure.check].applies(case):
                    yield self._experiment(case)

    def _fails_alike(self, seen: Observation) -> bool:
        """Returns whether the symptom is the same, and the cause is at least as clear as it was."""
        cause = self._failure.cause
        is_as_clear = not cause or (cause in seen.causes and seen.causes <= self._causes | {cause})
        return is_as_clear and _symptom(seen.result) == _symptom(self._failure)
