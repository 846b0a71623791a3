"""The records that hold the self-test's results."""

import msgspec

REQUIRED_SHARE = 0.95  # of the faults, under the default rule


class Alarm(msgspec.Struct, frozen=True):
    """Records a check that a kernel did not pass."""

    kernel: str
    case: str
    check: str
    status: str
    reason: str


class Score(msgspec.Struct):
    """Holds the results of one rule on one suite."""

    rule: str
    suite: str
    cases: int  # that were run, for each seed
    suite_cases: int  # more than `cases` if those are a sample
    caught: dict[str, Alarm] = {}  # each fault that was caught under every seed, with the first evidence
    false_alarms: list[Alarm] = []
    judged: int = 0  # checks of correct kernels that ended in a verdict
    untried: list[str] = []  # faults that only cases too large for the sample could show


class SelftestReport(msgspec.Struct):
    device: str
    seeds: list[int]
    faults: dict[str, str]  # name to class
    correct: list[str]
    needs_gpu: list[str]  # faults that were left out because there is no GPU
    same_cases: list[Score]  # every rule on the chosen suite, the default rule first
    own_grids: list[Score]  # each peer's rule on that peer's suite
    seconds: float = 0.0

    def escapes(self, score: Score) -> list[str]:
        return [name for name in self.faults if name not in score.caught]

    def by_class(self, score: Score) -> dict[str, tuple[int, int]]:
        """Returns, for each class, the number of faults caught and the number of faults."""
        counts: dict[str, tuple[int, int]] = {}
        for name, fault_class in self.faults.items():
            caught, total = counts.get(fault_class, (0, 0))
            counts[fault_class] = caught + (name in score.caught), total + 1
        return counts

    @property
    def ok(self) -> bool:
        """Returns whether the default rule caught enough faults and raised no false alarm."""
        score = self.same_cases[0]
        return score.judged > 0 and not score.false_alarms and len(score.caught) >= REQUIRED_SHARE * len(self.faults)
