"""Finds a backend's unchecked limits: the fair classes that it accepts and gets wrong as a whole."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import islice

from attncheck.cases import Case, Selector
from attncheck.cases.fair import FAIR_CLASSES, FairClass
from attncheck.results.findings import either
from attncheck.results.model import FAULTS, LOSSES, Finding, Result
from attncheck.search.anchor import MODES, STORAGES, far_from, find_anchor
from attncheck.search.engine import Experiment, Search

_LOSSES_IN_A_CLASS = 2  # crashes after which the rest of a class is taken to go wrong too
_MAX_CRASHES = 24  # in all. Past this many, or a few hangs, nothing more is examined
_MAX_HANGS = 3
_OWN_SAMPLES = 2  # of the cases that touch a class, where any part of it makes a limit
_CONTROLS = 3
_CONTROLLED = ("lengths", "tiles", "empty", "strides")  # families whose samples change more than the class
_DENSE_NAMES = {"queries": "q_len", "keys": "kv_len"}


@dataclass
class Limit:
    fair: FairClass
    text: str  # the class's selector, in the plainest words for this backend
    witness: Result  # a fault inside it
    mode: str = ""  # a clause on `causal`, if the backend gets the class right in some mode

    @property
    def selector(self) -> Selector:
        return Selector.cached(f"{self.text},{self.mode}" if self.mode else self.text)

    def reach(self, *cases: Case) -> FairClass | None:
        """Returns the class to which the limit could be widened so that it holds these cases too, if there is one."""
        wider = (self.fair if self.mode else None, self.fair.broader)
        return next((fair for fair in wider if fair and all(map(fair.selector.matches, cases))), None)


def families(limits: Iterable[Limit]) -> dict[str, list[Limit]]:
    """Groups limits by their family. One that loses workers comes first in each, and stands for it."""
    found: dict[str, list[Limit]] = defaultdict(list)
    for limit in sorted(limits, key=lambda limit: limit.witness.status not in LOSSES):
        found[limit.fair.family].append(limit)
    return found


def limit_findings(backend: str, limits: Iterable[Limit]) -> list[Finding]:
    """Returns one finding for each family of limits. It has yet to be given its results."""
    return [
        Finding(
            backend,
            "limit",
            _joined([limit.selector.text for limit in own]),
            own[0].witness.cause,
            0,
            own[0].witness,
            isolated=True,
            family=family,
            words=", ".join(dict.fromkeys(limit.fair.words for limit in _widest(own))),
        )
        for family, own in families(limits).items()
    ]


def _widest(limits: list[Limit]) -> list[Limit]:
    """Leaves out each limit that lies inside another, as one does once that other has been widened."""
    kept = reduce(either, (limit.selector.text for limit in limits)).split("; ")
    return [limit for limit in limits if limit.selector.text in kept]


def _joined(selectors: list[str]) -> str:
    """Returns the selector of all these, as a list of values if each names one value of the same axis."""
    axes, values = zip(*(selector.partition("=")[::2] for selector in selectors), strict=True)
    is_list = len(set(axes)) == 1 and axes[0].isidentifier() and all(value.isidentifier() for value in values)
    return f"{axes[0]}={'|'.join(values)}" if is_list else reduce(either, selectors)


@dataclass
class _Evidence:
    faults: list[Result] = field(default_factory=list)
    passes: bool = False

    @property
    def losses(self) -> int:
        return sum(_LOSSES_IN_A_CLASS if r.status == "timeout" else r.status == "crash" for r in self.faults)


class Domain:
    """Holds what is known of the cases that one backend takes and gets right. Nothing is called until it is needed."""

    def __init__(self, search: Search, probe: Case | None, cases: Collection[Case]) -> None:
        self.search, self._probe, self._cases = search, probe, cases
        self.limits: list[Limit] = []
        self._examined: set[int] = set()  # positions in the table
        self._far: dict[Case, list[Case]] = {}

    @cached_property
    def anchor(self) -> Case | None:
        return find_anchor(self.search, self._probe, self._cases)

    @cached_property
    def anchors(self) -> dict[str, Case]:
        """Maps each causal mode that the backend has to a case of it that passes."""
        if self.anchor is None:
            return {}
        in_mode = {mode: case for mode in MODES if (case := self.anchor.changed({"causal": mode}))}
        # With equal lengths either alignment is declared. Longer keys show which is the backend's own.
        longer = self.search.declared(case.replace(kv_len=2 * case.kv_len) for case in in_mode.values())
        aligned = {case.causal for case in longer} - {"none"} or {"bottom_right"}
        modes = [mode for mode in in_mode if mode == "none" or mode in aligned]
        return {mode: in_mode[mode] for mode in modes if self.passes(in_mode[mode])}

    @property
    def is_too_costly(self) -> bool:
        """Returns whether so many workers were lost that the backend is asked no more."""
        statuses = [result.status for result in self.search.observed("forward").values()]
        return statuses.count("crash") >= _MAX_CRASHES or statuses.count("timeout") >= _MAX_HANGS

    def passes(self, case: Case | None) -> bool:
        return case is not None and bool(self.search.declared([case])) and self.search.result(case).status == "pass"

    def limit_of(self, case: Case) -> Limit | None:
        """Returns the first limit found so far that holds the case."""
        return next((limit for limit in self.limits if limit.selector.matches(case)), None)

    def examine(self, cases: Iterable[Case], passed: Collection[Case] | None = None) -> None:
        """Examines each class that holds one of these cases outside the limits that are known.

        After a run, `cases` are those with a fault, and `passed` those whose output was right.
        """
        left = [case for case in cases if not self.limit_of(case)]
        self._run_ahead(left)
        for position, fair in enumerate(FAIR_CLASSES):
            if position in self._examined and not fair.in_part:
                continue
            inside = [case for case in left if fair.selector.matches(case)]
            if not inside or not (self.anchor if fair.in_part else self.anchors) or self.is_too_costly:
                continue
            if fair.in_part or not self._refuses_the_samples(fair):
                limit = self._in_part(fair, inside) if fair.in_part else self._as_a_whole(fair)
            elif passed is None:
                continue
            else:  # the run's cases that got past the kernel's checks are all that can be judged of the class
                limit = None if any(map(fair.selector.matches, passed)) else self._in_part(fair, inside)
            self._examined.add(position)
            if limit:
                self.limits.append(limit)
                self._announce()
                left = [case for case in left if not limit.selector.matches(case)]

    def survey(self) -> None:
        """Examines the classes that the suite touches, or will once its cases are moved into the domain."""
        always_shares = self.anchor is not None and self.anchor.shared_kv
        shared = (case.changed({"shared_kv": True}) for case in self._cases if always_shares)
        self.examine([*self._cases, *filter(None, shared)])

    def _run_ahead(self, cases: list[Case]) -> None:
        """Runs each class's first samples side by side, since each may compile. Classes that tend to crash wait."""
        if self.search.width == 1 or self._examined:
            return
        touched = (fair for fair in FAIR_CLASSES if any(map(fair.selector.matches, cases)))
        firsts = (
            case
            for fair in touched
            if not fair.in_part and fair.family != "empty"
            for anchor in self.anchors.values()
            for case in self.samples(fair, anchor)[:1]
        )
        self.search.observe(map(Experiment, self.search.declared(dict.fromkeys(firsts))))

    def widen(self, limit: Limit, fair: FairClass) -> None:
        """Makes a limit one of this class, which holds its own, in every causal mode."""
        limit.fair, limit.text, limit.mode = fair, self._plainest(fair.text), ""
        self._announce()

    def _announce(self) -> None:
        self.search.avoided = ";".join(limit.selector.text for limit in self.limits)

    def is_mended_by_leaving(self, fair: FairClass, case: Case, check: str = "forward") -> bool:
        """Returns whether a case passes outside the class, or else gives a result there after crashing or raising."""
        if (outside := case.changed(fair.leave(case))) is None:
            return False
        status = self.search.result(outside, check).status
        return status == "pass" or (status == "fail" != self.search.result(case, check).status)

    def samples(self, fair: FairClass, base: Case) -> list[Case]:
        """Returns the representatives of a class around a case, but for those inside a known limit."""
        changed = dict.fromkeys(filter(None, map(base.changed, fair.changes(base))))
        return [case for case in changed if self._is_sample(fair, case)]

    def _in_part(self, fair: FairClass, inside: list[Case]) -> Limit | None:
        own = [case for case in self.search.declared(inside) if not case.dropout][:_OWN_SAMPLES]
        base = next(iter(self.anchors.values()), self.anchor)
        for case in self.search.declared([*(self.samples(fair, base) if base else ()), *own]):
            result = self.search.result(case)
            is_its_fault = result.status in FAULTS and (not fair.cause or self._has_cause(result, fair.cause))
            if is_its_fault and self.is_mended_by_leaving(fair, case):
                return Limit(fair, fair.text if fair.in_part else self._plainest(fair.text), result)
        return None

    def _refuses_the_samples(self, fair: FairClass) -> bool:
        """Returns whether the backend declares the class, but refuses each sample that is not in another limit."""
        changed = (anchor.changed(each) for anchor in self.anchors.values() for each in fair.changes(anchor))
        samples = self.search.declared(filter(fair.selector.matches, filter(None, changed)))
        return bool(samples) and all(
            self.limit_of(case) or self.search.result(case).status == "unsupported" for case in samples
        )

    def _as_a_whole(self, fair: FairClass) -> Limit | None:
        found: dict[str, _Evidence] = {}
        for mode, anchor in self.anchors.items():
            found[mode] = self._evidence(fair, anchor, sum(evidence.losses for evidence in found.values()))
            if any(fault.status == "timeout" for fault in found[mode].faults):
                break
        right = [mode for mode, evidence in found.items() if evidence.passes]
        if set(right) - {"none"}:  # a fault of one alignment is on part of the causal cases
            right = [mode for mode in found if mode != "none" or mode in right]
        wrong = [mode for mode, evidence in found.items() if evidence.faults and mode not in right]
        if not wrong or (fair.every_mode and (right or wrong == ["bottom_right"])):
            return None
        faults = [result for mode in wrong for result in found[mode].faults]
        if not any(Selector.cached(fair.shown_by).matches(Case.parse(fault.case)) for fault in faults):
            return None
        witness = next((result for result in faults if result.status in LOSSES), faults[0])
        # These samples differ from the anchor in more than the class, and may fail for that.
        controls = (self._is_controlled(fair, Case.parse(fault.case)) for fault in faults[:_CONTROLS])
        is_in_doubt = (fair.is_option or fair.family in _CONTROLLED) and not any(controls)
        if is_in_doubt and not (fair.family == "empty" and self._has_cause(witness, "empty_rows")):
            return None
        if self._has_cause(witness, "precision"):  # a wider precision class is no reason to leave a class out
            return None
        clause = "" if not right else "causal=none" if wrong == ["none"] else "causal!=none"
        return Limit(fair, self._plainest(fair.text), witness, clause)

    def _is_controlled(self, fair: FairClass, case: Case) -> bool:
        """Returns whether a sample passes once it leaves the class. If that cannot be tried, only an option fails."""
        outside = case.changed(fair.leave(case))
        status = "skipped" if outside is None or self.limit_of(outside) else self.search.result(outside).status
        return status == "pass" if fair.is_option else status not in FAULTS

    def _evidence(self, fair: FairClass, anchor: Case, earlier_losses: int) -> _Evidence:
        """Runs the representatives of a class in one causal mode, until one passes or enough have lost a worker."""
        evidence = _Evidence()
        for case in self._representatives(fair, anchor):
            result = self.search.result(case)
            if result.status == "pass":
                evidence.passes = True
                break
            if result.status in FAULTS:
                evidence.faults.append(result)
            if evidence.losses and evidence.losses + earlier_losses >= _LOSSES_IN_A_CLASS:
                break
        return evidence

    def _representatives(self, fair: FairClass, anchor: Case) -> Iterator[Case]:
        """Yields the first sample that is judged. If that goes wrong, the others follow, around the bases in turn."""
        first = next(filter(self._is_judged, self.samples(fair, anchor)), None)
        if first is None:
            return
        yield first
        bases, number = [*self._far_bases(anchor), anchor], len(fair.changes(anchor))
        for turn in range(max(number, len(bases))):
            in_turn = (bases[(turn + step) % len(bases)] for step in range(len(bases)))
            ways = (base.changed(fair.changes(base)[(turn + 1) % number]) for base in in_turn)
            usable = (case for case in ways if case and case != first and self._is_sample(fair, case))
            yield from islice(filter(self._is_judged, usable), 1)

    def _is_sample(self, fair: FairClass, case: Case) -> bool:
        return fair.selector.matches(case) and not self.limit_of(case)

    def _is_judged(self, case: Case) -> bool:
        return bool(self.search.declared([case])) and self.search.result(case).status in ("pass", *FAULTS)

    def _far_bases(self, anchor: Case) -> list[Case]:
        """Returns passing cases that are unlike the anchor. A bug seldom covers a class around all of them."""
        if anchor not in self._far:
            self._far[anchor] = [self._moved_as_far(anchor, steps) for steps in far_from(anchor)]
        return [base for base in self._far[anchor] if base != anchor]

    def _moved_as_far(self, anchor: Case, steps: list[dict[str, object]]) -> Case:
        def usable(case: Case | None) -> bool:
            return case is not None and not self.limit_of(case) and bool(self.search.declared([case]))

        declared = [step for step in steps if usable(anchor.changed(step))]
        boldest = anchor.changed({axis: value for step in declared for axis, value in step.items()})
        if boldest and usable(boldest) and self.passes(boldest):
            return boldest
        base = anchor
        for step in declared:
            if (moved := base.changed(step)) and usable(moved) and self.passes(moved):
                base = moved
        return base

    def _has_cause(self, fault: Result, cause: str) -> bool:
        experiment = Experiment(Case.parse(fault.case), detail="causes")
        return fault.status == "fail" and cause in self.search.observe([experiment])[0].causes

    def _plainest(self, text: str) -> str:
        """Returns a selector in terms of `q_len` and `kv_len` if the backend takes no sequences of varying length."""
        anchor = next(iter(self.anchors.values()))
        if self.search.declared(filter(None, (anchor.changed({"storage": storage}) for storage in STORAGES[1:]))):
            return text
        return re.sub("|".join(_DENSE_NAMES), lambda name: _DENSE_NAMES[name[0]], text)
