"""Reads the sizes that a function asks for from its exceptions and its asserts."""

import linecache
import re
import traceback
from collections.abc import Iterator

from torch import Tensor

from attncheck.backends.function.near_names import near_role
from attncheck.backends.function.roles import ROLE_OF_NAME
from attncheck.cases import Case
from attncheck.cases.axes import find_axis

_OF_A_MODEL = ("heads", "kv_heads", "dim", "v_dim", "page_size", "topk")
_AXES = (*_OF_A_MODEL, "group", "batch", "q_len", "kv_len")
_LARGEST = 4096
_NAME = r"(\w+\.(?:shape\[-?\d\]|size\(-?\d\))|\w+(?: size| dim(?:ension)?)?)"
_DEMAND = re.compile(_NAME + r"\s*(?:[=!<>]=|(?:must|should) be|must equal|(?:not )?in)\s*(?:one of )?[(\[{]?(\w+)\b")
_LAST_OF_A_SHAPE = re.compile(r"[\[(](?:[A-Za-z_]\w*, ){2,3}(\d+)[\])]")  # as in "expected [tokens, heads, 512]"
_ASSERTED = re.compile(r"^    assert (\w+) == (\d+)(?:,.*)?$", re.MULTILINE)  # in no branch of a function


def _axis(name: str) -> str | None:
    if "." in name:
        return "dim" if "-1" in name else None
    name = name.replace(" dimension", " dim").replace(" ", "_")
    axis = find_axis(name) or ROLE_OF_NAME.get(name) or near_role(name)
    axis = "q_len" if axis == "max_q_len" else axis
    return axis if axis in _AXES else None


def asserted_sizes(source: str, accepted: Case) -> str:
    """Returns a selector for the sizes of an accepted case that the function's source allows alone."""
    sizes = {axis: int(size) for name, size in _ASSERTED.findall(source) if (axis := _axis(name))}
    return ",".join(f"{axis}={size}" for axis, size in sizes.items() if getattr(accepted, axis) == size)


def _sizes_in_frame(error: BaseException) -> dict[str, int]:
    """Returns the whole numbers where the exception was raised, and the tensors' sizes, each under its source."""
    found: dict[str, int] = {}
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[-1:]:
        for name, value in (frame.f_globals | dict(frame.f_locals)).items():
            found |= {name: value} if type(value) is int else {}
            shape = value.shape if isinstance(value, Tensor) else ()
            for axis in range(-len(shape), len(shape)):
                found |= dict.fromkeys((f"{name}.shape[{axis}]", f"{name}.size({axis})"), shape[axis])
    return found


def demanded_sizes(error: BaseException, case: Case) -> Iterator[dict[str, int]]:
    """Yields sizes to try: all that the exception names, then each, then each that had the refused value."""
    frames = traceback.extract_tb(error.__traceback__)
    line = (frames[-1].line or "") if frames else ""
    condition = linecache.getline(frames[-1].filename, (frames[-1].lineno or 1) - 1) if line.startswith("raise") else ""
    demands: dict[str, int] = {}
    found = _DEMAND.findall(f"{line}\n{condition}\n{error}")
    found += [("dim", size) for size in _LAST_OF_A_SHAPE.findall(str(error))]
    in_frame = _sizes_in_frame(error)
    constants = {name: size for name, size in in_frame.items() if name.isupper() and len(name) > 2}
    sizes = [(name, int(size) if size.isdecimal() else constants.get(size, 0)) for name, size in found]
    asked = [(name, size) for name, size in sizes if 0 < size <= _LARGEST]
    for name, size in asked:
        if axis := _axis(name):
            demands.setdefault(axis, size)
    if len(demands) > 1:
        yield demands
    yield from ({axis: demand} for axis, demand in demands.items())
    for name, size in asked:  # a length that has the refused value is more likely the sign of a wrong layout
        yield from ({axis: size} for axis in _OF_A_MODEL if getattr(case, axis) == in_frame.get(name))
