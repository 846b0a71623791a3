"""From a config file to a suite, with validation."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

from attncheck.cases import Case, Selector
from attncheck.cases.axes import (
    AXES,
    BOTH_LENGTHS,
    WINDOW_SIDES,
    axis_named,
    find_axis,
    names_file,
    read_value,
    require_once,
)
from attncheck.cases.checks import DEFAULT_CHECKS, checks_for, read_checks
from attncheck.cases.grid import MAX_CASES, STRATEGIES, Grid, Level
from attncheck.cases.readers import PATH, integer_reader, number_reader, read_flag
from attncheck.cases.rng import stable_hash
from attncheck.errors import UsageError, suggest, within
from attncheck.files import as_list, read_table

T = TypeVar("T")

_NUMBER = r"\s*[+-]?[\d_.]+\s*"
MAX_RANGE = 100_000  # values in one {min, max} range
MAX_VALUES = 500_000  # of all axes of all grids, with ranges written out
MAX_FILES = 100  # a config and all that it includes
_TOP_KEYS = (
    *("description", "backends", "checks", "rule", "known", "select", "assume", "args", "top_up", "compile_share"),
    *("include", "cases", "grid"),
)
_GRID_KEYS = ("strategy", "count", "where", "checks", "compile_share")
_SPELLINGS = {"backend": "backends", "check": "checks", "grids": "grid", "case": "cases", "samples": "count"}
_AXIS_ORDER = [name for axis in AXES for name in ((axis, *WINDOW_SIDES) if axis == "window" else (axis,))]


@dataclass(frozen=True)
class Part:
    """One grid of a suite, with the checks that it asks for."""

    origin: str  # file and position, for errors
    grid: Grid
    checks: tuple[str, ...]
    compile_share: float = 1.0  # of its cases, for backends that compile anew for each shape


@dataclass(frozen=True)
class Work:
    """What is to be done with one case."""

    checks: tuple[str, ...]
    skip_if_costly: bool = False  # left out for backends that compile anew for each shape


@dataclass(frozen=True)
class Suite:
    """What a config asks for. The cases never depend on the backend."""

    name: str
    parts: Sequence[Part]
    description: str = ""
    backends: tuple[str, ...] = ()
    rule: str = "default"
    known: tuple[Path, ...] = ()
    select: Selector = field(default_factory=Selector)
    assume: str = ""
    args: Mapping[str, Any] = field(default_factory=dict)
    top_up: bool = False

    @cached_property
    def cases(self) -> dict[Case, Work]:
        """Each case, once, with the checks that apply to it."""
        found: dict[Case, Work] = {}
        for part in self.parts:
            with within(part.origin):
                case = None
                for case in part.grid.cases():
                    skip_if_costly = (
                        part.compile_share < 1 and stable_hash("share", case.id) / 2**64 >= part.compile_share
                    )
                    work = _work(checks_for(case, part.checks), skip_if_costly)
                    if (earlier := found.setdefault(case, work)) is not work:
                        found[case] = _work(
                            read_checks(earlier.checks + work.checks), earlier.skip_if_costly and skip_if_costly
                        )
                if case is None:
                    raise UsageError(f"holds no case: {part.grid.why_empty()}")
        for case in [case for case, work in found.items() if not (work.checks and self.select.matches(case))]:
            del found[case]
        return found


_work = cache(Work)  # a million cases have only a few between them


@dataclass
class _Loading:
    """What one config and its includes have used so far, so that a limit stops them before the work is done."""

    open_files: list[Path] = field(default_factory=list)
    files: int = 0
    values: int = 0


def shipped_folder() -> Path:
    """Inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def shipped_names() -> list[str]:
    return sorted(path.stem for path in shipped_folder().glob("*.toml"))


def load_suite(source: str | os.PathLike[str] | Mapping[str, Any]) -> Suite:
    """The suite of a config file, a shipped config's name, or a mapping with a config's keys."""
    if isinstance(source, Mapping):
        return _read_suite("config", source, Path(), _Loading())
    return _load_file(_locate(os.fspath(source), Path()), _Loading())


def _locate(name: str, folder: Path) -> Path:
    path = folder / os.path.expanduser(name)
    if os.path.isfile(path):
        return path
    stem = name.removeprefix("configs/").removesuffix(".toml")
    if stem in shipped_names():
        return shipped_folder() / f"{stem}.toml"
    raise UsageError(f"no config file or shipped config named {name!r}; {suggest(stem, shipped_names())}")


def _load_file(path: Path, loading: _Loading) -> Suite:
    if path.resolve() in loading.open_files:
        raise UsageError(f"{path} includes itself")
    loading.files += 1
    if loading.files > MAX_FILES:
        raise UsageError(f"includes more than the limit of {MAX_FILES} files")
    loading.open_files.append(path.resolve())
    suite = _read_suite(str(path), read_table(path), path.parent, loading)
    loading.open_files.pop()
    return suite


def _key(name: object) -> str:
    word = str(name).strip().lower().replace("-", "_")
    return _SPELLINGS.get(word, word)


def _texts(table: Mapping[str, Any], key: str) -> list[str]:
    values = as_list(table.get(key, []))
    if not all(isinstance(value, str) and "\0" not in value for value in values):
        raise UsageError(f"{key}: expected text or a list of texts")
    return [value.strip() for value in values if value.strip()]


def _selector(table: Mapping[str, Any], key: str) -> Selector:
    texts = _texts(table, key)
    with within(key):
        return Selector.all_of(texts)


def _checks(table: Mapping[str, Any]) -> tuple[str, ...]:
    names = [name for text in _texts(table, "checks") for name in text.replace(",", " ").split()]
    with within("checks"):
        return read_checks(names)


def _setting(table: Mapping[str, Any], key: str, read: Callable[[object], T], default: T) -> T:
    with within(key):
        return read(table[key]) if key in table else default


def _read_suite(origin: str, raw: Mapping[str, Any], folder: Path, loading: _Loading) -> Suite:
    table = {_key(key): value for key, value in raw.items()}
    with within(origin):
        require_once(map(_key, raw))
        for key in table:
            if key not in _TOP_KEYS and (find_axis(key) or key in _GRID_KEYS):
                raise UsageError(f"{key} belongs in a [[grid]] table")
            if key not in _TOP_KEYS:
                raise UsageError(f"unknown key {key!r}; {suggest(key, _TOP_KEYS)}")
        if not isinstance(table.get("args", {}), Mapping):
            raise UsageError("args: expected a table of names and values")
        parts = list(_read_parts(origin, table, folder, loading))
        if not parts:
            raise UsageError('holds no case: add a [[grid]] table, or include = "quick"')
        if (bound := sum(part.grid.bound for part in parts)) > MAX_CASES:
            raise UsageError(f"its grids have {bound:,} combinations; the limit is {MAX_CASES:,}")
        return Suite(
            name=Path(origin).stem,
            parts=parts,
            description=" ".join(_texts(table, "description")),
            backends=tuple(_anchored(name, folder) for name in _texts(table, "backends")),
            rule=",".join(_texts(table, "rule")) or "default",
            known=tuple(folder / os.path.expanduser(name) for name in _texts(table, "known")),
            select=_selector(table, "select"),
            assume=_selector(table, "assume").text,
            args=dict(table.get("args", {})),
            top_up=_setting(table, "top_up", read_flag, False),
        )


def _read_parts(origin: str, table: Mapping[str, Any], folder: Path, loading: _Loading) -> Iterator[Part]:
    checks = _checks(table)
    share = _setting(table, "compile_share", number_reader(0), 1.0)
    for name in _texts(table, "include"):
        for part in _load_file(_locate(name, folder), loading).parts:
            kept = tuple(check for check in part.checks if check in checks or not checks)
            yield Part(part.origin, part.grid, kept, min(share, part.compile_share))
    if ids := _texts(table, "cases"):
        listed = [{axis: x for axis, x in vars(case).items() if axis in AXES} for case in map(Case.parse, ids)]
        yield Part(f"{origin}: cases", Grid([listed]), checks or DEFAULT_CHECKS, share)
    for number, raw in enumerate(as_list(table.get("grid", [])), 1):
        with within(f"grid {number}"):
            if not isinstance(raw, Mapping):
                raise UsageError("expected a table of axes")
            require_once(map(_key, raw))
            settings = {_key(key): value for key, value in raw.items() if _key(key) in _GRID_KEYS}
            axes = {key: value for key, value in raw.items() if _key(key) not in _GRID_KEYS}
            own_checks = _checks(settings)
            own_share = _setting(settings, "compile_share", number_reader(0), share)
            grid = _read_grid(settings, axes, folder)
            loading.values += sum(map(len, grid.factors))
            if loading.values > MAX_VALUES:
                raise UsageError(f"the grids list more than the limit of {MAX_VALUES:,} values")
        yield Part(f"{origin}: grid {number}", grid, own_checks or checks or DEFAULT_CHECKS, own_share)


def _read_grid(settings: Mapping[str, Any], axes: Mapping[str, Any], folder: Path) -> Grid:
    strategy = str(settings.get("strategy", "product")).strip().lower().replace("_", "-")
    if strategy not in STRATEGIES:
        raise UsageError(f"unknown strategy {strategy!r}; {suggest(strategy, STRATEGIES)}")
    if "count" in settings and strategy != "random":
        raise UsageError('count needs strategy = "random"')
    count = _setting(settings, "count", integer_reader(1), Grid.count)

    factors = [_read_factor(str(key), value, folder) for key, value in axes.items()]
    require_once(axis for levels in factors for axis in levels[0])
    # The order of keys in the file must not change the cases.
    factors.sort(key=lambda levels: min(map(_AXIS_ORDER.index, levels[0])))
    return Grid(factors, strategy, count, _selector(settings, "where"))


def _read_factor(key: str, raw: Any, folder: Path) -> list[Level]:
    """The levels of `dim = [64, 128]`, of `dim = {min = 1, max = 64}`, or of `"q_len,kv_len" = [[1, 8], [4, 4]]`."""
    if _key(key) in _TOP_KEYS:
        raise UsageError(f"{key} belongs at the top of the file, above the first grid")
    if _key(key) in BOTH_LENGTHS:
        return [{"q_len": level["q_len"], "kv_len": level["q_len"]} for level in _read_factor("q_len", raw, folder)]
    names = [axis_named(name, _GRID_KEYS) for name in key.split(",")]
    require_once(names)
    entries = _read_range(key, raw) if isinstance(raw, Mapping) else as_list(raw)
    if not entries:
        raise UsageError(f"{key}: the list is empty")
    flat = not any(isinstance(entry, list | tuple) for entry in entries)
    bare_window = names == ["window"] and len(entries) == 2 and all(re.fullmatch(_NUMBER, str(e)) for e in entries)
    if flat and (len(names) > 1 or bare_window):
        entries = [entries]

    levels: dict[tuple[Any, ...], None] = {}
    for entry in entries:
        values = [entry] if len(names) == 1 else entry
        if not isinstance(values, list | tuple) or len(values) != len(names):
            raise UsageError(f"{key}: each entry needs {len(names)} values, got {entry!r}")
        levels[tuple(_read_level(axis, value, folder) for axis, value in zip(names, values, strict=True))] = None
    return [dict(zip(names, values, strict=True)) for values in levels]


def _read_level(axis: str, raw: Any, folder: Path) -> Any:
    value = read_value(axis, raw)
    if not names_file(axis, value):
        return value
    path = _anchored(value, folder, always=axis == "values")
    if not re.fullmatch(PATH, path):
        raise UsageError(f"{axis}: the path {path!r} goes into case ids, so it cannot hold any of , = | ; < > !")
    return path


def _read_range(key: str, raw: Mapping[str, Any]) -> list[int]:
    if not {"min", "max"} <= set(raw) <= {"min", "max", "step"}:
        raise UsageError(f"{key}: a range has the keys min, max and, if wanted, step")
    with within(key):
        low, high, step = (integer_reader(0)(raw.get(name, 1)) for name in ("min", "max", "step"))
    if step == 0 or high < low:
        raise UsageError(f"{key}: a range needs min <= max and a step of 1 or more")
    if (high - low) // step >= MAX_RANGE:
        raise UsageError(f"{key}: a range may hold at most {MAX_RANGE:,} values")
    return list(range(low, high + 1, step))


def _anchored(reference: str, folder: Path, *, always: bool = False) -> str:
    """A path in a config is relative to that config. `always`: the reference is a path even without `.py:`."""
    if not always and ".py:" not in reference:
        return reference
    return os.path.normpath(folder / os.path.expanduser(reference))
