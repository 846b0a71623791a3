"""Reading known-fault files."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from attncheck.cases import Case, Selector
from attncheck.cases.checks import read_checks
from attncheck.cases.readers import read_flag
from attncheck.errors import UsageError, suggest, within
from attncheck.files import as_list, read_table
from attncheck.results.ids import case_of
from attncheck.results.model import FAULTS, TENSORS
from attncheck.results.symptom import SIZES, STATES, Symptom

FORMAT = 1
_SYMPTOM_KEYS = Symptom.__struct_fields__
_KEYS = ("backend", "case", "cases", "check", "device", "versions", "status", "reason", "flaky", *_SYMPTOM_KEYS)
_SPELLINGS = {"backends": "backend", "checks": "check", "devices": "device", "version": "versions", "faults": "fault"}
_ID_KEYS = 4  # an id names at least dtype, q_len, kv_len and dim


@dataclass(frozen=True)
class KnownFault:
    """One `[[fault]]` entry. An empty field narrows nothing."""

    reason: str
    backends: tuple[str, ...] = ()  # names or globs
    selectors: tuple[Selector, ...] = ()
    ids: frozenset[str] = frozenset()  # cases that the entry names exactly
    checks: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()  # "cpu", "cuda", "rocm" or part of the hardware's name, in lower case
    versions: Mapping[str, SpecifierSet] = field(default_factory=dict)
    statuses: tuple[str, ...] = ()
    flaky: bool = False
    origin: str = ""  # file and position, for warnings
    shipped: bool = False
    symptom: Symptom | None = None


def shipped_known_path() -> Path:
    return Path(__file__).with_name("known_faults.toml")


def load_known(paths: Iterable[str | os.PathLike[str]]) -> list[KnownFault]:
    """The entries of these TOML or YAML files, in order."""
    files = {Path(path).resolve(): Path(path) for path in paths}
    return [fault for path in files.values() for fault in _load_file(path)]


def _load_file(path: Path) -> list[KnownFault]:
    table = read_table(path)
    shipped = path.resolve() == shipped_known_path().resolve()
    with within(path):
        found = str(table.get("format", FORMAT)).strip()
        if found != str(FORMAT):
            raise UsageError(
                f"format: this version reads format {FORMAT}, not {found!r}; a newer file needs an upgrade"
            )
        entries = as_list(_with_keys(table, ("format", "fault")).get("fault") or [])
    faults = []
    for number, entry in enumerate(entries, 1):
        with within(origin := f"{path}: fault {number}"):
            faults.append(_read_entry(_with_keys(entry, _KEYS), origin, shipped))
    return faults


def _with_keys(raw: Any, valid: Sequence[str]) -> dict[str, Any]:
    if not isinstance(raw, Mapping):
        raise UsageError(f"expected a table with the keys {', '.join(valid)}")
    table = {}
    for name, value in raw.items():
        key = _SPELLINGS.get(name.strip().lower(), name.strip().lower())
        if key in _KEYS and key not in valid:
            raise UsageError(f"{key} belongs in a [[fault]] table")
        if key not in valid:
            raise UsageError(f"unknown key {name!r}; {suggest(key, valid)}")
        if key in table:
            raise UsageError(f"{key} is given twice")
        table[key] = value
    return table


def _read_entry(table: dict[str, Any], origin: str, shipped: bool) -> KnownFault:
    def read(key: str, reader: Any) -> Any:
        with within(key):
            return reader(table[key]) if key in table else ()

    if "reason" not in table:
        raise UsageError("reason is missing: say why this fault is accepted")
    selectors = read("case", lambda raw: tuple(map(Selector, _texts(raw))))
    listed = read("cases", lambda raw: [Case.parse(text).id for text in _texts(raw)])
    readers: dict[str, Any] = dict.fromkeys(STATES, partial(_read_names, "tensor", TENSORS)) | dict.fromkeys(
        SIZES, _read_limits
    )
    shown = {key: read(key, readers.get(key, _texts)) for key in _SYMPTOM_KEYS if key in table}
    statuses = read("status", partial(_read_names, "status", FAULTS))
    if shown and not statuses:
        statuses = ("fail", "error") if "message" in shown else ("fail",)
    return KnownFault(
        reason=" ".join(" ".join(read("reason", _texts)).split()),
        backends=read("backend", _texts),
        selectors=selectors,
        ids=frozenset([*listed, *filter(None, map(_named_id, selectors))]),
        checks=read("check", lambda raw: read_checks(_texts(raw))),
        devices=read("device", lambda raw: tuple(text.lower() for text in _texts(raw))),
        versions=dict(read("versions", _read_versions)),
        statuses=statuses,
        flaky=bool(read("flaky", read_flag)),
        origin=origin,
        shipped=shipped,
        symptom=msgspec.convert(shown, Symptom) if shown else None,
    )


def _texts(raw: Any) -> tuple[str, ...]:
    """An empty list or text is refused: it would widen the entry to everything."""
    values = as_list(raw)
    if not values or not all(isinstance(value, str) and value.strip(" \t\n,;") for value in values):
        raise UsageError("expected text or a list of texts, none of them empty")
    return tuple(value.strip() for value in values)


def _named_id(selector: Selector) -> str | None:
    case = case_of(selector.text)
    return case.id if case and selector.text.count(",") + 1 >= max(_ID_KEYS, case.id.count(",") + 1) else None


def _read_names(noun: str, valid: Sequence[str], raw: Any) -> tuple[str, ...]:
    names = tuple(text.lower() for text in _texts(raw))
    for name in names:
        if name not in valid:
            raise UsageError(f"unknown {noun} {name!r}; {suggest(name, valid)}")
    return names


def _read_limits(raw: Any) -> dict[str, float]:
    try:  # not strict, since YAML's numbers arrive as text
        limits = msgspec.convert(raw, dict[str, Annotated[float, msgspec.Meta(gt=0)]], strict=False)
    except msgspec.ValidationError:
        raise UsageError("expected a positive number for each tensor, as in { out = 0.02 }") from None
    return dict(zip(_read_names("tensor", TENSORS, list(limits)), limits.values(), strict=True))


def _read_versions(raw: Any) -> dict[str, SpecifierSet]:
    if not isinstance(raw, Mapping):
        raise UsageError('expected a table such as { torch = ">=2.11,<2.13" }')
    versions: dict[str, SpecifierSet] = {}
    for package, text in raw.items():
        if not isinstance(text, str):  # as a number, 2.10 has already become 2.1
            raise UsageError(f'{package}: write the version in quotes, as in "2.11" or ">=2.11,<2.13"')
        text = text.strip()
        bare = f"=={text}.*" if re.fullmatch(r"\d+(\.\d+)*", text) else f"=={text}"
        try:
            versions[canonicalize_name(package)] = SpecifierSet(bare if text[:1].isdigit() else text)
        except InvalidSpecifier:
            raise UsageError(f'{package}: {text!r} is not a version range such as ">=2.11,<2.13"') from None
    return versions
