"""The smallest, plainest case that still fails in the same way."""

import time
from dataclasses import dataclass, field
from typing import Any

from attncheck.cases import Case
from attncheck.cases.axes import AXES
from attncheck.cases.checks import CHECKS
from attncheck.checks import Outcome, Trial, run_check
from attncheck.diagnose.follow_up import causes, on_case
from attncheck.errors import UsageError

# The steps that save most time come first, since they make all later ones cheaper.
_ORDER = sorted(AXES, key=lambda name: (name not in ("batch", "heads"), AXES[name].is_size))


def shrink(trial: Trial, check: str, outcome: Outcome, *, seconds: float, cause: str = "") -> Case:
    """Drops options and lowers sizes until no single step keeps the failure, or the time is up."""
    if outcome.status not in ("fail", "error") or trial.tainted:
        return trial.case
    search = _Search(trial, check, _symptom(outcome), cause, time.monotonic() + seconds, trial.case)
    # The cause must stay as clear as it was, so that the smallest case tells it too.
    search.rivals = set(causes(trial, check, outcome)) if cause and seconds > 0 else set()
    while not search.out_of_time:
        before = search.best
        search.sweep()
        if search.best == before:
            break
    return search.best


def _symptom(outcome: Outcome) -> tuple[str, frozenset[str]]:
    """The status, with the tensors that fail or the type of the exception."""
    if outcome.status == "error":
        return outcome.status, frozenset([outcome.code])
    return outcome.status, frozenset(name for name, measured in outcome.measurements.items() if not measured.ok)


@dataclass
class _Search:
    trial: Trial
    check: str
    symptom: tuple[str, frozenset[str]]
    cause: str
    deadline: float
    best: Case
    rivals: set[str] = field(default_factory=set)
    tried: set[Case] = field(default_factory=set)

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline or self.trial.tainted

    def attempt(self, **changes: Any) -> bool:
        """Takes the step if the case that it leads to fails in the same way."""
        try:
            case = self.best.replace(**changes)
        except UsageError:
            return False
        if case == self.best or case in self.tried or self.out_of_time or not CHECKS[self.check].applies(case):
            return False
        self.tried.add(case)
        trial = on_case(self.trial, case)
        outcome = run_check(trial, self.check)
        self.trial.tainted |= trial.tainted
        if _symptom(outcome) != self.symptom:
            return False
        if self.cause:
            found = set(causes(trial, self.check, outcome))
            if self.cause not in found or not found <= self.rivals | {self.cause}:
                return False
            self.rivals = found
        self.best = case
        return True

    def sweep(self) -> None:
        for name in _ORDER:
            while any(self.attempt(**changes) for changes in AXES[name].simpler(name, self.best)):
                pass
