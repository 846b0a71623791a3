"""A bug while triage works on it: the conditions that held, and the rules for which faults are the same one."""

import re
from dataclasses import dataclass, field
from itertools import product

from attncheck.cases import Case
from attncheck.cases.axes import AXES
from attncheck.cases.checks import CHECKS
from attncheck.cases.derived import OF_A_SEQUENCE
from attncheck.cases.selector import Clause, Term
from attncheck.results.contract import extras_named
from attncheck.results.findings import has_odd_strides, may_repeat
from attncheck.results.ids import case_of
from attncheck.results.model import Finding, Result
from attncheck.results.symptom import failed_tensors, place_of
from attncheck.search.conditions import Condition
from attncheck.search.isolation import is_alike
from attncheck.text import without_numbers

_MAX_ALTERNATIVES = 3  # in a selector
_SETTLED = 3  # isolations that went into one bug, after which like faults join it without one
_SHORT = 3  # clauses
_WORTH_SHOWING = 0.2  # the share of a bug's results that a longer alternative must add
_ROUNDING_SPREAD = 8  # how far one rounding's error, over PyTorch's, varies between cases
_MISREADING = re.compile("ignored_strides|misread_(q|k|v|kv)")  # one wrong stride has another name in each layout
_SIZES = {*(axis for axis in AXES if AXES[axis].is_size), *OF_A_SEQUENCE, "group"}
# Most cases have a value for these, so two faults that both depend on one may still be unrelated.
_COMMON = {*_SIZES, "dtype", "causal", "storage", "ragged"}


def term_text(term: Term) -> str:
    """Returns a term's text, in which one sequence's lengths and the longest ones are not told apart."""
    return str(term).replace("queries", "q_len").replace("keys", "kv_len")


def _marks(clause: Clause) -> set[object]:
    """Returns what is distinctive about a clause: the options that it needs, or the remainder that it names."""
    if clause.term.modulus:
        return {(term_text(clause.term), clause.op, clause.values)}
    if Condition((clause,)).matches(Case()):  # it only keeps an option off
        return set()
    return {"window" if name.startswith("window") else name for name in clause.fields if name not in _COMMON}


def _all_marks(condition: Condition) -> set[object]:
    return set().union(*map(_marks, condition.clauses))


def _rounds_alike(fault: Result, rounding: Result) -> bool:
    """Returns whether `rounding` is known to be rounding, and a fault is of its size. Few such faults get a cause."""
    is_of_fp8 = rounding.cause == "fp8_weights" and (case := case_of(fault.case)) is not None and case.fp8
    if rounding.cause != "precision" and not is_of_fp8:
        return False
    ours, theirs = ([m.max_ratio for m in each.measurements.values() if not m.ok] for each in (fault, rounding))
    most = _ROUNDING_SPREAD * max(filter(None, theirs), default=0)
    return bool(ours) and all(ratio is not None and ratio <= most for ratio in ours)


def _are_one_exception(first: Result, second: Result) -> bool:
    """Returns whether two faults are the same exception from the same line, or the same missing or misshapen result."""
    places = {each.code if each.code == "malformed" else place_of(each) for each in (first, second)}
    return len(places) == 1 and all(places) and without_numbers(first.reason) == without_numbers(second.reason)


def have_one_cause(first: Result, second: Result) -> bool:
    """Returns whether two faults have the same cause, though it may have another name on other cases."""
    causes = {first.cause, second.cause}
    if causes == {"precision", "half_accumulator"}:  # only a long sum shows which step is rounded
        return any("half_acc" in extras_named(each.diagnosis) for each in (first, second))
    if causes == {"softcap_order", "softcap_after_mask"}:  # a mask is added where a bias is
        return any("after the bias" in each.diagnosis for each in (first, second))
    if all(_MISREADING.fullmatch(each.cause) and has_odd_strides(each) for each in (first, second)):
        return first.cause == second.cause or failed_tensors(first).keys() == failed_tensors(second).keys()
    return bool(first.cause) and first.cause == second.cause


@dataclass(eq=False)
class Bug:
    example: Result  # with its smallest case, and its cause if that was confirmed
    conditions: list[tuple[str, Condition]] = field(default_factory=list)  # each with the check on which it held
    members: list[Result] = field(default_factory=list)
    absorbed: list[Result] = field(default_factory=list)  # the examples of the other isolations that went into it

    @property
    def attempts(self) -> int:
        return 1 + len(self.absorbed)

    def holds(self, case: Case, check: str) -> bool:
        """Returns whether the bug shows on a case. A wrong output spoils every check, and wrong gradients some."""
        spoiling = {"forward", check, *(["backward"] if CHECKS[check].judges_gradients else [])}
        return any(own in spoiling and condition.matches(case) for own, condition in self.conditions)

    def explains(self, case: Case, fault: Result) -> bool:
        """Returns whether a fault can be given to this bug without an experiment."""
        example = self.example
        if not is_alike(example, fault):
            return False
        if self.holds(case, fault.check):
            return case.values != "normal" or not self.is_another_than(fault)
        has_its_cause = have_one_cause(example, fault)
        if example.cause and fault.cause and not has_its_cause and case.values == "normal":
            return False
        if _rounds_alike(fault, example):
            return True
        if not self.conditions:
            return has_its_cause or (self.attempts > 1 and not fault.cause and self._has_seen_the_like(fault))
        # Another check, or special values, can show a small fault where the bug's own check and values do not.
        is_keener = fault.check != example.check or (case.values != "normal" and "values=" not in example.case)
        return (has_its_cause or self._has_its_marks(case)) and (is_keener or self.attempts >= _SETTLED)

    def is_another_than(self, fault: Result) -> bool:
        """Returns whether a fault has another cause and spoils another tensor. A selector can hold two such faults."""
        example = self.example
        spoils_more = fault.check == example.check and failed_tensors(fault).keys() - failed_tensors(example).keys()
        return bool(spoils_more and example.cause) and fault.cause not in ("", example.cause)

    def _has_seen_the_like(self, fault: Result) -> bool:
        """Returns whether a fault has this bug's symptom, and no odd strides unless one of its own results has."""
        is_usual = not has_odd_strides(fault) or any(map(has_odd_strides, self.members))
        return is_usual and may_repeat(fault, self.example)

    def _has_its_marks(self, case: Case) -> bool:
        """Returns whether a case differs from one of the conditions only in sizes, the dtype and the like."""
        cores = (tuple(clause for clause in condition.clauses if _marks(clause)) for _, condition in self.conditions)
        # A core that the plainest case has too, such as `dim%16==0`, marks nothing.
        return any(Condition(core).matches(case) and not Condition(core).matches(Case()) for core in cores)

    def is_one_with(self, other: "Bug") -> bool:
        """Returns whether two bugs are parts of one: they have the same cause, or need the same unusual thing."""
        first, second = self.example, other.example
        if first.cause and second.cause:
            return have_one_cause(first, second)
        if not is_alike(first, second) and "crash" not in (first.status, second.status):
            return False
        if _rounds_alike(first, second) or _rounds_alike(second, first) or _are_one_exception(first, second):
            return True
        if not (self.conditions or other.conditions):
            return may_repeat(second, first) and may_repeat(first, second)
        for (check, ours), (other_check, theirs) in product(self.conditions, other.conditions):
            terms = [{term_text(clause.term) for clause in each.clauses} for each in (ours, theirs)]
            if _all_marks(ours) & _all_marks(theirs) or (check, terms[0]) == (other_check, terms[1]):
                return True
        return False

    def takes_in(self, fault: Result) -> bool:
        """Returns whether a fault that was not isolated is this bug, as far as its smallest case and cause tell."""
        example = self.example
        # A read out of bounds gives wrong values in one run, and crashes in another.
        is_like = is_alike(example, fault) or (fault.status == "crash" and fault.order_dependent)
        is_like |= (example.status, fault.status) == ("crash", "timeout")  # a corrupt heap can also hang
        if not is_like or len({example.cause, fault.cause} - {""}) > 1:
            return False
        case = Case.parse(fault.smallest or fault.case)
        if self.holds(case, fault.check) or (example.check == fault.check and self._has_its_marks(case)):
            return fault.cause in ("", example.cause)
        # A stride that is taken from the wrong tensor shows under many layouts, and spoils the same results in each.
        wrong = failed_tensors(example).keys()
        return bool(wrong) and wrong == failed_tensors(fault).keys() and all(map(has_odd_strides, (example, fault)))

    def absorb(self, other: "Bug") -> None:
        better, worse = sorted((self, other), key=lambda bug: (not bug.example.cause, not bug.conditions))
        self.absorbed.append(worse.example)
        self.example = better.example
        self.conditions += other.conditions

    def finding(self) -> Finding:
        shown = [str(condition) for condition in self._holding_its_example(self._shown())]
        selector = "; ".join(shown) if all(shown) else ""
        return Finding(self.example.backend, "bug", selector, self.example.cause, 0, self.example, isolated=bool(shown))

    def _holding_its_example(self, shown: list[Condition]) -> list[Condition]:
        """Drops the clauses of the first condition that keep an option off, if the smallest case fails with it on."""
        case = case_of(self.example.smallest)
        if case is None or not shown or any(condition.matches(case) for condition in shown):
            return shown
        broken = [clause for clause in shown[0].clauses if not Condition((clause,)).matches(case)]
        if any(_marks(clause) or not _COMMON.isdisjoint(clause.fields) for clause in broken):
            return shown
        return [Condition(tuple(clause for clause in shown[0].clauses if clause not in broken)), *shown[1:]]

    def _shown(self) -> list[Condition]:
        """Returns the conditions that are worth reading. A long one that adds few results is only a keener test."""
        left = {case for member in self.members if (case := case_of(member.case))}
        total, shown = len(left), list[Condition]()
        candidates = [condition for check, condition in self.conditions if check == self.conditions[0][0]]
        while candidates and len(shown) < _MAX_ALTERNATIVES:
            best = max(candidates, key=lambda each: (sum(map(each.matches, left)), -len(each.clauses)))
            candidates.remove(best)
            added = set(filter(best.matches, left))
            if not shown or (added and (len(best.clauses) <= _SHORT or len(added) >= _WORTH_SHOWING * total)):
                shown.append(best)
                left -= added
        return shown
