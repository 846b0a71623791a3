"""Runs the suites of one pytest session.

An item's results travel in its test report to the one process that records them and writes the reports.
"""

import base64
import pickle
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from msgspec.structs import replace

from attncheck.errors import UsageError
from attncheck.pytest_plugin.declaration import SuiteDeclaration
from attncheck.pytest_plugin.items import CaseItem, SuiteNode
from attncheck.pytest_plugin.options import configured_settings, declared_settings, reported_as, slot_of
from attncheck.pytest_plugin.runner import SuiteRunner, SuiteStart
from attncheck.report.terminal import report_text
from attncheck.results.diff import diff
from attncheck.results.model import FAULTS, Report
from attncheck.results.summary import exit_status
from attncheck.run.plan import make_plan
from attncheck.run.recorder import Recorder
from attncheck.run.settings import Settings
from attncheck.text import one_line, visible

_CONFIGURED = "attncheck"  # the node id of the suite that the options ask for
_PARTIAL = "pytest ran only some of the suite's tests"


@dataclass
class _SuiteRecord:
    recorder: Recorder
    items: int
    finished: set[str] = field(default_factory=set)  # node ids; a test that is run again counts once


class Suites:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._runners: dict[str, SuiteRunner] = {}  # by the suite's node id
        self._busy: SuiteRunner | None = None
        self._announced: set[str] = set()
        self._records: dict[str, _SuiteRecord] = {}
        self._summaries: dict[str, str] = {}

    def _runner(self, key: str, settings: Settings) -> SuiteRunner:
        # xdist gives each worker a temporary folder within one of the controller's.
        temporary = self._config.getoption("basetemp") if hasattr(self._config, "workerinput") else None
        shared = Path(temporary).parent if temporary else None
        self._runners[key] = SuiteRunner(make_plan(settings), slot_of(self._config), shared)
        return self._runners[key]

    def configure(self) -> None:
        with reported_as(pytest.UsageError):
            if settings := configured_settings(self._config):
                self._runner(_CONFIGURED, settings)

    def declared(self, collector: pytest.Collector, name: str, declaration: SuiteDeclaration) -> SuiteNode:
        def make_runner() -> SuiteRunner:
            return self._runner(node.nodeid, declared_settings(self._config, declaration, node.path, node.nodeid))

        node = SuiteNode.from_parent(collector, name=name, make_runner=make_runner)
        return node

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and (runner := self._runners.get(_CONFIGURED)):
            node = SuiteNode.from_parent(collector, name=_CONFIGURED, nodeid=_CONFIGURED, make_runner=lambda: runner)
            report.result.append(node)
        return report

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if isinstance(item, CaseItem):
            self._switch_to(item.suite.runner)

    def _switch_to(self, runner: SuiteRunner | None) -> None:
        """Stops the previous suite's workers, so that only one suite has any at a time."""
        if self._busy and self._busy is not runner:
            self._busy.rest()
        self._busy = runner

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, CaseItem) and item.results is not None and report.when == "call":
            key, runner, start = item.suite.nodeid, item.suite.runner, None
            if key not in self._announced:
                self._announced.add(key)
                start = SuiteStart(
                    runner.plan.settings, runner.pool.environment, runner.infos, item.suite.items, runner.limits
                )
            # Encoded as text, since plugins write reports to JSON.
            vars(report)["attncheck"] = base64.b64encode(pickle.dumps((key, start, item.results))).decode()
            item.results = None
            if report.skipped and isinstance(report.longrepr, tuple):  # pytest would point at our own source
                report.longrepr = (key.partition("::")[0], 1, report.longrepr[2])
        return report

    def receive(self, report: pytest.TestReport) -> None:
        key, start, results = pickle.loads(base64.b64decode(vars(report).pop("attncheck")))
        with reported_as(pytest.UsageError):
            record = self._records.get(key) or self._open(key, start)
            if report.nodeid not in record.finished:
                record.finished.add(report.nodeid)
                for result in results:
                    record.recorder.record(result)

    def _open(self, key: str, start: SuiteStart) -> _SuiteRecord:
        recorder = Recorder((self._runners.get(key) or self._runner(key, start.settings)).plan)
        available = (name for name, info in start.infos.items() if not info.unavailable)
        recorder.begin(start.environment, start.infos, {name: {} for name in available})
        recorder.report.findings = start.limits
        self._records[key] = _SuiteRecord(recorder, start.items)
        return self._records[key]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        interrupted = session.exitstatus == pytest.ExitCode.INTERRUPTED
        try:
            for key, record in self._records.items():
                try:
                    self._summaries[key], ok = self._conclude(self._runners[key], record, interrupted)
                except UsageError as error:
                    self._summaries[key], ok = f"error: {visible(str(error))}\n", False
                if not ok and session.exitstatus == pytest.ExitCode.OK:
                    session.exitstatus = pytest.ExitCode.TESTS_FAILED
        finally:
            self._switch_to(None)

    def _conclude(self, runner: SuiteRunner, record: _SuiteRecord, interrupted: bool) -> tuple[str, bool]:
        """Writes a suite's reports. Returns its summary, and whether `attncheck run` would have exited 0."""

        def investigate(report: Report) -> Report:
            has_faults = any(result.status in FAULTS for result in report.results)
            if not (has_faults and runner.plan.settings.diagnosis_seconds) and not runner.plan.contract:
                return report
            self._switch_to(runner)
            return runner.investigate(report)

        whole = len(record.finished) >= record.items
        if not whole:
            record.recorder.report.run.stopped = _PARTIAL
        report, baseline = record.recorder.conclude(None if interrupted else investigate), runner.plan.baseline
        if not whole:
            report, baseline = _only_tests_run(report, baseline)
        changes, colour = diff(baseline, report) if baseline else None, self._config.get_terminal_writer().hasmarkup
        text = report_text(report, folder=runner.plan.settings.out, changes=changes, colour=colour)
        return text, exit_status(report, changes) == 0

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:  # public from pytest 8.4
        for key, text in self._summaries.items():
            terminalreporter.write_sep("=", one_line(key if key == _CONFIGURED else f"attncheck: {key}"))
            terminalreporter.write(text)


def _only_tests_run(report: Report, baseline: Report | None) -> tuple[Report, Report | None]:
    """Narrows a report and its baseline to the tests that ran, so that the others do not count as lost."""
    names, cases = {r.backend for r in report.results}, {(r.backend, r.case) for r in report.results}
    backends = [info for info in report.backends if info.name in names]
    warnings = [*report.warnings, _PARTIAL]
    chosen = replace(report, run=replace(report.run, stopped=""), backends=backends, warnings=warnings)
    if baseline is None:
        return chosen, None
    ids, renamed = {case for _, case in cases}, len(baseline.backends) == len(report.backends) == 1
    kept = [r for r in baseline.results if (r.case in ids if renamed else (r.backend, r.case) in cases)]
    return chosen, replace(baseline, results=kept)
