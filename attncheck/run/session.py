"""Carries out one run, from its plan to its report."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from functools import partial

from msgspec.structs import replace

from attncheck.backends.spec import BackendSpec
from attncheck.errors import UsageError
from attncheck.results.groups import failure_groups
from attncheck.results.model import BackendInfo, Report, Result
from attncheck.run import folder
from attncheck.run.plan import Cases, Plan, make_tasks, why_absent
from attncheck.run.recorder import MaxFailures, Observer, Recorder
from attncheck.search import shrinking
from attncheck.search.engine import OutOfTime, Search
from attncheck.search.top_up import extra_cases
from attncheck.workers import shipping
from attncheck.workers.drivers import PoolDriver
from attncheck.workers.messages import Setup
from attncheck.workers.pool import WorkerPool
from attncheck.workers.supervisor import Supervisor

_MAX_SHRINK_SECONDS = 10.0  # for one group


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


def start_pool(pool: WorkerPool, plan: Plan) -> dict[str, BackendInfo]:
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
            infos.update((spec.name, supervisor.describe(spec)) for spec in together)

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


def top_up(pool: WorkerPool, plan: Plan, spec: BackendSpec) -> Cases:
    """Returns the cases that a backend gets beyond the suite's own."""
    if not plan.suite.top_up or pool.health.hangs[spec.name]:
        return {}
    return extra_cases(Search(PoolDriver(pool, spec.name)), plan.whole, learn=not spec.built_in)


def investigate(pool: WorkerPool, plan: Plan, report: Report) -> Report:
    """Shrinks the first failure of each group and writes its script, for as long as the time budget lasts."""
    groups = sorted(failure_groups(report.results), key=lambda group: (group.check != "forward", -len(group.results)))
    budget, out = plan.settings.diagnosis_seconds, plan.settings.out
    searches = {group.backend: Search(PoolDriver(pool, group.backend), budget) for group in groups}
    seconds = min(_MAX_SHRINK_SECONDS, max(budget / max(len(groups), 1), 1.0))
    found: dict[tuple[str, str, str], Result] = {}
    with suppress(OutOfTime):
        for first in (group.first for group in groups if searches[group.backend].seconds_left):
            investigation = shrinking.investigate(searches[first.backend], first, seconds)
            script = folder.save_script(out, first, investigation.script) if out and investigation.script else ""
            found[first.key] = replace(investigation.result, script=script)
    return replace(report, results=[found.get(result.key, result) for result in report.results])


class Session:
    def __init__(self, plan: Plan, observer: Observer | None = None) -> None:
        self._plan, self._recorder = plan, Recorder(plan, observer)

    def run(self) -> Report:
        """Returns the report. Once cases have begun to run, Ctrl-C gives a partial report instead of an exception."""
        plan, recorder = self._plan, self._recorder
        with closing(self._pool()) as pool, closing(recorder):
            infos = start_pool(pool, plan)
            require_runnable(pool, plan, infos)
            cases = recorder.begin(pool.environment, infos, self._cases(pool, infos))
            try:
                pool.each(make_tasks(cases, plan.specs), lambda supervisor, task: supervisor.run(task, recorder.record))
            except MaxFailures:
                recorder.report.run.stopped = "--max-failures"
                pool.revive()
            except KeyboardInterrupt:
                recorder.report.run.stopped = "interrupted"
                return recorder.conclude(None)
            return recorder.conclude(partial(investigate, pool, plan))

    def _pool(self) -> WorkerPool:
        plan = self._plan
        if not plan.settings.ray:
            return WorkerPool()
        from attncheck.workers.cluster import RayPool

        return RayPool(plan.settings.ray, shipping.references(plan.specs) | plan.case_files)

    def _cases(self, pool: WorkerPool, infos: Mapping[str, BackendInfo]) -> dict[str, Cases]:
        available = (spec for spec in self._plan.specs if not infos[spec.name].unavailable)
        return {spec.name: self._plan.cases_of(spec.name, top_up(pool, self._plan, spec)) for spec in available}
