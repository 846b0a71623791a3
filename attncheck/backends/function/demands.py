"""Reads the sizes that a function asks for from its exceptions and its asserts."""

import linecache
import re
import traceback
from collections.abc import Iterator

from attncheck.backends.function.near_names import near_role
from attncheck.cases import Case
from attncheck.cases.axes import find_axis

_AXES = ("batch", "heads", "kv_heads", "dim", "v_dim", "page_size", "q_len", "kv_len", "topk")
_LARGEST = 4096
_NAME = r"(\w+\.(?:shape\[-1\]|size\(-1\))|\w+(?: size| dim(?:ension)?)?)"
_DEMAND = re.compile(_NAME + r"\s*(?:[=!]=|(?:must|should) be|must equal|(?:not )?in)\s*(?:one of )?[(\[{]?(\d+)\b")
_ASSERTED = re.compile(r"^    assert (\w+) == (\d+)(?:,.*)?$", re.MULTILINE)  # in no branch of a function


def _axis(name: str) -> str | None:
    if "-1" in name:
        return "dim"
    name = name.replace(" dimension", " dim").replace(" ", "_")
    axis = find_axis(name) or near_role(name)
    return axis if axis in _AXES else None


def asserted_sizes(source: str, accepted: Case) -> str:
    """Returns a selector for the sizes of an accepted case that the function's source allows alone."""
    sizes = {axis: int(size) for name, size in _ASSERTED.findall(source) if (axis := _axis(name))}
    return ",".join(f"{axis}={size}" for axis, size in sizes.items() if getattr(accepted, axis) == size)


def demanded_sizes(error: BaseException) -> Iterator[dict[str, int]]:
    """Yields sizes to try: first all that the exception names, then each."""
    frames = traceback.extract_tb(error.__traceback__)
    line = (frames[-1].line or "") if frames else ""
    condition = linecache.getline(frames[-1].filename, (frames[-1].lineno or 1) - 1) if line.startswith("raise") else ""
    demands: dict[str, int] = {}
    for name, size in _DEMAND.findall(f"{line}\n{condition}\n{error}"):
        if (axis := _axis(name)) and 0 < int(size) <= _LARGEST:
            demands.setdefault(axis, int(size))
    if len(demands) > 1:
        yield demands
    yield from ({axis: demand} for axis, demand in demands.items())
