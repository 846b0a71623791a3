"""What a user can declare to pytest: the plugin's options, and `suite`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# Each is `--attncheck-NAME` on the command line and `attncheck_NAME` in an ini file.
OPTIONS = {
    "config": ("FILE|NAME", "run this suite, with one test for each backend and case"),
    "backend": ("NAME|FILE.py:FUNC", "a backend to judge; repeatable"),
    "select": ("SELECTOR", "only the cases that match"),
    "assume": ("SELECTOR", "the backends' limits: other cases are unsupported"),
    "rule": ("RULE", "the tolerance rule"),
    "device": ("DEVICE", "auto, cpu, cuda or cuda:N"),
    "timeout": ("SECONDS", "for one call of a kernel"),
    "diagnosis_seconds": ("SECONDS", "time for explaining failures; isolating them gets 3 to 10 times as long"),
    "known": ("FILE", "known faults, which become xfails; repeatable"),
    "contract": ("FILE", "hold the backends to this contract"),
    "write_contract": ("FILE", "write what was learned, with the limits"),
    "baseline": ("REPORT", "replay this run and fail only on regressions"),
    "out": ("DIR", "write the reports here"),
}
REPEATABLE = ("backend", "known")
_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class SuiteDeclaration:
    backends: tuple[Any, ...]
    options: Mapping[str, Any]


def suite(
    *backends: Any,
    config: _Path | Mapping[str, Any] = "quick",
    select: str = "",
    assume: str = "",
    checks: str | Sequence[str] = (),
    args: Mapping[str, Any] | None = None,
    rule: str = "",
    known: _Path | Sequence[_Path] = (),
    baseline: _Path | None = None,
    contract: _Path | None = None,
) -> SuiteDeclaration:
    """Declares a suite for pytest to collect. Give it a name in a test file: `test_mine = attncheck.suite(mine)`.

    Each backend is a function, a `Backend` or a backend's name. The options are those of `attncheck run`, and paths are
    relative to the test file.
    """
    options = dict(locals())
    return SuiteDeclaration(options.pop("backends"), options)
