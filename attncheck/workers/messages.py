"""The data that a supervisor and its workers exchange. All of it can be pickled, and none holds a torch object."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from attncheck.backends.spec import BackendSpec
from attncheck.cases import Case
from attncheck.results.known_file import KnownFault
from attncheck.results.model import Result


class DeviceLost(Exception):
    """After an illegal access, every later CUDA call of this process fails."""


@dataclass(frozen=True)
class Setup:
    """What every worker of a run is told when it starts."""

    specs: Mapping[str, BackendSpec]
    device: str = "auto"
    rule: str = "default"
    assume: str = ""
    known: Sequence[KnownFault] = field(default_factory=list)  # these are not diagnosed
    timeout: float = 30.0
    diagnosis_seconds: float = 30.0  # for each worker


@dataclass(frozen=True)
class Job:
    backend: str
    case: Case
    checks: tuple[str, ...]
    skip_if_costly: bool = False
    worth_fusing: bool = False  # enough of the run is like it to repay compiling a reference

    def result(self, check: str, status: str, reason: str, **more: object) -> Result:
        return Result(self.backend, self.case.id, check, status, reason, **more)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Task:
    """Jobs for one kind of worker. Those that share a reference are neighbours."""

    worker: str
    jobs: tuple[Job, ...]


@dataclass(frozen=True)
class Loaded:
    """Files that a worker has loaded, and on which this backend's later results may depend."""

    backend: str
    files: Mapping[str, str]  # path to signature


@dataclass(frozen=True)
class Probing:
    """What a worker has begun to find out about a bare function."""

    topic: str


Emit = Callable[[Result | Loaded], None]

# A worker answers a request with any number of `Result`, `Loaded` and `Probing` messages, and then one of these.


@dataclass(frozen=True)
class Done:
    value: object = None
    retire: bool = False  # the worker is unfit for more


@dataclass(frozen=True)
class Refused:
    """The request was bad: a `UsageError`."""

    message: str


@dataclass(frozen=True)
class Broken:
    """The device is lost to this process, or the harness failed outside any check."""

    reason: str
    device: bool
