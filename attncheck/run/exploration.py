"""Carries out the searches of a run: for limits and further cases before it, and for findings after it."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from attncheck.backends.spec import BackendSpec
from attncheck.cases import Case
from attncheck.cases.config import Work
from attncheck.results.findings import selects, with_findings
from attncheck.results.ids import case_of, cost_of
from attncheck.results.model import FAULTS, INSIDE_LIMIT, LOSSES, BackendInfo, Finding, Report, Result
from attncheck.run import folder
from attncheck.run.plan import Cases, Plan
from attncheck.search import top_up
from attncheck.search.depth import deeper_cases
from attncheck.search.engine import Search
from attncheck.search.limits import Domain, limit_findings
from attncheck.search.mended import is_mended
from attncheck.search.triage import Triage
from attncheck.workers.drivers import PoolDriver
from attncheck.workers.messages import Emit, Loaded, Task
from attncheck.workers.pool import WorkerPool
from attncheck.workers.supervisor import Supervisor

_TRIAGE_FACTORS = 3, 10  # times `diagnosis_seconds`: the least and the most time for triage
_HURRIED = 0.5  # the share of that time past which an isolation may have been cut short
_MAX_LOSSES = 3  # of workers inside a limit that was not known to crash, before its other cases are skipped
_MENDED_SECONDS = 60.0  # for trying the limits of one backend's contract
_MAX_SCRIPTS = 30  # for one backend


class Exploration:
    """Holds what the searches of a run have found out about one backend."""

    def __init__(self, pool: WorkerPool, plan: Plan, spec: BackendSpec, info: BackendInfo) -> None:
        self._pool, self._plan, self.spec = pool, plan, spec
        self._search = Search(PoolDriver(pool, spec.name))
        own = plan.whole or plan.replayed(spec.name)
        self.domain = Domain(self._search, case_of(info.conventions.get("probe", "")), own)
        self._goes_deep = plan.suite.top_up and not spec.built_in and not pool.health.hangs[spec.name]
        self.limits: list[Finding] = []  # those known before the cases run
        self._losses: Counter[str] = Counter()  # by family
        self.started = time.monotonic()

    def find_limits(self) -> None:
        """Examines the fair classes for a user's backend on a suite with `top_up`. A replay has its baseline's."""
        if not self._goes_deep:
            self.limits = self._plan.earlier_limits(self.spec.name)
            return
        self.domain.survey()
        self.limits = limit_findings(self.spec.name, self.domain.limits)
        if self.limits:
            self._search.renew()

    def extra_cases(self) -> Cases:
        """Returns the cases that the backend gets beyond the suite's own."""
        if self._goes_deep:
            witnesses = {Case.parse(limit.witness.case): Work(("forward",)) for limit in self.domain.limits}
            return deeper_cases(self.domain, self._plan.whole) | witnesses
        return (
            top_up.extra_cases(self._search, self._plan.whole) if self._plan.suite.top_up and self.spec.built_in else {}
        )

    @property
    def avoided(self) -> str:
        return ";".join(limit.selector for limit in self.limits)

    def limit_of(self, case_id: str) -> Finding | None:
        return next((limit for limit in self.limits if selects(limit, case_id)), None)

    def turn_of(self, case: Case) -> int:
        """Returns 0 for a case outside the limits, 1 for a limit's own example, and 2 for any other inside one."""
        if any(limit.example.case == case.id for limit in self.limits):
            return 1
        return 2 if self.limit_of(case.id) else 0

    def run_inside_limits(self, supervisor: Supervisor, task: Task, emit: Emit) -> None:
        """Runs a task whose cases lie in limits, but skips those of a limit that keeps costing workers."""
        messages: list[Result | Loaded] = []
        for job in task.jobs:
            limit = self.limit_of(job.case.id) or self.limits[0]
            if self._losses[limit.family] >= (1 if limit.example.status in LOSSES else _MAX_LOSSES):
                reason = f"in an unchecked limit that crashes or hangs: {limit.selector}"
                messages += [job.result(check, "skipped", reason, code=INSIDE_LIMIT) for check in job.checks]
                continue
            done = len(messages)
            supervisor.run(Task(task.worker, (job,)), messages.append)
            self._losses[limit.family] += any(isinstance(m, Result) and m.status in LOSSES for m in messages[done:])
        for message in messages:  # only now, since a task is done again if its Ray actor is lost
            emit(message)

    def renew(self) -> None:
        self._search.renew()

    def triage(self, results: Sequence[Result], seconds: float) -> list[tuple[Finding, list[Result]]]:
        """Returns the findings that experiments give in this time, each with the results that it explains."""
        self._search.declined([Case()])  # a new worker starts now, and not at the cost of the experiments
        with self._search.at_most(seconds):
            return Triage(self.domain, results).run()
        return []

    def script(self, finding: Finding) -> str:
        """Returns the source of a finding's script. If running the case again costs the worker, it is not run."""
        fault = replace(finding.example, case=finding.example.smallest or finding.example.case)
        if case_of(fault.case) is None:
            return ""
        return self._search.script(fault) or self._search.script(replace(fault, status="crash"))

    def mended_limits(self) -> Iterator[str]:
        """Yields the limits of the backend's contract that it no longer has."""
        listed = list(self.spec.limits)
        with self._search.at_most(_MENDED_SECONDS):
            for text in listed:
                if is_mended(self.domain, text, [other for other in listed if other != text], self._plan.whole):
                    yield text


def investigated(report: Report, plan: Plan, explorations: Mapping[str, Exploration]) -> Report:
    """Returns the report with its findings and their scripts, and with a warning for each limit that has gone."""
    if plan.settings.diagnosis_seconds:
        report = _with_scripts(_triaged(report, plan, explorations), plan, explorations)
    # Last, since a call inside a limit may corrupt the worker.
    warnings = [
        f"{name} now passes inside {text}; delete that limit from {plan.contract} to have it tested"
        for name, exploration in explorations.items()
        for text in (exploration.mended_limits() if plan.contract else ())
    ]
    return replace(report, warnings=report.warnings + warnings)


def triage_seconds(diagnosis_seconds: float, run_seconds: float) -> float:
    """Returns as long as the run took, within bounds: experiments are slow where cases were, as when each compiles."""
    least, most = (factor * diagnosis_seconds for factor in _TRIAGE_FACTORS)
    return min(max(run_seconds, least), most)


def _triaged(report: Report, plan: Plan, explorations: Mapping[str, Exploration]) -> Report:
    started = time.monotonic()
    run_seconds = max((started - each.started for each in explorations.values()), default=0)
    seconds = triage_seconds(plan.settings.diagnosis_seconds, run_seconds)
    deadline = started + seconds
    faulty = list(dict.fromkeys(result.backend for result in report.results if result.status in FAULTS))
    findings: list[Finding] = []
    numbers: dict[tuple[str, str, str], int] = {}
    for done, name in enumerate(faulty):
        own = [result for result in report.results if result.backend == name]
        for finding, members in explorations[name].triage(own, (deadline - time.monotonic()) / (len(faulty) - done)):
            findings.append(finding)
            numbers |= dict.fromkeys((member.key for member in members), len(findings))
    results = [replace(r, finding=numbers[r.key]) if r.key in numbers else r for r in report.results]
    report = with_findings(replace(report, results=results, findings=findings + report.findings))
    if time.monotonic() - started > _HURRIED * seconds and not all(each.isolated for each in report.findings):
        hurried = "the time for isolating faults ran short; raise --diagnosis-seconds to have more of them isolated"
        return replace(report, warnings=[*report.warnings, hurried])
    return report


def _with_scripts(report: Report, plan: Plan, explorations: Mapping[str, Exploration]) -> Report:
    """Writes each finding's script. The finding's cheapest result gets its smallest case and its script too."""
    findings, leads, written = [], {}, Counter[str]()
    for number, finding in enumerate(report.findings, 1):
        example, out = finding.example, plan.settings.out
        written[finding.backend] += 1
        if (
            out
            and written[finding.backend] <= _MAX_SCRIPTS
            and (source := explorations[finding.backend].script(finding))
        ):
            example = replace(example, script=folder.save_script(out, example, source))
        findings.append(replace(finding, example=example))
        members = (result for result in report.results if result.finding == number)
        lead = min(members, key=lambda r: (r.check != example.check, r.cause != example.cause, cost_of(r.case)))
        leads[lead.key] = replace(
            lead, smallest=example.smallest if lead.check == example.check else "", script=example.script
        )
    return replace(report, findings=findings, results=[leads.get(result.key, result) for result in report.results])
