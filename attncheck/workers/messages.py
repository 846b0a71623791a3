"""The data that a supervisor and its workers exchange. All of it can be pickled, and none holds a torch object."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from attncheck.backends.spec import BackendSpec
from attncheck.cases import Case, Selector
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
    # A selector of the backend's unchecked limits. On a case outside them, no check derives a call inside them.
    avoided: str = ""

    @property
    def is_in_limit(self) -> bool:
        return bool(self.avoided) and Selector.cached(self.avoided).matches(self.case)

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


@dataclass(frozen=True)
class Wanted:
    """A reference that another process is to compute. The worker waits for the reply: why there is none, or ""."""

    case: Case
    gradients: bool
    precision: str
    rule: str
    ignores_dead_rows: bool
    whole: bool = False  # with the truth, the baseline and the budgets, and not only what shows a pass

    @cached_property
    def file_name(self) -> str:
        kind = self.case.id, self.gradients, self.precision, self.rule, self.ignores_dead_rows, self.whole
        return hashlib.sha256(repr(kind).encode()).hexdigest()[:32]


Emit = Callable[[Result | Loaded], None]

# A worker answers a request with any number of the messages above, and then one of these.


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
