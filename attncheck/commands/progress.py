"""A progress bar on a terminal, and a line now and then in a log."""

import threading
from typing import Self

from rich import progress

from attncheck.commands.output import console, machine
from attncheck.results.model import BackendInfo, Environment, Result
from attncheck.run.recorder import Observer
from attncheck.text import count, one_line

_LOG_SECONDS = 30
_LOADING = "loading backends"


class Progress(Observer):
    def __init__(self, suite: str) -> None:
        self._suite, self._faults = one_line(suite), 0
        self._line, self._ended = _LOADING, threading.Event()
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
        self._task = self._bar.add_task(_LOADING, total=None)

    def __enter__(self) -> Self:
        if self._errors.is_terminal:
            self._bar.start()
        else:
            self._ended = threading.Event()
            threading.Thread(target=self._log_until, args=[self._ended], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._errors.is_terminal:
            self._bar.stop()

    def started(self, environment: Environment, backends: list[BackendInfo], total: int, reused: int) -> None:
        self.__exit__()
        resumed = f", {reused:,} of them resumed" if reused else ""
        heading = f"{self._suite}: {count(total, 'check')}{resumed}, on {machine(environment)}"
        console().print(one_line(heading), style="bold")
        self._bar.update(self._task, description=self._suite, total=total, completed=reused)
        self._line = f"{reused:,} of {total:,}"
        self.__enter__()

    def searching(self, what: str) -> None:
        self._bar.update(self._task, description=one_line(what))
        self._line = one_line(what)

    def advanced(self, result: Result, *, fault: bool) -> None:
        self._faults += fault
        failures = f", {count(self._faults, 'failure')}" if self._faults else ""
        self._bar.update(self._task, advance=1, description=self._suite + failures)
        task = self._bar.tasks[0]
        self._line = f"{task.completed:,.0f} of {task.total:,.0f}{failures}"

    def _log_until(self, ended: threading.Event) -> None:
        """Runs in a thread of its own, since a search reports nothing between its start and its end."""
        while not ended.wait(_LOG_SECONDS):
            self._errors.print(self._line)
