"""Finds every option: `SharedKv`, and the classes in the files of `masks/` and `modifiers/`."""

import importlib
import pkgutil
from typing import Any

from torch import Tensor

from attncheck.attention import masks, modifiers
from attncheck.attention.option import Option
from attncheck.attention.shared_kv import SharedKv


def _discovered() -> list[type[Option]]:
    found: list[type[Option]] = [SharedKv]
    for package in (masks, modifiers):
        for entry in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            classes = [x for x in vars(importlib.import_module(entry.name)).values() if isinstance(x, type)]
            found += [cls for cls in classes if issubclass(cls, Option) and cls.__module__ == entry.name]
    return sorted(found, key=lambda cls: cls.rank)


OPTIONS: dict[str, type[Option]] = {cls.name: cls for cls in _discovered()}
# The options that flatten large scores, each with a value that flattens ordinary scores too.
CAPS = {name: cls.tight for name, cls in OPTIONS.items() if cls.tight}


def options_in(values: dict[str, Any]) -> list[Option]:
    """Returns the options that are on among the attributes of a `Problem` or a `Call`, in the order of application."""
    on = []
    for name, cls in OPTIONS.items():
        value = values.get(name)
        if isinstance(value, Tensor) or (value is not None and value != cls.off):
            on.append(cls(value))
    return on
