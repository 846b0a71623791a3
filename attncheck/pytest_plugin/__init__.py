"""The pytest plugin. Every pytest run loads this module, so it imports the rest only once a suite is met."""

from __future__ import annotations

import os
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import pytest

if TYPE_CHECKING:
    from attncheck.pytest_plugin.fixture import CaseUnderTest
    from attncheck.pytest_plugin.suites import Suites

__all__ = ["suite"]

# Each is `--attncheck-NAME` on the command line and `attncheck_NAME` in an ini file.
OPTIONS = {
    "config": ("FILE|NAME", "run this suite, with one test for each backend and case"),
    "backend": ("NAME|FILE.py:FUNC", "a backend to judge; repeatable"),
    "select": ("SELECTOR", "only the cases that match"),
    "assume": ("SELECTOR", "the backends' limits: other cases are unsupported"),
    "rule": ("RULE", "the tolerance rule"),
    "device": ("DEVICE", "auto, cpu, cuda or cuda:N"),
    "timeout": ("SECONDS", "for one call of a kernel"),
    "diagnosis_seconds": ("SECONDS", "time for explaining failures, and again for shrinking"),
    "known": ("FILE", "known faults, which become xfails; repeatable"),
    "baseline": ("REPORT", "replay this run and fail only on regressions"),
    "out": ("DIR", "write the reports here"),
}
REPEATABLE = ("backend", "known")
_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Declaration:
    backends: tuple[Any, ...]
    options: Mapping[str, Any]


def suite(
    *backends: Any,
    config: _Path | Mapping[str, Any] = "quick",
    select: str = "",
    assume: str = "",
    checks: str | Sequence[str] = (),
    args: Mapping[str, Any] | None = None,
    rule: str = "",
    known: _Path | Sequence[_Path] = (),
    baseline: _Path | None = None,
) -> Declaration:
    """A suite that pytest collects once it is given a name in a test file: `test_mine = attncheck.suite(mine)`.

    Each backend is a function, a `Backend` or a backend's name. The options are those of `attncheck run`, and paths
    are relative to the test file.
    """
    options = dict(locals())
    return Declaration(options.pop("backends"), options)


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
    config.pluginmanager.register(_Lookout(config), "attncheck-lookout")


class _Lookout:
    """Watches for the first sign of a suite."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def _suites(self) -> Suites:
        """Not a property: pytest 8 reads every attribute of a plugin."""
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
        return self._suites().declared(collector, name, obj) if type(obj) is Declaration else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        # xdist's controller collects nothing, so a report may be its first news of a suite.
        if hasattr(report, "attncheck") and not hasattr(self._config, "workerinput"):
            self._suites().receive(report)
        return (yield)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "attncheck_case" in metafunc.fixturenames:
        from attncheck.pytest_plugin.options import marked_cases

        metafunc.parametrize("attncheck_case", marked_cases(metafunc), ids=str, indirect=True)


@pytest.fixture
def attncheck_case(request: pytest.FixtureRequest) -> CaseUnderTest:
    """One case of the test's `attncheck` marker: its `inputs()`, and `assert_close(out)` against the reference."""
    from attncheck.pytest_plugin.fixture import CaseUnderTest

    return CaseUnderTest(request.param, request.config)
