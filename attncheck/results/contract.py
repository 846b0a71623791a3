"""Reads and writes contracts: what was learned of a backend, and the limits that its author accepts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from attncheck.cases import Selector
from attncheck.cases.readers import integer_reader
from attncheck.disk import require_writable, write_atomically
from attncheck.errors import UsageError, within
from attncheck.files import as_list, read_table
from attncheck.results.departures import Departure
from attncheck.tables import instance_reader, read_fields, read_texts
from attncheck.text import one_line

FORMAT = 1
_BIND = "bind "  # starts the conventions that give a parameter its role
_MAX_REMARK = 200  # characters
_HEADER = """\
# What attncheck learned of these backends. With --contract it holds them to this, and probes nothing.
# A contract never lists a bug.
"""


@dataclass(frozen=True)
class Terms:
    """One backend's part of a contract."""

    name: str
    precision: str = ""
    limits: Mapping[str, str] = field(default_factory=dict)  # selector to remark
    args: Mapping[str, Any] = field(default_factory=dict)
    conventions: Mapping[str, str] = field(default_factory=dict)  # the bindings among them
    offered: Sequence[str] = ()  # extras of precision that would make a failure conform; written as a comment
    departures: Sequence[Departure] = ()  # conventions that would; written as comments too


def _read_table(raw: object) -> dict[str, Any]:
    return dict(instance_reader(Mapping, "a table of keys and values")(raw))


def _read_text(raw: object) -> str:
    texts = read_texts(raw)
    if len(texts) > 1:
        raise UsageError("expected one text, got a list")
    return "".join(texts)


def _read_words(raw: object) -> dict[str, str]:
    words = {}
    for key, value in _read_table(raw).items():
        if isinstance(value, dict | list):
            raise UsageError(
                f"{key}: expected a word in quotes, got a {'table' if isinstance(value, dict) else 'list'}"
            )
        words[key.strip()] = ("yes" if value else "no") if isinstance(value, bool) else str(value).strip()
    return words


def _read_limits(raw: object) -> dict[str, str]:
    limits = _read_words(raw) if isinstance(raw, Mapping) else dict.fromkeys(read_texts(raw), "")
    for text in limits:
        if not Selector(text).alternatives:
            raise UsageError("an empty selector would leave out every case; delete the line instead")
    return limits


_BACKEND_KEYS = {
    "name": _read_text,
    "precision": _read_text,
    "extras": read_texts,
    "limits": _read_limits,
    "args": _read_table,
    "bindings": _read_words,
    "conventions": _read_words,
}
_TOP_KEYS = {"format": integer_reader(1), "backend": as_list}
_SPELLINGS = {"backends": "backend", "limit": "limits", "extra": "extras"}


def load_contract(path: Path) -> list[Terms]:
    raw = read_table(path)
    with within(path):
        if (version := read_fields({"format": raw.get("format", FORMAT)}, _TOP_KEYS)["format"]) > FORMAT:
            raise UsageError(f"has format {version}, newer than this version's {FORMAT}; upgrade attncheck")
        table = read_fields(
            raw, _TOP_KEYS, _SPELLINGS, belongs_in=lambda key: "a [[backend]] table" * (key in _BACKEND_KEYS)
        )
        if "format" not in table or not table.get("backend"):
            raise UsageError(f"is no contract: it needs format = {FORMAT} and a [[backend]] table")
        found = []
        for number, entry in enumerate(table["backend"], 1):
            with within(f"backend {number}"):
                found.append(_read_terms(entry))
                if [terms.name for terms in found].count(found[-1].name) > 1:
                    raise UsageError(f"{found[-1].name} is listed twice")
    return found


def _read_terms(raw: object) -> Terms:
    fields = read_fields(raw, _BACKEND_KEYS, _SPELLINGS)
    if not fields.get("name"):
        raise UsageError('needs a name, as in name = "kernel.py:attention"')
    precision = "+".join(filter(None, [fields.get("precision", ""), *fields.get("extras", ())]))
    bindings = {_BIND + name: role for name, role in fields.get("bindings", {}).items()}
    conventions = fields.get("conventions", {}) | bindings
    return Terms(fields["name"], precision, fields.get("limits", {}), fields.get("args", {}), conventions)


def require_replaceable(path: Path) -> None:
    """Raises `UsageError` before a run if `write_contract` could not write this file, or would destroy another."""
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        raise UsageError(f"{path}: a contract is written as TOML; name it .toml")
    require_writable(path.parent)
    _earlier(path)


def _earlier(path: Path) -> list[Terms]:
    try:
        return load_contract(path) if path.exists() and (path.is_dir() or path.stat().st_size) else []
    except UsageError as error:
        raise UsageError(f"--write-contract will not replace this file: {error}") from None


def write_contract(path: Path, backends: Sequence[Terms]) -> None:
    """Writes the terms of these backends. The file keeps those of any other."""
    by_name = {terms.name: terms for terms in (*_earlier(path), *backends)}
    blocks = [f"{_HEADER}format = {FORMAT}\n", *(block for terms in by_name.values() for block in _blocks(terms))]
    write_atomically(path, "\n".join(blocks).encode(errors="backslashreplace"), verify=load_contract)


def _blocks(terms: Terms) -> Iterator[str]:
    head = "[[backend]]\n" + tomli_w.dumps(
        {"name": terms.name} | ({"precision": terms.precision} if terms.precision else {})
    )
    if terms.offered:
        head += "# Some failures match a rounding that this precision does not allow. If that is meant, uncomment:\n"
        head += "# " + tomli_w.dumps({"extras": "+".join(terms.offered)})
    yield head
    bindings = {key.removeprefix(_BIND): role for key, role in terms.conventions.items() if key.startswith(_BIND)}
    conventions = {key: word for key, word in terms.conventions.items() if not key.startswith(_BIND)}
    limits = {text: one_line(remark, _MAX_REMARK) for text, remark in terms.limits.items()}
    tables = [
        (
            "limits",
            "Inputs that it accepts and gets wrong. They count as unsupported; delete a line to test it.",
            limits,
        ),
        ("args", "Further arguments, as given with --arg.", terms.args),
        ("bindings", "What each parameter is given.", bindings),
        ("conventions", "How it is called, and how its results are read.", conventions),
    ]
    for name, comment, table in tables:
        if table:
            yield f"# {comment}\n[backend.{name}]\n{tomli_w.dumps(table)}"
    for each in terms.departures:  # the conventions are the last table
        yield f"# A bug matches this convention. If {each.words}, uncomment:\n# {tomli_w.dumps({each.key: each.value})}"


def extras_named(diagnosis: str) -> list[str]:
    """Returns the words of the precision that the diagnosis of a `precision` cause proposes."""
    found = re.search(r'precision="([\w+]+)"', diagnosis)
    return found[1].split("+") if found else []
