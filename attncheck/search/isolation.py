"""Finds the condition of one bug by experiment: it proposes one, tries to refute it, and proposes again."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from attncheck.cases import Case
from attncheck.cases.checks import CHECKS
from attncheck.cases.rng import Rng, stable_hash
from attncheck.cases.selector import Clause, Term
from attncheck.results.findings import has_odd_strides, manner
from attncheck.results.model import FAULTS, LOSSES, PASSED, Result
from attncheck.results.symptom import failed_tensors
from attncheck.search.conditions import Condition, propose
from attncheck.search.engine import Experiment, OutOfTime
from attncheck.search.fresh import Variety, around, is_count, shifted, value_of
from attncheck.search.limits import Domain

_MAX_ROUNDS = 24
_FRESH = 24  # cases inside a condition
_FRESH_SLOW = 6  # the same where experiments are slow, as when each compiles
_FRESH_LOSSES = 3  # the same for a crash, which takes seconds
_WELL_SHOWN = 8  # failures of the run inside a condition, beside which slow experiments add little
_FRESH_SCORES, _FRESH_SECONDS = (2**17, 2**15, 2**13, 2**11), 0.25
_MAX_RESULTS = 1500  # of the run, that a proposal is made from
_DRAWS = 5  # for each of those, since the backend declines some
_EDGES = 3  # fresh failures that are each moved just outside every clause
_NEIGHBOURS_SLOW = 2  # on each side of a clause, where experiments are slow
_LUCKY_SHARE = 1 / 8  # of the fresh cases inside, that may pass: some inputs hide any fault
_STRAY_SHARE = 1 / 4  # of the cases just outside, that may fail: they can meet another fault
_SPECIAL_PASS = 0.15  # the weight of a pass on special values, which hide many faults
_FARTHEST = 2**13  # that a threshold is followed
_MAX_SCORES = 2**22
_MAX_LEVELS = 16
_FAINT_SIGMAS = 15  # a failure that is barely past the limit of 6
_FADING_KEYS, _FADING_FACTOR = 64, 8  # a row is long with this many keys, and this many times the smallest case's
_FEW_KEYS = 8
_LENGTHS = [Term(field) for field in ("q_len", "kv_len", "queries", "keys")]


def is_alike(fault: Result, other: Result) -> bool:
    """Returns whether two faults could be the same one, as far as their status tells."""
    return manner(fault) == manner(other) and (fault.status != "error" or fault.code == other.code)


def _look_of(fault: Result) -> tuple[object, ...]:
    return set(failed_tensors(fault)), has_odd_strides(fault)


def _is_faint(fault: Result) -> bool:
    sigmas = [measured.sigmas for measured in fault.measurements.values() if not measured.ok]
    return bool(sigmas) and all(value is not None and value < _FAINT_SIGMAS for value in sigmas)


def _is_where_nothing_shows(condition: Condition, clause: Clause) -> bool:
    """Returns whether a clause only leaves out cases that would hide the fault if the kernel had it there too.

    Broadcast heads are all the same, special values hide many faults, and a mask over a few keys may hide none of them.
    """
    if (clause.term, clause.op, clause.values) == (Term("layout"), "!=", ("broadcast",)):
        return True
    is_usual = Condition((clause,)).matches(Case())
    if is_usual and clause.term == Term("values"):
        return True
    if is_usual and clause.term == Term("layout_of"):  # it means nothing unless the fault needs a layout
        return all(other.term != Term("layout") for other in condition.clauses)
    if is_usual and clause.term == Term("descale"):  # nor does this, unless it needs a dtype or a cache
        return all(other.term not in (Term("dtype"), Term("cache")) for other in condition.clauses)
    needs_mask = any(
        other.term == Term("mask") and not Condition((other,)).matches(Case()) for other in condition.clauses
    )
    return needs_mask and clause.term in _LENGTHS and clause.op == ">=" and clause.values[0] <= _FEW_KEYS


def _affordable(run: Mapping[Case, Result]) -> int:
    """Returns the most scores that a fresh case may have, from how long the run's own cases took."""
    for most in _FRESH_SCORES[:-1]:
        seconds = [result.seconds for case, result in run.items() if most // 4 < case.scores <= most and result.seconds]
        if not seconds or statistics.median(seconds) <= _FRESH_SECONDS:
            return most
    return _FRESH_SCORES[-1]


class Isolation:
    """`run` are the run's own results for the failure's check. `explained` holds for cases of bugs found earlier."""

    def __init__(
        self, domain: Domain, failure: Result, run: Mapping[Case, Result], explained: Callable[[Case], bool]
    ) -> None:
        judged = (case for case, result in run.items() if result.status in (*PASSED, *FAULTS))
        run = {case: run[case] for case in sorted(judged, key=lambda case: stable_hash(case.id))[:_MAX_RESULTS]}
        self._domain, self._search, self._failure, self._run = domain, domain.search, failure, run
        self._case, self._check, self._explained = Case.parse(failure.case), failure.check, explained
        taken = [case for case in run if not case.empty]
        self._donors = [case for case in taken if self._is_allowed(case)] or [self._case]
        self._variety = Variety(self._donors, self._is_allowed, Rng("fresh", failure.case, len(run)), _affordable(run))
        self._is_costly = failure.status in LOSSES
        self._refuted: set[Clause] = set()  # every case just outside them fails too

    def condition(self) -> Condition | None:
        """Returns a condition that held at its edges and on fresh cases, or None if none did in time."""
        held = self._tested()
        if held is None:
            return None
        needless = (_is_where_nothing_shows, self._is_where_it_fades)
        kept = (clause for clause in held.clauses if not any(test(held, clause) for test in needless))
        return Condition(tuple(self._as_tried(held, clause) for clause in kept))

    def _as_tried(self, condition: Condition, clause: Clause) -> Clause:
        """Narrows `layout!=contiguous` to the only layout that has failed, since layouts have little in common."""
        if (clause.term, clause.op, clause.values) != (Term("layout"), "!=", ("contiguous",)):
            return clause
        failed = {case.layout for case in self.failures() if condition.matches(case)}
        return Clause(clause.term, "==", tuple(failed)) if len(failed) == 1 else clause

    def _is_where_it_fades(self, condition: Condition, clause: Clause) -> bool:
        """Returns whether a clause only says where the fault sinks into rounding, as in long rows or coarse dtypes."""
        is_length = clause.op == "<=" and clause.term in _LENGTHS
        if not is_length and clause.term != Term("dtype"):
            return False
        rest, results = condition.without(clause), self._results()
        faint = [
            case for case in self.failures() if case in results and rest.matches(case) and _is_faint(results[case])
        ]
        return any(
            not condition.matches(c) or (is_length and value_of(clause.term, c) == clause.values[0]) for c in faint
        )

    def _tested(self) -> Condition | None:
        held: Condition | None = None
        edges_tried: set[Condition] = set()
        verdicts: dict[Condition, bool] = {}
        with suppress(OutOfTime):
            for _ in range(_MAX_ROUNDS):
                proposal = self._proposal()
                if proposal in verdicts:
                    return proposal if verdicts[proposal] else held
                if proposal in edges_tried:
                    verdicts[proposal] = self._holds(proposal)
                    held = proposal if verdicts[proposal] else held
                else:
                    edges_tried.add(proposal)
                    for clause in proposal.clauses:
                        self._try_edges(proposal, clause)
        return held

    def failures(self) -> list[Case]:
        """Returns the cases known to fail in this way, the first one first."""
        failed = (case for case, result in self._results().items() if self._is_the_fault(case, result))
        return list(dict.fromkeys([self._case, *failed]))

    def witnesses(self, condition: Condition | None) -> list[Case]:
        """Returns the failures that can confirm a cause. Without a condition, they must look the same."""
        if condition is not None:
            return list(filter(condition.matches, self.failures()))
        results, look = self._results(), _look_of(self._failure)
        return [case for case in self.failures() if case in results and _look_of(results[case]) == look]

    def _results(self) -> dict[Case, Result]:
        return {c: r for c, r in {**self._run, **self._search.observed(self._check)}.items() if self._is_allowed(c)}

    def _is_allowed(self, case: Case) -> bool:
        return CHECKS[self._check].applies(case) and not self._domain.limit_of(case) and not self._explained(case)

    def _is_the_fault(self, case: Case, result: Result) -> bool:
        cause = self._failure.cause
        has_another_cause = cause and result.cause not in ("", cause) and case.values == self._case.values
        return is_alike(self._failure, result) and not has_another_cause

    def _weight(self, case: Case) -> float:
        """Returns how surely a case that passed would have shown the fault."""
        if case.empty != self._case.empty or case.kv_len == 1 < self._case.kv_len:  # one key has all the weight
            return 0.05
        return _SPECIAL_PASS if self._case.values == "normal" != case.values else 1.0

    def _longest_telling(self) -> float:
        """Returns the keys past which a pass tells nothing, since a fault that is plain in short rows has faded."""
        if _is_faint(self._failure):
            return math.inf
        long = max(_FADING_KEYS, _FADING_FACTOR * self._case.kv_len)
        faint = (c for c, result in self._results().items() if self._is_the_fault(c, result) and _is_faint(result))
        return min((c.kv_len for c in faint if c.kv_len >= long and c.values == self._case.values), default=math.inf)

    def _proposal(self) -> Condition:
        telling = self._longest_telling()
        results = self._results().items()
        passed = {c: self._weight(c) for c, result in results if result.status in PASSED and c.kv_len <= telling}
        passed.pop(self._case, None)
        return propose(self.failures(), passed, self._refuted)

    def _fails(self, cases: Iterable[Case]) -> dict[Case, bool]:
        """Runs the cases, and returns whether each shows the fault. One that tells nothing is left out."""
        usable = [
            case for case in cases if self._is_allowed(case) and case.scores <= max(_MAX_SCORES, self._case.scores)
        ]
        cases = self._search.declared(dict.fromkeys(usable), self._check)
        results = [seen.result for seen in self._search.observe(Experiment(case, self._check) for case in cases)]
        self._domain.examine(case for case, result in zip(cases, results, strict=True) if result.status in FAULTS)
        telling = self._longest_telling()
        return {
            case: result.status != "pass"
            for case, result in zip(cases, results, strict=True)
            if (case.kv_len <= telling if result.status == "pass" else is_alike(self._failure, result))
            and self._is_allowed(case)
        }

    def _first_way(self, ways: Iterable[Case], rest: Condition) -> list[Case]:
        """Returns the first of several ways to make a change that keeps the other clauses, or nothing."""
        kept = (case for case in ways if rest.matches(case) and self._is_allowed(case))
        return self._search.declared(kept, self._check)[:1]

    def _levels(self, clause: Clause) -> list[Any]:
        found = dict.fromkeys(value_of(clause.term, case) for case in sorted(self._donors, key=lambda c: len(c.id)))
        return list(found)[:_MAX_LEVELS]

    def _neighbours(self, condition: Condition, clause: Clause, case: Case) -> list[Case]:
        rest = condition.without(clause)
        return [one for ways in around(clause, case, self._levels(clause)) for one in self._first_way(ways, rest)]

    def _try_edges(self, condition: Condition, clause: Clause) -> None:
        neighbours = self._neighbours(condition, clause, self._case)
        if self._is_costly:  # only what is expected to pass
            neighbours = [case for case in neighbours if not condition.matches(case)]
            self._search.first(
                (Experiment(case, self._check) for case in neighbours), lambda seen: seen.result.status in LOSSES
            )
        else:
            if self._search.is_slow:  # the nearest on each side
                sides = ([case for case in neighbours if condition.matches(case) == side] for side in (False, True))
                neighbours = [case for side in sides for case in side[:_NEIGHBOURS_SLOW]]
            beyond = [fails for case, fails in self._fails(neighbours).items() if not condition.matches(case)]
            if beyond and all(beyond) and (clause.term.modulus or len(beyond) > 1):
                self._refuted.add(clause)
        if clause.op in ("<=", ">=") and is_count(clause, self._case):
            self._follow(condition, clause)

    def _follow(self, condition: Condition, clause: Clause) -> None:
        """Moves a threshold outwards in doubling steps until a case passes, and then bisects."""
        term, rest, sign = clause.term, condition.without(clause), 1 if clause.op == "<=" else -1
        on_edge = (c for c in self.failures() if value_of(term, c) == clause.values[0] and condition.matches(c))
        start = min(on_edge, key=lambda case: case.scores, default=None)
        if start is None:
            return

        def fails(distance: int) -> bool | None:
            return next(iter(self._fails(self._first_way(shifted(start, term, sign * distance), rest)).values()), None)

        failing, passing, farthest = 0, 1, term.modulus if isinstance(term.modulus, int) and term.modulus else _FARTHEST
        while (verdict := fails(passing)) is not False:
            failing, passing = passing if verdict else failing, 2 * passing
            if passing >= farthest or (verdict is None and failing and sign < 0):
                break
        while passing - failing > 1 and (failing or verdict is False) and passing < farthest:
            middle = (failing + passing) // 2
            failing, passing = (middle, passing) if fails(middle) else (failing, middle)

    def _holds(self, condition: Condition) -> bool:
        """Returns whether fresh cases fail inside the condition, and pass just outside each clause."""
        is_slow = self._search.is_slow
        bases = [case for case in self.failures() if condition.matches(case) and case.values == self._case.values]
        is_well_shown = sum(case in self._run for case in bases) >= _WELL_SHOWN
        wanted = _FRESH_LOSSES if self._is_costly or (is_slow and is_well_shown) else _FRESH_SLOW if is_slow else _FRESH
        bases = sorted(bases, key=lambda case: case.scores)[:8]
        seen = self._search.observed(self._check)
        drawn = (self._variety.inside(condition, bases[i % len(bases)]) for i in range(_DRAWS * wanted))
        fresh = iter(self._search.declared((case for case in dict.fromkeys(drawn) if case not in seen), self._check))
        inside: dict[Case, bool] = {}
        at_once = self._search.width if is_slow else 8
        while len(inside) < wanted and (batch := list(islice(fresh, min(wanted - len(inside), at_once)))):
            inside |= self._fails(batch)
            if list(inside.values()).count(False) > _LUCKY_SHARE * wanted:
                return False
        failing = [case for case, fails in inside.items() if fails]
        if len(failing) < _FRESH_LOSSES - 1:
            return False
        strays: dict[Case, bool] = {}
        for number, case in enumerate(failing[:_EDGES]):
            outside = []
            for clause in condition.clauses:
                beyond = [other for other in self._neighbours(condition, clause, case) if not condition.matches(other)]
                outside += beyond[number::_EDGES][:2] or beyond[:1]
            strays |= self._fails(outside)
            if is_slow and not any(strays.values()):
                break
        return len(failing) >= (1 - _LUCKY_SHARE) * len(inside) and self._are_few(strays)

    def _are_few(self, strays: dict[Case, bool]) -> bool:
        """Returns whether few cases just outside a condition fail, leaving out those that have another cause."""
        failing = [case for case, fails in strays.items() if fails]
        if self._failure.cause and len(failing) > _STRAY_SHARE * len(strays):
            seen = self._search.observe(Experiment(case, self._check, "diagnosis") for case in failing)
            failing = [case for case, each in zip(failing, seen, strict=True) if self._is_the_fault(case, each.result)]
        return len(failing) <= _STRAY_SHARE * len(strays)
