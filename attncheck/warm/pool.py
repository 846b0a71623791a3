"""One candidate's workers, which are taken from the spares."""

import threading
import time
from collections.abc import Mapping

from attncheck.results.model import Environment
from attncheck.warm.spares import Spares
from attncheck.warm.survey import NotingSupervisor
from attncheck.workers.messages import Setup
from attncheck.workers.pool import WorkerPool
from attncheck.workers.supervisor import Supervisor

_POLL_SECONDS = 0.01


class WarmPool(WorkerPool):
    """It starts with one worker, since most wrong candidates need no more."""

    def __init__(self, spares: Spares, env: Mapping[str, str], environment: Environment) -> None:
        super().__init__()
        self._spares, self._env, self.environment = spares, env, environment
        self._without_worker: set[Supervisor] = set()
        self._taking = threading.Lock()

    def start(self, setup: Setup, workers: int, cases: int) -> None:
        self.supervisors = [NotingSupervisor(setup, self._env, self.health, self._spares.take)]

    def widen(self, workers: int) -> None:
        """Adds supervisors. Each joins in once there is a spare that it need not wait for."""
        twins = [self.supervisors[0].twin() for _ in range(workers - len(self.supervisors))]
        self.supervisors += twins
        self._without_worker.update(twins)

    def ready(self, supervisor: Supervisor) -> bool:
        with self._taking:
            if supervisor in self._without_worker and self._spares.has_one_ready:
                self._without_worker.remove(supervisor)
                supervisor.start(next(iter(supervisor.setup.specs)))
        if supervisor in self._without_worker:
            time.sleep(_POLL_SECONDS)
            return False
        return supervisor.ready()
