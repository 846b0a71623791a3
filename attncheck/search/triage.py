"""Turns one backend's faults into findings: one for each bug, and one for each family of unchecked limits."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from attncheck.cases import Case
from attncheck.cases.axes import AXES
from attncheck.cases.checks import CHECKS, check_order
from attncheck.cases.features import features_of
from attncheck.results.findings import has_odd_strides, manner, without_cause
from attncheck.results.ids import case_of, cost_of
from attncheck.results.model import FAULTS, LOSSES, Finding, Result
from attncheck.search.bug import Bug, have_one_cause, term_text
from attncheck.search.causes import by_cause, diagnosed, with_bad_access
from attncheck.search.conditions import Condition
from attncheck.search.engine import Experiment, OutOfTime
from attncheck.search.isolation import Isolation, is_alike
from attncheck.search.limits import Domain, Limit, families, limit_findings
from attncheck.search.shrinking import descend, shrink

# Shares of the time that is left. What a step does not use stays for the later ones.
_FOR_LIMITS, _FOR_BUGS, _FOR_SHRINKING, _FOR_ISOLATING, _FOR_NAMING = 0.5, 0.8, 0.2, 0.6, 0.6
_LIMIT_SECONDS = 10.0  # for shrinking and explaining one limit
_MAX_ATTEMPTS = 2  # at explaining one result
_PLAIN_AXES = [axis for axis in AXES if axis not in ("dtype", "dim", "v_dim", "storage", "page_size", "causal")]


Explained = list[tuple[Finding, list[Result]]]


def _is_among(keys: Container[tuple[str, str]], case: Case, fault: Result) -> bool:
    return (fault.case, manner(fault)) in keys


def _is_inside(limit: Limit, case: Case, fault: Result) -> bool:
    return limit.selector.matches(case)


def _repeats(bug: Bug, case: Case, fault: Result) -> bool:
    return bug.takes_in(fault)


class Triage:
    """Stops when the search's time is up. What it has not explained by then is left to `results.findings`."""

    def __init__(self, domain: Domain, results: Sequence[Result]) -> None:
        self._domain, self._search = domain, domain.search
        self._run: dict[str, dict[Case, Result]] = defaultdict(dict)
        for result in results:
            if case := case_of(result.case):
                self._run[result.check][case] = result
        self._left = {r.key: (c, r) for own in self._run.values() for c, r in own.items() if r.status in FAULTS}
        self._bugs: list[Bug] = []
        self._in_limits: dict[str, list[Result]] = defaultdict(list)  # by family
        self._attempts: dict[tuple[str, str, str], int] = defaultdict(int)

    def run(self) -> Explained:
        """Returns each finding with the results that it explains, bugs first."""
        if not self._left:
            return []
        backend, known = next(iter(self._left))[0], len(self._domain.limits)
        with self._search.at_most(_FOR_LIMITS * self._search.seconds_left):
            passed = [case for case, result in self._run["forward"].items() if result.status == "pass"]
            self._domain.examine((case for case, _ in self._left.values()), passed)
        if len(self._domain.limits) > known:
            self._search.renew()
        with self._search.at_most(_FOR_BUGS * self._search.seconds_left):
            while self._set_aside():
                self._explain(*min(self._left.values(), key=self._priority))
        self._set_aside()
        with self._search.at_most(_FOR_NAMING * self._search.seconds_left):
            self._name_the_rest()
        self._set_aside()
        self._join_late()
        with suppress(OutOfTime):
            for bug in self._bugs:
                if bug.members:
                    bug.example = with_bad_access(self._search, bug.example)
        for family, (limit, *_) in families(self._domain.limits).items():
            if self._in_limits[family]:
                with self._search.at_most(_LIMIT_SECONDS):
                    self._describe(limit)
                self._yield_to_bugs(limit)
        limits = [(each, self._in_limits[each.family]) for each in limit_findings(backend, self._domain.limits)]
        return [(bug.finding(), bug.members) for bug in self._bugs if bug.members] + limits

    @property
    def _has_conditions(self) -> bool:
        return any(bug.conditions for bug in self._bugs)

    def _priority(self, fault: tuple[Case, Result]) -> tuple[object, ...]:
        """Orders faults from the one that is quickest and safest to explain."""
        case, result = fault
        is_familiar = any(result.cause == bug.example.cause for bug in self._bugs if result.cause)
        return (
            is_familiar,
            # A rounding shows nearly everywhere, and would blur any other fault. On special values it may be one.
            result.cause != "precision" or case.values != "normal",
            result.status in LOSSES,
            case.values != "normal",
            check_order(result.check),
            case.empty,
            has_odd_strides(result),
            len(features_of(case)),  # with several options on, a case may hold several faults
            cost_of(result.case),
        )

    def _take(self, members: list[Result], belongs: Callable[[Case, Result], bool]) -> None:
        for key in [key for key, fault in self._left.items() if belongs(*fault)]:
            members.append(self._left.pop(key)[1])

    def _set_aside(self) -> bool:
        """Gives each fault to the limit or bug that explains it. Returns whether any is left."""
        for limit in self._domain.limits:
            self._take(self._in_limits[limit.fair.family], partial(_is_inside, limit))
        for bug in self._bugs:
            self._take(bug.members, bug.explains)
            spoiled: set[tuple[str, str]] = {(own.case, own.status) for own in bug.members if own.check == "forward"}
            self._take(bug.members, partial(_is_among, spoiled))
        return bool(self._left)

    def _holders(self, case: Case, fault: Result) -> list[Bug]:
        """Returns the bugs that make a case go wrong in the way of this fault."""
        return [bug for bug in self._bugs if bug.holds(case, fault.check) and is_alike(bug.example, fault)]

    def _is_explained(self, case: Case, fault: Result) -> bool:
        return bool(self._holders(case, fault))

    def _explain(self, case: Case, fault: Result) -> None:
        """Makes a bug of one fault, or gives the fault to a finding that there is already."""
        self._attempts[fault.key] += 1
        is_quiet = fault.status in LOSSES
        again = fault if is_quiet else self._search.observe([Experiment(case, fault.check, avoided="")])[0].result
        if is_alike(fault, again) and not is_quiet and (members := self._reached_by(case, fault)) is not None:
            self._take(members, lambda _, result: result is fault)
            return
        if not is_alike(fault, again) or fault.order_dependent or fault.status == "timeout":
            self._add(Bug(without_cause(fault)), fault)
            return
        is_frugal = is_quiet or self._search.is_slow  # then the condition comes first, and guides the shrinking
        smallest = fault if is_frugal else self._shrunk(fault)
        isolation = Isolation(
            self._domain, smallest, self._run[smallest.check], lambda c: self._is_explained(c, smallest)
        )
        condition = None
        with self._search.at_most(_FOR_ISOLATING * self._search.seconds_left):
            condition = isolation.condition()
        bug = Bug(without_cause(smallest), [] if condition is None else [(smallest.check, condition)])
        with suppress(OutOfTime):
            if is_frugal and condition is not None:
                smallest = self._shrunk_inside(condition, smallest)
            elif is_frugal and not is_quiet:
                smallest = self._shrunk(fault)
            inside = isolation.witnesses(condition)
            if fault.cause == "precision":  # its condition also holds the larger errors of any other fault
                run = self._run[smallest.check]
                inside = [other for other in inside if other in run and run[other].cause == fault.cause] or inside
            bug.example = diagnosed(self._search, smallest, inside)
        if not (bug.conditions or bug.example.cause or self._search.seconds_left) and fault.status == "fail":
            raise OutOfTime  # as a bug of its own it might repeat one that is named later
        bug.example = replace(bug.example, smallest=smallest.case)
        with suppress(OutOfTime):
            if self._widens_a_limit(bug, case, fault):
                return
        self._add(bug, fault)

    def _name_the_rest(self) -> None:
        """Gives the faults that there was no time to isolate to bugs, as far as their causes tell."""
        left = [fault for _, fault in sorted(self._left.values(), key=self._priority)]
        for example, members in by_cause(self._search, left):
            new = Bug(replace(example, smallest=example.case))
            bug = self._joined(new, next((old for old in self._bugs if have_one_cause(old.example, example)), None))
            bug.members += [self._left.pop(member.key)[1] for member in members]

    def _join_late(self) -> None:
        """Joins each bug without a condition to another that it turns out to repeat. One with a cause comes last."""
        for loose in sorted((bug for bug in self._bugs if not bug.conditions), key=lambda bug: bool(bug.example.cause)):
            others = [bug for bug in self._bugs if bug is not loose]
            if (holder := next((bug for bug in others if bug.takes_in(loose.example)), None)) is None:
                continue
            # Without a cause, only their symptom has kept its faults together.
            strays = (each for each in loose.absorbed if not any(bug.takes_in(each) for bug in others))
            if holder.conditions and not loose.example.cause and (stray := next(strays, None)):
                holder.members += [each for each in loose.members if holder.takes_in(each)]
                loose.example, loose.members = stray, [each for each in loose.members if not holder.takes_in(each)]
            else:
                holder.members += loose.members
                self._bugs.remove(loose)
        for bug in (bug for bug in self._bugs if has_odd_strides(bug.example)):
            self._take(bug.members, partial(_repeats, bug))

    def _joined(self, new: Bug, old: Bug | None) -> Bug:
        """Returns the old bug with the new one in it, or else records the new one."""
        if old is None:
            self._bugs.append(new)
            return new
        old.absorb(new)
        return old

    def _reached_by(self, case: Case, fault: Result) -> list[Result] | None:
        """Returns the results of the finding that a check runs into with the calls that it derives from the case."""
        if CHECKS[fault.check].is_direct or fault.code == "in_place":
            return None
        regions = [(limit.selector.text, self._in_limits[limit.fair.family]) for limit in self._domain.limits]
        regions += [(text, bug.members) for bug in self._bugs for _, each in bug.conditions if (text := str(each))]
        for text, members in regions:
            if self._search.observe([Experiment(case, fault.check, avoided=text)])[0].result.status not in FAULTS:
                return members
        with self._search.at_most(_FOR_SHRINKING * self._search.seconds_left if self._has_conditions else 0):
            end = shrink(self._search, without_cause(fault), lambda other: not self._domain.limit_of(other))
            return next((bug.members for bug in self._bugs if bug.holds(end, fault.check)), None)
        return None

    def _shrunk(self, fault: Result) -> Result:
        """Returns the smallest case's result, outside all findings so far and on the plainest check that shows it."""

        def allowed(case: Case) -> bool:
            return not self._domain.limit_of(case) and not self._is_explained(case, fault)

        start = fault if Case.parse(fault.case).values == "normal" else without_cause(fault)
        while True:
            smallest = Case.parse(fault.case)
            with self._search.at_most(_FOR_SHRINKING * self._search.seconds_left):
                smallest = shrink(self._search, start, allowed)
            self._domain.examine([smallest])
            if allowed(smallest) or smallest.id == fault.case:  # else it has strayed into a limit that was not known
                break
        if fault.check != "forward" and CHECKS["forward"].applies(smallest):
            plain = self._search.result(smallest)
            if is_alike(fault, plain) and not self._is_explained(smallest, plain):
                return plain
        return replace(self._search.observed(fault.check).get(smallest, fault), cause=start.cause)

    def _shrunk_inside(self, condition: Condition, fault: Result) -> Result:
        """Shrinks a fault by its condition alone. If the outcome passes, it bisects the steps that led there."""

        def first(cases: Iterable[Case]) -> Case | None:
            inside = (case for case in cases if condition.matches(case) and not self._domain.limit_of(case))
            return next(iter(self._search.declared(filter(CHECKS[fault.check].applies, inside), fault.check)), None)

        steps = list(descend(Case.parse(fault.case), first, _PLAIN_AXES))

        def is_too_small(case: Case) -> bool:
            return not is_alike(fault, self._search.result(case, fault.check))

        if steps and is_too_small(steps[-1]):
            steps = steps[: 0 if fault.status in LOSSES else bisect_left(steps, True, key=is_too_small)]
        return self._search.result(steps[-1], fault.check) if steps else fault

    def _widens_a_limit(self, bug: Bug, case: Case, fault: Result) -> bool:
        """Widens a limit, if the bug is that limit in another causal mode or a broader class. Returns whether it is."""
        for limit in self._domain.limits:
            if (fair := limit.reach(case, Case.parse(bug.example.smallest))) is None:
                continue
            terms = {term_text(clause.term) for each in fair.selector.alternatives for clause in each.clauses}
            is_named = any(term_text(clause.term) in terms for _, each in bug.conditions for clause in each.clauses)
            cause = diagnosed(self._search, limit.witness, []).cause
            is_likely = fair is limit.fair and (is_named or not bug.conditions)
            is_same = cause == bug.example.cause if cause and bug.example.cause else is_likely
            if is_same and self._domain.is_mended_by_leaving(fair, case, fault.check):
                self._domain.widen(limit, fair)
                return True
        return False

    def _add(self, new: Bug, fault: Result) -> None:
        """Records a bug, or joins it to one that it is another part of."""
        bug = next((old for old in self._bugs if old.is_one_with(new)), None)
        if bug is None and not new.conditions and manner(fault) in ("fail", "error") and self._has_conditions:
            with self._search.at_most(_FOR_SHRINKING * self._search.seconds_left):
                end = shrink(self._search, without_cause(fault), lambda case: not self._domain.limit_of(case))
                others = (old for old in self._bugs if not old.is_another_than(new.example))
                bug = next((old for old in others if old.holds(end, fault.check)), None)
        bug = self._joined(new, bug)
        # Shrinking may have led to another bug than the fault's own. The fault then gets a second turn.
        if not new.conditions or bug is not new or self._attempts[fault.key] >= _MAX_ATTEMPTS:
            self._take(bug.members, lambda _, result: result.case == fault.case and is_alike(fault, result))

    def _describe(self, limit: Limit) -> None:
        """Gives a limit's witness its smallest case and its cause."""
        witness = limit.witness
        if witness.status in LOSSES:
            return
        others = [other for other in self._domain.limits if other.fair.family != limit.fair.family]

        def allowed(case: Case) -> bool:
            is_other = any(other.selector.matches(case) for other in others) or self._is_explained(case, witness)
            return limit.selector.matches(case) and not is_other

        failed = [case for case, result in self._search.observed("forward").items() if is_alike(witness, result)]
        with self._search.at_most(_LIMIT_SECONDS / 2):
            smallest = shrink(self._search, witness, allowed)
            witness = self._search.observed("forward")[smallest]
        limit.witness = replace(witness, smallest=witness.case)
        limit.witness = replace(diagnosed(self._search, witness, list(filter(allowed, failed))), smallest=witness.case)

    def _yield_to_bugs(self, limit: Limit) -> None:
        """Gives a limit's faults to the bugs that hold them, if it has the cause of one, such as an ignored mask."""
        witness, family = limit.witness, limit.fair.family
        if any(have_one_cause(bug.example, witness) for bug in self._holders(Case.parse(witness.case), witness)):
            for fault in self._in_limits.pop(family):
                bugs = self._holders(Case.parse(fault.case), fault)
                (bugs[0].members if bugs else self._in_limits[family]).append(fault)
