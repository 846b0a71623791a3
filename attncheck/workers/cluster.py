"""A pool on a Ray cluster. Only the supervisors are remote: the plan, the journal and the report stay here."""

import dataclasses
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import psutil

from attncheck.errors import UsageError
from attncheck.results.model import Environment
from attncheck.workers.actor import RayActor
from attncheck.workers.messages import Emit, Setup, Task
from attncheck.workers.pool import ActorLost, WorkerPool, default_workers, worthwhile_workers
from attncheck.workers.process import WorkerDied
from attncheck.workers.requests import Answer, Request
from attncheck.workers.shipping import SourceBundle
from attncheck.workers.supervisor import Stopped, Supervisor

SCHEDULING_SECONDS = 300.0  # without any actor; an autoscaler takes a few minutes to add a node
MAX_LOSSES = 3  # of actors over one piece of work, which may itself be what takes a node down
_CONNECT_SECONDS = 10.0
_CLOSE_SECONDS = 3.0
_POLL_SECONDS = 0.2
_LOCAL_STORE_BYTES = 2**28  # Ray would reserve 30% of the memory; larger bundles spill to disk
# Read when Ray is imported. With clusters off it takes 127.0.0.1, and does not ask for a route to find its address.
LOOPBACK_ENV = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_WATCHER = """
import contextlib, sys, psutil
watched = [process for process in psutil.process_iter() if str(process.pid) in sys.argv[1:]]
sys.stdin.read()
for process in watched:
    with contextlib.suppress(psutil.Error):
        process.kill()
"""


class _KeepsLosing(Exception):
    """Too many actors were lost over one piece of work."""


def _import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise UsageError(f"--ray needs Ray ({error}); install attncheck's `ray` extra, or pip install ray") from None
    return ray


@contextmanager
def without_api_server() -> Iterator[None]:
    """Keeps Ray from starting its API server, which queries cloud metadata addresses even with statistics off."""
    with mock.patch("ray._private.node.Node.start_api_server"):
        yield


def ended_with_us(pids: Iterable[int]) -> "subprocess.Popen[bytes]":
    """Ends these processes on leaving its context, or when this one dies. Ray's agents would outlive a `kill -9`."""
    command = [sys.executable, "-P", "-c", _WATCHER, *map(str, pids)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)


def _descendants() -> set[int]:
    return {process.pid for process in psutil.Process().children(recursive=True)}


def _require_answer(address: str) -> None:
    """Raises `UsageError` if nothing listens at the address. Ray itself would keep trying for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise UsageError(f"--ray takes HOST:PORT, auto or local; got {address!r}")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise UsageError(f"no Ray cluster answers at {address}: {error.strerror or error}") from None


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    local = address == "local"
    if address not in ("local", "auto"):
        _require_answer(address)
    # The token keeps this machine's other users out of a cluster of our own.
    env = LOOPBACK_ENV | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)} if local else {}
    with mock.patch.dict(os.environ, env), ExitStack() as stack:
        ray, on_sigterm, before = _import_ray(), signal.getsignal(signal.SIGTERM), _descendants()
        try:
            _init(ray, address)
            if local:
                stack.enter_context(ended_with_us(_descendants() - before))
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray's handler would exit without a report
            yield ray
        finally:
            ray.shutdown()


def _init(ray: Any, address: str) -> None:
    quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
    try:
        if address != "local":
            ray.init(address, **quiet)
            return
        with without_api_server():
            ray.init(
                address,
                include_dashboard=False,
                resources={"TPU": 0},  # finding one leads to the metadata server too
                object_store_memory=_LOCAL_STORE_BYTES,
                _node_ip_address="127.0.0.1",
                **quiet,
            )
    except Exception as error:
        raise UsageError(f"--ray {address}: Ray could not be reached or started: {error}") from None


class RayPool(WorkerPool):
    """`named` holds the references whose files go to the nodes, as `shipping.references` gives them."""

    def __init__(self, address: str, named: Iterable[str] = ()) -> None:
        super().__init__()
        self.address, self.losses = address, Counter[str]()
        self._named, self._stack, self._lock = named, ExitStack(), threading.Lock()
        self._last_seen = time.monotonic()  # when an actor was last known to be there

    def start(self, setup: Setup, workers: int, cases: int) -> None:
        if setup.device.startswith("cuda:"):
            raise UsageError(f"with --ray the cluster chooses the GPUs; give --device cuda, not {setup.device}")
        bundle = SourceBundle.pack(self._named)
        self.ray = self._stack.enter_context(_connected(self.address))
        resources = self.ray.cluster_resources()
        on_gpus = setup.device == "cuda" or (setup.device == "auto" and resources.get("GPU", 0) >= 1)
        self._unit, self.device = ("GPU", "cuda") if on_gpus else ("CPU", "cpu")
        count = workers or min(int(resources.get(self._unit, 0)), worthwhile_workers(cases))
        if not count:
            raise UsageError(f"the Ray cluster has no {self._unit}; with --workers N the run waits for an autoscaler")
        if self.address == "local" and not on_gpus and not workers:
            count = min(count, default_workers(cases))
        # The second thread lets an actor be closed in the middle of a call.
        needs = {"num_gpus": int(on_gpus), "num_cpus": int(not on_gpus), "max_concurrency": 2}
        self._actors = self.ray.remote(scheduling_strategy="SPREAD", **needs)(RayActor)
        self._bundle, self._last_seen = self.ray.put(bundle), time.monotonic()
        self.supervisors = [RemoteSupervisor(self, setup) for _ in range(count)]
        self.each([None], lambda supervisor, _: None)  # the first actor to arrive tells the environment

    def start_actor(self, setup: Setup) -> Any:
        return self._actors.remote(self._bundle, setup)

    def admit(self, found: Environment) -> None:
        """Raises `UsageError` if a node's versions differ from the first's, since a report has one environment."""
        with self._lock:
            self.environment = self.environment if self.environment.device else found
        for name in {**self.environment.versions, **found.versions}:
            ours, theirs = (each.versions.get(name, "none") for each in (self.environment, found))
            if ours != theirs:
                raise UsageError(f"the Ray cluster's nodes differ in their version of {name}: {ours} and {theirs}")

    def ready(self, supervisor: Supervisor) -> bool:
        assert isinstance(supervisor, RemoteSupervisor)
        arrived = supervisor.arrived()
        if any(isinstance(each, RemoteSupervisor) and each.running for each in self.supervisors):
            self._last_seen = time.monotonic()
        elif time.monotonic() - self._last_seen > SCHEDULING_SECONDS:
            free = self.ray.available_resources().get(self._unit, 0)
            waited = f"no Ray actor could be scheduled within {SCHEDULING_SECONDS:g} s"
            raise UsageError(f"{waited}: each needs one {self._unit}, and the cluster has {free:g} free")
        return arrived

    def close(self) -> None:
        with self._stack:
            super().close()


class RemoteSupervisor(Supervisor):
    """Passes work to the supervisor in a Ray actor, and starts another actor when that one is lost."""

    def __init__(self, pool: RayPool, setup: Setup) -> None:
        self.setup, self.health, self.running = setup, pool.health, False
        self._pool, self._ray, self._halted = pool, pool.ray, False
        self._actor: Any = None
        self._arrival: Any = None
        self._told: Setup | None = None  # the setup as the actor knows it
        self._failed_starts = 0

    def _setup_there(self) -> Setup:
        self._told = self.setup
        return dataclasses.replace(self.setup, device=self._pool.device)

    def arrived(self) -> bool:
        """Returns whether the actor runs. It waits only a moment, since the cluster may never have room for it."""
        if self._halted:
            raise Stopped
        if self._actor is None:
            self._actor = self._pool.start_actor(self._setup_there())
            self._arrival = self._actor.environment.remote()
        if not self.running and self._done(self._arrival):
            try:
                self._pool.admit(self._answer(self._arrival))
                self.running, self._failed_starts = True, 0
            except ActorLost as lost:
                self._failed_starts += 1
                if self._failed_starts >= MAX_LOSSES:
                    problem = "Ray's actors keep failing to start; is attncheck installed on every node?"
                    raise UsageError(f"{problem}\n{lost}") from None
        return self.running

    def _done(self, reference: Any) -> bool:
        return bool(self._ray.wait([reference], timeout=_POLL_SECONDS)[0])

    def _answer(self, reference: Any) -> Any:
        while not self._done(reference):
            if self._halted:
                self._dismiss()
                raise Stopped
        try:
            return self._ray.get(reference)
        except self._ray.exceptions.RayTaskError as error:
            raise (error.cause if isinstance(error.cause, UsageError) else error) from None
        except self._ray.exceptions.RayError as error:  # its node died, or Ray ended it for its memory
            self._dismiss()
            raise ActorLost(str(error)) from None

    def _call(self, subject: str, remote: Callable[[Setup | None], Any]) -> Any:
        """Returns the actor's answer. Raises `ActorLost` to have the work done again, or in the end `_KeepsLosing`."""
        if not self.running:  # it was lost in an earlier call for the same item
            raise ActorLost
        try:
            return self._answer(remote(None if self._told is self.setup else self._setup_there()))
        except ActorLost as lost:
            self._pool.losses[subject] += 1
            if self._pool.losses[subject] < MAX_LOSSES:
                raise
            detail = " ".join(str(lost).split())
            raise _KeepsLosing(f"{MAX_LOSSES} Ray actors were lost over this work: {detail}") from None

    def ask(self, request: Request[Answer]) -> Answer:
        try:
            answer = self._call(repr(request), lambda setup: self._actor.ask.remote(setup, request))
        except _KeepsLosing as reason:
            answer = WorkerDied(str(reason), hung=False, inside=False, entry=None, log="")
        if isinstance(answer, WorkerDied):
            raise answer
        return answer

    def run(self, task: Task, emit: Emit) -> None:
        """Emits the results only once all are here, so that a task which is done again is never counted twice."""
        subject = f"{task.worker} {task.jobs[0].case}"
        try:
            messages, added = self._call(subject, lambda setup: self._actor.run.remote(setup, task, self.health.copy()))
            self.health.add(added)
        except _KeepsLosing as reason:
            why = str(reason)
            messages = [job.result(c, "skipped", why, harness_fault=True) for job in task.jobs for c in job.checks]
        for message in messages:
            emit(message)

    def renew(self, backend: str) -> None:
        if self.running:
            with suppress(ActorLost):
                self._answer(self._actor.renew.remote(backend))

    def _dismiss(self) -> None:
        actor, running, self._actor, self.running = self._actor, self.running, None, False
        if actor is not None:
            with suppress(self._ray.exceptions.RayError):
                self._ray.wait([actor.close.remote()], timeout=_CLOSE_SECONDS if running else _POLL_SECONDS)
                self._ray.kill(actor)

    def stop(self) -> None:
        self._halted = True

    def revive(self) -> None:
        self._halted = False

    def close(self) -> None:
        self.stop()
        self._dismiss()
