"""Adds a run's faults to a known-fault file, for `--write-known`."""

import math
import os
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from attncheck.disk import explained, require_writable, write_atomically
from attncheck.errors import UsageError
from attncheck.files import read_text
from attncheck.results.ids import case_of, cost_of
from attncheck.results.known import matches_known
from attncheck.results.known_file import FORMAT, load_known
from attncheck.results.known_scope import device_kind
from attncheck.results.model import FAULTS, Finding, Report, Result
from attncheck.results.summary import tallies
from attncheck.results.symptom import kind_of, symptom_of
from attncheck.text import one_line

_MAX_REASON = 300  # characters


def write_known(report: Report, path: str | os.PathLike[str]) -> int:
    """Lists each fault that is not yet listed, by exact id and with its symptom. Returns the number of new entries."""
    path = Path(path)
    existing = load_known([path]) if os.path.exists(path) else []
    unlisted = [
        result
        for tally in tallies(report)
        for result in tally.results
        if result.status in FAULTS
        and case_of(result.case)
        and not matches_known(existing, result, tally.info, report.environment)
    ]
    device = device_kind(report.environment)
    entries = list(_entries(unlisted, report.findings, device))
    _add_entries(path, entries)
    return len(entries)


def _entries(faults: list[Result], findings: list[Finding], device: str) -> Iterator[dict[str, Any]]:
    """Yields an entry for each kind and size of a finding's faults, so that a large one does not excuse a small one."""
    alike: dict[object, list[Result]] = defaultdict(list)
    for fault in sorted(faults, key=lambda fault: (fault.finding, cost_of(fault.case))):
        alike[fault.backend, fault.finding, fault.check, fault.status, kind_of(fault)].append(fault)
    for results in alike.values():
        first = results[0]
        finding = findings[first.finding - 1] if 0 < first.finding <= len(findings) else None
        reason = finding.example.diagnosis if finding and finding.cause else first.reason
        yield {
            "backend": first.backend,
            "check": first.check,
            "status": first.status,
            **({"device": device} if device else {}),
            "reason": one_line(reason, _MAX_REASON).strip() or first.status,
            **msgspec.to_builtins(symptom_of(results)),
            "cases": [result.case for result in results],
        }


def require_extensible(path: Path) -> None:
    """Raises `UsageError` before a run if `write_known` will not be able to add to this file."""
    if path.suffix.lower() == ".json":
        raise UsageError(f"{path}: known faults are written as .toml or .yaml")
    require_writable(path.parent)
    if os.path.exists(path):
        load_known([path])


def _add_entries(path: Path, entries: Sequence[dict[str, Any]]) -> None:
    """Adds to the file's text, so that its entries and comments stay as they are."""
    require_extensible(path)
    yaml = path.suffix.lower() in (".yaml", ".yml")
    with explained("read", path):
        old = read_text(path) if path.exists() else ""
    text = old.replace("\r\n", "\n").rstrip("\n") or f"format{':' if yaml else ' ='} {FORMAT}"
    if entries:
        text = _add_yaml(text + "\n", entries) if yaml else f"{text}\n\n{tomli_w.dumps({'fault': entries}, indent=2)}"
    expected = len(entries) + (len(load_known([path])) if old else 0)

    def verify(draft: Path) -> None:
        try:
            if len(load_known([draft])) != expected:
                raise UsageError("its list of faults is not laid out one entry after another")
        except UsageError as error:
            raise UsageError(f"cannot add to {path}: {str(error).removeprefix(f'{draft}: ')}") from None

    text = text.rstrip("\n") + "\n"
    write_atomically(
        path, text.replace("\n", "\r\n" if "\r\n" in old else "\n").encode(errors="replace"), verify=verify
    )


def _add_yaml(text: str, entries: Sequence[dict[str, Any]]) -> str:
    import yaml

    text = re.sub(r"(?m)^(faults?:)[ ]*\[\]", r"\1", text)
    # The key's line, and all that follows it up to the next key of the top level.
    block = re.search(r"(?mi)^faults?:.*\n(?:(?:[ #].*|-(?: .*)?)?\n)*", text)
    if block is None:
        return _add_yaml(text + "fault:\n", entries)
    item = re.search(r"(?m)^( *)-\s", block[0])
    dumped = yaml.safe_dump(entries, sort_keys=False, width=math.inf)
    added = textwrap.indent(dumped, item[1] if item else "  ")
    return text[: block.end()] + added + text[block.end() :]
