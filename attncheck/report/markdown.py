"""`summary.md`, for a GitHub step summary, and the conformance matrix for a README."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from attncheck.report.failure import as_text
from attncheck.report.findings import LIMITS_HEADING, condition_of, finding_lines, heading_of, summary_of
from attncheck.report.matrix import Cell, Column, Matrix, build_matrix, build_overview
from attncheck.results.diff import Diff, entries
from attncheck.results.findings import by_reason
from attncheck.results.model import Report
from attncheck.results.summary import STATUSES, Tally, exit_status, verdict
from attncheck.text import count, one_line

MAX_BYTES = 1_000_000  # GitHub drops a step summary of over 1 MiB
_MAX_BUGS = 50
_MAX_ROWS = 50  # of a list
_MAX_TEXT = 400  # characters in a cell
_MAX_VERDICT = 1000
_LEGEND = (
    "✓ every judged result passes; a percentage is the share that passes, the rest being known faults or, "
    "with ✗, other faults; – nothing judged, as it is unsupported or was skipped."
)
_OVERVIEW_LEGEND = (
    "+N counts the extra roundings in a grade. fwd: output and LSE; bwd: gradients; masks: causal, windows and any "
    "other; scores: bias, ALiBi and any other change to them; ragged: packed batches and caches."
)
# Matches whatever can start markup, a link, a mention, an emoji or maths. An underscore inside a word cannot.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//|[\w+-]+:)|(?<=www)\.")


def _text(text: str, limit: int = _MAX_TEXT) -> str:
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", one_line(text, limit))


def _table(head: Sequence[str], rows: Iterable[Sequence[str]], left: int) -> str:
    """Returns a Markdown table whose first `left` columns are aligned left and whose others are centred."""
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


def _matrix_table(found: Matrix, columns: Sequence[Column], grade: Callable[[str], str] | None = None) -> str:
    """Returns a table of these columns. With a function that writes a grade, each backend's totals come first."""
    overall = ["grade", "judged", "faults"] if grade else []
    rows = [
        [
            _text(tally.info.name),
            *(_overall(tally, grade) if grade else []),
            *(_cell(cells[column]) for column in columns),
        ]
        for tally, cells in found.rows
    ]
    return _table(["backend", *overall, *(_text(name) for _, name in columns)], rows, 1)


def _short_grade(grade: str) -> str:
    base, *extras = grade.split("+")
    return _text(f"{base}+{len(extras)}" if extras else base)


def _overall(tally: Tally, grade: Callable[[str], str]) -> list[str]:
    """Returns the cells for a backend's grade, judged results and faults."""
    faults = [f"**{tally.faults:,}**"] if tally.faults else []
    if known := tally.counts["known"]:
        faults.append(f"{known:,}&nbsp;known")
    return [grade(tally.grade) or "–", f"{tally.judged:,}", " + ".join(faults) or "0"]


def matrix(report: Report, *, full: bool = False) -> str:
    """Returns one table that fits a screen or, if `full`, two tables of every dtype, check and feature."""
    if full:
        return _full_matrix(build_matrix(report))
    found = build_overview(report)
    return "\n\n".join([_matrix_table(found, found.columns, _short_grade), f"{_LEGEND} {_OVERVIEW_LEGEND}"])


def _full_matrix(found: Matrix) -> str:
    features = [column for column in found.columns if column[0] == "feature"]
    tables = [_matrix_table(found, [column for column in found.columns if column not in features], _text)]
    tables += [_matrix_table(found, features)] if features else []
    return "\n\n".join([*tables, _LEGEND])


def render(report: Report, changes: Diff | None = None) -> str:
    kept, size = [], 0
    for block in _blocks(report, changes):
        size += len(block.encode()) + 2
        if size > MAX_BYTES:
            kept.append("The rest is in report.html.")
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def _blocks(report: Report, changes: Diff | None) -> Iterator[str]:
    """Yields the summary's blocks, the most important first, since the end may be cut."""
    environment, found = report.environment, build_matrix(report)
    yield f"## {'✅' if exit_status(report, changes) == 0 else '❌'} attncheck"
    yield f"**{_text(verdict(report, changes).strip(), _MAX_VERDICT)}.**"
    facts = [f"rule {report.run.rule}", report.run.config and f"config {report.run.config}", environment.hardware]
    facts += [f"{name} {version}" for name, version in environment.versions.items()]
    yield _text(" · ".join(filter(None, facts)))

    shown = [status for status in STATUSES if any(tally.counts[status] for tally, _ in found.rows)]
    rows = (
        [_text(t.info.name), *(f"{t.counts[s]:,}" for s in shown), _text(t.share), _text(t.grade) or "–"]
        for t, _ in found.rows
    )
    yield _table(["backend", *shown, "judged", "grade"], rows, 1)
    yield from _findings(report)
    if changes:
        yield from _changes(changes)
    yield from _list("Warnings", ["warning"], [[warning] for warning in report.warnings])
    yield "### Matrix"
    yield _full_matrix(found)
    for title, statuses in (("Known faults", ("known",)), ("Not judged", ("unsupported", "skipped"))):
        alike = by_reason(result for result in report.results if result.status in statuses)
        reasons = [[e[0].backend, e[0].status, f"{len(e):,}", e[0].known or e[0].reason] for e in alike]
        yield from _list(title, ["backend", "status", "results", "reason"], reasons)
    absent = [[info.name, info.unavailable] for info in report.backends if info.unavailable]
    yield from _list("Unavailable", ["backend", "reason"], absent)


def _findings(report: Report) -> Iterator[str]:
    bugs = [finding for finding in report.findings if finding.kind == "bug"]
    if bugs:
        yield "### Bugs"
    for finding in bugs[:_MAX_BUGS]:
        yield _fenced(as_text(heading_of(finding), finding_lines(finding, report)))
    if len(bugs) > _MAX_BUGS:
        yield f"And {count(len(bugs) - _MAX_BUGS, 'more bug')} in report.html."
    limits = [finding for finding in report.findings if finding.kind == "limit"]
    rows = [
        [each.backend, condition_of(each), summary_of(each), f"{each.results:,}", each.example.script]
        for each in limits
    ]
    yield from _list(LIMITS_HEADING, ["backend", "cases", "what goes wrong", "results", "script"], rows)


def _changes(changes: Diff) -> Iterator[str]:
    rows = [[e.label, e.backend, e.check, e.extent, e.detail, e.case] for e in entries(changes)]
    yield from _list("Against the baseline", ["", "backend", "check", "cases", "change", "example"], rows)
    yield f"{changes.verdict}."
    for title, settings in (("Changed conventions", changes.conventions), ("Changed environment", changes.environment)):
        yield from _list(title, ["", "baseline", "now"], [[each.name, each.old, each.new] for each in settings])
    yield from _list("Notes on the comparison", ["note"], [[note] for note in changes.notes])
