"""One run, from its plan to its report."""

import dataclasses
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from datetime import UTC, datetime

from msgspec.structs import replace

from attncheck.backends.registry import BackendSpec
from attncheck.config import Work
from attncheck.errors import UsageError
from attncheck.report.groups import failure_groups
from attncheck.report.known import apply_known, matches_known, write_known
from attncheck.report.model import FAULTS, BackendInfo, Environment, Report, Result, RunInfo
from attncheck.report.store import Journal, write_report
from attncheck.report.summary import finish
from attncheck.run import folder
from attncheck.run.crew import Crew
from attncheck.run.plan import Cases, Plan, make_tasks, why_absent
from attncheck.run.protocol import Setup
from attncheck.run.station import Station

_MAX_SHRINK_SECONDS = 10.0  # for one group


class Observer:
    """Told how a run gets on. Its methods may be called from any thread."""

    def started(self, environment: Environment, backends: list[BackendInfo], total: int, reused: int) -> None:
        """`total` counts results, the reused ones included."""

    def advanced(self, result: Result, *, fault: bool) -> None:
        """`fault`: it is one, and is not a known one."""


class _Enough(Exception):
    """`max_failures` was reached."""


def setup_of(plan: Plan, specs: Iterable[BackendSpec]) -> Setup:
    settings = plan.settings
    by_name = {spec.name: spec for spec in specs}
    return Setup(
        by_name, settings.device, plan.rule, plan.assume, plan.known, settings.timeout, settings.diagnosis_seconds
    )


def run_info(plan: Plan) -> RunInfo:
    return RunInfo(
        config=plan.suite.name,
        rule=plan.rule,
        seed=plan.settings.seed,
        select=plan.select.text,
        assume=plan.assume,
        args={name: repr(value) for name, value in plan.specs[0].args.items()},
        suite_hash=plan.suite_hash,
        shard=plan.settings.shard,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def held_to(specs: Iterable[BackendSpec], infos: Mapping[str, BackendInfo]) -> list[BackendSpec]:
    """The available backends, with the conventions that their probes found."""
    available = (spec for spec in specs if not infos[spec.name].unavailable)
    return [dataclasses.replace(spec, conventions=infos[spec.name].conventions) for spec in available]


def start_crew(crew: Crew, plan: Plan) -> dict[str, BackendInfo]:
    """Starts the stations and loads every backend. Returns what was found of each, in the plan's order."""
    # The cluster's nodes may have what this machine lacks.
    absent = {spec.name: reason for spec in plan.specs if not plan.settings.ray and (reason := why_absent(spec))}
    infos = {spec.name: BackendInfo(spec.name, spec.text, absent.get(spec.name, "")) for spec in plan.specs}
    specs = [spec for spec in plan.specs if spec.name not in absent]
    if specs:
        size = max(len(plan.core), len(plan.baseline.results) if plan.baseline else 0)
        crew.start(setup_of(plan, specs), plan.settings.workers, size * len(specs))
        by_worker = defaultdict(list)
        for spec in specs:
            if plan.named or crew.environment.device in spec.entry.by_default_on:
                by_worker[spec.entry.worker].append(spec)
            else:
                infos[spec.name].unavailable = f"runs on {crew.environment.device} only when it is named"

        def describe(station: Station, together: list[BackendSpec]) -> None:
            infos.update((spec.name, station.describe(spec)) for spec in together)

        crew.each(list(by_worker.values()), describe)
        crew.share(setup_of(plan, held_to(specs, infos)))
    return infos


def require_available(plan: Plan, infos: Mapping[str, BackendInfo]) -> None:
    """A config may list backends for several kinds of machine; one that is asked for directly must run."""
    missing = [info for info in infos.values() if info.unavailable]
    if len(missing) == len(infos) or (missing and plan.settings.backends):
        raise UsageError("; ".join(f"backend {info.name} is not available: {info.unavailable}" for info in missing))


def investigate(crew: Crew, plan: Plan, report: Report) -> Report:
    """Shrinks the first failure of each group and writes its script, for as long as the time budget lasts."""
    groups = sorted(failure_groups(report.results), key=lambda group: (group.check != "forward", -len(group.results)))
    budget, out = plan.settings.diagnosis_seconds, plan.settings.out
    deadline = time.monotonic() + budget
    seconds = min(_MAX_SHRINK_SECONDS, max(budget * len(crew.stations) / max(len(groups), 1), 1.0))
    found: dict[tuple[str, str, str], Result] = {}

    def look(station: Station, first: Result) -> None:
        if (left := deadline - time.monotonic()) > 0:
            finding = station.investigate(first, min(seconds, left))
            script = folder.save_script(out, first, finding.script) if out and finding.script else ""
            found[first.key] = replace(finding.result, script=script)

    crew.each([group.first for group in groups], look)
    return replace(report, results=[found.get(result.key, result) for result in report.results])


def publish(plan: Plan, report: Report) -> None:
    if plan.settings.out:
        write_report(report, plan.settings.out, baseline=plan.baseline)
    if plan.settings.write_known:
        write_known(report, plan.settings.write_known)


class Session:
    def __init__(self, plan: Plan, observer: Observer | None = None) -> None:
        self._plan, self._observer = plan, observer or Observer()
        self._report = Report(run=run_info(plan))
        self._infos: dict[str, BackendInfo] = {}
        self._journal: Journal | None = None
        self._faults = 0
        self._lock = threading.Lock()

    def run(self) -> Report:
        """Ctrl-C, once cases have begun to run, gives a partial report instead of an exception."""
        plan, report, started = self._plan, self._report, time.monotonic()
        with ExitStack() as stack:
            crew = stack.enter_context(closing(self._crew()))
            self._infos = start_crew(crew, plan)
            require_available(plan, self._infos)
            report.environment, report.backends = crew.environment, list(self._infos.values())
            cases = self._without_reused(self._cases(crew))
            if plan.settings.out:
                self._journal = stack.enter_context(Journal(plan.settings.out / folder.JOURNAL))
            total = sum(len(work.checks) for own in cases.values() for work in own.values())
            self._observer.started(
                report.environment, report.backends, total + len(report.results), len(report.results)
            )
            try:
                try:
                    crew.each(make_tasks(cases, plan.specs), lambda station, task: station.run(task, self._record))
                except _Enough:
                    report.run.stopped = "--max-failures"
                    crew.revive()
                report = investigate(crew, plan, apply_known(report, plan.known))
            except KeyboardInterrupt:
                report.run.stopped = report.run.stopped or "interrupted"
        report.run.seconds = round(time.monotonic() - started, 2)
        report = finish(apply_known(report, plan.known))
        publish(plan, report)
        return report

    def _crew(self) -> Crew:
        if not self._plan.settings.ray:
            return Crew()
        from attncheck.run.cluster import RayCrew

        return RayCrew(self._plan.settings.ray)

    def _cases(self, crew: Crew) -> dict[str, Cases]:
        plan, extra = self._plan, {}
        names = [name for name, info in self._infos.items() if not info.unavailable]

        def top_up(station: Station, name: str) -> None:
            extra[name] = station.top_up(name, plan.whole)

        if plan.suite.top_up:
            crew.each(names, top_up)
        return {name: plan.cases_of(name, extra.get(name, {})) for name in names}

    def _without_reused(self, cases: dict[str, Cases]) -> dict[str, Cases]:
        """Prepares the folder. With `resume`, the journal's results go into the report and leave the work."""
        settings, report = self._plan.settings, self._report
        if settings.out is None:
            return cases
        marks = {
            n: folder.fingerprint(report.run, report.environment, self._infos[n], settings.autotune) for n in cases
        }
        earlier, stale = folder.reusable(settings.out, marks) if settings.resume else ([], [])
        report.warnings += [f"--resume reused nothing of {name}: its source or the setup has changed" for name in stale]
        done = {result.key: result for result in earlier}
        left: dict[str, dict] = {name: {} for name in cases}  # type: ignore[type-arg]
        for name, own in cases.items():
            for case, work in own.items():
                report.results += [done[key] for check in work.checks if (key := (name, case.id, check)) in done]
                if checks := tuple(check for check in work.checks if (name, case.id, check) not in done):
                    left[name][case] = work if checks == work.checks else Work(checks, work.rationed)
        folder.begin(settings.out, marks, report.results)
        return dict(left)

    def _record(self, result: Result) -> None:
        plan, report = self._plan, self._report
        with self._lock:
            if 0 < plan.settings.max_failures <= self._faults:
                raise _Enough
            if self._journal:
                self._journal.append([result])
            report.results.append(result)
            known = result.status in FAULTS and matches_known(
                plan.known, result, self._infos[result.backend], report.environment
            )
            fault = result.status in FAULTS and not known
            self._faults += fault
            self._observer.advanced(result, fault=fault)
