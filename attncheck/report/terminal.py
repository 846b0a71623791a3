"""Reports for a terminal or a CI log. Every string goes out as `Text`, so that none is read as markup."""

import io
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console
from rich.text import Text

from attncheck.report.failure import COMMANDS, Line, group_lines
from attncheck.results.diff import Diff, entries
from attncheck.results.groups import Group, by_reason, failure_groups
from attncheck.results.model import Report, Result
from attncheck.results.summary import STATUSES, Tally, exit_status, tallies, verdict
from attncheck.text import count, one_line

MAX_GROUPS = 20
MAX_REASONS = 5  # of each kind: unsupported, skipped
MAX_KNOWN = 10
_MAX_REASON = 200  # characters
_COLOURS = {"pass": "green", "fixed": "green", "known": "yellow", "unsupported": "dim", "skipped": "dim"}


def print_report(
    report: Report, console: Console, *, folder: str | os.PathLike[str] | None = None, changes: Diff | None = None
) -> None:
    """Prints a run's summary. If `changes`, the diff from a baseline, is given, it also decides the verdict."""
    backends = tallies(report)
    if backends:
        console.print(_table(backends), soft_wrap=True)
    _print_groups(failure_groups(report.results), report, console, Path(folder) if folder else None)
    _print_harness_faults(report, console)
    asides = [
        *_reasons("known", [r for r in report.results if r.status == "known"], MAX_KNOWN),
        *_reasons("unsupported", [r for r in report.results if r.status == "unsupported"], MAX_REASONS),
        *_reasons("skipped", [r for r in report.results if r.status == "skipped" and not r.harness_fault], MAX_REASONS),
        *(_aside("note", f"{tally.info.name}  {note}") for tally in backends for note in tally.info.notes),
        *(_aside("warning", warning, "yellow") for warning in report.warnings),
        *_unavailable(report),
    ]
    _print_block(console, asides)
    if changes:
        _print_changes(changes, console)
    style = "bold green" if exit_status(report, changes) == 0 else "bold red"
    ending = [Text(one_line(verdict(report, changes)), style)]
    _print_block(console, ending + ([Text(one_line(f"Report: {Path(folder) / 'report.html'}"))] if folder else []))


def report_text(
    report: Report, *, folder: str | os.PathLike[str] | None = None, changes: Diff | None = None, colour: bool = False
) -> str:
    text = io.StringIO()
    console = Console(file=text, color_system="standard" if colour else None, force_jupyter=False)
    print_report(report, console, folder=folder, changes=changes)
    return text.getvalue()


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
    title = Text.assemble((label, style), "  ", (backend, "bold"), f"  {check}   {extent}")
    body = (
        Text.assemble((f"  {name:<8}  ", "dim"), (text, "cyan" if name in COMMANDS else "")) for name, text in lines
    )
    _print_block(console, [title, *body])


def _print_groups(groups: list[Group], report: Report, console: Console, folder: Path | None) -> None:
    # Each backend's largest groups come before any backend's tenth.
    rank: dict[int, int] = {}
    for backend in {group.backend for group in groups}:
        own = sorted((group for group in groups if group.backend == backend), key=lambda group: -len(group.results))
        rank |= {id(group): position for position, group in enumerate(own)}
    shown = {id(group) for group in sorted(groups, key=lambda group: rank[id(group)])[:MAX_GROUPS]}
    for group in (group for group in groups if id(group) in shown):
        heading = (group.status.upper(), group.backend, group.check, group.extent)
        _print_failure(console, heading, group_lines(group, report, folder), "bold red")
    if len(groups) > MAX_GROUPS:
        _print_block(console, [Text(f"... and {count(len(groups) - MAX_GROUPS, 'more group')} in report.html")])


def _print_harness_faults(report: Report, console: Console) -> None:
    for alike in by_reason(result for result in report.results if result.harness_fault)[:MAX_REASONS]:
        first = alike[0]
        heading = ("HARNESS", first.backend, first.check, f"{count(len(alike), 'result')}: a fault of attncheck itself")
        _print_failure(
            console, heading, [("case", one_line(first.case)), ("reason", one_line(first.reason))], "bold red"
        )


def _aside(label: str, text: str, style: str = "dim") -> Text:
    return Text.assemble((f"{label:<11}  ", style), one_line(text))


def _reasons(label: str, results: list[Result], limit: int) -> list[Text]:
    alike = by_reason(results)
    lines = [
        f"{each[0].backend}  {count(len(each), 'result')}: {one_line(each[0].known or each[0].reason, _MAX_REASON)}"
        for each in alike[:limit]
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
        lines = [("case", entry.case), ("change", entry.detail)]
        _print_failure(console, heading, lines, "bold red" if entry.gates else "bold green")
    if len(found) > MAX_GROUPS:
        _print_block(console, [Text(f"... and {count(len(found) - MAX_GROUPS, 'more group')} of changes")])
    asides = [
        *(_aside("convention", str(setting), "yellow") for setting in changes.conventions),
        *(_aside("environment", str(setting)) for setting in changes.environment),
        *(_aside("note", note) for note in changes.notes),
    ]
    _print_block(console, asides)
