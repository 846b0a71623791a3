"""The two drivers of a search: one over a pool of workers, and one in this process."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from attncheck.cases import Case
from attncheck.results.model import Result
from attncheck.search.engine import Experiment, Observation
from attncheck.workers.messages import DeviceLost
from attncheck.workers.pool import WorkerPool
from attncheck.workers.requests import Observe
from attncheck.workers.supervisor import Supervisor

if TYPE_CHECKING:
    from attncheck.workers.executor import Executor

T = TypeVar("T")


class PoolDriver:
    """A crash costs one experiment. It is not confirmed, and does not count towards giving the backend up."""

    def __init__(self, pool: WorkerPool, backend: str) -> None:
        self._pool, self._backend = pool, backend

    @property
    def width(self) -> int:
        return len(self._pool.supervisors)

    def declined(self, cases: Sequence[Case], check: str) -> list[str]:
        return self._once(lambda supervisor: supervisor.declined(self._backend, cases, check))

    def observe(
        self, experiments: Sequence[Experiment], deadline: float, avoided: str
    ) -> dict[Experiment, Observation]:
        observed = {}

        def observe(supervisor: Supervisor, experiment: Experiment) -> None:
            if time.monotonic() < deadline:
                observed[experiment] = supervisor.observe(Observe(self._backend, experiment, avoided))

        if time.monotonic() < deadline:
            self._pool.each(experiments, observe)
        return observed

    def script(self, result: Result) -> str:
        return self._once(lambda supervisor: supervisor.script(result))

    def renew(self) -> None:
        for supervisor in self._pool.supervisors:
            supervisor.renew(self._backend)

    def _once(self, work: Callable[[Supervisor], T]) -> T:
        answers: list[T] = []
        self._pool.each([None], lambda supervisor, _: answers.append(work(supervisor)))
        return answers[0]


class InProcessDriver:
    """A debugger works, and nothing survives a crash. No experiment runs once the process is unfit for more."""

    width = 1

    def __init__(self, executor: Executor, backend: str) -> None:
        self._executor, self._backend = executor, backend

    def declined(self, cases: Sequence[Case], check: str) -> list[str]:
        return self._executor.declined(self._backend, cases, check)

    def observe(
        self, experiments: Sequence[Experiment], deadline: float, avoided: str
    ) -> dict[Experiment, Observation]:
        observed = {}
        for experiment in experiments:
            if time.monotonic() >= deadline or self._executor.tainted:
                break
            request = Observe(self._backend, experiment, avoided)
            try:
                observed[experiment] = request.answer(self._executor)
            except DeviceLost as error:
                self._executor.tainted = True
                observed[experiment] = request.unanswered("crash", str(error))
        return observed

    def script(self, result: Result) -> str:
        return self._executor.script(result)

    def renew(self) -> None:
        """Does nothing: this process cannot be replaced."""
