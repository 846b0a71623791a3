"""A supervisor does one thing at a time in workers of its own, and decides whose fault it is when one is lost."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from attncheck.backends.spec import BackendSpec, Fatal
from attncheck.cases import Case
from attncheck.cases.checks import CHECKS
from attncheck.errors import UsageError
from attncheck.results.model import BackendInfo, Environment, Result
from attncheck.search.engine import Observation
from attncheck.workers import requests
from attncheck.workers.messages import Emit, Job, Loaded, Setup, Task
from attncheck.workers.process import WorkerDied, WorkerProcess
from attncheck.workers.requests import Answer, Request

MAX_HANGS = 3
MAX_CRASHES = 5  # a backend is given up past this many, if they are also a large share of what it was given
_CRASH_SHARE = 0.25
_MAX_FATAL_PROBES = 10
_LONG = 2**14  # a length whose square, in bytes, no ordinary call takes
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")

# Otherwise glibc hands each block of the reference back to the system, and a quarter of the time goes to page faults.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**29)}
# On a busy machine, OpenMP threads that spin while they wait for each other make small operations many times slower.
_NO_SPINNING = {"OMP_WAIT_POLICY": "PASSIVE"}


class Stopped(Exception):
    """The supervisor was stopped while it worked."""


@dataclass
class Health:
    """Counts each backend's cases, crashes and hangs. Supervisors that share one give a backend up together."""

    cases: Counter[str] = field(default_factory=Counter)
    crashes: Counter[str] = field(default_factory=Counter)
    hangs: Counter[str] = field(default_factory=Counter)

    def copy(self) -> "Health":
        return Health(*(Counter(dict(counts)) for counts in vars(self).values()))

    def since(self, earlier: "Health") -> "Health":
        return Health(**{name: counts - vars(earlier)[name] for name, counts in vars(self).items()})

    def add(self, more: "Health") -> None:
        for name, counts in vars(more).items():
            vars(self)[name].update(counts)

    def given_up(self, backend: str) -> str:
        if self.hangs[backend] >= MAX_HANGS:
            return "given up: the backend keeps hanging"
        if self.crashes[backend] >= max(MAX_CRASHES, _CRASH_SHARE * self.cases[backend]):
            return "given up: the backend keeps crashing"
        return ""


def worker_env(gpu: int | None, threads: int) -> dict[str, str]:
    """Gives a worker one of the visible GPUs (None: leaves that as it is) and its share of the cores."""
    defaults = dict.fromkeys(_THREAD_VARIABLES, str(threads)) | _KEEP_FREED_MEMORY | _NO_SPINNING
    env = {name: os.environ.get(name, value) for name, value in defaults.items()}
    if gpu is not None:
        env |= only_gpu(gpu)
    return env


def only_gpu(gpu: int) -> dict[str, str]:
    """Returns the variables that leave a process just one of the GPUs that this one sees. ROCm prefers its own."""
    chosen = {
        name: "".join(os.environ[name].split(",")[gpu : gpu + 1])
        for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
        if name in os.environ
    }
    return chosen or {"CUDA_VISIBLE_DEVICES": str(gpu)}


class Supervisor:
    def __init__(
        self,
        setup: Setup,
        env: Mapping[str, str],
        health: Health | None = None,
        new_worker: Callable[[Mapping[str, str]], WorkerProcess] = WorkerProcess,
    ) -> None:
        self.setup, self._env, self.health, self._new_worker = setup, env, health or Health(), new_worker
        self._workers: dict[str, WorkerProcess] = {}
        self._stopped = False
        self._lost_by = ""  # the backend whose worker has yet to be replaced

    def twin(self) -> "Supervisor":
        """Returns a supervisor like this one, with workers of its own."""
        return Supervisor(self.setup, self._env, self.health, self._new_worker)

    def ready(self) -> bool:
        """Returns False while a lost worker's replacement starts, so that other supervisors take the work."""
        if self._lost_by and self.start(self._lost_by).is_up():
            self._lost_by = ""
        return not self._lost_by

    def start(self, backend: str) -> WorkerProcess:
        """Returns the backend's worker. A new one imports torch while the caller does something else."""
        entry = self.setup.specs[backend].entry
        worker = self._workers.get(entry.worker)
        if not self._stopped and (worker is None or not worker.alive):
            peers = (spec.entry for spec in self.setup.specs.values())
            env = {name: value for peer in peers if peer.worker == entry.worker for name, value in peer.env.items()}
            worker = self._workers[entry.worker] = self._new_worker({**self._env, **env})
        if self._stopped or worker is None:
            self.stop()
            raise Stopped
        return worker

    def renew(self, backend: str) -> None:
        """Replaces the backend's worker, if it has one."""
        if worker := self._workers.get(self.setup.specs[backend].entry.worker):
            worker.close()
            self.start(backend)

    def ask(self, request: Request[Answer]) -> Answer:
        """Returns the worker's answer, or raises `WorkerDied`. It asks again if the worker was killed from outside."""
        has_hung = isinstance(request, requests.Observe) and self.health.hangs[request.backend] > 0
        try:
            return self._ask_once(request, patient=not has_hung)
        except WorkerDied as lost:
            if not lost.killed:
                self._lost_by = request.backend
                raise
        return self._ask_once(request)

    def _ask_once(self, request: Request[Answer], emit: Emit = lambda message: None, *, patient: bool = True) -> Answer:
        try:
            return self.start(request.backend).ask(self.setup, request, emit, patient=patient)
        except WorkerDied:
            if self._stopped:
                raise Stopped from None
            raise

    def environment(self, backend: str) -> tuple[Environment, int]:
        try:
            return self.ask(requests.ReadEnvironment(backend))
        except WorkerDied as lost:
            raise UsageError(f"a worker could not start: {lost}\n{lost.log}".strip()) from None

    def describe(self, spec: BackendSpec, on_probing: Callable[[str], None] | None = None) -> BackendInfo:
        """Loads a backend. If a call of probing loses the worker, probing starts again without that call."""
        try:
            if on_probing:
                self.start(spec.name).on_probing = on_probing
            return self.ask(requests.Describe(spec.name, spec))
        except WorkerDied as lost:
            if spec.built_in:
                return BackendInfo(spec.name, spec.text, unavailable=f"while it was loaded, {lost}")
            call = lost.entry.probe if lost.entry else 0
            is_hopeless = len(spec.fatal_probes) >= _MAX_FATAL_PROBES or self.health.given_up(spec.name)
            if not call or call in spec.fatal_probes or is_hopeless:
                step = "probed" if call else "loaded"
                raise UsageError(f"backend {spec.text} could not be {step}: {lost}\n{lost.log}".strip()) from None
            self.health.hangs[spec.name] += lost.hung
            fatal = {**spec.fatal_probes, call: Fatal(str(lost), lost.hung)}
        return self.describe(dataclasses.replace(spec, fatal_probes=fatal), on_probing)

    def try_inputs(self, backend: str, case: Case) -> None:
        """Raises `UsageError` if a file that the case names cannot be used."""
        try:
            self.ask(requests.TryInputs(backend, case))
        except WorkerDied as lost:
            raise UsageError(f"the inputs of {case} could not be made: {lost}\n{lost.log}".strip()) from None

    def declined(self, backend: str, cases: Sequence[Case], check: str) -> list[str]:
        try:
            return self.ask(requests.ListDeclined(backend, cases, check))
        except WorkerDied as lost:
            return [str(lost)] * len(cases)

    def observe(self, request: requests.Observe) -> Observation:
        """Runs an experiment. A crash is not confirmed by a rerun, and does not count against the backend's health."""
        try:
            return self.ask(request)
        except WorkerDied as lost:
            if not (lost.inside or lost.entry):
                return request.unanswered("skipped", str(lost))
            if reason := _outgrown(lost, request.experiment.case):
                return request.unanswered("skipped", reason)
            return request.unanswered("timeout" if lost.hung else "crash", str(lost), traceback=lost.log)

    def script(self, fault: Result) -> str:
        try:
            return self.ask(requests.WriteScript(fault.backend, fault))
        except WorkerDied:
            return ""

    def run(self, task: Task, emit: Emit) -> None:
        """Emits exactly one result for each job and check, whatever happens to the workers."""
        pending = list(task.jobs)
        self.health.cases.update(job.backend for job in pending)

        def received(message: Result | Loaded) -> None:
            if isinstance(message, Result):
                pending[0] = dataclasses.replace(pending[0], checks=pending[0].checks[1:])
                if not pending[0].checks:
                    del pending[0]
            emit(message)

        while pending := self._still_wanted(pending, emit):
            patient = not any(self.health.hangs[job.backend] for job in pending)
            try:
                self._ask_once(requests.RunJobs(pending[0].backend, list(pending)), received, patient=patient)
            except WorkerDied as lost:
                if not pending:
                    break
                job, self._lost_by = pending[0], pending[0].backend
                result = self._blame(job, lost, emit)
                if result.status in ("crash", "timeout", "skipped"):
                    del pending[0]
                    emit(result)
                    _skip(job, job.checks[1:], f"the worker was lost in this case's {job.checks[0]} check", emit)
                else:
                    received(result)

    def _still_wanted(self, jobs: list[Job], emit: Emit) -> list[Job]:
        """Skips the jobs of backends that have been given up."""
        reasons = {job.backend: self.health.given_up(job.backend) for job in jobs}
        for job in jobs:
            if reasons[job.backend]:
                _skip(job, job.checks, reasons[job.backend], emit)
        return [job for job in jobs if not reasons[job.backend]]

    def _blame(self, job: Job, lost: WorkerDied, emit: Emit) -> Result:
        """Runs the check that was under way once more, alone in a fresh worker."""
        check = job.checks[0]
        again: list[Result] = []
        died_afterwards = False  # as when a write outside a tensor has damaged the heap
        if reason := _outgrown(lost, job.case):
            return job.result(check, "skipped", reason)
        if lost.entry and not lost.killed and (job.is_in_limit or (lost.entry.known and not lost.hung)):
            # The loss was expected, so it needs no confirming and is no reason to give up.
            return job.result(check, "timeout" if lost.hung else "crash", str(lost), traceback=lost.log)

        def received(message: Result | Loaded) -> None:
            if isinstance(message, Result):
                again.append(message)
            else:
                emit(message)

        try:
            alone = dataclasses.replace(job, checks=(check,))
            self._ask_once(requests.RunJobs(job.backend, [alone]), received, patient=not lost.hung)
        except WorkerDied as repeated:
            lost, again, died_afterwards = repeated, [], bool(again)
        may_be_our_stall = lost.hung and CHECKS[check].stalls_the_device
        if again and (lost.killed or may_be_our_stall or not (lost.inside or lost.entry)):
            return again[0]
        if lost.killed and not lost.inside:
            return job.result(check, "skipped", "the system ended the worker: out of memory")
        if not (lost.inside or lost.entry or died_afterwards):
            return job.result(check, "skipped", str(lost), harness_fault=True, traceback=lost.log)
        (self.health.hangs if lost.hung else self.health.crashes)[job.backend] += 1
        reason = f"{lost}; order-dependent: it did not recur alone in a fresh process" if again else str(lost)
        status = "timeout" if lost.hung else "crash"
        return job.result(check, status, reason, traceback=lost.log, order_dependent=bool(again))

    def stop(self) -> None:
        """Ends every worker at once, from any thread. Whatever the supervisor was doing raises `Stopped`."""
        self._stopped = True
        for worker in list(self._workers.values()):
            worker.kill()

    def revive(self) -> None:
        self._stopped = False

    def close(self) -> None:
        self.stop()
        while self._workers:  # their templates end once nothing refers to them
            self._workers.popitem()[1].close()


def _outgrown(lost: WorkerDied, case: Case) -> str:
    """Returns a reason if the time or the memory went to a square matrix of a long case's length, which is no hang."""
    longest = max(case.q_len, case.kv_len)
    if lost.inside and (lost.hung or lost.killed) and longest >= _LONG and lost.grown >= longest**2:
        return "too large for this machine: the call's memory grew as the square of its length would"
    return ""


def _skip(job: Job, checks: tuple[str, ...], reason: str, emit: Emit) -> None:
    for check in checks:
        emit(job.result(check, "skipped", reason))
