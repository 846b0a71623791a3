"""Carries out one run, from its plan to its report."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import partial

from attncheck.backends.spec import BackendSpec
from attncheck.cases import Case
from attncheck.cases.config import Work
from attncheck.errors import UsageError
from attncheck.results.model import BackendInfo, Report
from attncheck.run.exploration import Exploration, investigated
from attncheck.run.plan import Cases, Plan, make_tasks, why_absent
from attncheck.run.recorder import MaxFailures, Observer, Recorder
from attncheck.workers import shipping
from attncheck.workers.messages import Setup, Task
from attncheck.workers.pool import WorkerPool
from attncheck.workers.supervisor import Supervisor


def setup_of(plan: Plan, specs: Iterable[BackendSpec]) -> Setup:
    settings = plan.settings
    by_name = {spec.name: spec for spec in specs}
    return Setup(
        by_name, settings.device, plan.rule, plan.assume, plan.known, settings.timeout, settings.diagnosis_seconds
    )


def held_to(specs: Iterable[BackendSpec], infos: Mapping[str, BackendInfo]) -> list[BackendSpec]:
    """Returns the available backends, with the conventions that their probes found."""
    available = (spec for spec in specs if not infos[spec.name].unavailable)
    return [dataclasses.replace(spec, conventions=infos[spec.name].conventions) for spec in available]


def start_pool(pool: WorkerPool, plan: Plan, observer: Observer | None = None) -> dict[str, BackendInfo]:
    """Starts the workers and loads every backend. Returns what was found of each, in the plan's order."""
    # The cluster's nodes may have what this machine lacks.
    absent = {spec.name: reason for spec in plan.specs if not plan.settings.ray and (reason := why_absent(spec))}
    infos = {spec.name: BackendInfo(spec.name, spec.text, absent.get(spec.name, "")) for spec in plan.specs}
    for spec in plan.specs:
        if spec.name in absent:
            infos[spec.name].missing_library = spec.entry.requires
    specs = [spec for spec in plan.specs if spec.name not in absent]
    if specs:
        size = max(len(plan.core), len(plan.baseline.results) if plan.baseline else 0)
        pool.start(setup_of(plan, specs), plan.settings.workers, size * len(specs))
        by_worker = defaultdict(list)
        for spec in specs:
            if plan.named or pool.environment.device in spec.entry.by_default_on:
                by_worker[spec.entry.worker].append(spec)
            else:
                infos[spec.name].unavailable = f"runs on {pool.environment.device} only when it is named"

        def describe(supervisor: Supervisor, together: list[BackendSpec]) -> None:
            for spec in together:
                on_probing = partial((observer or Observer()).probing, spec.name)
                # A Ray actor's workers are out of this process's reach.
                infos[spec.name] = supervisor.describe(spec, None if plan.settings.ray else on_probing)

        pool.each(list(by_worker.values()), describe)
        pool.share(setup_of(plan, held_to(specs, infos)))
    return infos


def require_runnable(pool: WorkerPool, plan: Plan, infos: Mapping[str, BackendInfo]) -> None:
    """Raises `UsageError` if a backend or a case's file cannot be used. The run's folder is not yet touched."""
    # A config may list backends for several kinds of machine; one that is asked for directly must run.
    missing = [info for info in infos.values() if info.unavailable]
    if len(missing) == len(infos) or (missing and plan.settings.backends):
        raise UsageError("; ".join(f"backend {info.name} is not available: {info.unavailable}" for info in missing))
    backend = next(name for name, info in infos.items() if not info.unavailable)
    pool.each(plan.file_samples(), lambda supervisor, case: supervisor.try_inputs(backend, case))


def explorations_of(pool: WorkerPool, plan: Plan, infos: Mapping[str, BackendInfo]) -> dict[str, Exploration]:
    available = (spec for spec in plan.specs if not infos[spec.name].unavailable)
    return {spec.name: Exploration(pool, plan, spec, infos[spec.name]) for spec in available}


class Session:
    def __init__(self, plan: Plan, observer: Observer | None = None) -> None:
        self._plan, self._observer = plan, observer or Observer()
        self._recorder = Recorder(plan, self._observer)

    def run(self) -> Report:
        """Returns the report. Once cases have begun to run, Ctrl-C gives a partial report instead of an exception."""
        plan, recorder = self._plan, self._recorder
        with closing(self._pool()) as pool, closing(recorder):
            infos = start_pool(pool, plan, self._observer)
            require_runnable(pool, plan, infos)
            explorations = explorations_of(pool, plan, infos)
            cases = recorder.begin(
                pool.environment, infos, {name: self._cases(each) for name, each in explorations.items()}
            )
            recorder.report.findings = [limit for each in explorations.values() for limit in each.limits]
            try:
                self._run_cases(pool, explorations, cases)
            except MaxFailures:
                recorder.report.run.stopped = "--max-failures"
                pool.revive()
            except KeyboardInterrupt:
                recorder.report.run.stopped = "interrupted"
                return recorder.conclude(None)
            self._observer.searching("isolating faults")
            return recorder.conclude(lambda report: investigated(report, plan, explorations))

    def _cases(self, exploration: Exploration) -> Cases:
        self._observer.searching(f"finding the domain of {exploration.spec.name}")
        exploration.find_limits()
        return self._plan.cases_of(exploration.spec.name, exploration.extra_cases())

    def _run_cases(self, pool: WorkerPool, explorations: Mapping[str, Exploration], cases: Mapping[str, Cases]) -> None:
        """Runs the cases inside limits last, and then replaces the workers: such calls may write out of bounds."""
        record, turns = self._recorder.record, [defaultdict[str, dict[Case, Work]](dict) for _ in range(3)]
        for name, own in cases.items():
            for case, work in own.items():
                turns[explorations[name].turn_of(case)][name][case] = work
        avoided = {name: exploration.avoided for name, exploration in explorations.items()}
        pool.each(
            make_tasks(turns[0], self._plan.specs, avoided), lambda supervisor, task: supervisor.run(task, record)
        )

        def run_inside(supervisor: Supervisor, task: Task) -> None:
            explorations[task.jobs[0].backend].run_inside_limits(supervisor, task, record)

        for name in {**turns[1], **turns[2]}:
            for turn in turns[1:]:
                pool.each(make_tasks({name: turn[name]}, self._plan.specs, avoided), run_inside)
            explorations[name].renew()

    def _pool(self) -> WorkerPool:
        plan = self._plan
        if not plan.settings.ray:
            return WorkerPool()
        from attncheck.workers.cluster import RayPool

        return RayPool(plan.settings.ray, shipping.references(plan.specs) | plan.case_files)
