"""The suites of one pytest run. Whichever process runs an item, its results travel in the item's report to the one
process that keeps the ledgers and writes the reports."""

import base64
import pickle
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from msgspec.structs import replace

from attncheck.errors import UsageError
from attncheck.pytest_plugin import Declaration
from attncheck.pytest_plugin.bench import Bench, Opening
from attncheck.pytest_plugin.items import CaseItem, SuiteNode
from attncheck.pytest_plugin.options import configured_settings, declared_settings, reported_as, seat_of
from attncheck.report.diff import diff
from attncheck.report.model import FAULTS, Report
from attncheck.report.summary import exit_status
from attncheck.report.terminal import report_text
from attncheck.report.text import one_line, visible
from attncheck.run.ledger import Ledger
from attncheck.run.plan import make_plan
from attncheck.run.settings import Settings

_CONFIGURED = "attncheck"  # the node id of the suite that the options ask for
_PARTIAL = "pytest ran only some of the suite's tests"


@dataclass
class _Account:
    ledger: Ledger
    items: int
    finished: set[str] = field(default_factory=set)  # node ids; a test that is run again counts once


class Suites:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._benches: dict[str, Bench] = {}  # by the suite's node id
        self._busy: Bench | None = None
        self._announced: set[str] = set()
        self._accounts: dict[str, _Account] = {}
        self._summaries: dict[str, str] = {}

    def _bench(self, key: str, settings: Settings) -> Bench:
        # xdist gives each worker a temporary folder within one of the controller's.
        temporary = self._config.getoption("basetemp") if hasattr(self._config, "workerinput") else None
        shared = Path(temporary).parent if temporary else None
        self._benches[key] = Bench(make_plan(settings), seat_of(self._config), shared)
        return self._benches[key]

    def configure(self) -> None:
        with reported_as(pytest.UsageError):
            if settings := configured_settings(self._config):
                self._bench(_CONFIGURED, settings)

    def declared(self, collector: pytest.Collector, name: str, declaration: Declaration) -> SuiteNode:
        def make_bench() -> Bench:
            return self._bench(node.nodeid, declared_settings(self._config, declaration, node.path, node.nodeid))

        node = SuiteNode.from_parent(collector, name=name, make_bench=make_bench)
        return node

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and (bench := self._benches.get(_CONFIGURED)):
            node = SuiteNode.from_parent(collector, name=_CONFIGURED, nodeid=_CONFIGURED, make_bench=lambda: bench)
            report.result.append(node)
        return report

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if isinstance(item, CaseItem):
            self._turn_to(item.suite.bench)

    def _turn_to(self, bench: Bench | None) -> None:
        """Only one suite's workers are alive at a time."""
        if self._busy and self._busy is not bench:
            self._busy.rest()
        self._busy = bench

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, CaseItem) and item.results is not None and report.when == "call":
            key, bench, opening = item.suite.nodeid, item.suite.bench, None
            if key not in self._announced:
                self._announced.add(key)
                opening = Opening(bench.plan.settings, bench.crew.environment, bench.infos, item.suite.items)
            # As text, since plugins write reports to JSON.
            vars(report)["attncheck"] = base64.b64encode(pickle.dumps((key, opening, item.results))).decode()
            item.results = None
            if report.skipped and isinstance(report.longrepr, tuple):  # pytest would point at our own source
                report.longrepr = (key.partition("::")[0], 1, report.longrepr[2])
        return report

    def receive(self, report: pytest.TestReport) -> None:
        key, opening, results = pickle.loads(base64.b64decode(vars(report).pop("attncheck")))
        with reported_as(pytest.UsageError):
            account = self._accounts.get(key) or self._open(key, opening)
            if report.nodeid not in account.finished:
                account.finished.add(report.nodeid)
                for result in results:
                    account.ledger.record(result)

    def _open(self, key: str, opening: Opening) -> _Account:
        ledger = Ledger((self._benches.get(key) or self._bench(key, opening.settings)).plan)
        available = (name for name, info in opening.infos.items() if not info.unavailable)
        ledger.begin(opening.environment, opening.infos, {name: {} for name in available})
        self._accounts[key] = _Account(ledger, opening.items)
        return self._accounts[key]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        interrupted = session.exitstatus == pytest.ExitCode.INTERRUPTED
        try:
            for key, account in self._accounts.items():
                try:
                    self._summaries[key], ok = self._conclude(self._benches[key], account, interrupted)
                except UsageError as error:
                    self._summaries[key], ok = f"error: {visible(str(error))}\n", False
                if not ok and session.exitstatus == pytest.ExitCode.OK:
                    session.exitstatus = pytest.ExitCode.TESTS_FAILED
        finally:
            self._turn_to(None)

    def _conclude(self, bench: Bench, account: _Account, interrupted: bool) -> tuple[str, bool]:
        """Writes a suite's reports. Returns its summary, and whether `attncheck run` would have exited 0."""

        def investigate(report: Report) -> Report:
            if not any(result.status in FAULTS for result in report.results):
                return report
            self._turn_to(bench)
            return bench.investigate(report)

        whole = len(account.finished) >= account.items
        if not whole:
            account.ledger.report.run.stopped = _PARTIAL
        report, baseline = account.ledger.conclude(None if interrupted else investigate), bench.plan.baseline
        if not whole:
            report, baseline = _as_chosen(report, baseline)
        changes, colour = diff(baseline, report) if baseline else None, self._config.get_terminal_writer().hasmarkup
        text = report_text(report, folder=bench.plan.settings.out, changes=changes, colour=colour)
        return text, exit_status(report, changes) == 0

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:  # public from pytest 8.4
        for key, text in self._summaries.items():
            terminalreporter.write_sep("=", one_line(key if key == _CONFIGURED else f"attncheck: {key}"))
            terminalreporter.write(text)


def _as_chosen(report: Report, baseline: Report | None) -> tuple[Report, Report | None]:
    """What `-k`, `--lf` or `-x` left of a suite is judged by itself: the tests that did not run are not lost."""
    names, cases = {r.backend for r in report.results}, {(r.backend, r.case) for r in report.results}
    backends = [info for info in report.backends if info.name in names]
    warnings = [*report.warnings, _PARTIAL]
    chosen = replace(report, run=replace(report.run, stopped=""), backends=backends, warnings=warnings)
    if baseline is None:
        return chosen, None
    ids, renamed = {case for _, case in cases}, len(baseline.backends) == len(report.backends) == 1
    kept = [r for r in baseline.results if (r.case in ids if renamed else (r.backend, r.case) in cases)]
    return chosen, replace(baseline, results=kept)
