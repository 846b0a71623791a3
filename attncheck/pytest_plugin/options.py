"""Turns pytest's options, ini settings and markers into the settings of a run."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from attncheck.backends.spec import read_specs
from attncheck.cases import Case, Selector
from attncheck.cases.config import load_suite
from attncheck.errors import UsageError
from attncheck.files import as_list
from attncheck.pytest_plugin.declaration import OPTIONS, SuiteDeclaration
from attncheck.run.contracts import names_any
from attncheck.run.pickling import sendable
from attncheck.run.settings import Settings
from attncheck.text import visible
from attncheck.workers.pool import XdistSlot

_PATHS = ("known", "baseline", "out", "contract", "write_contract")


@contextmanager
def reported_as(kind: type[Exception]) -> Iterator[None]:
    """Raises a `UsageError` again as `kind`, which pytest prints without a traceback."""
    try:
        yield
    except UsageError as error:
        raise kind(f"attncheck: {visible(str(error))}") from None


def _anchored(name: str, value: Any, folder: Path) -> Any:
    """Resolves a path against the folder of the file that gives it. It stays relative, since case ids may hold it."""
    if isinstance(value, list | tuple):
        return [_anchored(name, each, folder) for each in value]
    if not value or not isinstance(value, str | os.PathLike):
        return value
    text = os.path.expanduser(value)
    is_path = (
        name in _PATHS or (name == "backend" and ".py:" in text) or (name == "config" and (folder / text).is_file())
    )
    return os.path.relpath(folder / text) if is_path and not os.path.isabs(text) else text


def option(config: pytest.Config, name: str) -> Any:
    """Returns the command line's value of an option, or else the ini file's."""
    folder = config.inipath.parent if config.inipath else config.rootpath
    return config.getoption(f"attncheck_{name}") or _anchored(name, config.getini(f"attncheck_{name}"), folder)


def slot_of(config: pytest.Config) -> XdistSlot:
    worker = getattr(config, "workerinput", None)
    return (
        XdistSlot(int(re.sub(r"\D", "", worker["workerid"]) or 0), worker["workercount"]) if worker else XdistSlot(0, 1)
    )


def _holds_suites(path: Path) -> bool:
    """Whether this is the folder of a run in which every suite came from a test file."""
    return not any(path.glob("report.json*")) and any(path.glob("*/report.json*"))


def _seconds(given: Mapping[str, Any], name: str) -> float:
    try:
        return float(given[name] or getattr(Settings, name))
    except ValueError:
        raise UsageError(f"{name} takes a number of seconds, got {given[name]!r}") from None


def _settings(given: Mapping[str, Any], **more: Any) -> Settings:
    return Settings(
        config=given["config"] or None,
        backends=given["backend"],
        device=given["device"] or "auto",
        select=given["select"],
        assume=given["assume"],
        rule=given["rule"],
        timeout=_seconds(given, "timeout"),
        diagnosis_seconds=_seconds(given, "diagnosis_seconds"),
        known=[Path(path).absolute() for path in given["known"]],
        baseline=Path(given["baseline"]).absolute() if given["baseline"] else None,
        out=Path(given["out"]).absolute() if given["out"] else None,
        contract=Path(given["contract"]).absolute() if given["contract"] else None,
        write_contract=Path(given["write_contract"]).absolute() if given["write_contract"] else None,
        workers=1,
        **more,
    )


def configured_settings(config: pytest.Config) -> Settings | None:
    """Returns the settings of the suite that the options ask for, or None if it is not to run.

    An ini file's suite does not run when the command line names particular files or tests.
    """
    given = {name: option(config, name) for name in OPTIONS}
    if not (given["config"] or given["backend"]) and _holds_suites(Path(given["baseline"])):
        return None
    typed = any(config.getoption(f"attncheck_{name}") for name in OPTIONS)
    chosen = config.args_source == pytest.Config.ArgsSource.ARGS
    if chosen and not typed and not any(Path(arg).resolve() == config.rootpath.resolve() for arg in config.args):
        return None
    return _settings(given)


def declared_settings(config: pytest.Config, declaration: SuiteDeclaration, file: Path, key: str) -> Settings:
    """Returns the settings of a test file's suite. pytest's options narrow it, and it gets its own subfolder."""
    given = {name: option(config, name) for name in OPTIONS}
    own = {name: _anchored(name, value, file.parent) for name, value in declaration.options.items()}
    backends = list(map(sendable, _anchored("backend", declaration.backends, file.parent)))
    # The option is for all suites, so it holds only where the contract names a backend.
    shared = (
        given["contract"] if given["contract"] and names_any(Path(given["contract"]), read_specs(backends, {})) else ""
    )
    folder = re.sub(r"[^\w.-]+", "-", key.replace(".py::", "."))
    earlier = Path(given["baseline"], folder) if given["baseline"] else None
    merged = {
        "config": own["config"],
        "backend": backends,
        "contract": own["contract"] or shared,
        "select": Selector.all_of([own["select"], given["select"]]).text,
        "assume": Selector.all_of([own["assume"], given["assume"]]).text,
        "rule": given["rule"] or own["rule"],
        "known": [*as_list(own["known"]), *given["known"]],
        "baseline": earlier if earlier and earlier.exists() else own["baseline"],
        "out": given["out"] and Path(given["out"], folder),
    }
    return _settings(given | merged, checks=as_list(own["checks"]), args=own["args"] or {})


def marked_cases(metafunc: pytest.Metafunc) -> list[Case]:
    """Returns the cases of a test's marker, except those with dropout, whose reference needs the kernel's mask."""

    def cases(config: Any = "quick", *, select: str = "") -> list[Case]:
        suite = load_suite(_anchored("config", config, metafunc.definition.path.parent))
        own = [case for case in filter(Selector(select).matches, suite.cases) if not case.dropout]
        if not own:
            raise UsageError(f"{suite.name} has no case without dropout that matches {select!r}")
        return list(filter(Selector(option(metafunc.config, "select")).matches, own))

    marker = metafunc.definition.get_closest_marker("attncheck")
    with reported_as(pytest.Collector.CollectError):
        return cases(*marker.args, **marker.kwargs) if marker else cases()
