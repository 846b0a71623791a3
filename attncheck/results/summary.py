"""What a run comes to: counts, grades, warnings and the exit status."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, get_args

from msgspec.structs import replace

from attncheck.cases.checks import CHECKS
from attncheck.results.model import FAULTS, JUDGED, PASSED, BackendInfo, Report, Result, Status
from attncheck.results.separate import Separator
from attncheck.text import count, percent

if TYPE_CHECKING:
    from attncheck.results.diff import Diff

STATUSES: tuple[Status, ...] = get_args(Status)
MAX_SIGMAS = 6  # what the default rule allows an element
LOW_SHARE = 0.1  # of results judged; a kernel for one dtype and one head size can fall below it
# The warnings that `finish` derives hold these words, by which it finds them again.
_BEYOND_FUSED = " meets the fused class on "
_FEW_JUDGED = " was judged on only "
# Every eager kernel leaves the fused class where scores are large, so a selector that says only that is no finding.
_SCORE_SIZE = {"values", "scale"}
_SHAPE = {"dtype", "batch", "q_len", "kv_len", "heads", "kv_heads", "dim", "v_dim"}
_CHECK_ORDER = {check: position for position, check in enumerate(CHECKS)}


@dataclass
class Tally:
    """The results of one backend."""

    info: BackendInfo
    results: list[Result] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)

    @property
    def judged(self) -> int:
        return sum(self.counts[status] for status in JUDGED)

    @property
    def faults(self) -> int:
        return sum(self.counts[status] for status in FAULTS)

    @property
    def share(self) -> str:
        return percent(self.judged, len(self.results))

    @property
    def grade(self) -> str:
        """The tightest precision class met, known faults aside, with the declared extras; empty if none is measured."""
        if any(r.status == "fail" and any(not m.ok for m in r.measurements.values()) for r in self.results):
            return "none"
        measured = [m for result in self.results if result.status in PASSED for m in result.measurements.values()]
        if not (fused := [m.fused_sigmas for m in measured if m.fused_sigmas is not None]):
            return ""
        if max(fused) <= MAX_SIGMAS:
            # `fused_sigmas` is measured with the extras allowed.
            return "+".join(["fused", *self.info.precision.split("+")[1:]])
        if any((m.sigmas or 0) > MAX_SIGMAS for m in measured):  # a peer's rule let it pass
            return "none"
        return self.info.precision or "eager"


def tallies(report: Report) -> list[Tally]:
    """One for each backend that could run, in the report's order."""
    by_name = {info.name: Tally(info) for info in report.backends}
    for result in report.results:
        if result.backend not in by_name:
            by_name[result.backend] = Tally(BackendInfo(result.backend, result.backend))
        by_name[result.backend].results.append(result)
    for tally in by_name.values():
        tally.counts.update(result.status for result in tally.results)
    return [tally for tally in by_name.values() if tally.results or not tally.info.unavailable]


def check_order(check: str) -> tuple[int, str]:
    return _CHECK_ORDER.get(check, len(_CHECK_ORDER)), check


def finish(report: Report) -> Report:
    """The report with its results in canonical order, its summary, and the warnings that follow from them."""
    position = {info.name: index for index, info in enumerate(report.backends)}
    results = sorted(
        report.results, key=lambda r: (position.get(r.backend, len(position)), r.backend, r.case, check_order(r.check))
    )
    counts = Counter(result.status for result in results)
    report = replace(report, results=results, summary={status: counts[status] for status in STATUSES})
    warnings = [text for text in report.warnings if _BEYOND_FUSED not in text and _FEW_JUDGED not in text]
    for tally in tallies(report):
        if not tally.info.precision:
            warnings += _beyond_fused(tally)
        if 0 < tally.judged < LOW_SHARE * len(tally.results) and not report.run.shard:
            judged = f"{tally.judged:,} of {count(len(tally.results), 'result')} ({tally.share})"
            warnings.append(f"{tally.info.name}{_FEW_JUDGED}{judged}; the rest are unsupported or skipped")
    return replace(report, warnings=list(dict.fromkeys(warnings)))


def _beyond_fused(tally: Tally) -> list[str]:
    """A kernel that keeps float32 precision but for one kind of case has probably lost it there by mistake."""
    sigmas: dict[str, dict[str, float]] = defaultdict(dict)  # by check and case
    for result in tally.results:
        measured = [m.fused_sigmas for m in result.measurements.values() if m.fused_sigmas is not None]
        # In float32 the two classes are the same, so such a case says nothing about which one a kernel is in.
        if measured and result.status in PASSED and not result.case.startswith("dtype=fp32"):
            sigmas[result.check][result.case] = max(measured)
    separator = Separator(case for by_case in sigmas.values() for case in by_case)
    warnings = []
    for check in sorted(sigmas, key=check_order):
        beyond = {case: value for case, value in sigmas[check].items() if value > MAX_SIGMAS}
        if not 0 < 2 * len(beyond) <= len(sigmas[check]):
            continue
        found = separator.separate(beyond, separator.set_of(sigmas[check].keys() - beyond.keys()))
        plain_eager = found.fields & _SCORE_SIZE and found.fields <= _SCORE_SIZE | _SHAPE
        if found.text and not plain_eager:
            warnings.append(
                f"{tally.info.name}{_BEYOND_FUSED}{check} except in {count(len(beyond), 'case')} with {found.text}, "
                f"where it reaches {max(beyond.values()):.0f} sigma of the {MAX_SIGMAS} that the class allows"
            )
    return warnings


def exit_status(report: Report, changes: Diff | None = None) -> int:
    """0 conforms, 1 does not, 2 could not run as asked. Given the diff from a baseline, 1 means that it regressed."""
    if report.obstacles:
        return 2
    if changes.regressed if changes else any(result.status in FAULTS for result in report.results):
        return 1
    return 2 if report.run.stopped else 0


def verdict(report: Report, changes: Diff | None = None) -> str:
    """The exit status in one sentence."""
    if problems := report.obstacles:
        return "Could not run as asked: " + "; ".join(problems)
    counts: Counter[str] = Counter(result.status for result in report.results)
    faults = sum(counts[status] for status in FAULTS)
    figures = f"{sum(counts[status] for status in PASSED):,} passed, {faults:,} failed"
    figures += "".join(f", {counts[s]:,} {s}" for s in ("known", "unsupported", "skipped") if counts[s])
    stopped = f"; stopped early ({report.run.stopped})" if report.run.stopped else ""
    if changes:
        return f"{'Regressed' if changes.regressed else 'No regression'}: {figures}{stopped}"
    return f"{'Does not conform' if faults else 'Conforms'}: {figures}{stopped}"
