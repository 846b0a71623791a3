"""Failures grouped so that one fault is one group, each with the selector that tells it from the passes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from attncheck.cases import Selector
from attncheck.results.ids import case_of, cost_of
from attncheck.results.model import FAULTS, PASSED, Result, Status
from attncheck.results.separate import Separator
from attncheck.text import count, without_numbers

# What a kernel's author may have taken for granted. A fault that needs certain values or a mode is not a limit.
_LIMITS = {"batch", "q_len", "kv_len", "heads", "kv_heads", "group", "dim", "v_dim", "layout", "do_layout"}
_NEVER_LIMITS = {"values", "deterministic", "splits"}
_MAX_LIMIT_ALTERNATIVES = 4
_SAMPLES = 8  # members of a group with which a stray result is compared


@dataclass(frozen=True)
class Limit:
    """A condition that a backend relies on for one check, and does not test."""

    correct: str  # a selector: every such case passed
    wrong: str  # the opposite: such cases failed, but for a lucky few
    silent: bool  # none of them raised or crashed


@dataclass
class Group:
    backend: str
    check: str
    status: Status
    results: list[Result]
    selector: str = ""  # holds for all of `results`; empty if nothing tells them from the passes
    passing: int = 0  # the backend's passes on this check for which the selector also holds
    limit: Limit | None = None  # on the first group of a backend and check; it accounts for all of them

    @property
    def exact(self) -> bool:
        return bool(self.selector) and not self.passing

    @cached_property
    def first(self) -> Result:
        """The result to show: the one that was shrunk, else a diagnosed one, else the cheapest."""
        return min(
            self.results, key=lambda r: (not (r.smallest or r.script), not r.cause, not r.diagnosis, cost_of(r.case))
        )

    @property
    def extent(self) -> str:
        """How many cases fail, and which."""
        cases = count(len(self.results), "case")
        if not self.selector:
            others = (
                f"; no selector tells {'it' if len(self.results) == 1 else 'them'} from the {self.passing:,} passing"
            )
            return cases + (others if self.passing else "; no case passes this check")
        passing = f"but {count(self.passing, 'such case')} pass{'es' if self.passing == 1 else ''}"
        together = "with" if len(self.results) == 1 else "all with"
        return f"{cases}, {together} {self.selector}, {passing if self.passing else 'and no such case passes'}"


@dataclass
class _Cluster:
    cause: str
    symptoms: set[str] = field(default_factory=set)
    results: list[Result] = field(default_factory=list)

    def take(self, results: Sequence[Result], symptoms: Iterable[str]) -> None:
        self.results += results
        self.symptoms.update(symptoms)


def failure_groups(results: Iterable[Result]) -> list[Group]:
    """The faults that are not known ones, by backend and check, the largest group first."""
    faults: dict[tuple[str, str], list[Result]] = defaultdict(list)
    passes: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result in results:
        if result.status in FAULTS:
            faults[result.backend, result.check].append(result)
        elif result.status in PASSED:
            passes[result.backend, result.check].append(result.case)
    ids = {case for key, failed in faults.items() for case in (*passes[key], *_failing_ids(failed))}
    separator = Separator(sorted(ids))
    return [group for key, failed in faults.items() for group in _groups_of(failed, passes[key], separator)]


def _failing_ids(faults: list[Result]) -> list[str]:
    """A shrunk case fails too, so a selector must hold for it: that rules out many that fit the suite by chance."""
    return [result.case for result in faults] + [r.smallest for r in faults if r.smallest and case_of(r.smallest)]


def _groups_of(faults: list[Result], passing: list[str], separator: Separator) -> list[Group]:
    """The groups of one backend and check."""
    passes = separator.set_of(passing)
    groups = []
    for status in dict.fromkeys(result.status for result in faults):
        for cluster in _clusters([result for result in faults if result.status == status], separator, passes):
            found = separator.separate(_failing_ids(cluster.results), passes)
            members = sorted(cluster.results, key=lambda result: cost_of(result.case))
            also_passing = found.passing if found.text else len(passing)
            groups.append(Group(faults[0].backend, faults[0].check, status, members, found.text, also_passing))
    groups.sort(key=lambda group: (-len(group.results), group.status, group.results[0].case))
    groups[0].limit = _limit(faults, separator, passes)
    return groups


def _symptoms(result: Result) -> frozenset[str]:
    """The tensors that are wrong or, where none is, the kind of message."""
    tensors = frozenset(name for name, measurement in result.measurements.items() if not measurement.ok)
    return tensors or frozenset([without_numbers(result.reason)])


def _clusters(faults: list[Result], separator: Separator, passes: int) -> list[_Cluster]:
    """One for each cause. The rest join a cause that they resemble, or else each other where symptoms overlap."""
    explained: dict[str, _Cluster] = {}
    for result in faults:
        if result.cause:
            explained.setdefault(result.cause, _Cluster(result.cause)).take([result], _symptoms(result))
    homes = [_Home(cluster, separator, passes) for cluster in explained.values()]
    strays: dict[frozenset[str], list[Result]] = defaultdict(list)
    for result in faults:
        if not result.cause:
            symptoms = _symptoms(result)
            home = _home_for(result, [home for home in homes if home.cluster.symptoms & symptoms])
            (home.cluster.results if home else strays[symptoms]).append(result)

    unexplained: list[_Cluster] = []
    for symptoms, results in strays.items():
        joined = _Cluster("", set(symptoms), results)
        for other in [cluster for cluster in unexplained if not cluster.symptoms.isdisjoint(symptoms)]:
            joined.take(other.results, other.symptoms)
            unexplained.remove(other)
        unexplained.append(joined)
    return [*explained.values(), *unexplained]


class _Home:
    """A cluster with a cause, as it was before any result without one joined it."""

    def __init__(self, cluster: _Cluster, separator: Separator, passes: int) -> None:
        self.cluster = cluster
        self._ids = _failing_ids(cluster.results)
        self._samples = [set(case_id.split(",")) for case_id in self._ids[:_SAMPLES]]
        self._separator, self._passes = separator, passes

    @cached_property
    def _selector(self) -> Selector | None:
        found = self._separator.separate(self._ids, self._passes)
        return Selector(found.text) if found.exact else None

    def selects(self, result: Result) -> bool:
        case = case_of(result.case)
        return bool(self._selector and case and self._selector.matches(case))

    def likeness(self, result: Result) -> tuple[bool, int]:
        pairs = set(result.case.split(","))
        return self.selects(result), -min(len(pairs ^ sample) for sample in self._samples)


def _home_for(result: Result, homes: list[_Home]) -> _Home | None:
    if result.diagnosis:  # it was examined and no cause fits, so a likeness of symptoms is not enough
        homes = [home for home in homes if home.selects(result)]
    return max(homes, key=lambda home: home.likeness(result)) if len(homes) > 1 else next(iter(homes), None)


def _limit(faults: list[Result], separator: Separator, passes: int) -> Limit | None:
    if len(faults) < 2 or all(result.status == "error" for result in faults):
        return None
    found = separator.separate(_failing_ids(faults), passes)
    if not (found.nearly_exact(len(faults)) and found.fields & _LIMITS) or found.fields & _NEVER_LIMITS:
        return None
    if found.opposite.count(";") >= _MAX_LIMIT_ALTERNATIVES:
        return None
    return Limit(found.opposite, found.text, silent=all(result.status == "fail" for result in faults))


def by_reason(results: Iterable[Result]) -> list[list[Result]]:
    """Results that give the same reason but for its numbers, the most common first."""
    alike: dict[tuple[str, str, str], list[Result]] = defaultdict(list)
    for result in results:
        alike[result.backend, result.status, result.known or without_numbers(result.reason)].append(result)
    return sorted(alike.values(), key=len, reverse=True)
