"""Prints the commands' errors and summaries."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from pathlib import Path

    from rich.console import Console

    from attncheck.results.model import Environment, Report

_KEPT = 600  # characters at each end of a line of an error


def console(*, stderr: bool = False) -> Console:
    """Returns a console that reads nothing as markup."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def complain(message: str) -> None:
    from attncheck.text import one_line

    # A long line quotes a long value: its start names the place, and its end the remedy.
    lines = (line if len(line) <= 2 * _KEPT else f"{line[:_KEPT]} ... {line[-_KEPT:]}" for line in message.splitlines())
    with suppress(OSError):  # the exit status still says it
        print("error:", "\n".join(map(one_line, lines)), file=sys.stderr)


def machine(environment: Environment) -> str:
    return f"{environment.hardware} ({environment.device}), torch {environment.versions['torch']}"


def conclude(
    report: Report, folder: os.PathLike[str] | None, baseline: Report | None = None, contract: Path | None = None
) -> None:
    """Prints the summary and exits with its status."""
    from attncheck.report.terminal import print_report
    from attncheck.results.diff import diff
    from attncheck.results.summary import exit_status

    changes = diff(baseline, report) if baseline else None
    print_report(report, console(), folder=folder, changes=changes, written=contract)
    raise typer.Exit(exit_status(report, changes))
