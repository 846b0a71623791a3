"""Reads the sizes that a function asks for from the exception with which it turned a call down."""

import linecache
import re
import traceback
from collections.abc import Iterator

from attncheck.backends.function.near_names import near_role
from attncheck.cases.axes import find_axis

_AXES = ("batch", "heads", "kv_heads", "dim", "v_dim", "page_size", "q_len", "kv_len")
_LARGEST = 4096
_NAME = r"(\w+\.(?:shape\[-1\]|size\(-1\))|\w+(?: size| dim(?:ension)?)?)"
_DEMAND = re.compile(_NAME + r"\s*(?:[=!]=|(?:must|should) be|must equal|(?:not )?in)\s*(?:one of )?[(\[{]?(\d+)\b")
_ONLY = re.compile(r"assert\s+\w+\s*==\s*\d+\s*(,.*)?")


def _axis(name: str) -> str | None:
    if "-1" in name:
        return "dim"
    name = name.replace(" dimension", " dim").replace(" ", "_")
    axis = find_axis(name) or near_role(name)
    return axis if axis in _AXES else None


def demanded_sizes(error: BaseException) -> Iterator[dict[str, tuple[int, bool]]]:
    """Yields sizes to try, each with whether an `assert` allows no other: first all that are named, then each."""
    frames = traceback.extract_tb(error.__traceback__)
    line = (frames[-1].line or "") if frames else ""
    condition = linecache.getline(frames[-1].filename, (frames[-1].lineno or 1) - 1) if line.startswith("raise") else ""
    demands: dict[str, tuple[int, bool]] = {}
    for name, size in _DEMAND.findall(f"{line}\n{condition}\n{error}"):
        if (axis := _axis(name)) and 0 < int(size) <= _LARGEST:
            demands.setdefault(axis, (int(size), bool(_ONLY.fullmatch(line))))
    if len(demands) > 1:
        yield demands
    yield from ({axis: demand} for axis, demand in demands.items())
