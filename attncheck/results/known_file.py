"""Reads known-fault files."""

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
from attncheck.tables import Reader, instance_reader, read_fields

FORMAT = 1
_SPELLINGS = {"backends": "backend", "checks": "check", "devices": "device", "version": "versions", "faults": "fault"}
_ID_KEYS = 4  # an id names at least dtype, q_len, kv_len and dim


@dataclass(frozen=True)
class KnownFault:
    """One `[[fault]]` entry. An empty field matches everything."""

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
    """Returns the entries of these TOML or YAML files, in order."""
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
        entries = read_fields(table, _TOP_KEYS, _SPELLINGS, belongs_in=_table_of).get("fault", ())
    faults = []
    for number, entry in enumerate(entries, 1):
        with within(origin := f"{path}: fault {number}"):
            faults.append(_read_entry(read_fields(entry, _FAULT_KEYS, _SPELLINGS), origin, shipped))
    return faults


def _table_of(key: str) -> str:
    return "a [[fault]] table" if key in _FAULT_KEYS else ""


def _read_entry(table: dict[str, Any], origin: str, shipped: bool) -> KnownFault:
    if "reason" not in table:
        raise UsageError("reason is missing: say why this fault is accepted")
    selectors, statuses = table.get("case", ()), table.get("status", ())
    symptom = {key: table[key] for key in Symptom.__struct_fields__ if key in table}
    if symptom and not statuses:
        statuses = ("fail", "error") if "message" in symptom else ("fail",)
    return KnownFault(
        reason=table["reason"],
        backends=table.get("backend", ()),
        selectors=selectors,
        ids=frozenset([*table.get("cases", ()), *filter(None, map(_named_id, selectors))]),
        checks=table.get("check", ()),
        devices=table.get("device", ()),
        versions=table.get("versions", {}),
        statuses=statuses,
        flaky=table.get("flaky", False),
        origin=origin,
        shipped=shipped,
        symptom=Symptom(**symptom) if symptom else None,
    )


def _texts(raw: Any) -> tuple[str, ...]:
    """Reads one or more texts. An empty list or text is refused, since it would widen the entry to everything."""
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
    table = instance_reader(Mapping, 'a table such as { torch = ">=2.11,<2.13" }')(raw)
    versions: dict[str, SpecifierSet] = {}
    for package, text in table.items():
        if not isinstance(text, str):  # as a number, 2.10 has already become 2.1
            raise UsageError(f'{package}: write the version in quotes, as in "2.11" or ">=2.11,<2.13"')
        text = text.strip()
        bare = f"=={text}.*" if re.fullmatch(r"\d+(\.\d+)*", text) else f"=={text}"
        try:
            versions[canonicalize_name(package)] = SpecifierSet(bare if text[:1].isdigit() else text)
        except InvalidSpecifier:
            raise UsageError(f'{package}: {text!r} is not a version range such as ">=2.11,<2.13"') from None
    return versions


_TOP_KEYS: dict[str, Reader] = {"format": str, "fault": lambda raw: as_list(raw or [])}
_FAULT_KEYS: dict[str, Reader] = {
    "backend": _texts,
    "case": lambda raw: tuple(map(Selector, _texts(raw))),
    "cases": lambda raw: [Case.parse(text).id for text in _texts(raw)],
    "check": lambda raw: read_checks(_texts(raw)),
    "device": lambda raw: tuple(text.lower() for text in _texts(raw)),
    "versions": _read_versions,
    "status": partial(_read_names, "status", FAULTS),
    "reason": lambda raw: " ".join(" ".join(_texts(raw)).split()),
    "flaky": read_flag,
    **dict.fromkeys(STATES, partial(_read_names, "tensor", TENSORS)),
    **dict.fromkeys(SIZES, _read_limits),
    "message": _texts,
    "cause": _texts,
}
