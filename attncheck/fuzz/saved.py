"""Reads and extends the file of saved findings, whose cases later runs replay first."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import tomli_w

from attncheck.cases import Case
from attncheck.cases.checks import read_checks
from attncheck.disk import write_atomically
from attncheck.errors import UsageError, within
from attncheck.files import read_table
from attncheck.results.model import FAULTS, Report

FORMAT = 1
_HEADER = "# Faults that `attncheck fuzz` found. Later runs replay these cases first, also once they pass.\n"


class SavedFinding(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    backend: str
    check: str
    cases: list[str]  # the smallest, and one as it was drawn
    selector: str = ""  # this and the cause are for the reader
    cause: str = ""


class _File(msgspec.Struct, forbid_unknown_fields=True):
    format: int
    finding: list[SavedFinding] = []


def load_saved(path: Path) -> list[SavedFinding]:
    """Returns the findings in a file, or none if there is no file yet."""
    if not path.exists():
        return []
    raw = read_table(path)
    with within(path):
        if isinstance(version := raw.get("format"), int) and version > FORMAT:
            raise UsageError(f"has format {version}, newer than this version's {FORMAT}; upgrade attncheck")
        try:
            findings = msgspec.convert(raw, _File).finding
        except msgspec.ValidationError as error:
            raise UsageError(f"is not a file of saved findings: {error}") from None
        for saved in findings:
            read_checks([saved.check])
            saved.cases = [Case.parse(text).id for text in saved.cases]
    return findings


def save_findings(path: Path, report: Report) -> int:
    """Adds the findings that no saved case shows already. Returns how many those are."""
    earlier = load_saved(path)
    if new := list(_unsaved(report, earlier)):
        entries = (f"\n[[finding]]\n{tomli_w.dumps(msgspec.to_builtins(saved))}" for saved in [*earlier, *new])
        write_atomically(path, f"{_HEADER}format = {FORMAT}\n{''.join(entries)}".encode())
    return len(new)


def _unsaved(report: Report, earlier: list[SavedFinding]) -> Iterator[SavedFinding]:
    keys = {(saved.backend, case, saved.check) for saved in earlier for case in saved.cases}
    for number, finding in enumerate(report.findings, 1):
        members = [result for result in report.results if result.finding == number and result.status in FAULTS]
        if not any(result.key in keys for result in members):
            example = finding.example
            drawn = [result.case for result in members if result.check == example.check][:1]
            cases = list(dict.fromkeys([example.smallest or example.case, *drawn]))
            yield SavedFinding(finding.backend, example.check, cases, finding.selector, finding.cause)
