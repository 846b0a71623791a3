"""A progress bar on a terminal, and a line now and then in a log."""

import time
from typing import Self

from rich import progress

from attncheck.commands.output import console, machine
from attncheck.results.model import BackendInfo, Environment, Result
from attncheck.run.recorder import Observer
from attncheck.text import count, one_line

_LOG_SECONDS = 30


class Progress(Observer):
    def __init__(self, suite: str) -> None:
        self._suite, self._faults, self._logged = one_line(suite), 0, time.monotonic()
        self._errors = console(stderr=True)
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=self._errors,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("loading backends", total=None)

    def __enter__(self) -> Self:
        if self._errors.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._errors.is_terminal:
            self._bar.stop()

    def started(self, environment: Environment, backends: list[BackendInfo], total: int, reused: int) -> None:
        self.__exit__()
        resumed = f", {reused:,} of them resumed" if reused else ""
        heading = f"{self._suite}: {count(total, 'check')}{resumed}, on {machine(environment)}"
        console().print(one_line(heading), style="bold")
        self._bar.update(self._task, description=self._suite, total=total, completed=reused)
        self.__enter__()

    def searching(self, what: str) -> None:
        self._bar.update(self._task, description=one_line(what))
        self._log(one_line(what))

    def advanced(self, result: Result, *, fault: bool) -> None:
        self._faults += fault
        failures = f", {count(self._faults, 'failure')}" if self._faults else ""
        self._bar.update(self._task, advance=1, description=self._suite + failures)
        task = self._bar.tasks[0]
        self._log(f"{task.completed:,.0f} of {task.total:,.0f}{failures}")

    def _log(self, line: str) -> None:
        if not self._errors.is_terminal and time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            self._errors.print(line)
