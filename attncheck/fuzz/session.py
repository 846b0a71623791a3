"""Carries out a fuzzing run: it replays the saved findings, and then runs drawn cases for as long as it may."""

import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from threading import Lock

from attncheck.cases import Case
from attncheck.cases.checks import check_order, checks_for, read_checks
from attncheck.cases.config import Work
from attncheck.disk import require_writable
from attncheck.errors import UsageError
from attncheck.fuzz.costs import Costs, ReadCosts
from attncheck.fuzz.saved import load_saved, save_findings
from attncheck.fuzz.source import CaseSource, FuzzScope, checks_in
from attncheck.results.known_scope import scope_of
from attncheck.results.model import BackendInfo, Report, Result
from attncheck.run.exploration import Exploration
from attncheck.run.plan import Cases, Plan, make_plan
from attncheck.run.recorder import Observer
from attncheck.run.session import Session
from attncheck.run.settings import Settings
from attncheck.search.limits import Domain
from attncheck.text import count
from attncheck.workers import shipping
from attncheck.workers.drivers import PoolDriver
from attncheck.workers.messages import Job, Loaded, Task
from attncheck.workers.pool import WorkerPool
from attncheck.workers.supervisor import Supervisor

_EMPTY_ROUNDS = 4  # in a row, after which there is taken to be nothing left to draw
_NOTHING_LEFT = "no more cases could be drawn outside its faults and limits"


@dataclass(frozen=True)
class Effort:
    """How long each backend is fuzzed: until either figure is reached."""

    seconds: float | None = None
    cases: int | None = None

    def __post_init__(self) -> None:
        if self.seconds is None and self.cases is None:
            raise UsageError("say how long to fuzz: give --seconds, --cases or both")
        for name, value in vars(self).items():
            if value is not None and not value >= 0:
                raise UsageError(f"--{name} must be 0 or more, got {value}")


def fuzzing_plan(settings: Settings) -> Plan:
    plan = make_plan(settings, draws_cases=True)
    return dataclasses.replace(plan, suite=dataclasses.replace(plan.suite, name="fuzz"))


class FuzzSession(Session):
    """`saved` is the file of findings. It is read now, and extended when the run has ended."""

    def __init__(self, plan: Plan, effort: Effort, saved: Path, observer: Observer | None = None) -> None:
        super().__init__(plan, observer)
        require_writable(saved.parent)
        self._effort, self._path, self._saved = effort, saved, load_saved(saved)
        self._results: dict[tuple[str, str, str], Result] = {}  # those in the report
        self.newly_saved = 0

    def run(self) -> Report:
        # With its checks named the run counts as narrowed, so a known fault that it does not meet is not called stale.
        run = self._recorder.report.run
        run.checks = run.checks or list(checks_in(self._plan.whole))
        report = super().run()
        self.newly_saved = save_findings(self._path, report)
        return report

    def _cases(self, exploration: Exploration) -> Cases:
        """Returns the cases that are not drawn: saved findings, a baseline's cases, and one for each limit."""
        name = exploration.spec.name
        self._observer.searching(f"finding the domain of {name}")
        exploration.find_limits()
        listed = [(text, saved.check) for saved in self._saved if saved.backend == name for text in saved.cases]
        listed += [(limit.example.case, "forward") for limit in exploration.limits]
        checks: dict[Case, list[str]] = defaultdict(list)
        for text, check in listed:
            checks[Case.parse(text)].append(check)
        # Without a case to start from nothing can be drawn. The suite then shows what is wrong.
        suite = self._plan.whole if exploration.domain.anchor is None else {}
        for case, work in (*self._plan.replayed(name).items(), *suite.items()):
            checks[case] += work.checks
        # The file is data, so a predicate that only it names is not run.
        foreign = [case for case in checks if not shipping.references((), [case]) <= self._plan.case_files]
        self._recorder.report.warnings += [
            f"{case} was not replayed: give the config that names its file" for case in foreign
        ]
        kept = (case for case in checks if case not in foreign)
        return self._plan.narrowed({case: Work(checks_for(case, read_checks(checks[case]))) for case in kept})

    def _run_cases(self, pool: WorkerPool, explorations: Mapping[str, Exploration], cases: Mapping[str, Cases]) -> None:
        def part(*, inside_limits: bool) -> dict[str, Cases]:
            return {
                name: {c: work for c, work in own.items() if bool(explorations[name].turn_of(c)) == inside_limits}
                for name, own in cases.items()
            }

        super()._run_cases(pool, explorations, part(inside_limits=False))
        self._results = {result.key: result for result in self._recorder.report.results}
        for info in self._recorder.report.backends:
            if exploration := explorations.get(info.name):
                self._fuzz(pool, exploration, info)
        super()._run_cases(pool, explorations, part(inside_limits=True))

    def _source(self, pool: WorkerPool, domain: Domain, anchor: Case, info: BackendInfo) -> CaseSource:
        plan, costs = self._plan, list[Costs]()
        pool.each([ReadCosts(info.name)], lambda supervisor, request: costs.append(supervisor.ask(request)))
        scope = FuzzScope(
            plan.whole or plan.replayed(info.name),
            plan.select,
            plan.selects,
            read_checks(plan.settings.checks),
            [fault for fault in plan.known if scope_of(fault, info, pool.environment)],
            is_on_a_gpu=pool.environment.device != "cpu",
        )
        seed = plan.settings.seed, plan.settings.shard
        return CaseSource(PoolDriver(pool, info.name), domain, anchor, costs[0], scope, seed)

    def _fuzz(self, pool: WorkerPool, exploration: Exploration, info: BackendInfo) -> None:
        """Runs rounds until the effort is spent. However that ends, the backend's notes say what was covered."""
        seconds, most = (math.inf if limit is None else limit for limit in dataclasses.astuple(self._effort))
        if not (seconds and most):
            return
        if (anchor := exploration.domain.anchor) is None:
            info.notes.append("no case was drawn, since it refuses or crashes on the plain ones; the suite ran instead")
            return
        source = self._source(pool, exploration.domain, anchor, info)
        started, ran, empty_rounds = time.monotonic(), list[Case](), 0
        try:
            while len(ran) < most and time.monotonic() < started + seconds:
                if reason := pool.health.given_up(info.name) or (empty_rounds == _EMPTY_ROUNDS and _NOTHING_LEFT):
                    info.notes.append(f"fuzzing ended early; {reason}")
                    break
                drawn = source.next_round()
                empty_rounds = 0 if drawn else empty_rounds + 1
                cases = dict(islice(drawn.items(), int(min(most - len(ran), len(drawn)))))
                source.learn(self._run_round(pool, exploration, cases, started + seconds, ran))
        finally:
            info.notes += _notes(source, len(ran), time.monotonic() - started, self._plan.settings.seed)

    def _run_round(
        self, pool: WorkerPool, exploration: Exploration, cases: Cases, deadline: float, ran: list[Case]
    ) -> dict[Case, list[Result]]:
        """Starts the cases in their order until the deadline, so that a count names those that ran."""
        waiting, lock, spec = iter(cases), Lock(), exploration.spec
        results: dict[Case, list[Result]] = {}

        def run(supervisor: Supervisor, claimed: list[Case]) -> None:
            with lock:
                if not claimed and time.monotonic() < deadline:  # else a lost Ray actor had claimed it
                    claimed.append(next(waiting))
                    ran.append(claimed[0])
                    results[claimed[0]] = []
            for case in claimed:
                seeds = [case.replace(seed=case.seed + n) for n in range(self._plan.settings.repeat)]
                jobs = (Job(spec.name, each, cases[case].checks, avoided=exploration.avoided) for each in seeds)
                results[case] = [self._run_job(supervisor, spec.entry.worker, job) for job in jobs][0]  # noqa: RUF015

        pool.each([[] for _ in cases], run)
        return results

    def _run_job(self, supervisor: Supervisor, worker: str, job: Job) -> list[Result]:
        """Returns a job's results. Those that the report has already, or that `--resume` kept, are not run again."""

        def record(message: Result | Loaded) -> None:
            self._recorder.record(message)
            if isinstance(message, Result):
                self._results[message.key] = message

        keys = [(job.backend, job.case.id, check) for check in sorted(job.checks, key=check_order)]
        for key in keys:
            if key not in self._results and key in self._recorder.resumable:
                record(self._recorder.resumable[key])
        if left := tuple(key[2] for key in keys if key not in self._results):
            supervisor.run(Task(worker, (dataclasses.replace(job, checks=left),)), record)
        return [self._results[key] for key in keys]


def _notes(source: CaseSource, cases: int, seconds: float, seed: int) -> Iterator[str]:
    yield f"fuzzed {count(cases, 'case')} in {seconds:.0f} s; --seed {seed} --cases {cases} repeats them"
    if source.coverage.variants:
        yield f"covered {source.coverage}"
    if avoided := source.regions.avoided:
        yield f"left out checks of {count(avoided, 'drawn case')} that would have shown an earlier fault again"
