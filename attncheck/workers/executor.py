"""Inside a worker, the executor loads backends, runs checks and explains failures."""

import importlib.metadata
import os
import platform
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path

import torch
from msgspec.structs import replace

import attncheck
from attncheck import diagnose
from attncheck.backends.base import Backend
from attncheck.backends.external.libraries import untested_releases
from attncheck.backends.refusal import describe
from attncheck.backends.registry import load_backend
from attncheck.backends.spec import BackendSpec
from attncheck.budget.precision import Precision
from attncheck.cases import Case, Selector
from attncheck.cases.checks import CHECKS
from attncheck.cases.features import features_of
from attncheck.checks import Outcome, Trial, run_check
from attncheck.checks.trial import CaseReference
from attncheck.diagnose import follow_up
from attncheck.errors import Unsupported, UsageError
from attncheck.inputs import build_problem
from attncheck.results.known import matcher
from attncheck.results.model import BackendInfo, Environment, Result
from attncheck.search.engine import Experiment, Observation
from attncheck.tolerance import Rule
from attncheck.workers.arithmetic import ArithmeticWatch
from attncheck.workers.loaded_files import signature, source_hash
from attncheck.workers.messages import DeviceLost, Job, Loaded, Probing, Setup, Wanted
from attncheck.workers.phase import Phase

_IMPORT_SECONDS = 120.0  # a library's import and set-up may take this long, whatever the timeout
_CPU_SCORES_PER_SECOND = 1e7  # a slow but honest kernel; large cases get time in proportion
_RELEASE_BYTES = 2**31  # cached GPU memory above this is given back after a task, since workers share a GPU
_MAX_PICTURED = 12  # failures of one backend, in each worker


class _NoRoom(Exception):
    """Memory ran out in a worker in which earlier calls may have leaked some."""


class Executor:
    def __init__(
        self,
        setup: Setup,
        send: Callable[[Result | Loaded | Probing], None] = lambda message: None,
        post: Callable[[Phase], None] = lambda phase: None,
        newly_loaded: Callable[[], dict[str, str]] = dict,
        ask: Callable[[Wanted], str] = lambda wanted: "no process keeps references",
    ) -> None:
        self.setup, self._send, self._post, self._newly_loaded = setup, send, post, newly_loaded
        self.ask = ask
        self.make_trial: Callable[..., Trial] = Trial  # a warm worker's trials use kept references
        self._files: dict[str, str] = {}  # all that were loaded
        self._files_sent: Counter[str] = Counter()  # how many of them, by backend
        self._is_fresh = True  # no check has run yet, so no kernel can have leaked memory
        self._arithmetic = ArithmeticWatch()
        self.tainted = False
        self._backends: dict[str, Backend] = {}
        self._is_known: dict[str, Callable[[Result], bool]] = {}  # by backend
        self._compiled: set[tuple[object, ...]] = set()
        self._diagnosis_seconds = setup.diagnosis_seconds
        self._crash_is_known = False  # in the check that is under way
        self._causes: dict[str, list[str]] = {}  # found so far, by backend
        self._accesses = diagnose.AccessFinder()

    @cached_property
    def device(self) -> torch.device:
        if self.setup.device != "cpu" and torch.cuda.is_available():
            return torch.device("cuda", 0)
        if self.setup.device.startswith("cuda"):
            raise UsageError(
                f"device {self.setup.device} was asked for, but torch {torch.__version__} sees no such GPU"
            )
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
        return torch.device("cpu")

    @cached_property
    def rule(self) -> Rule:
        return Rule.parse(self.setup.rule)

    @cached_property
    def _environment(self) -> Environment:
        versions = {"attncheck": attncheck.__version__, "python": platform.python_version(), "torch": torch.__version__}
        with suppress(importlib.metadata.PackageNotFoundError):
            versions["triton"] = importlib.metadata.version("triton")
        if self.device.type == "cuda":
            versions |= {"hip": torch.version.hip} if torch.version.hip else {"cuda": str(torch.version.cuda)}
        hardware = torch.cuda.get_device_name() if self.device.type == "cuda" else _cpu_name()
        system = f"{platform.system()} {platform.machine()}"
        return Environment(self.device.type, hardware, system, {name: str(text) for name, text in versions.items()})

    def environment(self) -> tuple[Environment, int]:
        """Returns the environment and the number of GPUs. It reads the rule too, so a bad one stops the run at once."""
        _ = self.rule
        self._require_device()
        return self._environment, torch.cuda.device_count() if self.device.type == "cuda" else 0

    def prepare(self) -> None:
        """Does now what would otherwise delay a user's backend. The files loaded so far are not that backend's."""
        _ = self._environment
        self._arithmetic.start(self.device)
        self._newly_loaded()

    def describe(self, spec: BackendSpec) -> BackendInfo:
        """Loads a backend, and probes it if it is a bare function whose conventions are not yet known."""
        info = BackendInfo(spec.name, spec.text)
        try:
            backend = self._backends[spec.name] = self._load(spec)
        except Unsupported as reason:
            return replace(info, unavailable=str(reason))
        self._arithmetic.verify(spec.name)
        backend.precision = spec.precision or backend.precision
        info = replace(
            info,
            versions=backend.versions(),
            precision=backend.precision and str(Precision.parse(backend.precision)),
            conventions=backend.conventions(),
            notes=backend.notes() + (untested_releases(backend.versions()) if spec.built_in else []),
            source_hash=self._source_hash(spec),
            limits=dict(spec.limits),
        )
        self._is_known[spec.name] = matcher(self.setup.known, info, self._environment)
        return info

    def _source_hash(self, spec: BackendSpec) -> str:
        self._files |= self._newly_loaded()
        if not spec.entry.target.startswith("attncheck."):
            return source_hash(spec.pickled, self._files)
        ours = Path(attncheck.__file__).parent.glob("kernels/*.py") if "triton" in spec.text.split("+") else ()
        return source_hash(b"", {path.name: signature(str(path)) for path in ours})

    def _load(self, spec: BackendSpec) -> Backend:
        device = self.device
        if not spec.built_in or spec.entry.worker:
            self._arithmetic.start(device)
        self._post(Phase(inside=True, compiling=True, extra_seconds=_IMPORT_SECONDS))
        topics = [""]

        def announce(call: int, topic: str) -> None:
            if call and topic != topics[-1]:
                topics.append(topic)
                self._send(Probing(topic))
            self._post(Phase(inside=True, compiling=True, extra_seconds=0 if call else _IMPORT_SECONDS, probe=call))

        try:
            return load_backend(spec, device, announce)
        finally:
            self._post(Phase(inside=False))
            self._require_device()

    def _require_device(self) -> None:
        if self.device.type == "cuda":
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                raise DeviceLost(describe(error)) from None

    def _backend(self, name: str) -> Backend:
        if name not in self._backends and (reason := self.describe(self.setup.specs[name]).unavailable):
            raise UsageError(f"backend {name} is not available: {reason}")
        return self._backends[name]

    def _limits(self, job: Job) -> dict[str, str]:
        """Returns the selectors of the cases that the backend is not called on, each with its reason."""
        listed = {text: f"its contract leaves out {text}" for text in self.setup.specs[job.backend].limits}
        return listed if job.is_in_limit or not job.avoided else listed | {job.avoided: "in an unchecked limit"}

    def trial(self, job: Job, shared: CaseReference | None = None, *, gradients: bool = True) -> Trial:
        name, case, backend = job.backend, job.case, self._backend(job.backend)
        kind = (name, case.dtype, case.dim, case.v_dim, case.layout, *features_of(case))
        # The interpreter's time follows the number of programs, which no size of a case foretells.
        compiling = backend.compiles_per_shape or backend.interpreted or kind not in self._compiled
        self._compiled.add(kind)
        extra = backend.compile_seconds + (case.scores / _CPU_SCORES_PER_SECOND if self.device.type == "cpu" else 0)
        return self.make_trial(
            backend,
            case,
            self.rule,
            Selector(self.setup.assume),
            shared,
            gradients_wanted=gradients,
            limits=self._limits(job),
            announce=lambda inside: self._post(Phase(inside, compiling, extra, self._crash_is_known)),
        )

    def try_inputs(self, case: Case) -> None:
        build_problem(case, self.device)

    def declined(self, name: str, cases: Sequence[Case], check: str) -> list[str]:
        """Returns, for each case, why the backend's declarations exclude the check, or ""."""
        limits = self._limits(Job(name, Case(), ()))
        trial = Trial(self._backend(name), Case(), assume=Selector(self.setup.assume), limits=limits)
        needs = {"lse": CHECKS[check].needs_lse, "gradients": CHECKS[check].needs_gradients}
        return [trial.backend.check_limits.get(check) or trial.declined(case, **needs) for case in cases]

    def run(self, jobs: Sequence[Job]) -> None:
        """Sends one result for each job and check, in order. It stops early only if this process is tainted."""
        for _, together in groupby(jobs, lambda job: job.case.logical):
            self._run_on_one_reference(list(together))
            if self.tainted:
                return
        self._arithmetic.verify(jobs[-1].backend, if_due=True)
        if self.device.type == "cuda" and torch.cuda.memory_reserved() > _RELEASE_BYTES:
            torch.cuda.empty_cache()

    def _run_on_one_reference(self, jobs: list[Job]) -> None:
        shared = CaseReference(jobs[0].case, self.device, worth_fusing=jobs[0].worth_fusing)
        gradients = any(self._needs_gradients(job) for job in jobs)
        for job in jobs:
            trial = self.trial(job, shared, gradients=gradients)
            for check in job.checks:
                try:
                    self._report(self.check(trial, job, check))
                except _NoRoom:
                    trial.tainted = True  # with no result, so that a fresh worker is given the same check
                self._is_fresh = False
                if trial.tainted:
                    self.tainted = True
                    return

    def _report(self, result: Result) -> None:
        self._files |= self._newly_loaded()
        if len(self._files) > (sent := self._files_sent[result.backend]):
            self._send(Loaded(result.backend, dict(islice(self._files.items(), sent, None))))
            self._files_sent[result.backend] = len(self._files)
        self._send(result)

    def _needs_gradients(self, job: Job) -> bool:
        if not any(CHECKS[check].judges_gradients for check in job.checks):
            return False
        backend = self._backends.get(job.backend)
        return backend is None or not backend.unsupported(job.case, gradients=True)

    def check(self, trial: Trial, job: Job, check: str) -> Result:
        if job.skip_if_costly and (why := trial.backend.costly(job.case)) and not trial.declined(job.case):
            return job.result(check, "skipped", f"{why}, so it gets a smaller share of this suite")
        result, outcome = self._judged(trial, job, check)
        if result.code == "out_of_memory" and not self._is_fresh:
            raise _NoRoom
        is_wanted = self._diagnosis_seconds > 0 and result.status == "fail" and not self._is_known[job.backend](result)
        if outcome and is_wanted:
            started = time.perf_counter()
            pictures = len(self._causes.get(job.backend, ())) < _MAX_PICTURED
            result = self._diagnosed(result, trial, outcome, pictures=pictures)
            self._diagnosis_seconds -= time.perf_counter() - started
        return result

    def _judged(self, trial: Trial, job: Job, check: str) -> tuple[Result, Outcome | None]:
        """Runs a check. There is no outcome if the harness itself failed."""
        self._crash_is_known = self._is_known[job.backend](job.result(check, "crash", ""))
        started = time.perf_counter()
        try:
            outcome = run_check(trial, check)
        except UsageError:
            raise
        except Exception as error:
            self._require_device()
            trace = traceback.format_exc()
            return job.result(check, "skipped", describe(error), harness_fault=True, traceback=trace), None
        if outcome.status != "pass" or check == "refusal":
            self._require_device()
        result = job.result(
            check,
            outcome.status,
            outcome.reason,
            measurements=outcome.measurements,
            figures=outcome.figures,
            code=outcome.code,
            context=outcome.context,
            traceback=outcome.traceback,
            kernel=trial.backend.dispatched() if outcome.status in ("pass", "fail") else "",
            seconds=round(time.perf_counter() - started, 4),
        )
        return result, outcome

    def _diagnosed(self, result: Result, trial: Trial, outcome: Outcome, *, pictures: bool) -> Result:
        """Returns the result with its diagnosis. The verdict stands even if explaining it fails."""
        causes = self._causes.setdefault(result.backend, [])
        hint = result.cause or next((cause for cause in reversed(causes) if cause), "")
        try:
            found = diagnose.diagnose(trial, result.check, outcome, hint=hint, pictures=pictures)
        except Exception:
            self.tainted = trial.tainted = not self._device_works()
            return replace(result, traceback=f"The diagnosis failed:\n{traceback.format_exc()}")
        causes.append(found.cause)
        self.tainted = trial.tainted = trial.tainted or not self._device_works()
        return replace(
            result, location=found.location, cause=found.cause, diagnosis=found.text, pictures=found.pictures
        )

    def _device_works(self) -> bool:
        try:
            self._require_device()
        except DeviceLost:
            return False
        return True

    def observe(self, name: str, experiment: Experiment, avoided: str) -> Observation:
        """Runs one experiment of a search."""
        avoided = avoided if experiment.avoided is None else experiment.avoided
        check, job = experiment.check, Job(name, experiment.case, (experiment.check,), avoided=avoided)
        trial = self.trial(job, gradients=self._needs_gradients(job))
        if experiment.ignores_contract:
            trial.limits = {}
        if experiment.accesses_after:
            line = self._accesses.find(
                trial, self.setup.specs[name], check, crashed=experiment.accesses_after == "crash"
            )
            return Observation(job.result(check, "skipped", "", location=line))
        result, outcome = self._judged(trial, job, check)
        causes: list[str] = []
        if outcome and outcome.status == "fail" and experiment.detail == "diagnosis":
            result = self._diagnosed(result, trial, outcome, pictures=True)
        if outcome and outcome.status == "fail" and experiment.detail == "causes":
            causes = follow_up.causes(trial, check, outcome)
        self._is_fresh = False
        self.tainted |= trial.tainted
        return Observation(result, frozenset(causes))

    def script(self, fault: Result) -> str:
        """Returns the source of a script that reproduces a fault. A crash or a hang is not run again."""
        trial = self.trial(Job(fault.backend, Case.parse(fault.case), (fault.check,)))
        outcome = run_check(trial, fault.check) if fault.status in ("fail", "error") else None
        script = diagnose.write_script(trial, fault.check, outcome, spec=self.setup.specs[fault.backend].text)
        self.tainted |= trial.tainted or not self._device_works()
        return script or ""


def _cpu_name() -> str:
    with suppress(OSError):
        if sys.platform == "linux":
            for line in Path("/proc/cpuinfo").read_text().splitlines():
                if line.startswith("model name"):
                    return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
