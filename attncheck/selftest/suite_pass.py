"""Runs every kernel on every case of one suite. Cases are the outer loop, so that one reference serves all kernels."""

from collections.abc import Mapping, Sequence

import torch

from attncheck.backends.base import Backend
from attncheck.cases import Case
from attncheck.cases.checks import CHECKS, DEFAULT_CHECKS
from attncheck.cases.rng import Rng
from attncheck.checks import Outcome
from attncheck.checks.trial import CaseReference
from attncheck.selftest.catalogue import CORRECT
from attncheck.selftest.faults.fault import Fault
from attncheck.selftest.multi_rule import RecordedTrial, VerdictCache, run_under
from attncheck.selftest.scores import Alarm

ALARMS = ("fail", "error")
# The checks that make one call. The others make up to a thousand, or build references of their own.
SINGLE_CALL = DEFAULT_CHECKS
_COSTLY = 2**20  # past this `cost`, judging one kernel's gradients takes a CPU tenths of a second


def cost(case: Case) -> int:
    return case.scores + case.elements


def _accepted(outcome: Outcome) -> bool:
    """Returns whether the rule accepted the result, even on a case where it would accept a trivial result too."""
    return outcome.status == "pass" or outcome.code == "proves_nothing"


class _CaseTrials:
    """Holds one case's reference and each kernel's trial on it."""

    def __init__(self, case: Case, checks: Sequence[str], device: torch.device) -> None:
        self.case, self.shared, self.cache = case, CaseReference(case, device), VerdictCache()
        self.gradients_wanted = any(CHECKS[check].judges_gradients for check in checks)
        self.trials: dict[str, RecordedTrial] = {}

    def run(self, name: str, backend: Backend, check: str, rules: Sequence[str]) -> dict[str, Outcome]:
        if name not in self.trials:
            trial = RecordedTrial(backend, self.case, shared=self.shared, gradients_wanted=self.gradients_wanted)
            self.trials[name] = trial
        return run_under(rules, self.trials[name], check, self.cache)

    def alarm(self, name: str, check: str, outcome: Outcome) -> Alarm:
        return Alarm(name, self.case.id, check, outcome.status, outcome.reason)


class SuitePass:
    """Counts the catches and false alarms of each rule in one pass over a suite."""

    def __init__(
        self, rules: Sequence[str], faults: Sequence[Fault], correct: Sequence[str], device: torch.device
    ) -> None:
        self.rules, self.faults, self.correct, self.device = rules, faults, correct, device
        self.caught: dict[str, dict[str, Alarm]] = {rule: {} for rule in rules}
        self.false_alarms: dict[str, list[Alarm]] = {rule: [] for rule in rules}
        self.judged = dict.fromkeys(rules, 0)
        # One backend serves the whole pass, so that its state carries over as a library's does in a test process.
        self._backends = {name: make() for name, make in CORRECT.items()} | {f.name: f.backend() for f in faults}
        for backend in self._backends.values():
            backend.device = device

    def run_case(self, case: Case, checks: Sequence[str], turns: int) -> None:
        """Runs the faults and their bases.

        `turns` more correct kernels run the single-call checks, and one the others.
        """
        trials = _CaseTrials(case, checks, self.device)
        in_turn = Rng(case.id).shuffled(self.correct)
        turns = turns if cost(case) <= _COSTLY else min(turns, 1)
        for check in checks:
            done: dict[str, Mapping[str, Outcome]] = {}
            for fault in self.faults:
                if rules := [rule for rule in self.rules if fault.name not in self.caught[rule]]:
                    self._try_fault(trials, fault, check, rules, done)
            for name in in_turn[: turns if check in SINGLE_CALL else 1]:
                self._correct(trials, name, check, done)

    def _correct(
        self, trials: _CaseTrials, name: str, check: str, done: dict[str, Mapping[str, Outcome]]
    ) -> Mapping[str, Outcome]:
        if name not in done:
            done[name] = trials.run(name, self._backends[name], check, self.rules)
            for rule, outcome in done[name].items():
                self.judged[rule] += _accepted(outcome) or outcome.status in ALARMS
                if outcome.status in ALARMS:
                    self.false_alarms[rule].append(trials.alarm(name, check, outcome))
        return done[name]

    def _try_fault(
        self,
        trials: _CaseTrials,
        fault: Fault,
        check: str,
        rules: Sequence[str],
        done: dict[str, Mapping[str, Outcome]],
    ) -> None:
        if check in SINGLE_CALL:
            if not fault.can_show(check, trials.case, lse=check == "lse", backward=check == "backward"):
                return
        elif fault.needs in CHECKS and fault.needs not in (check, *SINGLE_CALL):
            return
        base = self._correct(trials, fault.base, check, done)
        rules = [rule for rule in rules if _accepted(base[rule])]
        # Other checks derive further cases from this one, and the base's calls tell which.
        calls = trials.trials[fault.base].calls
        if not any(fault.can_show(check, case, lse=lse, backward=backward) for case, lse, backward in calls):
            return
        for rule, outcome in trials.run(fault.name, self._backends[fault.name], check, rules).items():
            if outcome.status in ALARMS:
                self.caught[rule][fault.name] = trials.alarm(fault.name, check, outcome)
