"""Printing."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from rich.console import Console

    from attncheck.report.model import Report


def console(*, stderr: bool = False) -> Console:
    """Nothing that it prints is read as markup."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def complain(message: str) -> None:
    from attncheck.report.text import one_line

    print("error:", "\n".join(one_line(line) for line in message.splitlines()), file=sys.stderr)


def conclude(report: Report, folder: os.PathLike[str] | None, baseline: Report | None = None) -> None:
    """Prints the summary and exits with its status."""
    from attncheck.report.diff import diff
    from attncheck.report.summary import exit_status
    from attncheck.report.terminal import print_report

    changes = diff(baseline, report) if baseline else None
    print_report(report, console(), folder=folder, changes=changes)
    raise typer.Exit(exit_status(report, changes))
