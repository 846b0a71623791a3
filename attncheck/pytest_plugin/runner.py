"""Runs one suite's cases for one pytest process, in worker processes of its own."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from attncheck.cases.config import Work
from attncheck.results.model import BackendInfo, Environment, Finding, Report, Result
from attncheck.run.exploration import Exploration, investigated
from attncheck.run.plan import Cases, Plan, make_tasks
from attncheck.run.session import explorations_of, held_to, require_runnable, setup_of, start_pool
from attncheck.run.settings import Settings
from attncheck.workers.messages import Loaded, Task
from attncheck.workers.pool import WorkerPool, XdistSlot
from attncheck.workers.supervisor import Supervisor

_LARGE = 2**27  # scores or elements: 1 GiB in float64


@dataclass(frozen=True)
class SuiteStart:
    """What the process that writes the report needs to know of a suite before its first result."""

    settings: Settings
    environment: Environment
    infos: dict[str, BackendInfo]
    items: int  # collected, before any were deselected
    limits: list[Finding]


class SuiteRunner:
    """`shared` is a folder that all of xdist's workers see."""

    def __init__(self, plan: Plan, slot: XdistSlot, shared: Path | None = None) -> None:
        self.plan, self.pool, self._shared = plan, WorkerPool(slot), shared
        self.infos: dict[str, BackendInfo] = {}
        self.explorations: dict[str, Exploration] = {}
        self._for_limits: Supervisor | None = None
        self.broken = False  # a `UsageError` has been reported, and would be again

    def start(self) -> None:
        if not self.infos:
            infos = start_pool(self.pool, self.plan)
            require_runnable(self.pool, self.plan, infos)
            self.explorations = explorations_of(self.pool, self.plan, infos)
            for exploration in self.explorations.values():
                exploration.find_limits()
            self.infos = infos

    @property
    def limits(self) -> list[Finding]:
        return [limit for exploration in self.explorations.values() for limit in exploration.limits]

    def run(self, backend: str, cases: Cases) -> list[Result]:
        """Returns the results. pytest fixes the order, so cases inside limits get a worker of their own to spoil."""
        messages: list[Result | Loaded] = []
        exploration = self.explorations[backend]
        for turn in range(3):
            own = {case: work for case, work in cases.items() if exploration.turn_of(case) == turn}
            for task in make_tasks({backend: own}, self.plan.specs, {backend: exploration.avoided}):
                with self._room_for(task):
                    if turn == 0:
                        self.pool.supervisors[0].run(task, messages.append)
                    else:
                        self._for_limits = self._for_limits or self.pool.supervisors[0].twin()
                        exploration.run_inside_limits(self._for_limits, task, messages.append)
        return [message for message in messages if isinstance(message, Result)]

    def top_up(self, backend: str) -> Cases:
        """Returns the work that the backend gets beyond what could be known at collection."""
        collected = self.plan.cases_of(backend, {})
        extra = {}
        for case, work in self.plan.cases_of(backend, self.explorations[backend].extra_cases()).items():
            done = collected[case].checks if case in collected else ()
            if checks := tuple(check for check in work.checks if check not in done):
                extra[case] = Work(checks, work.skip_if_costly)
        return extra

    @contextmanager
    def _room_for(self, task: Task) -> Iterator[None]:
        """Workers that share a device run large cases one at a time."""
        size = max(max(job.case.scores, job.case.elements) for job in task.jobs)
        if self._shared is None or size < _LARGE or not self._shared.is_dir():
            yield
            return
        with (self._shared / f"attncheck-device-{self.pool.first_gpu}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def investigate(self, report: Report) -> Report:
        """Returns the report with its findings. xdist's controller has run nothing, and starts a worker only now."""
        if not self.pool.supervisors:
            infos = {info.name: info for info in report.backends}
            self.pool.start(setup_of(self.plan, held_to(self.plan.specs, infos)), 1, 1)
            self.explorations = explorations_of(self.pool, self.plan, infos)
        return investigated(report, self.plan, self.explorations)

    def rest(self) -> None:
        """Ends the workers. Later work starts new ones."""
        if self._for_limits:
            self._for_limits.close()
            self._for_limits = None
        self.pool.close()
        self.pool.revive()
