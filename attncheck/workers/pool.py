"""A pool starts supervisors on this machine, and spreads work over them."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Generic, NamedTuple, TypeVar

from attncheck.results.model import Environment
from attncheck.workers.messages import Setup
from attncheck.workers.supervisor import Health, Stopped, Supervisor, worker_env

T = TypeVar("T")

_MAX_DEFAULT_WORKERS = 4  # on the CPU, or on each GPU, where they mostly let kernels compile side by side
_CASES_PER_WORKER = 16  # fewer do not repay a worker's start


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worthwhile_workers(cases: int) -> int:
    return -(-cases // _CASES_PER_WORKER) or 1


def default_workers(cases: int) -> int:
    return min(cores(), _MAX_DEFAULT_WORKERS, worthwhile_workers(cases))


class XdistSlot(NamedTuple):
    """The place of a pool among those that share this machine, as pytest-xdist's do."""

    number: int = 0
    pools: int = 1


class ActorLost(Exception):
    """A Ray actor was lost before it finished its item, and the item is to be done again."""


class _Queues(Generic[T]):
    """Gives each supervisor consecutive items, which share compiled kernels. An idle one takes items from others."""

    def __init__(self, items: Sequence[T], count: int) -> None:
        self._queues = [deque(items[len(items) * i // count : len(items) * (i + 1) // count]) for i in range(count)]
        self._unfinished, self._changed = len(items), threading.Condition()

    @property
    def open(self) -> bool:
        return self._unfinished > 0

    def serve_one(self, index: int, work: Callable[[T], None]) -> None:
        """Does one item. With none left it waits for those under way, since a lost actor's item is queued again."""
        own = self._queues[index]
        with self._changed:
            self._changed.wait_for(lambda: not self.open or any(self._queues))
            if not self.open:
                return
            if not own:  # take over the far half of the longest queue
                longest = max(self._queues, key=len)
                own.extendleft([longest.pop() for _ in range(-(-len(longest) // 2))])
            item = own.popleft()
        try:
            work(item)
            again = []
        except ActorLost:
            again = [item]
        with self._changed:
            own.extendleft(again)
            self._unfinished -= not again
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._unfinished = 0
            self._changed.notify_all()


class WorkerPool:
    """Once started, `supervisors` holds at least one."""

    def __init__(self, slot: XdistSlot | None = None) -> None:
        self.supervisors: list[Supervisor] = []
        self.environment, self.health = Environment(), Health()
        self.first_gpu = 0
        self._slot = slot or XdistSlot()

    def start(self, setup: Setup, workers: int, cases: int) -> None:
        """Starts the workers. With `workers` 0, their number follows from the hardware and the number of cases."""
        backend = next(iter(setup.specs))
        count = workers or default_workers(cases)
        chosen_gpu = int(setup.device[5:]) if setup.device.startswith("cuda:") else None

        def add(gpu: int | None) -> None:
            threads = max(cores() // (count * self._slot.pools), 1)
            self.supervisors.append(Supervisor(setup, worker_env(gpu, threads), self.health))
            self.supervisors[-1].start(backend)

        add(chosen_gpu)
        # How many GPUs there are is known only once torch has been imported. Where it cannot matter, do not wait.
        if setup.device == "cpu" or chosen_gpu is not None or not _may_have_several_gpus():
            for _ in range(count - 1):
                add(chosen_gpu)
        # Each worker opens its device now, rather than after the first has.
        with ThreadPoolExecutor(len(self.supervisors)) as threads:
            try:
                (self.environment, gpus), *_ = threads.map(
                    lambda supervisor: supervisor.environment(backend), self.supervisors
                )
            except BaseException:
                self.stop()
                raise
        if gpus > 1 and not workers:
            count = min(max(min(cores(), gpus * _MAX_DEFAULT_WORKERS), gpus), worthwhile_workers(cases))
        self.first_gpu = self._slot.number * count % max(gpus, 1)
        if self.first_gpu:  # the first worker is on GPU 0, which belongs to another pool
            self.supervisors.pop(0).close()
        for index in range(len(self.supervisors), count):
            add((self.first_gpu + index) % gpus if gpus > 1 else chosen_gpu)

    def share(self, setup: Setup) -> None:
        """Tells every supervisor what the backends' probes found."""
        for supervisor in self.supervisors:
            supervisor.setup = setup

    def ready(self, supervisor: Supervisor) -> bool:
        """Returns whether the supervisor can take an item now. This is polled, so it may wait a moment."""
        return supervisor.ready()

    def each(self, items: Sequence[T], work: Callable[[Supervisor, T], None]) -> None:
        """Does the work on every item, each with the next free supervisor. The first exception stops all."""
        queues = _Queues(items, len(self.supervisors))

        def serve(index: int, supervisor: Supervisor) -> None:
            while queues.open:
                if self.ready(supervisor):
                    queues.serve_one(index, lambda item: work(supervisor, item))

        with ThreadPoolExecutor(len(self.supervisors), "attncheck-supervisor") as threads:
            try:
                futures = [threads.submit(serve, *pair) for pair in enumerate(self.supervisors)]
                finished, _ = wait(futures, return_when=FIRST_EXCEPTION)
                errors = [error for future in finished if (error := future.exception())]
                if errors:
                    raise min(errors, key=lambda error: isinstance(error, Stopped))
            except BaseException:
                queues.close()
                self.stop()
                raise

    def stop(self) -> None:
        for supervisor in self.supervisors:
            supervisor.stop()

    def revive(self) -> None:
        """Lets a stopped pool take work again, in new workers."""
        for supervisor in self.supervisors:
            supervisor.revive()

    def close(self) -> None:
        self.stop()  # all at once, since a process takes a while to let go of a GPU
        for supervisor in self.supervisors:
            supervisor.close()


def _may_have_several_gpus() -> bool:
    """Guesses from the device files of NVIDIA's and AMD's drivers."""
    nvidia = [name for name in os.listdir("/dev") if name.startswith("nvidia") and name[6:].isdigit()]
    return len(nvidia) > 1 or any(map(os.path.exists, ("/dev/kfd", "/dev/dxg")))
