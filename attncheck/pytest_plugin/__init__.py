"""The pytest plugin. Every pytest run loads this module, so it imports the rest only once a suite is met."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Literal

import pytest

from attncheck.pytest_plugin.declaration import OPTIONS, REPEATABLE, SuiteDeclaration, suite

if TYPE_CHECKING:
    from attncheck.pytest_plugin.fixture import CaseUnderTest
    from attncheck.pytest_plugin.suites import Suites

__all__ = ["suite"]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("attncheck", "conformance of attention kernels")
    for name, (metavar, text) in OPTIONS.items():
        many, flag = name in REPEATABLE, f"--attncheck-{name.replace('_', '-')}"
        group.addoption(flag, action="append" if many else "store", metavar=metavar, help=text)
        kind: Literal["linelist", "string"] = "linelist" if many else "string"
        parser.addini(f"attncheck_{name}", text, type=kind)


def pytest_configure(config: pytest.Config) -> None:
    usage = "attncheck(config='quick', *, select=''): the cases for which the attncheck_case fixture runs a test"
    config.addinivalue_line("markers", usage)
    config.pluginmanager.register(_SuiteWatcher(config), "attncheck-watcher")


class _SuiteWatcher:
    """Loads the rest of the plugin when an option, a test file or a test's report first names a suite."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def _suites(self) -> Suites:
        """Returns the `Suites` plugin, and registers it on first use.

        This is not a property, since pytest 8 reads every attribute of a plugin.
        """
        from attncheck.pytest_plugin.suites import Suites

        manager = self._config.pluginmanager
        if (suites := manager.get_plugin("attncheck-suites")) is None:
            manager.register(suites := Suites(self._config), "attncheck-suites")
        return suites

    def pytest_sessionstart(self) -> None:
        config = self._config
        starters = (f"attncheck_{name}" for name in ("config", "backend", "baseline"))
        if any(config.getoption(name) or config.getini(name) for name in starters):
            self._suites().configure()

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector, name: str, obj: object) -> pytest.Collector | None:
        return self._suites().declared(collector, name, obj) if type(obj) is SuiteDeclaration else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        # xdist's controller collects nothing, so it may first learn of a suite from a test's report.
        if hasattr(report, "attncheck") and not hasattr(self._config, "workerinput"):
            self._suites().receive(report)
        return (yield)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "attncheck_case" in metafunc.fixturenames:
        from attncheck.pytest_plugin.options import marked_cases

        metafunc.parametrize("attncheck_case", marked_cases(metafunc), ids=str, indirect=True)


@pytest.fixture
def attncheck_case(request: pytest.FixtureRequest) -> CaseUnderTest:
    """Gives one case of the test's `attncheck` marker, with its `inputs()` and `assert_close(out)`."""
    from attncheck.pytest_plugin.fixture import CaseUnderTest

    return CaseUnderTest(request.param, request.config)
