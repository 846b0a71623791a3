"""Finds a candidate's limits and further cases as a run does, and skips the planning when its outcome is known.

The searches are functions of what the backend answers. So a candidate is asked an earlier survey's questions, in the
same order, and if every answer is the same then so are its limits and its cases.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from attncheck.cases import Case
from attncheck.results.findings import wrong_part
from attncheck.results.model import FAULTS, BackendInfo, Finding
from attncheck.run.exploration import Exploration
from attncheck.run.plan import Cases, Plan
from attncheck.search.engine import Experiment, Observation
from attncheck.workers.pool import WorkerPool
from attncheck.workers.requests import Observe
from attncheck.workers.supervisor import Supervisor

_KEPT_SURVEYS = 16


def _gist(observation: Observation) -> Hashable:
    """Returns what a search can tell of an observation."""
    result = observation.result
    return wrong_part(result) if result.status in FAULTS else result.status, result.cause, observation.causes


@dataclass
class Questions:
    """What a search asked one backend, with the answers."""

    declined: dict[str, dict[Case, str]] = field(default_factory=lambda: defaultdict(dict))  # by check
    steps: list[tuple[Experiment, str, Hashable] | None] = field(default_factory=list)  # None: the worker was replaced


class NotingSupervisor(Supervisor):
    """Serves one backend. It notes the questions of searches, and runs no experiment twice."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.questions = Questions()
        self.observed: dict[tuple[Experiment, str], Observation] = {}

    def declined(self, backend: str, cases: Sequence[Case], check: str) -> list[str]:
        reasons = super().declined(backend, cases, check)
        self.questions.declined[check].update(zip(cases, reasons, strict=True))
        return reasons

    def observe(self, request: Observe) -> Observation:
        if (key := (request.experiment, request.avoided)) not in self.observed:
            self.observed[key] = super().observe(request)
        self.questions.steps.append((*key, _gist(self.observed[key])))
        return self.observed[key]

    def renew(self, backend: str) -> None:
        self.questions.steps.append(None)
        super().renew(backend)


@dataclass(frozen=True)
class Survey:
    about: object  # all that the searches depend on besides the answers
    questions: Questions
    limits: list[Finding]
    extra_cases: Cases


class Surveys:
    """Holds the latest surveys, the most recently used first."""

    def __init__(self) -> None:
        self._kept: deque[Survey] = deque(maxlen=_KEPT_SURVEYS)

    def of(self, pool: WorkerPool, plan: Plan, info: BackendInfo) -> tuple[list[Finding], Cases]:
        """Returns the backend's unchecked limits, and the cases that it gets beyond the suite's own."""
        (spec,), (supervisor,) = plan.specs, pool.supervisors
        assert isinstance(supervisor, NotingSupervisor)
        has_hung = pool.health.hangs[spec.name] > 0
        about = plan.suite_hash, plan.suite.top_up, spec.built_in, has_hung, info.conventions
        for index, survey in enumerate(self._kept):
            if survey.about == about and _answers_alike(supervisor, spec.name, survey.questions):
                del self._kept[index]
                self._kept.appendleft(survey)
                return [_as_seen(limit, spec.name, supervisor.observed) for limit in survey.limits], survey.extra_cases
        questions = supervisor.questions = Questions()
        exploration = Exploration(pool, plan, spec, info)
        exploration.find_limits()
        extra_cases = exploration.extra_cases()
        supervisor.questions = Questions()
        self._kept.appendleft(Survey(about, questions, exploration.limits, extra_cases))
        return exploration.limits, extra_cases


def _answers_alike(supervisor: Supervisor, backend: str, questions: Questions) -> bool:
    for check, reasons in questions.declined.items():
        if supervisor.declined(backend, list(reasons), check) != list(reasons.values()):
            return False
    for step in questions.steps:
        if step is None:
            supervisor.renew(backend)
        elif _gist(supervisor.observe(Observe(backend, step[0], step[1]))) != step[2]:
            return False
    return True


def _as_seen(limit: Finding, backend: str, observed: Mapping[tuple[Experiment, str], Observation]) -> Finding:
    """Returns an earlier candidate's limit with this candidate's own result as its example."""
    wanted = limit.example.case, limit.example.check
    example = next(seen.result for seen in observed.values() if (seen.result.case, seen.result.check) == wanted)
    return replace(limit, backend=backend, example=example)
