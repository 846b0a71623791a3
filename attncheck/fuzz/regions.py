"""Learns from a run's own results where its faults lie, so that later cases can go elsewhere.

Triage tests a condition by experiment, for as long as a clock allows. These conditions are only proposed, and are
tested by the few cases that are still let into them. They depend on results alone, so that a seed repeats a run.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from attncheck.cases import Case
from attncheck.cases.checks import CHECKS
from attncheck.cases.rng import Rng
from attncheck.fuzz.sizes import percent
from attncheck.results.model import FAULTS, LOSSES, Result
from attncheck.search.conditions import Condition, propose

_PASSES = 1000  # of one check, the latest, that a condition must leave out
_PROPOSALS = 3  # for one kind of fault, after one round
_GROWTH = 1.25  # in the number of unexplained faults, before the next proposals
_BELIEVED, _SETTLED = 3, 12  # faults in a region, from which few cases enter it, and from which none do
_LOSS = 3  # faults that a crash or a hang counts as, since it costs a worker
_LET_IN_PERCENT = 25
_SPECIAL_PASS = 0.3  # the weight of a pass on special values, which hide many faults


@dataclass(eq=False)
class Region:
    check: str
    status: str
    condition: Condition
    faults: int = 0
    passes: float = 0

    @property
    def evidence(self) -> int:
        return self.faults * (_LOSS if self.status in LOSSES else 1)

    @property
    def is_refuted(self) -> bool:
        return self.passes > self.faults / 3

    def spoils(self, check: str) -> bool:
        """Returns whether the fault shows in a check. A wrong output spoils every one, and wrong gradients some."""
        return self.check in ("forward", check) or (self.check == "backward" and CHECKS[check].judges_gradients)


def _weight(passed: Case) -> float:
    return 1.0 if passed.values == "normal" and passed.kv_len > 1 else _SPECIAL_PASS


class Regions:
    def __init__(self) -> None:
        self.found: list[Region] = []
        self.avoided = 0  # cases that lost a check
        self._passed: dict[str, deque[Case]] = defaultdict(partial(deque, maxlen=_PASSES))  # by check
        self._failed: dict[tuple[str, str], list[Case]] = defaultdict(list)  # by check and status
        self._left_over: dict[tuple[str, str], int] = defaultdict(int)  # unexplained after the last proposals

    def open_checks(self, rng: Rng, case: Case, checks: Sequence[str]) -> tuple[str, ...]:
        """Returns the checks of a case that are not expected to show a fault again, or that are to test a region."""
        is_let_in = percent(rng, _LET_IN_PERCENT)
        closed = [r for r in self.found if (r.evidence >= _SETTLED or not is_let_in) and r.condition.matches(case)]
        kept = tuple(check for check in checks if not any(region.spoils(check) for region in closed))
        self.avoided += len(kept) < len(checks)
        return kept

    def add(self, case: Case, results: Iterable[Result]) -> None:
        """Takes one case's results in the order of the checks. Those after a fault tell nothing new."""
        for result in results:
            own = [region for region in self.found if region.check == result.check and region.condition.matches(case)]
            if result.status == "pass":
                self._passed[result.check].append(case)
                for region in own:
                    region.passes += _weight(case)
            elif result.status in FAULTS:
                self._failed[result.check, result.status].append(case)
                for region in own:
                    region.faults += region.status == result.status
                return

    def revise(self) -> None:
        """Drops the regions in which too many cases passed, and proposes others for the faults that lie in none."""
        self.found = [region for region in self.found if not region.is_refuted]
        for kind, failed in self._failed.items():
            own = [region for region in self.found if (region.check, region.status) == kind]
            left = [case for case in failed if not any(region.condition.matches(case) for region in own)]
            if len(left) <= _GROWTH * self._left_over[kind]:
                continue
            for case in left[: -_PROPOSALS - 1 : -1]:
                if case in left and (region := self._proposed(*kind, case, left, failed)):
                    self.found.append(region)
                    left = [other for other in left if not region.condition.matches(other)]
            self._left_over[kind] = len(left)

    def _proposed(self, check: str, status: str, case: Case, left: list[Case], failed: list[Case]) -> Region | None:
        if Region(check, status, Condition(), len(left)).evidence < _BELIEVED:
            return None
        passed = {other: _weight(other) for other in self._passed[check]}
        condition = propose(list(dict.fromkeys([case, *left[-_PASSES:]])), passed)
        passes = sum(weight for other, weight in passed.items() if condition.matches(other))
        region = Region(check, status, condition, sum(map(condition.matches, failed)), passes)
        return region if region.evidence >= _BELIEVED and not region.is_refuted else None
