"""Reads a config into a suite, and validates it."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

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
from attncheck.cases.table import CaseTable
from attncheck.errors import UsageError, suggest, within
from attncheck.files import as_list, read_table
from attncheck.tables import Reader, instance_reader, key_of, read_fields, read_texts

_NUMBER = r"\s*[+-]?[\d_.]+\s*"
MAX_RANGE = 100_000  # values in one {min, max} range
MAX_VALUES = 500_000  # of all axes of all grids, with ranges written out
MAX_FILES = 100  # a config and all that it includes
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
    contract: Path | None = None

    @cached_property
    def cases(self) -> CaseTable[Work]:
        """Maps each distinct case to the checks that apply to it."""
        found: dict[str, Work] = {}
        for part in self.parts:
            with within(part.origin):
                for id, work in self._selected(part):
                    if (earlier := found.setdefault(id, work)) is not work:
                        checks = read_checks(earlier.checks + work.checks)
                        found[id] = _work(checks, earlier.skip_if_costly and work.skip_if_costly)
        for id in [id for id, work in found.items() if not work.checks]:
            del found[id]
        return CaseTable(found)

    def _selected(self, part: Part) -> Iterator[tuple[str, Work]]:
        case = None
        for case in part.grid.cases():
            if self.select.matches(case):
                skip_if_costly = part.compile_share < 1 and stable_hash("share", case.id) / 2**64 >= part.compile_share
                yield case.id, _work(checks_for(case, part.checks), skip_if_costly)
        if case is None:
            raise UsageError(f"holds no case: {part.grid.why_empty()}")


_work = cache(Work)  # cases share the few distinct values, which saves memory in a large suite


@dataclass
class _Loading:
    """Counts the files and values that a config and its includes have used so far, to enforce the limits early."""

    open_files: list[Path] = field(default_factory=list)
    files: int = 0
    values: int = 0


def shipped_folder() -> Path:
    """Returns the folder of the shipped configs: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def shipped_names() -> list[str]:
    return sorted(path.stem for path in shipped_folder().glob("*.toml"))


def load_suite(source: str | os.PathLike[str] | Mapping[str, Any]) -> Suite:
    """Loads the suite of a config file, a shipped config's name, or a mapping with a config's keys."""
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


def _read_selector(raw: object) -> Selector:
    return Selector.all_of(read_texts(raw))


def _read_checks(raw: object) -> tuple[str, ...]:
    return read_checks(name for text in read_texts(raw) for name in text.replace(",", " ").split())


_TOP_KEYS: dict[str, Reader] = {
    "description": read_texts,
    "backends": read_texts,
    "checks": _read_checks,
    "rule": read_texts,
    "known": read_texts,
    "contract": instance_reader(str | os.PathLike, "the path of a file"),
    "select": _read_selector,
    "assume": _read_selector,
    "args": instance_reader(Mapping, "a table of names and values"),
    "top_up": read_flag,
    "compile_share": number_reader(0),
    "include": read_texts,
    "cases": read_texts,
    "grid": as_list,
}
_GRID_KEYS: dict[str, Reader] = {  # beside the axes
    "strategy": lambda raw: str(raw).strip().lower().replace("_", "-"),
    "count": integer_reader(1),
    "where": _read_selector,
    "checks": _read_checks,
    "compile_share": number_reader(0),
}


def _key(name: object) -> str:
    return key_of(name, _SPELLINGS)


def _table_of(key: str) -> str:
    return "a [[grid]] table" if find_axis(key) or key in _GRID_KEYS else ""


def _read_suite(origin: str, raw: Mapping[str, Any], folder: Path, loading: _Loading) -> Suite:
    with within(origin):
        table = read_fields(raw, _TOP_KEYS, _SPELLINGS, belongs_in=_table_of)
        parts = list(_read_parts(origin, table, folder, loading))
        if not parts:
            raise UsageError('holds no case: add a [[grid]] table, or include = "quick"')
        if (bound := sum(part.grid.bound for part in parts)) > MAX_CASES:
            raise UsageError(f"its grids have {bound:,} combinations; the limit is {MAX_CASES:,}")
        return Suite(
            name=Path(origin).stem,
            parts=parts,
            description=" ".join(table.get("description", ())),
            backends=tuple(_anchored(name, folder) for name in table.get("backends", ())),
            rule=",".join(table.get("rule", ())) or "default",
            known=tuple(folder / os.path.expanduser(name) for name in table.get("known", ())),
            select=table.get("select", Selector()),
            assume=table.get("assume", Selector()).text,
            args=dict(table.get("args", {})),
            top_up=table.get("top_up", False),
            contract=folder / os.path.expanduser(table["contract"]) if table.get("contract") else None,
        )


def _read_parts(origin: str, table: Mapping[str, Any], folder: Path, loading: _Loading) -> Iterator[Part]:
    checks, share = table.get("checks", ()), table.get("compile_share", 1.0)
    for name in table.get("include", ()):
        for part in _load_file(_locate(name, folder), loading).parts:
            kept = tuple(check for check in part.checks if check in checks or not checks)
            yield Part(part.origin, part.grid, kept, min(share, part.compile_share))
    if ids := table.get("cases", ()):
        listed = [{axis: x for axis, x in vars(case).items() if axis in AXES} for case in map(Case.parse, ids)]
        yield Part(f"{origin}: cases", Grid([listed]), checks or DEFAULT_CHECKS, share)
    for number, raw in enumerate(table.get("grid", ()), 1):
        with within(f"grid {number}"):
            if not isinstance(raw, Mapping):
                raise UsageError("expected a table of axes")
            axes = {key: value for key, value in raw.items() if _key(key) not in _GRID_KEYS}
            settings = read_fields({key: raw[key] for key in raw if key not in axes}, _GRID_KEYS, _SPELLINGS)
            grid = _read_grid(settings, axes, folder)
            loading.values += sum(map(len, grid.factors))
            if loading.values > MAX_VALUES:
                raise UsageError(f"the grids list more than the limit of {MAX_VALUES:,} values")
        own_checks = settings.get("checks") or checks or DEFAULT_CHECKS
        yield Part(f"{origin}: grid {number}", grid, own_checks, settings.get("compile_share", share))


def _read_grid(settings: Mapping[str, Any], axes: Mapping[str, Any], folder: Path) -> Grid:
    strategy = settings.get("strategy", "product")
    if strategy not in STRATEGIES:
        raise UsageError(f"unknown strategy {strategy!r}; {suggest(strategy, STRATEGIES)}")
    if "count" in settings and strategy != "random":
        raise UsageError('count needs strategy = "random"')

    factors = [_read_factor(str(key), value, folder) for key, value in axes.items()]
    require_once(axis for levels in factors for axis in levels[0])
    # The order of keys in the file must not change the cases.
    factors.sort(key=lambda levels: min(map(_AXIS_ORDER.index, levels[0])))
    return Grid(factors, strategy, settings.get("count", Grid.count), settings.get("where", Selector()))


def _read_factor(key: str, raw: Any, folder: Path) -> list[Level]:
    """Reads the levels of `dim = [64, 128]`, `dim = {min = 1, max = 64}` or `"q_len,kv_len" = [[1, 8], [4, 4]]`."""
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
    """Resolves a path against its config's folder. Unless `always`, only a reference with `.py:` is a path."""
    if not always and ".py:" not in reference:
        return reference
    return os.path.normpath(folder / os.path.expanduser(reference))
