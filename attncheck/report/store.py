"""Writes a run's reports in every format."""

import os
from pathlib import Path
from typing import Any

import msgspec

from attncheck.disk import write_atomically
from attncheck.errors import UsageError
from attncheck.results.findings import with_findings
from attncheck.results.model import FORMAT, Report
from attncheck.results.store import encode_report, load_report

__all__ = ["load_report", "schema", "write_report"]


def write_report(report: Report, folder: str | os.PathLike[str], *, baseline: Report | None = None) -> None:
    """Writes `report.json`, and then the reports that can be made again from it."""
    folder, report = Path(folder), with_findings(report)
    write_atomically(folder / "report.json", encode_report(report))

    # Jinja and NumPy are slow to import, and the journal's users need neither.
    from attncheck.report import html, junit, markdown
    from attncheck.results import diff

    changes = diff.diff(baseline, report) if baseline else None
    for name, render in (("junit.xml", junit.render), ("summary.md", markdown.render), ("report.html", html.render)):
        try:
            write_atomically(folder / name, render(report, changes).encode())
        except UsageError as error:
            raise UsageError(f"{error}; report.json is whole, and `attncheck report` makes the rest from it") from None


def schema() -> dict[str, Any]:
    """Returns the JSON Schema of `report.json`."""
    generated = msgspec.json.schema(Report)
    report = generated["$defs"]["Report"]
    report["required"] = ["format", "environment", "summary", "results"]
    report["properties"]["format"] = {"const": FORMAT}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "attncheck report", **generated}
