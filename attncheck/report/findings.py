"""Puts findings into words, the same in every report."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from attncheck.report.failure import Line, effect_of, result_lines
from attncheck.results.departures import departure_of
from attncheck.results.findings import by_reason
from attncheck.results.model import Finding, Report, Result
from attncheck.text import count, one_line

LIMITS_HEADING = "Unchecked limits: it accepts these and goes wrong"
_MAX_REFUSALS = 8
_MAX_REFUSAL = 90  # characters


def label_of(finding: Finding) -> str:
    return finding.kind.upper()


def condition_of(finding: Finding) -> str:
    """Returns the finding's selector, or what stands in its place."""
    return one_line(finding.selector) or ("every case" if finding.isolated else "not isolated")


def extent_of(finding: Finding) -> str:
    """Returns how many results the finding explains, and of which checks."""
    return one_line(f"{count(finding.results, 'result')} of {', '.join(finding.checks)}")


def heading_of(finding: Finding) -> str:
    return f"{label_of(finding)}  {one_line(finding.backend)}  {condition_of(finding)}   {extent_of(finding)}"


def summary_of(finding: Finding) -> str:
    """Returns what goes wrong, in one line."""
    effect = finding.example.diagnosis if finding.cause else effect_of(finding.example)
    return one_line(f"{finding.words}: {effect}" if finding.words else effect, 300)


def finding_lines(finding: Finding, report: Report, folder: Path | None = None) -> list[Line]:
    info = next((info for info in report.backends if info.name == finding.backend), None)
    lines = result_lines(finding.example, info, report.run, device=report.environment.device, folder=folder)
    status = finding.example.status
    lines = [(status if label == "reason" and status != "fail" else label, text) for label, text in lines]
    if meant := departure_of(finding, info):
        advice = f"If {meant.words}, declare {meant.declaration}, or uncomment that in its contract."
        lines.insert(1, ("meant?", advice))
    return [("class", one_line(finding.words)), *lines] if finding.words else lines


def refusals_of(results: Sequence[Result]) -> str:
    """Returns the reasons why one backend's results are unsupported, the most common first."""
    alike = by_reason(result for result in results if result.status == "unsupported")

    def parts() -> Iterator[str]:
        yield from (f"{one_line(each[0].reason, _MAX_REFUSAL)} ({len(each):,})" for each in alike[:_MAX_REFUSALS])
        if rest := alike[_MAX_REFUSALS:]:
            yield f"{count(len(rest), 'other reason')} ({sum(map(len, rest)):,})"

    return "; ".join(parts())
