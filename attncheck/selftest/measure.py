"""Runs the self-test's catalogue on a suite, and on the peers' suites."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from attncheck.backends.devices import read_device
from attncheck.cases import Case
from attncheck.cases.checks import CHECKS
from attncheck.cases.config import load_suite
from attncheck.errors import UsageError, suggest
from attncheck.ref import true_float32
from attncheck.selftest.catalogue import CORRECT, FAULTS
from attncheck.selftest.faults.fault import Fault
from attncheck.selftest.peers import PEERS, sample
from attncheck.selftest.scores import Score, SelftestReport
from attncheck.selftest.suite_pass import SuitePass, cost

Progress = Callable[[str, int, int], None]  # the suite, cases done and cases in all
_TURNS = 4  # correct kernels drawn for each case; all of them would take most of the run's time


@dataclass
class _Plan:
    faults: list[Fault]
    correct: list[str]
    device: torch.device
    seeds: range
    progress: Progress

    def measure(self, scores: list[Score], cases: Mapping[Case, Sequence[str]], turns: int) -> list[Score]:
        """Runs one suite under every seed, and fills in the scores of its rules."""
        ordered = sorted(cases, key=cost)
        for passes, seed in enumerate(self.seeds):
            suite_pass = SuitePass([score.rule for score in scores], self.faults, self.correct, self.device)
            for done, case in enumerate(ordered, passes * len(ordered) + 1):
                suite_pass.run_case(case.replace(seed=case.seed + seed), cases[case], turns)
                self.progress(scores[0].suite, done, len(ordered) * len(self.seeds))
            for score in scores:
                caught = suite_pass.caught[score.rule]
                score.caught = {n: first for n, first in score.caught.items() if n in caught} if passes else caught
                score.false_alarms += suite_pass.false_alarms[score.rule]
                score.judged += suite_pass.judged[score.rule]
        return scores

    def on_own_grid(self, rule: str) -> Score:
        drawn = sample(PEERS[rule], self.faults, self.device.type, self.seeds[0])
        score = Score(rule, PEERS[rule], len(drawn.cases), drawn.suite_cases, untried=drawn.untried)
        return self.measure([score], drawn.cases, turns=1)[0]


def run_selftest(
    *,
    config: str | os.PathLike[str] | Mapping[str, Any] = "quick",
    device: str = "cpu",
    seed: int = 0,
    repeat: int = 1,
    only: str | Sequence[str] | None = None,
    peers: bool = True,
    progress: Progress = lambda suite, done, total: None,
) -> SelftestReport:
    """Counts faults caught and false alarms.

    The suite runs `repeat` times, with seeds from `seed` up, and a fault must be caught each time. `only` names
    kernels or classes of the catalogue. `peers` adds the peers' rules, on this suite and on their own. Faults
    that need an optional check count only if the suite has it.
    """
    if seed < 0 or repeat < 1:
        raise UsageError(f"the seed must be at least 0 and repeat at least 1, got {seed} and {repeat}")
    started, target, suite = time.monotonic(), read_device(device), load_suite(config)
    faults, correct = _chosen([only] if isinstance(only, str) else only or ())
    needs_gpu = [fault.name for fault in faults if fault.gpu and target.type != "cuda"]
    faults = [fault for fault in faults if fault.name not in needs_gpu]
    if not faults and not correct:
        raise UsageError(f"{', '.join(needs_gpu)} exists only on a GPU")
    named = {check for work in suite.cases.values() for check in work.checks}
    left_out = {name for name, check in CHECKS.items() if check.is_optional} - named
    faults = [fault for fault in faults if fault.needs not in left_out]
    if not faults and not correct:
        raise UsageError(f"only an optional check shows these faults, and {suite.name} has none; use the suite invalid")
    plan = _Plan(faults, correct, target, range(seed, seed + repeat), progress)
    cases = {case: work.checks for case, work in suite.cases.items()}
    peer_rules = list(PEERS) if peers else []

    with true_float32():
        scores = [Score(rule, suite.name, len(cases), len(cases)) for rule in ("default", *peer_rules)]
        same_cases = plan.measure(scores, cases, _TURNS)
        own_grids = [plan.on_own_grid(rule) for rule in peer_rules]
    return SelftestReport(
        device=torch.cuda.get_device_name(target) if target.type == "cuda" else target.type,
        seeds=list(plan.seeds),
        faults={fault.name: fault.fault_class for fault in faults},
        correct=[name for name in CORRECT if name in correct or any(fault.base == name for fault in faults)],
        needs_gpu=needs_gpu,
        same_cases=same_cases,
        own_grids=own_grids,
        seconds=round(time.monotonic() - started, 1),
    )


def _chosen(only: Sequence[str]) -> tuple[list[Fault], list[str]]:
    groups = {name: [name] for name in (*FAULTS, *CORRECT)}
    for fault in FAULTS.values():
        groups.setdefault(_slug(fault.fault_class), []).append(fault.name)
    for word in only:
        if _slug(word) not in groups:
            raise UsageError(f"the catalogue has no kernel or class {word!r}; {suggest(word, groups)}")
    names = {name for word in only or groups for name in groups[_slug(word)]}
    return [fault for name, fault in FAULTS.items() if name in names], [name for name in CORRECT if name in names]


def _slug(text: str) -> str:
    return "-".join(text.lower().replace("_", " ").split())
