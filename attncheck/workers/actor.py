"""A Ray actor holds a copy of the user's files, and a supervisor whose workers run the kernels."""

import dataclasses
import shutil
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from attncheck.errors import UsageError
from attncheck.results.model import Environment, Result
from attncheck.search.engine import Observation
from attncheck.workers.messages import Loaded, Setup, Task
from attncheck.workers.process import WorkerDied
from attncheck.workers.requests import Answer, Request
from attncheck.workers.shipping import SourceBundle
from attncheck.workers.supervisor import Health, Supervisor, worker_env


class RayActor:
    """Each call brings the run's setup if that has changed, and None otherwise."""

    def __init__(self, bundle: SourceBundle, setup: Setup) -> None:
        self._root = str(Path(tempfile.mkdtemp(prefix="attncheck-")).resolve())
        bundle.unpack(self._root)
        self._supervisor = Supervisor(setup, worker_env(None, 1))  # Ray has chosen the GPU

    def environment(self) -> Environment:
        return self._supervisor.environment(next(iter(self._supervisor.setup.specs)))[0]

    def ask(self, setup: Setup | None, request: Request[Answer]) -> Answer | WorkerDied:
        self._supervisor.setup = setup or self._supervisor.setup
        try:
            return self._with_original_paths(self._supervisor.ask(request))
        except WorkerDied as lost:
            return dataclasses.replace(lost, log=self._with_original_paths(lost.log))
        except UsageError as error:
            raise UsageError(self._with_original_paths(str(error))) from None

    def run(self, setup: Setup | None, task: Task, health: Health) -> tuple[list[Result | Loaded], Health]:
        """Returns the task's messages, and what the task added to `health`, which is the whole pool's."""
        self._supervisor.setup, self._supervisor.health = setup or self._supervisor.setup, health.copy()
        messages: list[Result | Loaded] = []
        try:
            self._supervisor.run(task, messages.append)
        except UsageError as error:
            raise UsageError(self._with_original_paths(str(error))) from None
        return [self._with_original_paths(message) for message in messages], self._supervisor.health.since(health)

    def renew(self, backend: str) -> None:
        self._supervisor.renew(backend)

    def _with_original_paths(self, value: Any) -> Any:
        """Makes tracebacks and scripts name the user's own files, not their copies."""
        match value:
            case str():
                return value.replace(self._root, "")
            case Loaded(backend, files):  # the node's own libraries are not on the machine that resumes
                shipped = {path: text for path, text in files.items() if path.startswith(self._root) or path[0] != "/"}
                return Loaded(backend, {self._with_original_paths(path): text for path, text in shipped.items()})
            case Observation(result):
                return dataclasses.replace(value, result=self._with_original_paths(result))
            case msgspec.Struct():
                return type(value)(*map(self._with_original_paths, msgspec.structs.astuple(value)))
        return value

    def close(self) -> None:
        self._supervisor.stop()
        shutil.rmtree(self._root, ignore_errors=True)
