"""The keeper has each reference computed once, by a worker that never imports a candidate, and keeps it in a file."""

import os
import tempfile
import threading
from collections.abc import Mapping

from attncheck.backends.spec import BackendSpec
from attncheck.disk import explained
from attncheck.warm.requests import Compute
from attncheck.workers.messages import Setup, Wanted
from attncheck.workers.process import WorkerDied
from attncheck.workers.supervisor import Supervisor

_NAME = "references"
_MAX_BYTES = 2**32  # in the folder; `quick` takes about a tenth of this for one kernel
_PRELOADED_BYTES = 2**30  # on the device, for each worker


class Keeper:
    def __init__(self, device: str, env: Mapping[str, str]) -> None:
        with explained("write", "a temporary folder for references"):
            self._folder = tempfile.TemporaryDirectory(prefix="attncheck-references-")
        self.folder = self._folder.name
        self._supervisor = Supervisor(Setup({_NAME: BackendSpec(_NAME, f"{__name__}:{_NAME}")}, device), env)
        self._files: dict[Wanted, int] = {}  # their sizes, the oldest first
        self._computing = threading.Lock()
        self.environment = self._supervisor.environment(_NAME)[0]

    def provide(self, wanted: Wanted) -> str:
        """Puts a reference into the folder. Returns why that could not be done, or "". Any thread may call it."""
        with self._computing:
            path = os.path.join(self.folder, wanted.file_name)
            if wanted in self._files and os.path.exists(path):
                return ""
            try:
                if reason := self._supervisor.ask(Compute(_NAME, wanted, self.folder)):
                    return reason
            except WorkerDied as lost:
                return "out_of_memory" if lost.killed else str(lost)
            self._make_room(size := os.path.getsize(path))
            self._files[wanted] = size
            return ""

    def _make_room(self, size: int) -> None:
        excess = sum(self._files.values()) + size - _MAX_BYTES
        while excess > 0 and self._files:
            oldest = next(iter(self._files))
            excess -= self._files.pop(oldest)
            os.remove(os.path.join(self.folder, oldest.file_name))

    def newest(self) -> list[str]:
        """Returns the names of the files that a waiting worker should load."""
        names, room = [], _PRELOADED_BYTES
        for wanted, size in reversed(self._files.copy().items()):
            if not wanted.whole and size <= room:
                names.append(wanted.file_name)
                room -= size
        return names

    def close(self) -> None:
        self._supervisor.close()
        self._folder.cleanup()
