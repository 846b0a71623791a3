"""Spare workers wait with their device open and the references loaded. Each serves one candidate, and is then ended."""

import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from attncheck.errors import UsageError
from attncheck.warm.keeper import Keeper
from attncheck.warm.requests import Prepare
from attncheck.workers.messages import Setup
from attncheck.workers.process import WorkerDied, WorkerProcess

_Spare = tuple[WorkerProcess, Future[None]]  # and its preparation


class Spares:
    """Every method may be called from any thread."""

    def __init__(self, setup: Setup, env: Mapping[str, str], keeper: Keeper, count: int) -> None:
        self._setup, self._env, self._keeper, self._count = setup, env, keeper, count
        self._waiting: deque[_Spare] = deque()
        self._names: list[str] = []  # of the references that they load
        self._lock, self._threads = threading.Lock(), ThreadPoolExecutor(2 * count, "attncheck-spare")
        self.refill()

    @property
    def has_one_ready(self) -> bool:
        return any(preparation.done() for _, preparation in self._waiting.copy())

    def take(self, env: Mapping[str, str]) -> WorkerProcess:
        """Returns a prepared worker. Another is started only for the last, since starting slows a verdict down."""
        with self._lock:
            if env != self._env:  # a library's adapter has variables of its own
                self._end_waiting()
                self._env = env
            spare = next((spare for spare in self._waiting if spare[1].done()), None)
            self._waiting.extend([] if self._waiting else [self._start()])
            self._waiting.remove(spare := spare or self._waiting[0])
            self._waiting.extend([] if self._waiting else [self._start()])
        worker, preparation = spare
        try:
            preparation.result()
        except WorkerDied as lost:
            raise UsageError(f"a worker could not start: {lost}\n{lost.log}".strip()) from None
        return worker

    def refill(self) -> None:
        """Replaces the workers that were taken, and has the others load the references that are new."""
        with self._lock:
            if (names := self._keeper.newest()) != self._names:
                self._names = names
                self._waiting = deque(
                    (worker, self._threads.submit(self._prepare, worker, earlier)) for worker, earlier in self._waiting
                )
            while len(self._waiting) < self._count:
                self._waiting.append(self._start())

    def wait(self) -> None:
        """Returns when every spare is ready."""
        for _, preparation in self._waiting.copy():
            with suppress(WorkerDied):  # `take` reports it
                preparation.result()

    def _start(self) -> _Spare:
        worker = WorkerProcess(self._env)
        worker.on_wanted = self._keeper.provide
        return worker, self._threads.submit(self._prepare, worker)

    def _prepare(self, worker: WorkerProcess, earlier: Future[None] | None = None) -> None:
        if earlier:
            earlier.result()
        worker.ask(self._setup, Prepare("", self._keeper.folder, self._names), lambda message: None, patient=True)

    def _end_waiting(self) -> None:
        while self._waiting:
            worker, preparation = self._waiting.pop()
            worker.kill()
            preparation.add_done_callback(lambda _, worker=worker: worker.close())  # type: ignore[misc]

    def close(self) -> None:
        with self._lock:
            self._end_waiting()
        self._threads.shutdown()
