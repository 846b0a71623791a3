"""`--write-known`: adding a run's faults to a known-fault file."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from attncheck.errors import UsageError
from attncheck.files import read_text
from attncheck.report.disk import explained, require_writable, write_atomically
from attncheck.report.groups import failure_groups
from attncheck.report.ids import case_of
from attncheck.report.known import matches_known
from attncheck.report.known_file import FORMAT, load_known
from attncheck.report.model import FAULTS, Report
from attncheck.report.summary import tallies
from attncheck.report.text import one_line

_MAX_REASON = 300  # characters


def write_known(report: Report, path: str | os.PathLike[str]) -> int:
    """Lists, by exact id, each fault of the report that is not yet listed. Returns the number of entries added."""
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
    device = {"device": report.environment.device.partition(":")[0]} if report.environment.device else {}
    entries = [
        {
            "backend": group.backend,
            "check": group.check,
            "status": group.status,
            **device,
            "reason": one_line(group.first.diagnosis if group.first.cause else group.first.reason, _MAX_REASON).strip()
            or group.status,
            "cases": [result.case for result in group.results],
        }
        for group in failure_groups(unlisted)
    ]
    _add_entries(path, entries)  # type: ignore[arg-type]
    return len(entries)


def require_extensible(path: Path) -> None:
    """Raises what `write_known` would, as far as that can be told before a run."""
    if path.suffix.lower() == ".json":
        raise UsageError(f"{path}: known faults are written as .toml or .yaml")
    require_writable(path.parent)
    if os.path.exists(path):
        load_known([path])


def _add_entries(path: Path, entries: Sequence[Mapping[str, str | list[str]]]) -> None:
    """Adds to the file's text, so that its entries and comments stay as they are."""
    require_extensible(path)
    yaml = path.suffix.lower() in (".yaml", ".yml")
    with explained("read", path):
        old = read_text(path) if path.exists() else ""
    text = old.replace("\r\n", "\n").rstrip("\n") or f"format{':' if yaml else ' ='} {FORMAT}"
    if entries:
        text = _add_yaml(text + "\n", entries) if yaml else "\n\n".join([text, *map(_toml_entry, entries)])
    expected = len(entries) + (len(load_known([path])) if old else 0)

    def verify(draft: Path) -> None:
        try:
            if len(load_known([draft])) != expected:
                raise UsageError("its list of faults is not laid out one entry after another")
        except UsageError as error:
            raise UsageError(f"cannot add to {path}: {str(error).removeprefix(f'{draft}: ')}") from None

    text = text.rstrip("\n") + "\n"
    write_atomically(path, text.replace("\n", "\r\n" if "\r\n" in old else "\n").encode(), verify=verify)


def _quoted(text: str) -> str:
    """A string that TOML and YAML read alike."""
    plain = text.encode(errors="replace").decode().replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in plain) + '"'


def _toml_entry(entry: Mapping[str, str | list[str]]) -> str:
    lines = ["[[fault]]"]
    for key, value in entry.items():
        if isinstance(value, str):
            lines.append(f"{key} = {_quoted(value)}")
        else:
            lines += [f"{key} = [", *(f"  {_quoted(item)}," for item in value), "]"]
    return "\n".join(lines)


def _add_yaml(text: str, entries: Sequence[Mapping[str, str | list[str]]]) -> str:
    text = re.sub(r"(?m)^(faults?:)[ ]*\[\]", r"\1", text)
    # The key's line, and all that follows it up to the next key of the top level.
    block = re.search(r"(?mi)^faults?:.*\n(?:(?:[ #].*|-(?: .*)?)?\n)*", text)
    if block is None:
        return _add_yaml(text + "fault:\n", entries)
    item = re.search(r"(?m)^( *)-\s", block[0])
    lines = []
    for entry in entries:
        for position, (key, value) in enumerate(entry.items()):
            start = f"{'  ' if position else '- '}{key}:"
            if isinstance(value, str):
                lines.append(f"{start} {_quoted(value)}")
            else:
                lines += [start, *(f"    - {_quoted(each)}" for each in value)]
    added = "".join(f"{item[1] if item else '  '}{line}\n" for line in lines)
    return text[: block.end()] + added + text[block.end() :]
