"""The requests that a worker answers. Each is generic in its answer, can be pickled and holds no torch object."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from attncheck.backends.spec import BackendSpec
from attncheck.cases import Case
from attncheck.results.model import BackendInfo, Environment, Result
from attncheck.search.engine import Experiment, Observation
from attncheck.workers.messages import Job

if TYPE_CHECKING:
    from attncheck.workers.executor import Executor

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Request(ABC, Generic[Answer]):
    backend: str  # its worker gets the request

    @abstractmethod
    def answer(self, executor: Executor) -> Answer:
        """Runs in the worker."""


@dataclass(frozen=True)
class ReadEnvironment(Request[tuple[Environment, int]]):
    def answer(self, executor: Executor) -> tuple[Environment, int]:
        return executor.environment()


@dataclass(frozen=True)
class Describe(Request[BackendInfo]):
    spec: BackendSpec

    def answer(self, executor: Executor) -> BackendInfo:
        return executor.describe(self.spec)


@dataclass(frozen=True)
class TryInputs(Request[None]):
    case: Case

    def answer(self, executor: Executor) -> None:
        executor.try_inputs(self.case)


@dataclass(frozen=True)
class RunJobs(Request[None]):
    """The worker sends each result as soon as it has it, before the answer."""

    jobs: Sequence[Job]

    def answer(self, executor: Executor) -> None:
        executor.run(self.jobs)


@dataclass(frozen=True)
class ListDeclined(Request[list[str]]):
    cases: Sequence[Case]
    check: str

    def answer(self, executor: Executor) -> list[str]:
        return executor.declined(self.backend, self.cases, self.check)


@dataclass(frozen=True)
class Observe(Request[Observation]):
    experiment: Experiment
    avoided: str = ""  # as `Job.avoided`

    def answer(self, executor: Executor) -> Observation:
        return executor.observe(self.backend, self.experiment, self.avoided)

    def unanswered(self, status: str, reason: str, **more: object) -> Observation:
        """Returns the observation of an experiment during which the worker was lost."""
        job = Job(self.backend, self.experiment.case, (self.experiment.check,))
        return Observation(job.result(self.experiment.check, status, reason, **more))


@dataclass(frozen=True)
class WriteScript(Request[str]):
    fault: Result

    def answer(self, executor: Executor) -> str:
        return executor.script(self.fault)
