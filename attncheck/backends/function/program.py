"""Turns written source into a function of a `Call`."""

import hashlib
import linecache
import math
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attncheck.backends.function.binding import Binding
from attncheck.backends.function.source import define
from attncheck.inputs import Call
from attncheck.inputs.storage import Malformed


class Program:
    """Runs lines from `source.Writer`, in which `name` is the bound function."""

    def __init__(self, lines: list[str], name: str, binding: Binding, *extra: str) -> None:
        text, self._fields = define("call", lines, *extra)
        namespace: dict[str, Any] = {
            name: binding.target.function,
            "constants": {slot.name: slot.default for slot in binding.slots} | dict(binding.args),
            "math": math,
            "types": types,
            "torch": torch,
            "pick": _pick,
            "expect": _expect,
        }
        # Registered, so that a traceback shows how the function was called.
        filename = f"<attncheck's call {hashlib.sha256(text.encode()).hexdigest()[:8]}>"
        linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
        exec(compile(text, filename, "exec"), namespace)
        self._function = namespace["call"]

    def run(self, call: Call, *extra: Any) -> Any:
        return self._function(*[getattr(call, name) for name in self._fields], *extra)


def _pick(name: str, result: Any, item: Callable[[Any], Any]) -> Any:
    if not isinstance(result, Tensor):
        try:
            return item(result)
        except (TypeError, LookupError, AttributeError):
            pass
    raise Malformed(f"{name} is missing: the function returned a {type(result).__name__} without it")


def _expect(name: str, x: Any, shape: tuple[int, ...], *, padded: bool) -> None:
    """Comes before any reshaping, which would hide a wrong shape or turn it into a refusal."""
    if not isinstance(x, Tensor):
        raise Malformed(f"{name} is missing" if x is None else f"{name} is a {type(x).__name__}, not a tensor")
    longer = padded and x.ndim == len(shape) and x.shape[:-1] == shape[:-1] and x.shape[-1] >= shape[-1]
    if x.shape != shape and not longer:
        raise Malformed(f"{name} has shape {tuple(x.shape)}, expected {shape}")
