"""Derives a run's counts, grades, warnings and exit status from its results."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, get_args

from msgspec.structs import replace

from attncheck.cases.checks import check_order
from attncheck.results.domain import domain_words
from attncheck.results.findings import selects, with_findings
from attncheck.results.model import FAULTS, JUDGED, PASSED, BackendInfo, Finding, Report, Result, Status
from attncheck.results.separate import Separator
from attncheck.results.warning_codes import BEYOND_FUSED, FEW_JUDGED, replace_warnings
from attncheck.text import count, percent

if TYPE_CHECKING:
    from attncheck.results.diff import Diff

STATUSES: tuple[Status, ...] = get_args(Status)
MAX_SIGMAS = 6  # what the default rule allows an element
LOW_SHARE = 0.1  # of results judged; a kernel for one dtype and one head size can fall below it
_MIN_BEYOND = 3  # cases for a warning: two to fit its selector to, and one to test it on
# Every eager kernel leaves the fused class where scores are large, so that alone gets no warning.
_SCORE_SIZE = {"values", "scale"}
_SHAPE = {"dtype", "batch", "q_len", "kv_len", "heads", "kv_heads", "dim", "v_dim"}


@dataclass
class Tally:
    """The results of one backend."""

    info: BackendInfo
    results: list[Result] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    findings: list[Finding] = field(default_factory=list)

    @property
    def judged(self) -> int:
        return sum(self.counts[status] for status in JUDGED)

    @property
    def faults(self) -> int:
        return sum(self.counts[status] for status in FAULTS)

    @cached_property
    def outside_limits(self) -> list[Result]:
        limits = [finding for finding in self.findings if finding.kind == "limit"]
        return [result for result in self.results if not any(selects(limit, result.case) for limit in limits)]

    @property
    def domain(self) -> str:
        """Returns, in words, the inputs on which the backend passed, outside the selectors of its findings."""
        unspoiled = [r for r in self.outside_limits if not any(_spoils(each, r) for each in self.findings)]
        return domain_words(unspoiled, self.findings)

    @property
    def share(self) -> str:
        return percent(self.judged, len(self.results))

    @property
    def grade(self) -> str:
        """Returns the tightest precision class that the backend meets, with its declared extras.

        Known faults and unchecked limits do not count. The grade is empty if no tensor was measured.
        """
        if any(r.status == "fail" and any(not m.ok for m in r.measurements.values()) for r in self.outside_limits):
            return "none"
        measured = [
            m for result in self.outside_limits if result.status in PASSED for m in result.measurements.values()
        ]
        if not (fused := [m.fused_sigmas for m in measured if m.fused_sigmas is not None]):
            return ""
        if max(fused) <= MAX_SIGMAS:
            # `fused_sigmas` is measured with the extras allowed.
            return "+".join(["fused", *self.info.precision.split("+")[1:]])
        if any((m.sigmas or 0) > MAX_SIGMAS for m in measured):  # it passed under another rule than the default
            return "none"
        return self.info.precision or "eager"


def tallies(report: Report) -> list[Tally]:
    """Returns a tally for each backend that could run, in the report's order."""
    by_name = {info.name: Tally(info) for info in report.backends}
    for result in report.results:
        if result.backend not in by_name:
            by_name[result.backend] = Tally(BackendInfo(result.backend, result.backend))
        by_name[result.backend].results.append(result)
    for tally in by_name.values():
        tally.counts.update(result.status for result in tally.results)
        tally.findings = [finding for finding in report.findings if finding.backend == tally.info.name]
    return [tally for tally in by_name.values() if tally.results or not tally.info.unavailable]


def finish(report: Report) -> Report:
    """Returns the report with its results in canonical order, its summary, its findings and its warnings."""
    position = {info.name: index for index, info in enumerate(report.backends)}
    results = sorted(
        report.results, key=lambda r: (position.get(r.backend, len(position)), r.backend, r.case, check_order(r.check))
    )
    counts = Counter(result.status for result in results)
    report = with_findings(replace(report, results=results, summary={status: counts[status] for status in STATUSES}))
    warnings: dict[str, str] = {}
    for tally in tallies(report):
        if not tally.info.precision or (
            tally.info.precision.startswith("eager") and "precision" in tally.info.conventions
        ):
            warnings |= dict.fromkeys(_beyond_fused(tally), BEYOND_FUSED)
        if 0 < tally.judged < LOW_SHARE * len(tally.results) and not report.run.shard:
            judged = f"{tally.judged:,} of {count(len(tally.results), 'result')} ({tally.share})"
            warnings[f"{tally.info.name} was judged on only {judged}; the rest are unsupported or skipped"] = FEW_JUDGED
    return replace_warnings(report, (BEYOND_FUSED, FEW_JUDGED), warnings)


def _spoils(finding: Finding, result: Result) -> bool:
    """Returns whether a result lies where a finding shows, and can pass only by luck. A wrong output spoils all."""
    return not {"forward", result.check}.isdisjoint(finding.checks) and selects(finding, result.case)


def _beyond_fused(tally: Tally) -> list[str]:
    """Returns a warning for each check on which the backend meets `fused` in all but one kind of case.

    Such a kernel has probably lost float32 precision there by mistake.
    """
    sigmas: dict[str, dict[str, float]] = defaultdict(dict)  # by check and case
    for result in tally.outside_limits:
        measured = [m.fused_sigmas for m in result.measurements.values() if m.fused_sigmas is not None]
        # In float32 the two classes are the same, so such a case says nothing about which one a kernel is in.
        if measured and result.status in PASSED and not result.case.startswith("dtype=fp32"):
            sigmas[result.check][result.case] = max(measured)
    separator = Separator(case for by_case in sigmas.values() for case in by_case)
    warnings = []
    for check in sorted(sigmas, key=check_order):
        beyond = {case: value for case, value in sigmas[check].items() if value > MAX_SIGMAS}
        if not _MIN_BEYOND <= len(beyond) <= len(sigmas[check]) / 2:
            continue
        found = separator.validated(sorted(beyond), sorted(sigmas[check].keys() - beyond.keys()))
        plain_eager = found.fields & _SCORE_SIZE and found.fields <= _SCORE_SIZE | _SHAPE
        if found.text and not plain_eager:
            warnings.append(
                f"{tally.info.name} meets the fused class on {check} except in {count(len(beyond), 'case')} "
                f"with {found.text}, where it reaches {max(beyond.values()):.0f} sigma "
                f"of the {MAX_SIGMAS} that the class allows"
            )
    return warnings


def exit_status(report: Report, changes: Diff | None = None) -> int:
    """Returns 0 if the run conforms, 1 if it does not, and 2 if it could not run as asked.

    Given the diff from a baseline, 1 means that the run regressed.
    """
    if report.obstacles:
        return 2
    if changes.regressed if changes else any(result.status in FAULTS for result in report.results):
        return 1
    return 2 if report.run.stopped else 0


def verdict(report: Report, changes: Diff | None = None) -> str:
    """Returns the exit status as one sentence."""
    return ": ".join(verdict_parts(report, changes))


def verdict_parts(report: Report, changes: Diff | None = None) -> tuple[str, str]:
    """Returns the verdict's headline, and the figures or problems that follow it."""
    if problems := report.obstacles:
        return "Could not run as asked", "; ".join(problems)
    counts: Counter[str] = Counter(result.status for result in report.results)
    faults = sum(counts[status] for status in FAULTS)
    figures = f"{sum(counts[status] for status in PASSED):,} passed, {faults:,} failed"
    figures += "".join(f", {counts[s]:,} {s}" for s in ("known", "unsupported", "skipped") if counts[s])
    stopped = f"; stopped early ({report.run.stopped})" if report.run.stopped else ""
    figures += stopped + _findings_and_domain(report)
    if changes:
        return "Regressed" if changes.regressed else "No regression", figures
    return "Does not conform" if faults else "Conforms", figures


def _findings_and_domain(report: Report) -> str:
    """Returns the end of a verdict: how many findings there are, and within what a single backend conforms."""
    kinds = Counter[str](finding.kind for finding in report.findings)
    found = ", ".join(
        count(kinds[kind], noun) for kind, noun in (("bug", "bug"), ("limit", "unchecked limit")) if kinds[kind]
    )
    backends = tallies(report)
    domain = backends[0].domain if len(backends) == 1 else ""
    if not domain:
        return f"; {found}" if found else ""
    if listed := len(backends[0].info.limits):
        domain += f"; less the {count(listed, 'limit')} of its contract"
    return f"; {found}. Elsewhere it conforms within: {domain}" if found else f". Within: {domain}"
