"""Records a run, from its first result to its reports, for the CLI and the pytest plugin alike."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from datetime import UTC, datetime

from attncheck.cases.checks import read_checks
from attncheck.cases.config import Work
from attncheck.errors import UsageError
from attncheck.results.contract import write_contract
from attncheck.results.known import apply_known, matches_known
from attncheck.results.known_writing import write_known
from attncheck.results.model import FAULTS, BackendInfo, Environment, Report, Result, RunInfo
from attncheck.results.store import Journal
from attncheck.results.summary import finish
from attncheck.run import folder
from attncheck.run.contracts import drafted
from attncheck.run.plan import Cases, Plan
from attncheck.workers.messages import Loaded


class Observer:
    """Is told of a run's progress. Its methods may be called from any thread."""

    def started(self, environment: Environment, backends: list[BackendInfo], total: int, reused: int) -> None:
        """Is called before the first case. `total` counts results, the reused ones included."""

    def probing(self, backend: str, topic: str) -> None:
        """Is called as a bare function is probed. `topic` is what the present calls are to find out."""
        self.searching(f"probing {backend}: {topic}")

    def searching(self, what: str) -> None:
        """Is called when a search begins, before the first case or after the last."""

    def advanced(self, result: Result, *, fault: bool) -> None:
        """Is called for each result. `fault` says whether it is a fault that no known-fault file lists."""


class MaxFailures(Exception):
    """`max_failures` was reached."""


def run_info(plan: Plan) -> RunInfo:
    return RunInfo(
        config=plan.suite.name,
        rule=plan.rule,
        seed=plan.settings.seed,
        select=plan.select.text,
        checks=list(read_checks(plan.settings.checks)),
        assume=plan.assume,
        args={name: repr(value) for name, value in plan.specs[0].args.items()},
        suite_hash=plan.suite_hash,
        shard=plan.settings.shard,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        contract=str(plan.contract or ""),
        precision=plan.settings.precision,
    )


class Recorder:
    """Call `begin`, then `record` for each result from any thread, then `conclude`."""

    def __init__(self, plan: Plan, observer: Observer | None = None) -> None:
        self.plan, self.report = plan, Report(run=run_info(plan))
        self._observer, self._started = observer or Observer(), time.monotonic()
        self._infos: Mapping[str, BackendInfo] = {}
        self._journal: Journal | None = None
        self._stack, self._lock = ExitStack(), threading.Lock()
        self._faults = 0
        self._dependencies: dict[str, folder.Dependencies] = {}

    def begin(
        self, environment: Environment, infos: Mapping[str, BackendInfo], cases: Mapping[str, Cases]
    ) -> Mapping[str, Cases]:
        """Prepares the folder. Returns what is left to run of each backend's cases."""
        report, out = self.report, self.plan.settings.out
        self._infos, report.environment, report.backends = infos, environment, list(infos.values())
        if out:
            self._stack.enter_context(folder.locked(out))
            autotune = self.plan.settings.autotune
            self._dependencies = {
                name: folder.Dependencies(folder.setup_hash(report.run, environment, infos[name], autotune))
                for name in cases
            }
            if self.plan.settings.resume:
                earlier, stale = folder.reusable(out, self._dependencies)
                report.warnings += [
                    f"--resume reused nothing of {n}: its source or the setup has changed" for n in stale
                ]
                done = {result.key: result for result in earlier}
                cases = {name: self._reuse(name, own, done) for name, own in cases.items()}
            folder.begin(out, self._dependencies, report.results)
            self._journal = self._stack.enter_context(Journal(out / folder.JOURNAL))
        left, reused = sum(len(work.checks) for own in cases.values() for work in own.values()), len(report.results)
        self._observer.started(environment, report.backends, left + reused, reused)
        return cases

    def _reuse(self, name: str, cases: Cases, done: Mapping[tuple[str, str, str], Result]) -> Cases:
        left = {}
        for case, work in cases.items():
            self.report.results += [done[key] for check in work.checks if (key := (name, case.id, check)) in done]
            if checks := tuple(check for check in work.checks if (name, case.id, check) not in done):
                left[case] = work if checks == work.checks else Work(checks, work.skip_if_costly)
        return left

    def _note_files(self, loaded: Loaded) -> None:
        """Stores the signatures of files. Each keeps its first, so that an edit during the run is noticed."""
        if out := self.plan.settings.out:
            with self._lock:
                known = self._dependencies[loaded.backend]
                if not loaded.files.keys() <= known.files.keys():
                    known.files = {**loaded.files, **known.files}
                    folder.save_dependencies(out, self._dependencies)

    def record(self, result: Result | Loaded) -> None:
        if isinstance(result, Loaded):
            self._note_files(result)
            return
        plan, report = self.plan, self.report
        with self._lock:
            if 0 < plan.settings.max_failures <= self._faults:
                raise MaxFailures
            if self._journal:
                try:
                    self._journal.append([result])
                except UsageError as error:
                    raise UsageError(f"{error}; the results so far are kept, and --resume runs the rest") from None
            report.results.append(result)
            fault = result.status in FAULTS and not matches_known(
                plan.known, result, self._infos[result.backend], report.environment
            )
            self._faults += fault
            self._observer.advanced(result, fault=fault)

    def conclude(self, investigate: Callable[[Report], Report] | None) -> Report:
        """Writes the reports. No result is lost if `investigate` is interrupted or its workers cannot start."""
        plan, report = self.plan, self.report
        if investigate:
            try:
                report = investigate(apply_known(report, plan.known))
            except (KeyboardInterrupt, UsageError) as error:
                report.warnings.append(f"faults were not isolated: {str(error) or 'interrupted'}")
        if plan.settings.write_contract and report.run.stopped:
            report.warnings.append("no contract was written, since the run stopped early")
        report.run.seconds = round(time.monotonic() - self._started, 2)
        report = finish(apply_known(report, plan.known))
        if plan.settings.out:
            folder.end(plan.settings.out, report, plan.baseline)
        if plan.settings.write_known:
            write_known(report, plan.settings.write_known)
        if plan.settings.write_contract and not report.run.stopped:
            write_contract(plan.settings.write_contract, drafted(report, plan.specs))
        self.close()
        return report

    def close(self) -> None:
        self._stack.close()
