"""What lives in a Ray actor: a copy of the user's files, and a station whose workers run the kernels."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from attncheck.errors import UsageError
from attncheck.results.model import Environment, Result
from attncheck.workers.messages import Investigation, Loaded, Setup
from attncheck.workers.shipping import SourceBundle
from attncheck.workers.supervisor import Health, Supervisor, worker_env


class RayActor:
    def __init__(self, bundle: SourceBundle, setup: Setup) -> None:
        self._root = str(Path(tempfile.mkdtemp(prefix="attncheck-")).resolve())
        bundle.unpack(self._root)
        self._health = Health()
        self._supervisor = Supervisor(setup, worker_env(None, 1), self._health)  # Ray has chosen the GPU

    def environment(self) -> Environment:
        return self._supervisor.environment(next(iter(self._supervisor.setup.specs)))[0]

    def call(self, setup: Setup | None, health: Health, method: str, *args: Any) -> tuple[Any, Health]:
        """Calls the station. `health` is the whole crew's; what this call adds to it comes back with the answer."""
        self._supervisor.setup = setup or self._supervisor.setup
        vars(self._health).update({name: counts.copy() for name, counts in vars(health).items()})
        try:
            if method == "run":
                results: list[Result | Loaded] = []
                self._supervisor.run(args[0], results.append)
                answer = [self._as_at_home(result) for result in results]
            else:
                answer = self._as_at_home(getattr(self._supervisor, method)(*args))
        except UsageError as error:
            raise UsageError(self._as_at_home(str(error))) from None
        return answer, Health(**{name: counts - vars(health)[name] for name, counts in vars(self._health).items()})

    def _as_at_home(self, value: Any) -> Any:
        """Tracebacks and scripts name the user's own files, not their copies."""
        match value:
            case str():
                return value.replace(self._root, "")
            case Loaded(backend, files):  # the node's own libraries are not on the machine that resumes
                shipped = {path: text for path, text in files.items() if path.startswith(self._root) or path[0] != "/"}
                return Loaded(backend, {self._as_at_home(path): text for path, text in shipped.items()})
            case Investigation():
                return Investigation(**{name: self._as_at_home(part) for name, part in vars(value).items()})
            case msgspec.Struct():
                return type(value)(*map(self._as_at_home, msgspec.structs.astuple(value)))
        return value

    def close(self) -> None:
        self._supervisor.stop()
        shutil.rmtree(self._root, ignore_errors=True)
