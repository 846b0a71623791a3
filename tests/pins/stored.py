"""Reads and writes the files of pinned values, which hold one entry a line so that a change makes a short diff."""

import json
from pathlib import Path

FOLDER = Path(__file__).parent / "data"


def read(name):
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))


def write(name, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in entries.items())
    (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
