"""Confirms the cause of a fault. Special values and tiny cases fit many causes by chance, so one case is not enough."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from attncheck.cases import Case
from attncheck.cases.axes import words_of
from attncheck.cases.features import features_of
from attncheck.cases.rng import stable_hash
from attncheck.results.findings import without_cause
from attncheck.results.model import Result
from attncheck.search.engine import Experiment, OutOfTime, Search
from attncheck.text import without_numbers

_WITNESSES = 3  # cases beside the smallest
_AGREEING = 2  # cases that must name a cause
_ROOMY = (5, 16)  # queries and keys with which few causes agree
_MAX_SCORES = 2**18
_USUAL_FEATURES = {"gqa", "causal", "top_left", "bottom_right", "scale", *words_of("storage")}
# Causes that say what is seen, and not why. Keys that the compiler loses look like a wrong mask.
_SYMPTOMS = ("", "never_written", "uninitialised_memory", "wrong_mask")


def diagnosed(search: Search, fault: Result, others: Sequence[Case]) -> Result:
    """Returns the diagnosis of a fault on the case that tells it best, with a cause only if other cases confirm it.

    `others` fail in the same way. Only those with the values of the fault's own case count.
    """
    case = Case.parse(fault.case)
    if fault.status != "fail":
        return fault
    alike = [other for other in others if other != case and other.values == case.values]
    rank = {other: _awkwardness(other, case) for other in alike}
    # The plainest shows a cause best. The others are as unlike it as chance makes them, so that no coincidence recurs.
    plainest = sorted(alike, key=lambda other: (rank[other], len(other.id), other.scores))[:1]
    varied = sorted(alike, key=lambda other: (rank[other], stable_hash(other.id)))
    witnesses = list(dict.fromkeys(plainest + varied))
    results = _diagnoses(search, [case, *witnesses[:_WITNESSES]], fault.check)
    if sum(bool(result.cause) for result in results) == 1:  # a blank or a long result often names nothing
        smaller = sorted(witnesses[_WITNESSES:], key=lambda other: (rank[other], other.scores))
        with suppress(OutOfTime):
            results += _diagnoses(search, smaller[:_WITNESSES], fault.check)
    if not results:
        return without_cause(fault)
    named = Counter(result.cause for result in results if result.cause)
    cause, times = named.most_common(1)[0] if named else ("", 0)
    is_contradicted = any(result.cause not in ("", cause) for result in results[1:])
    # If only cases with a further option show it, it may be a fault of that option.
    extras = [_further_options(Case.parse(result.case), case) for result in results if result.cause == cause]
    is_of_another_option = bool(extras) and bool(set.intersection(*extras))
    if times < min(_AGREEING, len(results)) or is_contradicted or is_of_another_option:
        return without_cause(results[0])
    # One cause has several forms, which can agree on a small case: with one head, 1 / sqrt(heads) is no scale at all.
    forms = Counter(without_numbers(result.diagnosis) for result in results if result.cause == cause)
    return max((r for r in results if r.cause == cause), key=lambda result: forms[without_numbers(result.diagnosis)])


def by_cause(search: Search, faults: Sequence[Result]) -> list[tuple[Result, list[Result]]]:
    """Returns a diagnosis of each cause among the faults, with the faults that have it. It stops when time is up.

    Their cases have run before, so this compiles next to nothing.
    """
    named: dict[str, list[tuple[Result, Result]]] = defaultdict(list)
    with suppress(OutOfTime):
        for fault in (fault for fault in faults if fault.status == "fail"):
            for seen in [fault] if fault.location else _diagnoses(search, [Case.parse(fault.case)], fault.check):
                named[seen.cause].append((seen, fault))
    return [
        (own[0][0], [fault for _, fault in own])
        for cause, own in named.items()
        if cause and (len(own) >= _AGREEING or Case.parse(own[0][0].case).values == "normal")
    ]


def _diagnoses(search: Search, cases: Sequence[Case], check: str) -> list[Result]:
    seen = search.observe(Experiment(case, check, "diagnosis") for case in cases)
    return [observation.result for observation in seen if observation.result.status == "fail"]


def _further_options(case: Case, smallest: Case) -> set[str]:
    return set(features_of(case)) - set(features_of(smallest)) - _USUAL_FEATURES


def _awkwardness(case: Case, smallest: Case) -> tuple[object, ...]:
    """Orders cases from those on which a cause shows most clearly.

    Different causes agree where a size is 1, and an option that the fault does not need may have a fault of its own.
    """
    has_more = bool(_further_options(case, smallest))
    return case.scores > _MAX_SCORES, case.kv_len < _ROOMY[1], case.q_len < _ROOMY[0], has_more, case.heads == 1


def with_bad_access(search: Search, fault: Result) -> Result:
    """Returns the fault with the line of a Triton kernel's first bad access, if it has no better explanation."""
    if fault.status not in ("fail", "crash") or fault.cause not in _SYMPTOMS:
        return fault
    case = Case.parse(fault.smallest or fault.case)
    (seen,) = search.observe([Experiment(case, fault.check, accesses_after=fault.status)])
    return replace(fault, location="; ".join(filter(None, (seen.result.location, fault.location))))
