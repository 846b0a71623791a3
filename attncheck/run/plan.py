"""Turns settings into the backends and cases of a run, and validates them before anything runs."""

import dataclasses
import hashlib
import importlib.util
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path

from msgspec.structs import replace

from attncheck.backends.spec import BackendSpec, entries, read_specs
from attncheck.budget.precision import Precision
from attncheck.cases import Case, Selector
from attncheck.cases.checks import checks_for, read_checks
from attncheck.cases.config import Suite, Work, load_suite
from attncheck.cases.grid import MAX_CASES
from attncheck.cases.table import CaseTable
from attncheck.disk import require_writable
from attncheck.errors import UsageError, within
from attncheck.results.contract import require_replaceable
from attncheck.results.known_file import KnownFault, load_known, shipped_known_path
from attncheck.results.known_writing import require_extensible
from attncheck.results.merge import shard_of
from attncheck.results.model import BackendInfo, Finding, Report, Result
from attncheck.results.store import load_report
from attncheck.run.contracts import under_contract
from attncheck.run.settings import Settings, read_literal
from attncheck.workers import shipping
from attncheck.workers.messages import Job, Task

Cases = Mapping[Case, Work]

_COMMON_REFERENCES = 128  # of one kind; computing them takes about as long as loading kernels that do it faster
_REFERENCES_PER_TASK = 8  # of a common kind, so that a worker seldom waits for its next task


@dataclass(frozen=True)
class Plan:
    settings: Settings
    suite: Suite
    specs: list[BackendSpec]
    named: bool  # whether the backends were asked for, rather than being all that are available
    known: list[KnownFault]
    baseline: Report | None
    draws_cases: bool = False  # the suite only suggests what to draw, and none of its cases is run
    _earlier: dict[str, dict[str, list[Result]]] = field(default_factory=dict, init=False)

    @property
    def rule(self) -> str:
        return self.settings.rule or self.suite.rule

    @property
    def assume(self) -> str:
        return Selector.all_of([self.suite.assume, self.settings.assume]).text

    @property
    def contract(self) -> Path | None:
        return self.settings.contract or self.suite.contract

    @cached_property
    def select(self) -> Selector:
        return Selector.all_of([self.suite.select.text, self.settings.select])

    @cached_property
    def whole(self) -> CaseTable[Work]:
        """The suite's cases under each seed, before `select` and `shard`."""
        seeds = range(self.settings.seed, self.settings.seed + self.settings.repeat)
        if len(self.suite.cases) * len(seeds) > MAX_CASES:
            raise UsageError(f"--repeat {len(seeds)} takes the suite past the limit of {MAX_CASES:,} cases")
        if seeds == range(1):
            return self.suite.cases
        cases = self.suite.cases.items()
        return CaseTable.of((case.replace(seed=case.seed + n), work) for case, work in cases for n in seeds)

    @cached_property
    def core(self) -> CaseTable[Work]:
        """The cases that every backend gets."""
        narrows = self.select.text or self.settings.shard or self.settings.checks
        return self.narrowed(self.whole) if narrows and not self.draws_cases else self.whole

    @cached_property
    def suite_hash(self) -> str:
        digest = hashlib.sha256(repr(read_checks(self.settings.checks)).encode())
        for id, work in self.whole.by_id.items():
            # Reports store this hash, so its text never changes.
            digest.update(f"{id} Work(checks={work.checks}, rationed={work.skip_if_costly})\n".encode())
        return digest.hexdigest()[:16]

    @cached_property
    def case_files(self) -> set[str]:
        """The predicates and tensor files that the cases name."""
        replayed = (case for spec in self.specs for case in self.replayed(spec.name))
        return shipping.references((), chain(self.whole, replayed))

    def file_samples(self) -> list[Case]:
        """Returns a tiny case for each predicate and tensor file that the run will use."""
        replayed = (case for spec in self.specs for case in self.replayed(spec.name))
        named = shipping.file_values(chain(self.core, replayed))
        return [Case(q_len=1, kv_len=1).replace(**{axis: value}) for axis, value in sorted(named)]

    def selects(self, case: Case) -> bool:
        """Returns whether `select` and `shard` leave a case."""
        shard = self.settings.shard
        return self.select.matches(case) and (not shard or shard_of(case.id, shard[1]) == shard[0])

    def narrowed(self, cases: Cases) -> CaseTable[Work]:
        """Returns what `select`, `shard` and `checks` leave of some cases."""
        wanted = read_checks(self.settings.checks)
        kept = {}
        for case, work in cases.items():
            if self.selects(case):
                asked = Work(checks_for(case, wanted), work.skip_if_costly) if wanted else work
                if asked.checks:
                    kept[case.id] = asked
        return CaseTable(kept)

    def earlier(self, backend: str) -> Mapping[str, list[Result]]:
        """Returns the baseline's results for a backend, by case id and under the backend's present name."""
        if self.baseline and backend not in self._earlier:
            name, by_case = _baseline_name(self.baseline, backend, len(self.specs)), defaultdict(list)
            for result in (result for result in self.baseline.results if result.backend == name):
                by_case[result.case].append(result if name == backend else replace(result, backend=backend))
            self._earlier[backend] = dict(by_case)
        return self._earlier.get(backend, {})

    def earlier_limits(self, backend: str) -> list[Finding]:
        """Returns the unchecked limits that the baseline found, under the backend's present name."""
        if not self.baseline:
            return []
        name = _baseline_name(self.baseline, backend, len(self.specs))
        limits = (each for each in self.baseline.findings if (each.backend, each.kind) == (name, "limit"))
        return [
            replace(limit, backend=backend, example=replace(limit.example, backend=backend, script=""))
            for limit in limits
        ]

    def replayed(self, backend: str) -> Cases:
        """Returns the baseline's cases for a backend. A case that the baseline skipped may be skipped again."""
        cases = {
            Case.parse(id): Work(read_checks(r.check for r in results), all(r.status == "skipped" for r in results))
            for id, results in self.earlier(backend).items()
        }
        # A report is data, so a predicate that only the baseline names is not run.
        named = _functions_named(cases)
        foreign = named and named - _functions_named(self.whole)
        if foreign and self.settings.config is None:
            raise UsageError(f"the baseline's cases would run {min(foreign)}; give the config that names it too")
        return self.narrowed({case: work for case, work in cases.items() if not foreign & _functions_named([case])})

    def cases_of(self, backend: str, top_up: Cases) -> Cases:
        cases = {**self.narrowed(top_up), **self.core}
        for case, work in self.replayed(backend).items():
            own = cases.get(case, work)
            cases[case] = Work(read_checks(own.checks + work.checks), own.skip_if_costly and work.skip_if_costly)
        return cases


def _functions_named(cases: Iterable[Case]) -> set[str]:
    return {value for axis, value in shipping.file_values(cases) if axis != "values"}


def make_plan(settings: Settings, *, draws_cases: bool = False) -> Plan:
    if settings.out:
        require_writable(settings.out)
    if settings.write_known:
        require_extensible(settings.write_known)
    if settings.write_contract:
        require_replaceable(settings.write_contract)
    baseline = None if settings.baseline is None else load_report(settings.baseline)
    if settings.config is None and baseline:
        suite = Suite(baseline.run.config, (), rule=baseline.run.rule, assume=baseline.run.assume)
        suite = dataclasses.replace(suite, args={name: read_literal(v) for name, v in baseline.run.args.items()})
    else:
        suite = load_suite("quick" if settings.config is None else settings.config)

    # A report is data: only built-in backends are taken from it, since a file's name would be code to run.
    known_names = entries()
    inherited = [b.spec for b in baseline.backends if b.spec in known_names and not b.unavailable] if baseline else []
    asked = settings.backends or suite.backends or inherited
    specs = read_specs(asked or list(known_names), {**suite.args, **settings.args}, settings.autotune)
    if settings.precision:
        with within("--precision"):
            specs = [dataclasses.replace(spec, precision=str(Precision.parse(settings.precision))) for spec in specs]
    if baseline:
        if asked and settings.backends and len(baseline.backends) > 1:
            baseline = _only(baseline, {spec.name for spec in specs})
        inherits = bool(baseline.run.contract) and settings.config is None and not settings.contract
        before = {info.name: info for info in baseline.backends}
        specs = [
            _as_before(spec, before.get(_baseline_name(baseline, spec.name, len(specs))), inherits_contract=inherits)
            for spec in specs
        ]
    if contract := settings.contract or suite.contract:
        specs = under_contract(specs, contract)
    known = load_known([shipped_known_path(), *suite.known, *settings.known])
    plan = Plan(settings, suite, specs, bool(asked), known, baseline, draws_cases)
    Selector(plan.assume)
    replayed = [plan.replayed(spec.name) for spec in specs]
    if not plan.core and not settings.shard and not any(replayed):
        narrowing = f" that matches {plan.select}" if plan.select.text else ""
        raise UsageError(f"{suite.name} has no case{narrowing} to which the checks apply")
    return plan


def _as_before(spec: BackendSpec, before: BackendInfo | None, *, inherits_contract: bool) -> BackendSpec:
    """Holds a backend to its baseline's conventions and, in a bare replay, to the baseline's contract."""
    if before is None:
        return spec
    held = dataclasses.replace(spec, conventions=before.conventions)
    if not inherits_contract:
        return held
    return dataclasses.replace(held, limits=before.limits, precision=spec.precision or before.precision)


def _only(baseline: Report, names: Collection[str]) -> Report:
    """Returns the part of a baseline that is about the backends asked for, or all of it if it knows none of them."""
    backends = [info for info in baseline.backends if info.name in names]
    results = [result for result in baseline.results if result.backend in names]
    return replace(baseline, backends=backends, results=results) if backends else baseline


def _baseline_name(baseline: Report, backend: str, backends_now: int) -> str:
    """Returns a backend's name in the baseline. Two runs of one backend each are compared whatever the names."""
    names = [info.name for info in baseline.backends if not info.unavailable]
    return names[0] if len(names) == backends_now == 1 else backend


def why_absent(spec: BackendSpec) -> str:
    """Returns why a backend is unavailable, as far as that can be told without starting a worker, or ""."""
    entry = spec.entry
    if entry.requires and importlib.util.find_spec(entry.requires) is None:
        return f"{entry.requires} is not installed; {entry.install}"
    return ""


def _kind(case: Case) -> tuple[object, ...]:
    return case.dtype, case.dim, case.values


def make_tasks(
    cases: Mapping[str, Cases], specs: Iterable[BackendSpec], avoided: Mapping[str, str] | None = None
) -> list[Task]:
    """Returns a task for each reference and worker, or for a few common ones, in the order that compiles least."""
    jobs: dict[tuple[str, Case], list[Job]] = defaultdict(list)
    alike = Counter(map(_kind, {case.logical for own in cases.values() for case in own}))
    worth_fusing = {kind for kind, references in alike.items() if references >= _COMMON_REFERENCES}
    for spec in specs:
        worker, limits = spec.entry.worker, (avoided or {}).get(spec.name, "")
        for case, work in cases.get(spec.name, {}).items():
            jobs[worker, case.logical].append(
                Job(spec.name, case, work.checks, work.skip_if_costly, _kind(case) in worth_fusing, limits)
            )

    def order(key: tuple[str, Case]) -> tuple[object, ...]:
        worker, case = key
        return worker, case.dtype, case.dim, case.v_dim, case.cache, case.storage, case.causal, case.scores

    tasks = []
    for (worker, kind), keys in groupby(sorted(jobs, key=order), lambda key: (key[0], _kind(key[1]))):
        # Unaligned input crashes most GPU kernels. Coming last, it leaves nothing to wait for a new worker.
        references = [sorted(jobs[key], key=lambda job: job.case.layout == "unaligned") for key in keys]
        step = _REFERENCES_PER_TASK if kind in worth_fusing else 1
        tasks += [Task(worker, tuple(chain(*references[i : i + step]))) for i in range(0, len(references), step)]
    return tasks
