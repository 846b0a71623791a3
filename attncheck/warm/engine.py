"""The engine keeps what candidates can share: started workers, references, and the outcomes of searches."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Self

from attncheck.errors import UsageError
from attncheck.results.model import Report, Result
from attncheck.run.plan import Plan
from attncheck.run.session import require_runnable, start_pool
from attncheck.run.settings import Settings
from attncheck.warm.candidate import Candidate
from attncheck.warm.keeper import Keeper
from attncheck.warm.pool import WarmPool
from attncheck.warm.spares import Spares
from attncheck.warm.survey import Surveys
from attncheck.workers.messages import Setup
from attncheck.workers.pool import cores, default_workers
from attncheck.workers.supervisor import worker_env
from attncheck.workers.template import PRELOAD

_RESERVE = 2  # spares beyond a candidate's workers: to confirm a crash, or to follow the search for limits
_USUAL_CASES = 500  # for choosing the number of workers


@dataclass(frozen=True)
class WarmVerdict:
    report: Report
    files: Mapping[str, str]  # that the candidate loaded, with their signatures


class Engine:
    """Of the settings it takes the device, the number of workers and the time for diagnosis."""

    def __init__(self, settings: Settings) -> None:
        self._workers = settings.workers or default_workers(_USUAL_CASES)
        gpu = int(settings.device[5:]) if settings.device.startswith("cuda:") else None
        self._surveys = Surveys()
        with ExitStack() as stack:
            self._keeper = stack.enter_context(closing(Keeper(settings.device, worker_env(gpu, cores()))))
            self.environment = self._keeper.environment
            self._env = worker_env(gpu, max(cores() // self._workers, 1)) | {PRELOAD: "attncheck.warm.preload"}
            if self.environment.device == "cpu":
                self._env["TRITON_INTERPRET"] = "1"  # read when the template imports Triton
            setup = Setup({}, settings.device, diagnosis_seconds=settings.diagnosis_seconds)
            self._spares = stack.enter_context(
                closing(Spares(setup, self._env, self._keeper, self._workers + _RESERVE))
            )
            self._aftermath = stack.enter_context(ThreadPoolExecutor(1, "attncheck-aftermath"))
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def judge(self, plan: Plan, suspects: Sequence[Result] = (), avoided: str = "") -> WarmVerdict:
        """Judges the plan's backend in workers that no other has used. Raises `UsageError` if it cannot be loaded."""
        if len(plan.specs) != 1:
            raise UsageError(f"a warm verdict is on one backend, and there are {len(plan.specs)}; name one")
        started, pool = time.monotonic(), WarmPool(self._spares, self._env, self.environment)
        try:
            infos = start_pool(pool, plan)
            require_runnable(pool, plan, infos)
            candidate = Candidate(pool, plan, infos[plan.specs[0].name])
            report = candidate.judge(self._surveys, self._workers, suspects, avoided)
        finally:
            pool.stop()
            self._spares.refill()
            self._aftermath.submit(pool.close)  # a process takes a while to let go of a GPU
        report.run.seconds = round(time.monotonic() - started, 2)
        return WarmVerdict(report, candidate.files)

    def settle(self) -> None:
        """Returns when the next candidate's workers are ready."""
        self._spares.wait()
