"""What a run is asked to do. The CLI, the pytest plugin and `attncheck.check` all fill in the same settings."""

import ast
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attncheck.backends.spec import AUTOTUNE_MODES, BackendSpec
from attncheck.errors import UsageError, suggest
from attncheck.tables import instance_reader, read_fields

DEFAULT_TIMEOUT = 30.0  # seconds for one call of a backend
MAX_WORKERS = 256
# The types of the settings that come straight from a user's Python.
_READERS = {
    "config": instance_reader(str | os.PathLike | Mapping | None, "a file, a suite's name or a dict"),
    "args": instance_reader(Mapping, "a dict"),
    "timeout": instance_reader(int | float, "a number of seconds"),
    **dict.fromkeys(("select", "assume", "rule"), instance_reader(str, "text")),
    **dict.fromkeys(("seed", "workers"), instance_reader(int, "a whole number")),
}


@dataclass(frozen=True)
class Settings:
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None  # None: the baseline's cases, or else `quick`
    backends: Sequence[str | BackendSpec] = ()
    device: str = "auto"
    select: str = ""
    assume: str = ""
    checks: Sequence[str] = ()
    args: Mapping[str, Any] = field(default_factory=dict)
    autotune: str = "first"
    rule: str = ""
    seed: int = 0
    repeat: int = 1
    workers: int = 0  # 0: chosen from the cores and GPUs
    timeout: float = DEFAULT_TIMEOUT
    max_failures: int = 0
    out: Path | None = None  # None: no files are written
    baseline: Path | None = None
    known: Sequence[Path] = ()
    write_known: Path | None = None
    shard: tuple[int, int] | None = None
    resume: bool = False
    ray: str = ""
    diagnosis_seconds: float = 30.0  # for explaining failures as they occur; triage gets 3 to 10 times as long
    contract: Path | None = None
    write_contract: Path | None = None
    precision: str = ""  # in place of the class that a backend declares, or that is learned

    def __post_init__(self) -> None:
        read_fields({name: getattr(self, name) for name in _READERS}, _READERS)
        if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", self.device):
            raise UsageError(f"unknown device {self.device!r}; choose from auto, cpu, cuda, cuda:N")
        if self.autotune not in AUTOTUNE_MODES:
            raise UsageError(f"unknown autotune mode {self.autotune!r}; {suggest(self.autotune, AUTOTUNE_MODES)}")
        ranges = {
            "seed": (0, 2**62),
            "repeat": (1, 100_000),
            "workers": (0, MAX_WORKERS),
            "timeout": (0.001, 10**6),
            "max_failures": (0, 10**9),
            "diagnosis_seconds": (0, 10**6),
        }
        for name, (low, high) in ranges.items():
            if not low <= getattr(self, name) <= high:
                raise UsageError(f"{name} must be from {low} to {high}, got {getattr(self, name)}")
        if self.shard and not 1 <= self.shard[0] <= self.shard[1]:
            raise UsageError(f"there is no shard {self.shard[0]}/{self.shard[1]}: shards are counted from 1 to N")


def read_shard(text: str) -> tuple[int, int] | None:
    if not text:
        return None
    if not (match := re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)):
        raise UsageError(f"--shard takes I/N, as in 1/4; got {text!r}")
    return int(match[1]), int(match[2])


def read_literal(text: str) -> Any:
    """Reads a Python literal, `true`, `false` or `none`. Anything else stays text."""
    words = {"true": True, "false": False, "none": None}
    try:
        return words[text.strip().lower()] if text.strip().lower() in words else ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def read_args(pairs: Iterable[str]) -> dict[str, Any]:
    args = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or not name.strip().isidentifier():
            raise UsageError(f"--arg takes name=value, got {pair!r}")
        args[name.strip()] = read_literal(text)
    return args
