"""A suite as pytest's nodes: one item for each backend and case."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from attncheck.errors import UsageError
from attncheck.pytest_plugin.options import reported_as
from attncheck.pytest_plugin.outcome import outcome_of
from attncheck.pytest_plugin.runner import SuiteRunner
from attncheck.results.model import Report, Result
from attncheck.run.plan import Cases, make_tasks, why_absent
from attncheck.run.recorder import run_info
from attncheck.text import one_line, visible


class SuiteNode(pytest.Collector):
    def __init__(self, *, make_runner: Callable[[], SuiteRunner], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._make_runner, self.items = make_runner, 0

    def collect(self) -> Iterator[pytest.Item]:
        with reported_as(self.CollectError):
            self.runner = self._make_runner()
        plan, self.items = self.runner.plan, 0
        # A backend that was asked for keeps its items even if its library is missing: they skip with that reason.
        specs = [spec for spec in plan.specs if plan.named or not why_absent(spec)]
        cases = {spec.name: plan.cases_of(spec.name, {}) for spec in specs}
        for job in (job for task in make_tasks(cases, specs) for job in task.jobs):
            yield self._item(job.backend, job.case.id, {job.case: cases[job.backend][job.case]})
        if plan.suite.top_up:
            yield from (self._item(spec.name, "top-up", None) for spec in specs)

    def _item(self, backend: str, label: str, cases: Cases | None) -> "CaseItem":
        self.items += 1
        return CaseItem.from_parent(self, name=one_line(f"{backend}[{label}]"), backend=backend, cases=cases)


class CaseItem(pytest.Item):
    """The test of one backend on one case.

    If `cases` is None it runs the backend's top-up cases, which are known only once the backend has been loaded.
    """

    def __init__(self, *, parent: SuiteNode, backend: str, cases: Cases | None, **kwargs: Any) -> None:
        super().__init__(parent=parent, **kwargs)
        self.suite, self._backend, self._cases = parent, backend, cases
        self.results: list[Result] | None = None  # set once all of them are there
        self.add_marker("attncheck")

    def runtest(self) -> None:
        runner = self.suite.runner
        if runner.broken:
            pytest.skip("not run: the suite's first failure says why")
        try:
            self.results = self._run(runner)
        except UsageError as error:
            runner.broken = True
            raise _Failure(f"attncheck could not run as asked: {visible(str(error))}") from None
        except BaseException:  # Ctrl-C or a plugin's timeout: the worker may be in the middle of an answer
            runner.rest()
            raise
        info = runner.infos[self._backend]
        if not self.results:
            pytest.skip(one_line(f"not available: {info.unavailable}") if info.unavailable else "it needs no top-up")
        report = Report(environment=runner.pool.environment, run=run_info(runner.plan), backends=[info])
        report.results, report.findings = self.results, runner.explorations[self._backend].limits
        match outcome_of(runner.plan, report):
            case "fail", text:
                raise _Failure(text)
            case "xfail", reason:
                pytest.xfail(reason)
            case "skip", reason:
                pytest.skip(reason)

    def _run(self, runner: SuiteRunner) -> list[Result]:
        runner.start()
        if runner.infos[self._backend].unavailable:
            return []
        return runner.run(self._backend, runner.top_up(self._backend) if self._cases is None else self._cases)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        return str(excinfo.value) if excinfo.errisinstance(_Failure) else super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class _Failure(Exception):
    """A test's failure, which is shown as its message alone, without a traceback."""
