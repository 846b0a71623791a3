"""Known faults: which results an entry covers, and what it makes of them."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from attncheck.report.ids import case_of
from attncheck.report.known_file import KnownFault
from attncheck.report.model import FAULTS, JUDGED, BackendInfo, Environment, Report, Result
from attncheck.report.summary import STATUSES, tallies
from attncheck.report.text import count

_WARNING = "known fault "  # starts every warning made here


def matches_known(
    faults: Iterable[KnownFault], result: Result, backend_info: BackendInfo | None, environment: Environment
) -> bool:
    """Whether the result is a fault that one of the entries lists."""
    info = backend_info or BackendInfo(result.backend, result.backend)
    return any(_lists(fault, result) and _in_scope(fault, info, environment) for fault in faults)


def matcher(faults: Iterable[KnownFault], info: BackendInfo, environment: Environment) -> Callable[[Result], bool]:
    """`matches_known` for many results of one backend."""
    in_scope = [fault for fault in faults if _in_scope(fault, info, environment)]
    return lambda result: any(_lists(fault, result) for fault in in_scope)


def _lists(fault: KnownFault, result: Result) -> bool:
    return _accepts(fault, result) and _covers(fault, result)


def _accepts(fault: KnownFault, result: Result) -> bool:
    return (result.observed or result.status) in (fault.statuses or FAULTS)


def _covers(fault: KnownFault, result: Result) -> bool:
    if fault.checks and result.check not in fault.checks:
        return False
    if result.case in fault.ids or not (fault.ids or fault.selectors):
        return True
    case = case_of(result.case) if fault.selectors else None
    return case is not None and any(selector.matches(case) for selector in fault.selectors)


def _in_scope(fault: KnownFault, info: BackendInfo, environment: Environment) -> bool:
    names = (info.name, info.spec)
    if fault.backends and not any(p == name or fnmatchcase(name, p) for p in fault.backends for name in names):
        return False
    if fault.devices and not any(_is_device(device, environment) for device in fault.devices):
        return False
    installed = {str(canonicalize_name(name)): text for name, text in (environment.versions | info.versions).items()}
    return all(name in installed and _satisfies(installed[name], wanted) for name, wanted in fault.versions.items())


def _is_device(device: str, environment: Environment) -> bool:
    kind = environment.device.partition(":")[0].lower()
    return device == kind if device in ("cpu", "cuda") else device in environment.hardware.lower()


def _satisfies(text: str, wanted: SpecifierSet) -> bool:
    """A build such as 2.13.0.dev20260101+cu130 counts as 2.13.0, unless the range itself names such a build."""
    if re.search("[a-z]", str(wanted)):
        try:
            return wanted.contains(Version(text), prereleases=True)
        except InvalidVersion:
            pass
    release = re.search(r"\d+(\.\d+)*", text)
    return release is not None and wanted.contains(release[0])


def apply_known(report: Report, faults: Sequence[KnownFault]) -> Report:
    """The report with listed faults as `known` and mended ones as `fixed`. It replaces any earlier listing."""
    report = replace(report, results=[_unlisted(result) for result in report.results])
    backends = tallies(report)
    listed: dict[tuple[str, str, str], Result] = {}
    warnings = [text for text in report.warnings if not text.startswith(_WARNING)]
    whole = not (report.run.shard or report.run.select or report.run.stopped)
    for fault in faults:
        in_scope = [tally for tally in backends if _in_scope(fault, tally.info, report.environment)]
        covered = [[r for r in tally.results if r.status in JUDGED and _covers(fault, r)] for tally in in_scope]
        for results in covered:
            for result in _listed(fault, results, report):
                earlier = listed.get(result.key)
                if earlier is None or (earlier.status == "pass" and result.status == "fixed"):
                    listed[result.key] = result
        if whole and in_scope and not any(covered) and not fault.shipped:
            warnings.append(f"{_WARNING}at {fault.origin} is stale: it matches no judged case of this run")
    return _with_results(report, [listed.get(result.key, result) for result in report.results], warnings)


def _unlisted(result: Result) -> Result:
    if not (result.observed or result.known):
        return result
    return replace(result, status=result.observed or result.status, observed=None, known="")


def _listed(fault: KnownFault, covered: list[Result], report: Report) -> Iterable[Result]:
    """What an entry makes of the results of one backend that it covers."""
    mended = not (fault.shipped or any(result.status in FAULTS for result in covered))
    failing = {result.case for result in covered if result.status in FAULTS}
    for result in covered:
        if _accepts(fault, result):
            yield replace(result, status="known", observed=result.status, known=fault.reason)
        elif result.status != "pass" or fault.flaky:
            continue
        elif result.case in fault.ids and result.case not in failing:
            yield _fixed(result, fault.reason)
        elif mended and report.run.shard:  # another shard may still fail: `settle_shards` decides
            yield replace(result, known=fault.reason)
        elif mended and not (report.run.select or report.run.stopped):
            yield _fixed(result, fault.reason)


def _fixed(result: Result, reason: str) -> Result:
    return replace(result, status="fixed", observed="pass", known=reason)


def settle_shards(report: Report) -> Report:
    """Decides, once the shards are joined, which entries no longer cover any fault."""
    failing = {(result.backend, result.known) for result in report.results if result.status == "known"}

    def settled(result: Result) -> Result:
        if result.status != "pass" or not result.known:
            return result
        open_still = report.run.select or (result.backend, result.known) in failing
        return _unlisted(result) if open_still else _fixed(result, result.known)

    warnings = [text for text in report.warnings if not text.startswith(_WARNING)]
    return _with_results(report, [settled(result) for result in report.results], warnings)


def _with_results(report: Report, results: list[Result], warnings: list[str]) -> Report:
    fixed: dict[tuple[str, str], int] = defaultdict(int)
    for result in results:
        if result.status == "fixed":
            fixed[result.backend, result.known] += 1
    mended = [
        f"{_WARNING}of {backend} is fixed in {count(number, 'result')}, so its entry is stale there: {reason}"
        for (backend, reason), number in sorted(fixed.items())
    ]
    counts = Counter(result.status for result in results)
    summary = {status: counts[status] for status in STATUSES}
    return replace(report, results=results, summary=summary, warnings=warnings + mended)
