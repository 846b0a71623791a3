"""One worker process, from the outside."""

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from attncheck.errors import UsageError
from attncheck.report.disk import explained
from attncheck.report.model import Result
from attncheck.run.protocol import Broken, Done, Phase, Refused, Setup

FIRST_CALL_FACTOR = 4  # times the timeout, for a call that may compile
_HARNESS_SECONDS = 3600.0  # for the harness's own steps, such as the reference of a long case
_POLL_SECONDS = 0.5
_LOG_TAIL = 4000  # bytes
_BOOT = "import sys, json; sys.path[:] = json.loads(sys.argv[1]); from attncheck.run.worker import main; main()"


@dataclass
class Lost(Exception):
    """The worker died or hung, and has been stopped."""

    reason: str
    hung: bool
    inside: bool  # it was in the backend's code
    entry: Phase | None  # with which it last entered that code, since its last result
    log: str

    def __str__(self) -> str:
        return self.reason


@functools.cache
def _spawner() -> ThreadPoolExecutor:
    """Linux ends a worker when the thread that started it ends, so one thread that lives on starts them all."""
    return ThreadPoolExecutor(1, "attncheck-spawner")


class WorkerProcess:
    """A fresh interpreter, never a fork, with a pipe of its own: what a kernel prints goes to a log."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.alive = True
        with explained("write", "a worker's log"):
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = (
                _spawner()
                .submit(
                    subprocess.Popen,
                    [sys.executable, "-P", "-c", _BOOT, json.dumps(sys.path), str(theirs.fileno()), str(os.getpid())],
                    env={**os.environ, **env},
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    start_new_session=True,  # Ctrl-C is for the parent to handle, and the group can be ended as one
                )
                .result()
            )
        self._pipe = Connection(ours.detach())
        self._setup: Setup | None = None  # as the worker knows it

    def ask(
        self,
        setup: Setup,
        method: str,
        *args: Any,
        patient: bool = True,
        on_result: Callable[[Result], None] = lambda result: None,
    ) -> Any:
        """Calls a method of the worker's `Executor`. Only a `patient` request allows extra time for compiling."""
        phase, entry = Phase(inside=False), None
        try:
            self._pipe.send((None if setup is self._setup else setup, method, args))
            self._setup = setup
            while True:
                factor = FIRST_CALL_FACTOR if phase.compiling and patient else 1
                limit = setup.timeout * factor + phase.extra_seconds if phase.inside else _HARNESS_SECONDS
                if not self._wait(limit):
                    raise self._lost(f"no answer within {limit:.3g} s", phase, entry, hung=True)
                match self._pipe.recv():
                    case Phase() as phase:
                        entry = phase if phase.inside else entry
                    case Result() as result:
                        entry = None
                        on_result(result)
                    case Done(value, retire):
                        if retire:
                            self.close()
                        return value
                    case Refused(message):
                        raise UsageError(message)
                    case Broken(reason, device):
                        raise self._lost(reason, Phase(inside=device), entry if device else None)
        except (EOFError, OSError):
            raise self._lost(self._cause_of_death(), phase, entry) from None

    def _wait(self, seconds: float) -> bool:
        """A child of the worker may hold the pipe open after the worker has died, so the process is watched too."""
        deadline = time.monotonic() + seconds
        while not self._pipe.poll(max(min(_POLL_SECONDS, deadline - time.monotonic()), 0)):
            if self._process.poll() is not None and not self._pipe.poll():
                raise EOFError
            if time.monotonic() >= deadline:
                return False
        return True

    def _cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode
        if code is None or code >= 0:
            return f"the process exited with status {code}"
        return f"the process died of {signal.Signals(-code).name} ({signal.strsignal(-code)})"

    def _lost(self, reason: str, phase: Phase, entry: Phase | None, *, hung: bool = False) -> Lost:
        if hung:  # the worker's fault handler then writes where it is stuck
            self._process.send_signal(signal.SIGUSR1)
            time.sleep(0.1)
        self.kill()
        self._log.seek(max(os.fstat(self._log.fileno()).st_size - _LOG_TAIL, 0))
        log = self._log.read().decode(errors="replace").partition("\nExtension modules:")[0]
        self.close()
        return Lost(reason, hung, phase.inside, entry, log)

    def kill(self) -> None:
        """Ends the worker and whatever it started. Safe to call from another thread than the one that asks."""
        if self.alive:
            self.alive = False
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._pipe.close()
        self._log.close()
