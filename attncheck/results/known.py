"""Applies known-fault entries to results: a listed fault becomes `known`, and one that now passes `fixed`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from attncheck.results.ids import case_of
from attncheck.results.known_file import KnownFault
from attncheck.results.known_scope import scope_of
from attncheck.results.model import FAULTS, JUDGED, BackendInfo, Environment, Report, Result
from attncheck.results.summary import STATUSES, tallies
from attncheck.results.warning_codes import KNOWN_FIXED, KNOWN_STALE, replace_warnings
from attncheck.text import count


def matches_known(
    faults: Iterable[KnownFault], result: Result, backend_info: BackendInfo | None, environment: Environment
) -> bool:
    """Whether the result is a fault that one of the entries lists."""
    return matcher(faults, backend_info or BackendInfo(result.backend, result.backend), environment)(result)


def matcher(faults: Iterable[KnownFault], info: BackendInfo, environment: Environment) -> Callable[[Result], bool]:
    """Returns `matches_known` for many results of one backend."""
    in_scope = [fault for fault in faults if scope_of(fault, info, environment)]
    return lambda result: any(_covers(fault, result) and not _difference(fault, result) for fault in in_scope)


def _difference(fault: KnownFault, result: Result) -> str:
    """Says how a result differs from the entry's fault. Returns an empty text if it is that fault."""
    status = result.observed or result.status
    if status not in (fault.statuses or FAULTS):
        return f"its status is {status}"
    return "; ".join(fault.symptom.differences(result)) if fault.symptom else ""


def _covers(fault: KnownFault, result: Result) -> bool:
    if fault.checks and result.check not in fault.checks:
        return False
    if result.case in fault.ids or not (fault.ids or fault.selectors):
        return True
    case = case_of(result.case) if fault.selectors else None
    return case is not None and any(selector.matches(case) for selector in fault.selectors)


def apply_known(report: Report, faults: Sequence[KnownFault]) -> Report:
    """Returns the report with its `known` and `fixed` results marked. Any earlier marks are replaced."""
    report = replace(report, results=[_unlisted(result) for result in report.results])
    backends = tallies(report)
    listed: dict[tuple[str, str, str], Result] = {}
    stale: dict[str, str] = {}
    whole = not (report.run.shard or _is_narrowed(report))
    for fault in faults:
        matched = []  # for each backend whose release the entry lists, whether it covers any result
        for tally in backends:
            if (scope := scope_of(fault, tally.info, report.environment)) is None:
                continue
            covered = [result for result in tally.results if result.status in JUDGED and _covers(fault, result)]
            made = [_listed_fault(fault, result, scope.reason) for result in covered if result.status in FAULTS]
            if not scope.is_newer_release:
                made += _listed_passes(fault, covered, report)
                matched.append(bool(covered))
            for result in made:
                if result.key not in listed or _precedence(result) > _precedence(listed[result.key]):
                    listed[result.key] = result
        if whole and matched and not any(matched) and not fault.shipped:
            stale[f"known fault at {fault.origin} is stale: it matches no judged case of this run"] = KNOWN_STALE
    return _with_results(report, [listed.get(result.key, result) for result in report.results], stale)


def _is_narrowed(report: Report) -> bool:
    return bool(report.run.select or report.run.checks or report.run.stopped)


def _precedence(result: Result) -> tuple[bool, bool]:
    """Ranks the results that several entries give for one check. Among equals, the first entry wins."""
    return result.status in ("known", "fixed"), result.flaky


def _unlisted(result: Result) -> Result:
    if not (result.observed or result.known or result.differs):
        return result
    return replace(result, status=result.observed or result.status, observed=None, known="", flaky=False, differs="")


def _listed_fault(fault: KnownFault, result: Result, reason: str) -> Result:
    if difference := _difference(fault, result):
        return replace(result, differs=f"{difference}, so it is not this known fault: {reason}")
    return replace(result, status="known", observed=result.status, known=reason, flaky=fault.flaky)


def _listed_passes(fault: KnownFault, covered: list[Result], report: Report) -> Iterable[Result]:
    """Yields those of one backend's covered passes that the entry marks as fixed, or as candidates for it."""
    failing = {result.case for result in covered if result.status in FAULTS}
    is_fixed = not (fault.shipped or failing)
    for result in covered:
        if result.status != "pass" or fault.flaky:
            continue
        if result.case in fault.ids and result.case not in failing:
            yield _fixed(result, fault.reason)
        elif is_fixed and report.run.shard:  # another shard may still fail: `settle_shards` decides
            yield replace(result, known=fault.reason)
        elif is_fixed and not _is_narrowed(report):
            yield _fixed(result, fault.reason)


def _fixed(result: Result, reason: str) -> Result:
    return replace(result, status="fixed", observed="pass", known=reason)


def settle_shards(report: Report) -> Report:
    """Decides, once the shards are joined, which entries no longer cover any fault."""
    failing = {(result.backend, result.known) for result in report.results if result.status == "known"}

    def settled(result: Result) -> Result:
        if result.status != "pass" or not result.known:
            return result
        open_still = _is_narrowed(report) or (result.backend, result.known) in failing
        return _unlisted(result) if open_still else _fixed(result, result.known)

    return _with_results(report, [settled(result) for result in report.results], {})


def _with_results(report: Report, results: list[Result], stale: dict[str, str]) -> Report:
    """Returns the report with these results, their summary, and new warnings about known faults."""
    fixed: dict[tuple[str, str], int] = defaultdict(int)
    for result in results:
        if result.status == "fixed":
            fixed[result.backend, result.known] += 1
    fixed_texts = [
        f"known fault of {backend} is fixed in {count(number, 'result')}, so its entry is stale there: {reason}"
        for (backend, reason), number in sorted(fixed.items())
    ]
    counts = Counter(result.status for result in results)
    summary = {status: counts[status] for status in STATUSES}
    warnings = stale | dict.fromkeys(fixed_texts, KNOWN_FIXED)
    return replace_warnings(replace(report, results=results, summary=summary), (KNOWN_STALE, KNOWN_FIXED), warnings)
