"""`report.html`: one file with no outside references.

Jinja renders what is read at once. The results go in as columns of JSON, from which the page's script draws a
screenful at a time.
"""

import base64
import hashlib
import json
import statistics
from collections import defaultdict
from collections.abc import Iterable
from importlib.resources import files
from itertools import groupby
from typing import Any

import jinja2
from markupsafe import Markup

from attncheck.report.failure import COMMANDS, rerun_options
from attncheck.report.findings import condition_of, extent_of, finding_lines
from attncheck.report.matrix import Matrix, build_matrix, columns_of
from attncheck.results.diff import Diff, entries
from attncheck.results.findings import by_reason
from attncheck.results.ids import case_of
from attncheck.results.model import FAULTS, Measurement, Report, Result
from attncheck.results.summary import STATUSES, exit_status, verdict_parts
from attncheck.text import count, one_line, visible

MAX_FINDINGS = 300  # shown in full; the table of results holds the rest
MAX_ROWS = 500  # of a list of reasons or changes
_MAX_REASON = 400  # characters, in the table of results
_MAX_TRACEBACK = 6000  # characters, from its end
_PLAIN_LENGTHS = 3  # a curve uses only normal values if they span this many lengths


def _asset(name: str) -> str:
    return files("attncheck.report").joinpath("page", name).read_text(encoding="utf-8")


def render(report: Report, changes: Diff | None = None) -> str:
    jinja = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
    )
    matrix, shown = build_matrix(report), report.findings[:MAX_FINDINGS]
    data = _results(report, matrix) | {"curves": _curves(report.results)}
    script = _asset("draw.js") + _asset("report.js")
    headline, figures = verdict_parts(report, changes)
    return jinja.from_string(_asset("report.html.jinja")).render(
        report=report,
        ok=exit_status(report, changes) == 0,
        headline=headline,
        figures=figures,
        statuses=[status for status in STATUSES if any(tally.counts[status] for tally, _ in matrix.rows)],
        matrix=matrix,
        backend_index={tally.info.name: str(index) for index, (tally, _) in enumerate(matrix.rows)},
        kinds=[(kind, len(list(columns))) for kind, columns in groupby(matrix.columns, lambda column: column[0])],
        findings=[(each, finding_lines(each, report)) for each in shown],
        condition_of=condition_of,
        extent_of=extent_of,
        known=by_reason(result for result in report.results if result.status == "known")[:MAX_ROWS],
        unjudged=by_reason(r for r in report.results if r.status in ("unsupported", "skipped"))[:MAX_ROWS],
        changes=changes,
        entries=entries(changes)[:MAX_ROWS] if changes else [],
        commands=COMMANDS,
        max_traceback=_MAX_TRACEBACK,
        count=count,
        style=Markup(_asset("report.css")),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
        # With no `<` left, nothing in the data can end its element.
        data=Markup(json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")),
    )


def _shown(value: object) -> object:
    if type(value) is int:
        return f"{value:,}"
    return visible(value) if type(value) is str else value


def _indexed(values: Iterable[str]) -> tuple[list[str], list[int]]:
    """Returns the distinct values, and each value's index among them."""
    index: dict[str, int] = {}
    codes = [index.setdefault(value, len(index)) for value in values]
    return list(index), codes


def _short(value: float | None) -> float | None:
    return float(f"{value:.3g}") if value is not None and abs(value) < 1e300 else None


def _worst(result: Result, name: str) -> float | None:
    values = [value for each in result.measurements.values() if (value := getattr(each, name)) is not None]
    return _short(max(values, default=None))


def _results(report: Report, matrix: Matrix) -> dict[str, Any]:
    results = report.results
    backends = [tally.info for tally, _ in matrix.rows]
    backend_index = {info.name: index for index, info in enumerate(backends)}
    column_index = {column: index for index, column in enumerate(matrix.columns)}
    cases, case_codes = _indexed(result.case for result in results)
    checks, check_codes = _indexed(result.check for result in results)
    reasons, reason_codes = _indexed(" · ".join(filter(None, (r.known, r.reason, r.diagnosis))) for r in results)
    run, device = report.run, report.environment.device
    return {
        "backends": [one_line(info.name) for info in backends],
        "statuses": STATUSES,
        "faults": FAULTS,
        "columns": [[kind, one_line(name)] for kind, name in matrix.columns],
        "cases": [one_line(case) for case in cases],
        "caseColumns": [[column_index[column] for column in columns_of(case)] for case in cases],
        "checks": [one_line(check) for check in checks],
        "reasons": [one_line(reason, _MAX_REASON) for reason in reasons],
        "rerun": [[rerun_options(info.spec, check, run, device) for check in checks] for info in backends],
        "backend": [backend_index[result.backend] for result in results],
        "case": case_codes,
        "check": check_codes,
        "status": [STATUSES.index(result.status) for result in results],
        "reason": reason_codes,
        "finding": [result.finding - 1 for result in results],
        "sigmas": [_worst(result, "sigmas") for result in results],
        "ratio": [_worst(result, "max_ratio") for result in results],
    }


def _curves(results: list[Result]) -> list[dict[str, Any]]:
    """Returns a curve of error against the number of keys for each backend, dtype and tensor."""
    # By backend, dtype and tensor; then by whether the values are normal; then by length, in powers of two.
    bins: dict[tuple[str, str, str], tuple[dict[int, list[Measurement]], ...]] = defaultdict(
        lambda: (defaultdict(list), defaultdict(list))
    )
    for result in results:
        case = case_of(result.case) if result.measurements else None
        if case is None or case.empty:
            continue
        for tensor, measurement in result.measurements.items():
            if _short(measurement.max_error) is not None and _short(measurement.pytorch_error) is not None:
                every, normal = bins[result.backend, case.dtype, tensor]
                for by_length in (every, normal) if case.values == "normal" else (every,):
                    by_length[1 << (case.kv_len - 1).bit_length()].append(measurement)
    curves = []
    for (backend, dtype, tensor), (every, normal) in bins.items():
        plain = len(normal) >= min(_PLAIN_LENGTHS, len(every))
        points = [_point(length, measured) for length, measured in sorted((normal if plain else every).items())]
        names = {"backend": one_line(backend), "dtype": dtype, "tensor": one_line(tensor)}
        curves.append(names | {"values": "normal values" if plain else "all values", "points": points})
    return curves


def _point(length: int, measured: list[Measurement]) -> dict[str, float | None]:
    return {
        "length": length,
        "cases": len(measured),
        "error": _short(statistics.median(each.max_error or 0 for each in measured)),
        "pytorch": _short(statistics.median(each.pytorch_error or 0 for each in measured)),
        "failing": _short(max((each.max_error or 0 for each in measured if not each.ok), default=None)),
    }
