"""Runs one check of one kernel under several rules, at about the cost of one rule."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from attncheck.budget.precision import EAGER, Precision
from attncheck.cases import Case
from attncheck.checks import Outcome, Trial, run_check
from attncheck.checks.trial import same_bits
from attncheck.expected import Expected
from attncheck.inputs import Call, Outputs
from attncheck.results.model import Measurement
from attncheck.tolerance import Rule, T, Verdict

_REMEMBERED = 4  # tensors for each name and reference


class VerdictCache:
    """Caches the verdicts on one case's tensors. Most tensors of a faulty kernel equal those of its correct base."""

    def __init__(self) -> None:
        self._seen: dict[tuple[Expected, Precision, str], list[tuple[Tensor, dict[str, bool]]]] = {}

    def passes(
        self, rules: Sequence[str], name: str, got: Tensor, expected: Expected, precision: Precision
    ) -> list[bool]:
        seen = self._seen.setdefault((expected, precision, name), [])
        known = next((verdicts for x, verdicts in seen if same_bits(x, got)), None)
        if known is None:
            known = {}
            if len(seen) < _REMEMBERED:
                seen.append((got, known))
        for rule in rules:
            if rule not in known:
                known[rule] = Rule(rule).passes(name, got, expected, precision)
        return [known[rule] for rule in rules]

    def keep_only(self, expected: Expected) -> None:
        """Frees the references that a check made for itself."""
        self._seen = {key: seen for key, seen in self._seen.items() if key[0] is expected}


@dataclass(frozen=True)
class _MultiRule(Rule):
    """Judges as the named rule does, and records which of the other rules would have judged differently."""

    others: tuple[str, ...] = ()
    cache: VerdictCache = field(default_factory=VerdictCache)
    disagreeing: set[str] = field(default_factory=set)

    def passes(self, name: str, got: Tensor, expected: Expected, precision: Precision = EAGER) -> bool:
        own, *others = self.cache.passes((self.name, *self.others), name, got, expected, precision)
        self.disagreeing.update(rule for rule, verdict in zip(self.others, others, strict=True) if verdict != own)
        return own

    def once(self, question: Callable[..., T], expected: Expected, *args: Hashable) -> T:
        """Answers without the cache, so that each run records its own disagreements between the rules."""
        return question(self, expected, *args)

    def judge(
        self, got: Outputs, expected: Expected, precision: Precision = EAGER, names: Iterable[str] | None = None
    ) -> Verdict:
        tensors = got.tensors()
        passed = {n: self.passes(n, tensors[n], expected, precision) for n in (tensors if names is None else names)}
        if all(passed.values()):  # the self-test does not use the figures of a pass
            return Verdict({name: Measurement(ok=True) for name in passed})
        self.disagreeing.update(self.others)  # each rule must run again, to give its own reason
        return super().judge(got, expected, precision, passed)


@dataclass(eq=False)
class RecordedTrial(Trial):
    """Records each call that the checks make, as (case, with LSE, with backward)."""

    calls: set[tuple[Case, bool, bool]] = field(default_factory=set)

    def execute(self, call: Call, *, backward: bool = True) -> Outputs:
        self.calls.add((call.case, call.return_lse, call.do is not None))
        return super().execute(call, backward=backward)


def run_under(rules: Sequence[str], trial: Trial, check: str, cache: VerdictCache) -> dict[str, Outcome]:
    """Returns the check's outcome under each rule. It runs again only if a tensor fails, or the rules disagree."""
    outcomes: dict[str, Outcome] = {}
    while left := [rule for rule in rules if rule not in outcomes]:
        trial.rule = multi_rule = _MultiRule(left[0], others=tuple(left[1:]), cache=cache)
        outcome = run_check(trial, check)
        outcomes |= {rule: outcome for rule in left if rule not in multi_rule.disagreeing}
    cache.keep_only(trial.expected)
    return outcomes
