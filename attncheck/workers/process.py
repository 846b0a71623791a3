"""Starts one worker process, talks to it, and notices when it dies or hangs."""

import contextlib
import dataclasses
import math
import os
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import cast

import psutil

from attncheck.disk import explained
from attncheck.errors import UsageError
from attncheck.results.model import Result
from attncheck.workers import phase
from attncheck.workers.messages import Broken, Done, Emit, Loaded, Probing, Refused, Setup, Wanted
from attncheck.workers.phase import Phase, PhaseCell
from attncheck.workers.requests import Answer, Request
from attncheck.workers.template import NUMBER, template_for

FIRST_CALL_FACTOR = 4  # times the timeout, for a call that may compile
_HARNESS_SECONDS = 3600.0  # for the harness's own steps, such as the reference of a long case
_POLL_SECONDS = 0.1
_LOG_TAIL = 4000  # bytes
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)


@dataclass
class WorkerDied(Exception):
    """The worker died or hung, and has been stopped."""

    reason: str
    hung: bool
    inside: bool  # it was in the backend's code
    entry: Phase | None  # with which it last entered that code, since its last result
    log: str
    killed: bool = False  # by a signal that another process sends, such as the system's when memory is short
    grown: int = 0  # bytes by which its memory grew in its last phase

    def __str__(self) -> str:
        return self.reason

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return WorkerDied, tuple(getattr(self, field.name) for field in dataclasses.fields(self))


class _Watched:
    """A worker's process, known through what its watcher writes. Every method may be called from any thread."""

    def __init__(self, news: int) -> None:
        self._news, self._lock = open(news, "rb", buffering=0), threading.Lock()  # noqa: SIM115
        self._numbers: list[int] = []  # its id, and then its exit status

    def _read(self, count: int, seconds: float | None) -> int | None:
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        while True:
            with self._lock:
                while len(self._numbers) < 2 and wait([self._news.fileno()], 0):
                    data = self._news.read(NUMBER.size)
                    self._numbers += NUMBER.unpack(data) if data else [-signal.SIGKILL if self._numbers else 0]
                if len(self._numbers) == 2:
                    self._news.close()
                if len(self._numbers) >= count:
                    return self._numbers[count - 1]
            if time.monotonic() >= deadline:
                return None
            time.sleep(_POLL_SECONDS / 20)

    @property
    def pid(self) -> int | None:
        """None until it has started; 0 if it never will."""
        return self._read(1, 0)

    def status(self, seconds: float | None = 0) -> int | None:
        """Returns its exit status, or None if it is still there after this long."""
        return self._read(2, seconds)


class WorkerProcess:
    """A worker is forked from a template. It has a pipe of its own, so a kernel's prints go to a log."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.alive = True
        self.on_probing: Callable[[str], None] = lambda topic: None
        self.on_wanted: Callable[[Wanted], str] = lambda wanted: "no process keeps references"
        with explained("write", "a worker's temporary file"):
            cell = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            cell.write(bytes(phase.SIZE))
        (ours, theirs), (self._output, log), (news, watcher) = socket.socketpair(), os.pipe(), os.pipe()
        with theirs, cell:
            self._cell, self._template = PhaseCell(cell.fileno()), template_for(env)
            self._template.fork([theirs.fileno(), cell.fileno(), log, watcher])
        os.close(log)
        os.close(watcher)
        self._process = _Watched(news)
        self._pipe = Connection(ours.detach())
        self._log = b""
        self._log_reader = threading.Thread(target=self._read_log, name="attncheck-log", daemon=True)
        self._log_reader.start()
        self._setup: Setup | None = None  # as the worker knows it
        self._grown = 0

    def _read_log(self) -> None:
        """Keeps only the end of what the worker prints, so that no amount of it can fill a disk."""
        with open(self._output, "rb", buffering=0) as stream:
            while chunk := stream.read(2**16):
                self._log = (self._log + chunk)[-_LOG_TAIL:]

    def is_up(self) -> bool:
        """Returns whether the worker has finished its imports or has died. If neither, it first waits a moment."""
        if not (up := self._cell.read().serial > 0 or self._process.status() is not None):
            time.sleep(_POLL_SECONDS)
        return up

    def ask(self, setup: Setup, request: Request[Answer], emit: Emit, *, patient: bool) -> Answer:
        """Returns the worker's answer, or raises `WorkerDied`. Only `patient` allows extra time for compiling."""
        try:
            self._pipe.send((None if setup is self._setup else setup, request))
            self._setup = setup
            while True:
                self._wait(setup.timeout, FIRST_CALL_FACTOR if patient else 1)
                match self._pipe.recv():
                    case Result() | Loaded() as message:
                        emit(message)
                    case Probing(topic):
                        self.on_probing(topic)
                    case Wanted() as wanted:
                        self._pipe.send(self.on_wanted(wanted))
                    case Done(value, retire):
                        if retire:
                            self.close()
                        return cast(Answer, value)
                    case Refused(message):
                        raise UsageError(message)
                    case Broken(reason, device):
                        lost = self._lost(reason)
                        raise dataclasses.replace(lost, inside=device, entry=lost.entry if device else None)
        except (EOFError, OSError):
            raise self._lost(self._cause_of_death()) from None

    def _wait(self, timeout: float, compile_factor: int) -> None:
        """Waits for a message. Raises `WorkerDied` if the worker stays in one phase for too long.

        A child of the worker may hold the pipe open after the worker has died, so the process is watched too.
        """
        seen, since, memory, self._grown = None, 0.0, 0, 0
        while not self._pipe.poll(_POLL_SECONDS):
            if self._process.status() is not None and not self._pipe.poll():
                raise EOFError
            if (notice := self._cell.read()) != seen:
                seen, since, memory, self._grown = notice, time.monotonic(), self._memory(), 0
            self._grown = max(self._grown, self._memory() - memory)
            now = notice.phase
            allowed = timeout * (compile_factor if now.compiling else 1) + now.extra_seconds
            limit = allowed if now.inside else _HARNESS_SECONDS
            if time.monotonic() - since >= limit:
                raise self._lost(f"no answer within {limit:.3g} s", hung=True)

    def _memory(self) -> int:
        with contextlib.suppress(psutil.Error):
            return int(psutil.Process(pid).memory_info().rss) if (pid := self._process.pid) else 0
        return 0

    def _cause_of_death(self) -> str:
        code = self._process.status(5)
        if code is None or code >= 0:
            return f"the process exited with status {code}"
        return f"the process died of {signal.Signals(-code).name} ({signal.strsignal(-code)})"

    def _lost(self, reason: str, *, hung: bool = False) -> WorkerDied:
        notice, killed = self._cell.read(), -(self._process.status() or 0) in _OUTSIDE_SIGNALS
        if hung and (pid := self._process.pid):  # the worker's fault handler then writes where it is stuck
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR1)
            time.sleep(0.1)
        self.close()
        self._log_reader.join(1)  # a daemon that the kernel started may hold the pipe open
        log = self._log.decode(errors="replace").partition("\nExtension modules:")[0]
        return WorkerDied(reason, hung, notice.phase.inside, notice.entry, log, killed, self._grown)

    def kill(self) -> None:
        """Ends the worker and whatever it started. Safe to call from another thread than the one that asks."""
        if self.alive:
            self.alive = False
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self._pipe.fileno())) as pipe:
                pipe.shutdown(socket.SHUT_RDWR)  # one that has yet to start then ends by itself
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if pid := self._process.pid:
                    os.killpg(pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        if self._process.pid:
            self._process.status(None)
        self._pipe.close()
