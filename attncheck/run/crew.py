"""The stations of a run on this machine, and how work is spread over any set of stations."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

from attncheck.report.model import Environment
from attncheck.run.protocol import Setup
from attncheck.run.station import Health, Station, Stopped, worker_env

T = TypeVar("T")

_MAX_DEFAULT_WORKERS = 4  # on the CPU, or on each GPU, where they mostly let kernels compile side by side
_CASES_PER_WORKER = 16  # fewer do not repay a worker's start


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Crew:
    """`stations` holds at least one. The first describes the backends, while the others start."""

    def __init__(self) -> None:
        self.stations: list[Station] = []
        self.environment = Environment()

    def start(self, setup: Setup, workers: int, cases: int) -> None:
        """`workers` 0 chooses from the hardware and the number of cases."""
        backend, health = next(iter(setup.specs)), Health()
        worthwhile = -(-cases // _CASES_PER_WORKER) or 1
        count = workers or min(cores(), _MAX_DEFAULT_WORKERS, worthwhile)
        threads = max(cores() // count, 1)
        chosen_gpu = int(setup.device[5:]) if setup.device.startswith("cuda:") else None

        def add(gpu: int | None) -> None:
            self.stations.append(Station(setup, worker_env(gpu, threads), health))
            self.stations[-1].start(backend)

        add(chosen_gpu)
        # How many GPUs there are is known only once torch has been imported. Where it cannot matter, do not wait.
        if setup.device == "cpu" or chosen_gpu is not None or not _may_have_several_gpus():
            for _ in range(count - 1):
                add(chosen_gpu)
        self.environment, gpus = self.stations[0].environment(backend)
        if gpus > 1 and not workers:
            count = min(max(min(cores(), gpus * _MAX_DEFAULT_WORKERS), gpus), worthwhile)
            threads = max(cores() // count, 1)
        for index in range(len(self.stations), count):
            add(index % gpus if gpus > 1 else chosen_gpu)

    def share(self, setup: Setup) -> None:
        """Tells every station what the backends' probes found."""
        for station in self.stations:
            station.setup = setup

    def each(self, items: Sequence[T], work: Callable[[Station, T], None]) -> None:
        """Each station starts on a stretch of its own, so that neighbours share compiled kernels, then helps others."""
        count = len(self.stations)
        queues = [deque(items[len(items) * i // count : len(items) * (i + 1) // count]) for i in range(count)]
        lock = threading.Lock()

        def serve(station: Station, own: deque[T]) -> None:
            while True:
                with lock:
                    if not own:  # take over the far half of the longest queue
                        longest = max(queues, key=len)
                        own.extendleft([longest.pop() for _ in range(-(-len(longest) // 2))])
                    if not own:
                        return
                    item = own.popleft()
                work(station, item)

        with ThreadPoolExecutor(count, "attncheck-station") as pool:
            try:
                futures = [pool.submit(serve, *pair) for pair in zip(self.stations, queues, strict=True)]
                finished, _ = wait(futures, return_when=FIRST_EXCEPTION)
                errors = [error for future in finished if (error := future.exception())]
                if errors:
                    raise min(errors, key=lambda error: isinstance(error, Stopped))
            except BaseException:
                self.stop()
                raise

    def stop(self) -> None:
        for station in self.stations:
            station.stop()

    def revive(self) -> None:
        """Lets a stopped crew take work again, in new workers."""
        for station in self.stations:
            station.revive()

    def close(self) -> None:
        for station in self.stations:
            station.close()


def _may_have_several_gpus() -> bool:
    """From the device files of NVIDIA's and AMD's drivers."""
    nvidia = [name for name in os.listdir("/dev") if name.startswith("nvidia") and name[6:].isdigit()]
    return len(nvidia) > 1 or any(map(os.path.exists, ("/dev/kfd", "/dev/dxg")))
