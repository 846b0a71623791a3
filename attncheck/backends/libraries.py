"""The table of external libraries."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Entry:
    """What is known of a backend before it is imported."""

    target: str  # module:class, under attncheck.backends for built-in ones
    install: str = ""  # how to get its library
    worker: str = ""  # backends with the same word share a process, and with it their references
    env: Mapping[str, str] = field(default_factory=dict)  # set in that process before anything is imported
    by_default_on: tuple[str, ...] = ("cpu", "cuda")  # where it runs when no backend is named

    def replace(self, *, target: str) -> Entry:
        return dataclasses.replace(self, target=target)


LIBRARIES: dict[str, Entry] = {}
