"""Groups failures so that one fault is one group, and finds the selector that tells each from the passes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from attncheck.cases import Selector
from attncheck.results.ids import case_of, cost_of
from attncheck.results.model import FAULTS, PASSED, Result, Status
from attncheck.results.separate import Separator
from attncheck.text import count, without_numbers

# Fields on which a kernel may have an unchecked limit. A fault that needs certain values or a mode is not a limit.
_LIMITS = {"batch", "q_len", "kv_len", "heads", "kv_heads", "group", "dim", "v_dim", "layout", "do_layout"}
_NEVER_LIMITS = {"values", "deterministic", "splits"}
_MAX_LIMIT_ALTERNATIVES = 4
_SAMPLES = 8  # members of a group with which an undiagnosed result is compared


@dataclass(frozen=True)
class Limit:
    """A condition that a backend relies on for one check, and does not test."""

    correct: str  # a selector: every such case passed
    wrong: str  # the opposite: such cases failed, except for a few whose values hid the fault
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
        """Returns the result to show: the one that was shrunk, else a diagnosed one, else the cheapest."""
        return min(
            self.results, key=lambda r: (not (r.smallest or r.script), not r.cause, not r.diagnosis, cost_of(r.case))
        )

    @property
    def extent(self) -> str:
        """Says how many cases fail, and which."""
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
    """Groups the faults that are not known ones. Within a backend and check, the largest group comes first."""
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
    """Returns the ids of the failing cases and of their shrunk forms.

    A selector must hold for the shrunk cases too, which rules out many that fit the suite by chance.
    """
    return [result.case for result in faults] + [r.smallest for r in faults if r.smallest and case_of(r.smallest)]


def _groups_of(faults: list[Result], passing: list[str], separator: Separator) -> list[Group]:
    """Returns the groups of one backend and check."""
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
    """Returns the names of the wrong tensors or, if there are none, the reason without its numbers."""
    tensors = frozenset(name for name, measurement in result.measurements.items() if not measurement.ok)
    return tensors or frozenset([without_numbers(result.reason)])


def _clusters(faults: list[Result], separator: Separator, passes: int) -> list[_Cluster]:
    """Returns a cluster for each cause, and clusters of the faults that have none.

    A fault without a cause joins a cause that it resembles, or else the other faults whose symptoms overlap its own.
    """
    explained: dict[str, _Cluster] = {}
    for result in faults:
        if result.cause:
            explained.setdefault(result.cause, _Cluster(result.cause)).take([result], _symptoms(result))
    candidates = [_DiagnosedCluster(cluster, separator, passes) for cluster in explained.values()]
    unmatched: dict[frozenset[str], list[Result]] = defaultdict(list)
    for result in faults:
        if not result.cause:
            symptoms = _symptoms(result)
            match = _best_match(result, [each for each in candidates if each.cluster.symptoms & symptoms])
            (match.cluster.results if match else unmatched[symptoms]).append(result)

    unexplained: list[_Cluster] = []
    for symptoms, results in unmatched.items():
        joined = _Cluster("", set(symptoms), results)
        for other in [cluster for cluster in unexplained if not cluster.symptoms.isdisjoint(symptoms)]:
            joined.take(other.results, other.symptoms)
            unexplained.remove(other)
        unexplained.append(joined)
    return [*explained.values(), *unexplained]


class _DiagnosedCluster:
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

    def similarity(self, result: Result) -> tuple[bool, int]:
        pairs = set(result.case.split(","))
        return self.selects(result), -min(len(pairs ^ sample) for sample in self._samples)


def _best_match(result: Result, candidates: list[_DiagnosedCluster]) -> _DiagnosedCluster | None:
    if result.diagnosis:  # it was diagnosed and no cause fits, so similar symptoms are not enough
        candidates = [each for each in candidates if each.selects(result)]
    return (
        max(candidates, key=lambda each: each.similarity(result))
        if len(candidates) > 1
        else next(iter(candidates), None)
    )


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
    """Groups results whose reasons differ only in their numbers, the largest group first."""
    alike: dict[tuple[str, str, str], list[Result]] = defaultdict(list)
    for result in results:
        alike[result.backend, result.status, result.known or without_numbers(result.reason)].append(result)
    return sorted(alike.values(), key=len, reverse=True)
