"""One run, from its plan to its report."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import partial

from msgspec.structs import replace

from attncheck.backends.registry import BackendSpec
from attncheck.errors import UsageError
from attncheck.report.groups import failure_groups
from attncheck.report.model import BackendInfo, Report, Result
from attncheck.run import folder, shipping
from attncheck.run.crew import Crew
from attncheck.run.ledger import Enough, Ledger, Observer
from attncheck.run.plan import Cases, Plan, make_tasks, why_absent
from attncheck.run.protocol import Setup
from attncheck.run.station import Station

_MAX_SHRINK_SECONDS = 10.0  # for one group


def setup_of(plan: Plan, specs: Iterable[BackendSpec]) -> Setup:
    settings = plan.settings
    by_name = {spec.name: spec for spec in specs}
    return Setup(
        by_name, settings.device, plan.rule, plan.assume, plan.known, settings.timeout, settings.diagnosis_seconds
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


def require_runnable(crew: Crew, plan: Plan, infos: Mapping[str, BackendInfo]) -> None:
    """The last checks of what was asked, before the run's folder is touched."""
    # A config may list backends for several kinds of machine; one that is asked for directly must run.
    missing = [info for info in infos.values() if info.unavailable]
    if len(missing) == len(infos) or (missing and plan.settings.backends):
        raise UsageError("; ".join(f"backend {info.name} is not available: {info.unavailable}" for info in missing))
    backend = next(name for name, info in infos.items() if not info.unavailable)
    crew.each(plan.file_samples(), lambda station, case: station.try_inputs(backend, case))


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


class Session:
    def __init__(self, plan: Plan, observer: Observer | None = None) -> None:
        self._plan, self._ledger = plan, Ledger(plan, observer)

    def run(self) -> Report:
        """Ctrl-C, once cases have begun to run, gives a partial report instead of an exception."""
        plan, ledger = self._plan, self._ledger
        with closing(self._crew()) as crew, closing(ledger):
            infos = start_crew(crew, plan)
            require_runnable(crew, plan, infos)
            cases = ledger.begin(crew.environment, infos, self._cases(crew, infos))
            try:
                crew.each(make_tasks(cases, plan.specs), lambda station, task: station.run(task, ledger.record))
            except Enough:
                ledger.report.run.stopped = "--max-failures"
                crew.revive()
            except KeyboardInterrupt:
                ledger.report.run.stopped = "interrupted"
                return ledger.conclude(None)
            return ledger.conclude(partial(investigate, crew, plan))

    def _crew(self) -> Crew:
        plan = self._plan
        if not plan.settings.ray:
            return Crew()
        from attncheck.run.cluster import RayCrew

        return RayCrew(plan.settings.ray, shipping.references(plan.specs) | plan.case_files)

    def _cases(self, crew: Crew, infos: Mapping[str, BackendInfo]) -> dict[str, Cases]:
        plan, extra = self._plan, {}
        names = [name for name, info in infos.items() if not info.unavailable]

        def top_up(station: Station, name: str) -> None:
            extra[name] = station.top_up(name, plan.whole)

        if plan.suite.top_up:
            crew.each(names, top_up)
        return {name: plan.cases_of(name, extra.get(name, {})) for name in names}
