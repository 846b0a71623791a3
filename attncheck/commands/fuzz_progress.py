"""Shows the progress of a fuzzing run, whose number of results is not known in advance."""

from attncheck.commands.output import console, machine
from attncheck.commands.progress import Progress
from attncheck.results.model import BackendInfo, Environment, Result
from attncheck.text import count, one_line


class FuzzProgress(Progress):
    def __init__(self, title: str) -> None:
        super().__init__(title)
        self._title, self._results, self._failures = title, 0, 0

    def started(self, environment: Environment, backends: list[BackendInfo], total: int, reused: int) -> None:
        self.__exit__()
        first = f", and {count(total, 'check')} to replay" if total else ""
        console().print(one_line(f"{self._title}{first}, on {machine(environment)}"), style="bold")
        self.__enter__()

    def advanced(self, result: Result, *, fault: bool) -> None:
        self._results += 1
        self._failures += fault
        self.searching(f"fuzzing: {count(self._results, 'result')}, {count(self._failures, 'failure')}")
