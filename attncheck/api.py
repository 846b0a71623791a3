"""`attncheck.check`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import astuple

from attncheck.files import as_list
from attncheck.report.terminal import report_text
from attncheck.results.model import Report
from attncheck.run.pickling import sendable
from attncheck.run.plan import make_plan
from attncheck.run.session import Session
from attncheck.run.settings import DEFAULT_TIMEOUT, Settings

_Path = str | os.PathLike[str]


class CheckReport(Report):
    """A report that prints as the summary of `attncheck run`, in a notebook and in a failed assert."""

    def __repr__(self) -> str:
        return report_text(self).rstrip()


def check(
    backend: Any,
    /,
    config: _Path | Mapping[str, Any] = "quick",
    *,
    device: str = "auto",
    select: str = "",
    assume: str = "",
    checks: str | Sequence[str] = (),
    args: Mapping[str, Any] | None = None,
    rule: str = "",
    seed: int = 0,
    workers: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    known: _Path | Sequence[_Path] = (),
    out: _Path | None = None,
    contract: _Path | None = None,
    write_contract: _Path | None = None,
) -> Report:
    """Runs a suite on a function, a `Backend` or a backend's name, in worker processes, and returns the report.

    `report.ok` is the verdict and `print(report)` the summary. Files are written only if `out` names a folder. The
    options are as in `attncheck run`. Raises `UsageError` if the run cannot be made as asked.
    """
    settings = Settings(
        config=config,
        backends=[sendable(backend)],
        device=str(device),
        select=select,
        assume=assume,
        checks=as_list(checks),
        args=args or {},
        rule=rule,
        seed=seed,
        workers=workers,
        timeout=timeout,
        known=[Path(path) for path in as_list(known)],
        out=None if out is None else Path(out),
        contract=None if contract is None else Path(contract),
        write_contract=None if write_contract is None else Path(write_contract),
    )
    return CheckReport(*astuple(Session(make_plan(settings)).run()))
