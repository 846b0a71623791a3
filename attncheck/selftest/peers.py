"""Samples the peers' own suites down to a size that a run can afford."""

from collections.abc import Sequence
from dataclasses import dataclass

from attncheck.cases import Case
from attncheck.cases.config import load_suite
from attncheck.cases.rng import Rng
from attncheck.selftest.faults.fault import Fault
from attncheck.selftest.suite_pass import cost

PEERS = {"flash-attn": "flash-attn-3", "xformers": "xformers", "aiter": "aiter"}  # rule to shipped suite
_PEER_CHECKS = ("forward", "backward", "dropout")  # under dropout, `dropout` stands in for the other two
# By device: the costliest case, the cases drawn at random, and the fewest for each fault among those that can show it.
_LIMITS = {"cpu": (2**21, 16, 4), "cuda": (2**27, 128, 16)}


@dataclass
class Sample:
    cases: dict[Case, Sequence[str]]  # with their checks
    suite_cases: int
    untried: list[str]


def sample(suite: str, faults: Sequence[Fault], device_type: str, seed: int) -> Sample:
    """Draws cases by the seed, and adds more so that no fault escapes only because the draw missed its conditions."""
    largest, drawn, for_each = _LIMITS.get(device_type, _LIMITS["cpu"])
    whole = {case: [c for c in work.checks if c in _PEER_CHECKS] for case, work in load_suite(suite).cases.items()}
    whole = {case: checks for case, checks in whole.items() if checks}
    affordable = Rng(seed, suite).shuffled([case for case in whole if cost(case) <= largest])

    def shows(fault: Fault, case: Case) -> bool:
        return fault.can_show(whole[case][0], case, lse=False, backward=whole[case] != ["forward"])

    chosen, untried = affordable[:drawn], []
    for fault in faults:
        fitting = [case for case in affordable if shows(fault, case)]
        missing = for_each - sum(shows(fault, case) for case in chosen)
        chosen += [case for case in fitting if case not in chosen][: max(missing, 0)]
        if not fitting and any(shows(fault, case) for case in whole):
            untried.append(fault.name)
    return Sample({case: whole[case] for case in chosen}, len(whole), untried)
