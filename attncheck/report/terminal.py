"""Reports for a terminal or a CI log. Every string goes out as `Text`, so that none is read as markup."""

import io
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.console import Console
from rich.text import Text

from attncheck.report.failure import COMMANDS, Line
from attncheck.report.findings import (
    LIMITS_HEADING,
    condition_of,
    extent_of,
    finding_lines,
    label_of,
    refusals_of,
    summary_of,
)
from attncheck.results.diff import Diff, entries
from attncheck.results.findings import by_reason, with_findings
from attncheck.results.model import Finding, Report, Result
from attncheck.results.summary import STATUSES, Tally, exit_status, tallies, verdict_parts
from attncheck.text import count, one_line

MAX_GROUPS = 20
MAX_REASONS = 5
_MAX_COLUMN = 36  # characters of a selector that the others are padded to
MAX_KNOWN = 10
_MAX_REASON = 200  # characters
_COLOURS = {"pass": "green", "fixed": "green", "known": "yellow", "unsupported": "dim", "skipped": "dim"}


def print_report(
    report: Report,
    console: Console,
    *,
    folder: str | os.PathLike[str] | None = None,
    changes: Diff | None = None,
    written: Path | None = None,
) -> None:
    """Prints a run's summary. `changes`, the diff from a baseline, decides the verdict. `written` is a new contract."""
    report = with_findings(report)
    backends = tallies(report)
    if backends:
        console.print(_table(backends), soft_wrap=True)
    _print_findings(report, backends, console, Path(folder) if folder else None)
    _print_harness_faults(report, console)
    owner = _owners(backends)
    skipped = [result for result in report.results if result.status == "skipped" and not result.harness_fault]
    asides = [
        *(_aside("refuses", owner[each.info.name] + text) for each in backends if (text := refusals_of(each.results))),
        *_reasons("known", [result for result in report.results if result.status == "known"], MAX_KNOWN, owner),
        *_reasons("skipped", skipped, MAX_REASONS, owner),
        *(_aside("note", owner[tally.info.name] + note) for tally in backends for note in tally.info.notes),
        *(_aside("warning", warning, "yellow") for warning in report.warnings),
        *_unavailable(report),
    ]
    _print_block(console, asides)
    if changes:
        _print_changes(changes, console)
    ending = [Text(one_line(f"Report: {Path(folder) / 'report.html'}"))] if folder else []
    if written:
        ending.append(Text(one_line(f"Contract: {written}. Hold the kernel to it with --contract {written}")))
    elif any(finding.kind == "limit" for finding in report.findings) and not changes:
        ending.append(Text("To accept the limits: --write-contract FILE, and from then on --contract FILE"))
    style = "bold green" if exit_status(report, changes) == 0 else "bold red"
    headline, figures = map(one_line, verdict_parts(report, changes))
    _print_block(console, [*ending, Text.assemble((f"{headline}:", style), f" {figures}")])


def report_text(
    report: Report, *, folder: str | os.PathLike[str] | None = None, changes: Diff | None = None, colour: bool = False
) -> str:
    text = io.StringIO()
    console = Console(file=text, color_system="standard" if colour else None, force_jupyter=False)
    print_report(report, console, folder=folder, changes=changes)
    return text.getvalue()


def _owners(backends: list[Tally]) -> dict[str, str]:
    """Returns what starts a line about each backend. A single backend is not named again and again."""
    return {tally.info.name: f"{tally.info.name}  " if len(backends) > 1 else "" for tally in backends}


def _print_block(console: Console, lines: Iterable[Text]) -> None:
    """Prints an empty line and then the lines. They are never wrapped, so that ids and commands can be copied."""
    if block := list(lines):
        console.print()
        console.print(Text("\n").join(block), soft_wrap=True)


def _table(backends: list[Tally]) -> Text:
    """Returns the counts of each backend. A rich Table would fold names and figures to fit a narrow log."""
    shown = [s for s in STATUSES if s in ("pass", "fail") or any(tally.counts[s] for tally in backends)]
    rows = [[Text(heading, "bold") for heading in ("backend", *shown, "judged", "grade")]]
    for tally in backends:
        counts = (
            Text(f"{tally.counts[s]:,}", _COLOURS.get(s, "bold red")) if tally.counts[s] else Text("-", "dim")
            for s in shown
        )
        rows.append([Text(one_line(tally.info.name)), *counts, Text(tally.share), Text(one_line(tally.grade) or "-")])
    for position, column in enumerate(list(zip(*rows, strict=True))[:-1]):
        width = max(cell.cell_len for cell in column)
        for cell in column:
            cell.align("right" if position else "left", width)
    return Text("\n").join(Text("  ").join(row) for row in rows)


def _print_failure(console: Console, heading: tuple[str, str, str, str], lines: list[Line], style: str) -> None:
    label, backend, check, extent = map(one_line, heading)
    title = Text.assemble((label, style), f"  {backend}" if backend else "", (f"  {check}", "bold"), f"   {extent}")
    body = (
        Text.assemble((f"  {name:<8}  ", "dim"), (text, "cyan" if name in COMMANDS else "")) for name, text in lines
    )
    _print_block(console, [title, *body])


def _print_findings(report: Report, backends: list[Tally], console: Console, folder: Path | None) -> None:
    owner = _owners(backends)
    bugs = [[finding for finding in tally.findings if finding.kind == "bug"] for tally in backends]
    # Each backend's largest bugs come before any backend's tenth.
    ranked = sorted(((rank, finding) for own in bugs for rank, finding in enumerate(own)), key=lambda pair: pair[0])
    shown = {id(finding) for _, finding in ranked[:MAX_GROUPS]}
    # A limit that is the only finding has the room to be shown in full.
    for finding in report.findings if len(report.findings) == 1 else (f for own in bugs for f in own if id(f) in shown):
        heading = (label_of(finding), owner[finding.backend].rstrip(), condition_of(finding), extent_of(finding))
        _print_failure(console, heading, finding_lines(finding, report, folder), "bold red")
    if len(ranked) > MAX_GROUPS:
        _print_block(console, [Text(f"... and {count(len(ranked) - MAX_GROUPS, 'more bug')} in report.html")])
    for tally in backends if len(report.findings) > 1 else ():
        if limits := [finding for finding in tally.findings if finding.kind == "limit"]:
            _print_block(
                console,
                [Text(one_line(owner[tally.info.name]) + LIMITS_HEADING, "bold yellow"), *_limit_lines(limits, folder)],
            )


def _limit_lines(limits: list[Finding], folder: Path | None) -> Iterator[Text]:
    width = max((size for limit in limits if (size := len(condition_of(limit))) <= _MAX_COLUMN), default=0)
    for limit in limits:
        yield Text.assemble((f"  {condition_of(limit):<{width}}", "bold"), f"  {summary_of(limit)}")
        if script := limit.example.script:
            yield Text(f"  {'':<{width}}  {one_line(str(folder / script) if folder else script)}", "dim")


def _print_harness_faults(report: Report, console: Console) -> None:
    for alike in by_reason(result for result in report.results if result.harness_fault)[:MAX_REASONS]:
        first = alike[0]
        heading = ("HARNESS", first.backend, first.check, f"{count(len(alike), 'result')}: a fault of attncheck itself")
        _print_failure(
            console, heading, [("case", one_line(first.case)), ("reason", one_line(first.reason))], "bold red"
        )


def _aside(label: str, text: str, style: str = "dim") -> Text:
    return Text.assemble((f"{label:<11}  ", style), one_line(text))


def _reasons(label: str, results: list[Result], limit: int, owner: dict[str, str]) -> list[Text]:
    alike = by_reason(results)
    lines = [
        f"{owner[first.backend]}{count(1 + len(rest), 'result')}: {one_line(first.known or first.reason, _MAX_REASON)}"
        for first, *rest in alike[:limit]
    ]
    if rest := alike[limit:]:
        lines.append(f"and {count(sum(map(len, rest)), 'result')} for {count(len(rest), 'other reason')}")
    return [_aside("" if position else label, line, _COLOURS[label]) for position, line in enumerate(lines)]


def _unavailable(report: Report) -> list[Text]:
    """Returns one line for each reason why backends could not run, and one for all the missing libraries."""
    names: dict[str, list[str]] = defaultdict(list)
    missing: dict[str, None] = {}
    for info in report.backends:
        if info.missing_library:
            missing[info.missing_library] = None
        elif info.unavailable:
            names[info.unavailable].append(info.name)
    lines = [f"{', '.join(each)}: {one_line(reason, _MAX_REASON)}" for reason, each in names.items()]
    if missing:
        lines.append(f"not installed: {', '.join(missing)} (see `attncheck backends`)")
    return [_aside("" if position else "unavailable", line) for position, line in enumerate(lines)]


def print_diff(diff: Diff, console: Console) -> None:
    _print_changes(diff, console)
    _print_block(console, [Text(diff.verdict, "bold red" if diff.regressed else "bold green")])


def _print_changes(changes: Diff, console: Console) -> None:
    found = entries(changes)
    for entry in found[:MAX_GROUPS]:
        heading = (entry.label, entry.backend, entry.check, entry.extent)
        lines = [(label, text) for label, text in (("case", entry.case), ("change", entry.detail)) if text]
        _print_failure(console, heading, lines, "bold red" if entry.gates else "bold green")
    if len(found) > MAX_GROUPS:
        _print_block(console, [Text(f"... and {count(len(found) - MAX_GROUPS, 'more group')} of changes")])
    asides = [
        *(_aside("convention", str(setting), "yellow") for setting in changes.conventions),
        *(_aside("environment", str(setting)) for setting in changes.environment),
        *(_aside("note", note) for note in changes.notes),
    ]
    _print_block(console, asides)
