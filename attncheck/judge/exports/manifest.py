"""Describes an export. docs/your-program.md gives the format."""

from pathlib import Path
from typing import Any

import msgspec

from attncheck.cases import Case
from attncheck.cases.axes import FILE_AXES, names_file
from attncheck.disk import explained
from attncheck.errors import UsageError, within
from attncheck.judge.storing import Versioned, decode

FORMAT = 1
MANIFEST = "export.json"
BACKEND = "backend.py"


class ExportedCase(msgspec.Struct):
    id: str
    inputs: str  # the names of its two files
    outputs: str
    features: list[str]
    options: dict[str, Any]


class Export(Versioned):
    config: str
    rule: str
    checks: list[str]
    cases: list[ExportedCase]


def names_code(case: Case) -> bool:
    return any(names_file(axis, getattr(case, axis)) for axis in FILE_AXES if axis != "values")


def read_export(folder: Path) -> Export:
    """Returns a folder's manifest. It is data, so it may name neither code nor a file outside the folder."""
    path = folder / MANIFEST
    with explained("read", path):
        export = decode(path.read_bytes(), Export, path, FORMAT)
    with within(path):
        for entry in export.cases:
            if names_code(case := Case.parse(entry.id)):
                raise UsageError(f"the case {entry.id} names a function, which is not run from an export")
            if any(Path(name).name != name for name in (entry.inputs, entry.outputs)):
                raise UsageError(f"the files of the case {entry.id} lie outside the folder")
            entry.id = case.id
    return export
