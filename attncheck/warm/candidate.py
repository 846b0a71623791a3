"""Judges one candidate on the cases that a run would give it, until its first bug."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

from msgspec.structs import replace

from attncheck.cases import Case, Selector
from attncheck.cases.config import Work
from attncheck.cases.fair import FAIR_CLASSES
from attncheck.results.ids import case_of
from attncheck.results.known import apply_known, matcher
from attncheck.results.model import FAULTS, BackendInfo, Finding, Report, Result
from attncheck.results.summary import finish
from attncheck.run.plan import Cases, Plan, make_tasks
from attncheck.run.recorder import run_info
from attncheck.search.anchor import MODES
from attncheck.search.engine import Experiment, Search
from attncheck.search.limits import Domain, limit_findings
from attncheck.warm.pool import WarmPool
from attncheck.warm.requests import ObserveCaching
from attncheck.warm.survey import Surveys
from attncheck.workers.drivers import PoolDriver
from attncheck.workers.messages import Loaded, Task
from attncheck.workers.pool import worthwhile_workers
from attncheck.workers.supervisor import Supervisor

CACHING = "caching"  # the check in the results of `ObserveCaching`
FIRST_BUG = "at the first bug"  # as `RunInfo.stopped`
_OPENING_CASES = 32  # the plainest, which run first so that a bug's example is easy to read
_REFERENCES_PER_TASK = 8
_MANY_CALLS, _FEW_CALLS = 128, 3  # of the smallest case and of the largest; benchmarks time about a hundred calls
_ORDINARY = Selector("layout=contiguous|bshd|bhsd,append=false,kv_len>1")  # cases whose tensors can be filled anew


class _Fault(Exception):
    """A fault outside the known limits has stopped the workers."""


class Candidate:
    def __init__(self, pool: WarmPool, plan: Plan, info: BackendInfo) -> None:
        self._pool, self._plan, self._info = pool, plan, info
        self._is_known = matcher(plan.known, info, pool.environment)
        self._results: dict[tuple[str, str], Result] = {}  # by case and check
        self._limits: list[Finding] = []
        self._fault: Result | None = None  # the one that stopped the workers
        self._lock = threading.Lock()
        self.files: dict[str, str] = {}  # that it loaded, with their signatures

    def judge(self, surveys: Surveys, workers: int, suspects: Sequence[Result], avoided: str) -> Report:
        """Returns the report. `suspects` are tried first; they were bugs when the limits were `avoided`."""
        with suppress(_Fault):
            for suspect in suspects:
                self._retry(suspect, avoided)
            self._limits, extra_cases = surveys.of(self._pool, self._plan, self._info)
            cases = self._plan.cases_of(self._info.name, extra_cases)
            self._run_outside_limits(cases, workers)
            self._check_caching()
            self._run_inside_limits(cases)
        run = run_info(self._plan)
        run.stopped = FIRST_BUG if self._fault else ""
        results, limits = list(self._results.values()), list(map(self._explained, self._limits))
        report = Report(
            environment=self._pool.environment, run=run, backends=[self._info], results=results, findings=limits
        )
        return finish(apply_known(report, self._plan.known))

    @property
    def _avoided(self) -> str:
        return ";".join(limit.selector for limit in self._limits)

    def _limit_of(self, case: Case) -> Finding | None:
        return next((limit for limit in self._limits if Selector.cached(limit.selector).matches(case)), None)

    def _is_fault(self, result: Result) -> bool:
        return result.status in FAULTS and not self._is_known(result)

    def _fault_in(self, limit: Finding) -> Result | None:
        faults = filter(self._is_fault, self._results.values())
        return next((fault for fault in faults if self._limit_of(Case.parse(fault.case)) is limit), None)

    def _explained(self, limit: Finding) -> Finding:
        """Returns the limit with a result of the run as its example, since those of experiments have no diagnosis."""
        fault = self._fault_in(limit)
        return replace(limit, example=fault, cause=fault.cause) if fault else limit

    def _record(self, message: Result | Loaded) -> None:
        """Stores a result. Raises `_Fault` for the first fault outside the limits, and for anything after that."""
        with self._lock:
            if isinstance(message, Loaded):
                self.files = {**message.files, **self.files}
                return
            if not self._fault:
                self._results[message.case, message.check] = message
                if self._is_fault(message) and not self._limit_of(Case.parse(message.case)):
                    self._fault = message
            if self._fault:
                raise _Fault

    def _tasks(self, cases: Cases, avoided: str) -> list[Task]:
        return make_tasks({self._info.name: cases}, self._plan.specs, {self._info.name: avoided})

    def _retry(self, suspect: Result, avoided: str) -> None:
        case = Case.parse(suspect.case)
        if suspect.check == CACHING:
            self._observe_caching(case, _MANY_CALLS, avoided)
        else:
            for task in self._tasks({case: Work((suspect.check,))}, avoided):
                self._pool.supervisors[0].run(task, self._record)

    def _run_outside_limits(self, cases: Cases, workers: int) -> None:
        """Runs every case outside the limits. It goes on after a fault that turns out to be a further limit."""
        probe = case_of(self._info.conventions.get("probe", ""))
        domain = Domain(Search(PoolDriver(self._pool, self._info.name)), probe, self._plan.whole)
        while True:
            try:
                return self._run_what_is_left(cases, workers)
            except _Fault:
                if self._fault is None or not self._is_a_limit(self._fault, domain):
                    raise
                self._limits, self._fault = limit_findings(self._info.name, domain.limits), None
                domain.search.renew()

    def _is_a_limit(self, fault: Result, domain: Domain) -> bool:
        """Returns whether a fault lies in a class that is a limit, or widens a limit."""
        case = Case.parse(fault.case)
        was_surveyed = self._plan.suite.top_up and not self._plan.specs[0].built_in
        in_other_modes = filter(None, (case.changed({"causal": mode}) for mode in MODES))
        broader = (fair.broader for fair in FAIR_CLASSES if any(fair.family == each.family for each in self._limits))
        is_near = any(map(self._limit_of, in_other_modes)) or any(f.selector.matches(case) for f in broader if f)
        if was_surveyed and not is_near:
            return False
        self._pool.revive()
        domain.examine(self._plan.whole if was_surveyed else [case])
        for limit in domain.limits:
            if (fair := limit.reach(case)) and not domain.limit_of(case):
                (seen,) = domain.search.observe([Experiment(Case.parse(limit.witness.case), detail="causes")])
                is_alike = fault.cause in seen.causes or (fair is limit.fair and not (fault.cause and seen.causes))
                if is_alike and domain.is_mended_by_leaving(fair, case, fault.check):
                    domain.widen(limit, fair)
        return domain.limit_of(case) is not None

    def _run_what_is_left(self, cases: Cases, workers: int) -> None:
        left = {
            case: work
            for case, work in cases.items()
            if not self._limit_of(case) and any((case.id, check) not in self._results for check in work.checks)
        }
        opening = {case: left.pop(case) for case in sorted(left, key=_strangeness)[:_OPENING_CASES]}
        tasks = sorted(self._tasks(opening, self._avoided), key=lambda task: _strangeness(task.jobs[0].case))
        self._run(_joined(tasks))
        self._pool.widen(min(workers, worthwhile_workers(len(left))))
        self._run(_joined(self._tasks(left, self._avoided)))

    def _run(self, tasks: Sequence[Task]) -> None:
        self._pool.each(tasks, lambda supervisor, task: supervisor.run(task, self._record))

    def _check_caching(self) -> None:
        passed = (case_of(r.case) for r in self._results.values() if (r.check, r.status) == ("forward", "pass"))
        usable = [case for case in passed if case and not case.empty and _ORDINARY.matches(case)]
        usable = [case for case in usable if case.values == "normal"] or usable
        if usable:
            by_size = sorted(usable, key=lambda case: (case.scores * case.dim, case.id))
            for case, calls in {by_size[-1]: _FEW_CALLS, by_size[0]: _MANY_CALLS}.items():
                self._observe_caching(case, calls, self._avoided)

    def _observe_caching(self, case: Case, calls: int, avoided: str) -> None:
        request = ObserveCaching(self._info.name, Experiment(case, CACHING), avoided, calls)
        self._record(Supervisor.observe(self._pool.supervisors[0], request).result)

    def _run_inside_limits(self, cases: Cases) -> None:
        """Runs each limit's cases, its own example first, until one of them shows it."""
        for limit in self._limits:
            inside = {case: work for case, work in cases.items() if self._limit_of(case) is limit}
            for case in sorted(inside, key=lambda case: case.id != limit.example.case):
                if self._fault_in(limit):
                    break
                for task in self._tasks({case: inside[case]}, self._avoided):
                    self._pool.supervisors[0].run(task, self._record)


def _strangeness(case: Case) -> tuple[object, ...]:
    """Orders cases from the plainest. With one key, any kernel is right."""
    return case.values != "normal", case.kv_len < 2 or case.empty, case.id.count(",") // 3, case.scores, case.id


def _joined(tasks: Sequence[Task]) -> list[Task]:
    """Returns fewer and longer tasks: with its references at hand, a worker would mostly wait for the next."""
    groups = (tasks[start : start + _REFERENCES_PER_TASK] for start in range(0, len(tasks), _REFERENCES_PER_TASK))
    return [Task(group[0].worker, tuple(chain.from_iterable(task.jobs for task in group))) for group in groups]
