"""`summary.md`, for a GitHub step summary, and the conformance matrix for a README."""

import re
from collections.abc import Iterable, Iterator, Sequence

from attncheck.cases.checks import DEFAULT_CHECKS
from attncheck.report.failure import as_text, group_lines
from attncheck.report.matrix import Cell, Column, Matrix, build_matrix
from attncheck.results.diff import Diff, entries
from attncheck.results.groups import Group, by_reason
from attncheck.results.model import Report
from attncheck.results.summary import STATUSES, exit_status, verdict
from attncheck.text import count, one_line

MAX_BYTES = 1_000_000  # GitHub drops a step summary of over 1 MiB
_MAX_GROUPS = 50
_MAX_ROWS = 50  # of a list
_MAX_TEXT = 400  # characters in a cell
# The features that people choose a library by.
_HEADLINE = ("gqa", "causal", "window", "mask", "bias", "alibi", "softcap", "sinks", "packed", "paged", "dropout")
_LEGEND = (
    "✓ every judged result passes; a percentage is the share that passes, the rest being known faults or, "
    "with ✗, other faults; – nothing judged, as it is unsupported or was skipped."
)
# All that can start markup, a link, a mention, an emoji or maths. An underscore inside a word cannot.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//|[\w+-]+:)|(?<=www)\.")


def _text(text: str) -> str:
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", one_line(text, _MAX_TEXT))


def _table(head: Sequence[str], rows: Iterable[Sequence[str]], left: int) -> str:
    """The first `left` columns are aligned left, the others centred."""
    rule = ["---" if index < left else ":-:" for index in range(len(head))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *rows))


def _list(title: str, head: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if rows:
        yield f"### {title}"
        yield _table(head, ([_text(cell) for cell in row] for row in rows[:_MAX_ROWS]), len(head))
    if len(rows) > _MAX_ROWS:
        yield f"And {len(rows) - _MAX_ROWS:,} more in report.html."


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _cell(cell: Cell) -> str:
    return {"pass": "✓", "known": cell.passing, "fail": f"**✗&nbsp;{cell.passing}**", "unjudged": "–"}.get(
        cell.state, ""
    )


def _matrix_table(found: Matrix, columns: Sequence[Column], *, graded: bool = False) -> str:
    head = ["backend", *["grade", "judged", "faults"] * graded, *(_text(name) for _, name in columns)]
    rows = []
    for tally, cells in found.rows:
        listed = {f"**{tally.faults:,}**": tally.faults, f"{tally.counts['known']:,}&nbsp;known": tally.counts["known"]}
        faults = " + ".join(text for text, number in listed.items() if number) or "0"
        overall = [_text(tally.grade) or "–", f"{tally.judged:,}", faults] * graded
        rows.append([_text(tally.info.name), *overall, *(_cell(cells[column]) for column in columns)])
    return _table(head, rows, 1)


def matrix(report: Report, *, full: bool = False) -> str:
    """One table of the main dtypes, checks and features or, if `full`, two tables of all of them."""
    return _matrix(build_matrix(report), full=full)


def _matrix(found: Matrix, *, full: bool) -> str:
    if full:
        features = [column for column in found.columns if column[0] == "feature"]
        tables = [_matrix_table(found, [column for column in found.columns if column not in features], graded=True)]
        tables += [_matrix_table(found, features)] if features else []
    else:
        main = {"check": DEFAULT_CHECKS, "feature": _HEADLINE}
        columns = [(kind, name) for kind, name in found.columns if kind == "dtype" or name in main[kind]]
        tables = [_matrix_table(found, columns, graded=True)]
    return "\n\n".join([*tables, _LEGEND])


def render(report: Report, groups: list[Group], changes: Diff | None = None) -> str:
    kept, size = [], 0
    for block in _blocks(report, groups, changes):
        size += len(block.encode()) + 2
        if size > MAX_BYTES:
            kept.append("The rest is in report.html.")
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def _blocks(report: Report, groups: list[Group], changes: Diff | None) -> Iterator[str]:
    """The most important first, since the end may be cut."""
    environment, found = report.environment, build_matrix(report)
    yield f"## {'✅' if exit_status(report, changes) == 0 else '❌'} attncheck"
    yield f"**{_text(verdict(report, changes).strip())}.**"
    facts = [f"rule {report.run.rule}", report.run.config and f"config {report.run.config}", environment.hardware]
    facts += [f"{name} {version}" for name, version in environment.versions.items()]
    yield _text(" · ".join(filter(None, facts)))

    shown = [status for status in STATUSES if any(tally.counts[status] for tally, _ in found.rows)]
    rows = (
        [_text(t.info.name), *(f"{t.counts[s]:,}" for s in shown), _text(t.share), _text(t.grade) or "–"]
        for t, _ in found.rows
    )
    yield _table(["backend", *shown, "judged", "grade"], rows, 1)
    if changes:
        yield from _changes(changes)
    if groups:
        yield "### Failures"
    for group in groups[:_MAX_GROUPS]:
        heading = f"{group.status.upper()}  {group.backend}  {group.check}   {group.extent}"
        yield _fenced(as_text(heading, group_lines(group, report)))
    if len(groups) > _MAX_GROUPS:
        yield f"And {count(len(groups) - _MAX_GROUPS, 'more group')} in report.html."
    yield from _list("Warnings", ["warning"], [[warning] for warning in report.warnings])
    yield "### Matrix"
    yield _matrix(found, full=True)
    for title, statuses in (("Known faults", ("known",)), ("Not judged", ("unsupported", "skipped"))):
        alike = by_reason(result for result in report.results if result.status in statuses)
        reasons = [[e[0].backend, e[0].status, f"{len(e):,}", e[0].known or e[0].reason] for e in alike]
        yield from _list(title, ["backend", "status", "results", "reason"], reasons)
    absent = [[info.name, info.unavailable] for info in report.backends if info.unavailable]
    yield from _list("Unavailable", ["backend", "reason"], absent)


def _changes(changes: Diff) -> Iterator[str]:
    rows = [[e.label, e.backend, e.check, e.extent, e.detail, e.case] for e in entries(changes)]
    yield from _list("Against the baseline", ["", "backend", "check", "cases", "change", "example"], rows)
    yield f"{changes.verdict}."
    for title, settings in (("Changed conventions", changes.conventions), ("Changed environment", changes.environment)):
        yield from _list(title, ["", "baseline", "now"], [[each.name, each.old, each.new] for each in settings])
    yield from _list("Notes on the comparison", ["note"], [[note] for note in changes.notes])
