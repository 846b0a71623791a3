"""Reads the TOML and YAML files that people type."""

import codecs
import json
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from attncheck.errors import UsageError

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 8  # a config needs 5
MAX_NODES = 1_000_000  # after YAML's aliases are expanded
_YAML_WORDS = {"true": True, "yes": True, "false": False, "no": False, "null": None, "~": None}
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
_TOO_MANY = f"holds more than the limit of {MAX_NODES:,} values"
# TOML's four kinds of string, each closed or not, and its comments.
_TOML_TEXT = re.compile(
    r'"""(?:\\.|"(?!"")|[^\\"])*+"{0,5}|"(?:\\.|[^\\"\n])*+"?'
    r"|'''(?:'(?!'')|[^'])*+'{0,5}|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)
_DEEP_KEY = re.compile(rf"\.(?:[^.=,\n]*+\.){{{MAX_DEPTH}}}")
_JSON_SURROGATES = re.compile(r"\\\\|(\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})")


def read_table(path: Path) -> dict[str, Any]:
    """Returns the top-level table of a TOML or YAML file. Errors name the file."""
    try:
        text = read_text(path).replace("\r\n", "\n").replace("\r", "\n")
        if path.suffix.lower() == ".json":  # JSON is read as YAML, which does not join escaped surrogate pairs
            text = _JSON_SURROGATES.sub(lambda found: json.loads(f'"{found[1]}"') if found[1] else found[0], text)
        table = _parse_yaml(text) if path.suffix.lower() in (".yaml", ".yml", ".json") else _parse_toml(text)
        if not isinstance(table, dict):
            raise UsageError("expected keys and values at the top level")
        _check_size(table)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except RecursionError:
        raise UsageError(f"{path}: {_TOO_DEEP}") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None
    return table


def read_text(path: Path) -> str:
    """Reads a file as UTF-8, or as UTF-16 if it has that byte-order mark. Line ends stay as they are."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise UsageError(f"larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def _parse_toml(text: str) -> Any:
    if _DEEP_KEY.search(_TOML_TEXT.sub("", text)):  # tomllib takes quadratic time over a dotted key
        raise UsageError(_TOO_DEEP)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"not valid TOML: {error}{_last_line_named(str(error), text)}") from None


def _parse_yaml(text: str) -> Any:
    import yaml

    class Loader(getattr(yaml, "CBaseLoader", yaml.BaseLoader)):  # type: ignore[misc]
        """Leaves every scalar as text, for its reader to interpret: YAML's own typing turns `64:0` into 3840."""

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            pairs = self.construct_pairs(node, deep=True)
            table: dict[str, Any] = {}
            for key, value in pairs:
                if not isinstance(key, str) or key in table:
                    raise UsageError(f"line {node.start_mark.line + 1}: key {key!r} is repeated or is not text")
                table[key] = value
            for key, value in node.value:
                if key.value == "args" and isinstance(value, yaml.MappingNode):  # these go to a user's function
                    table["args"] = table["args"] | {k.value: _typed(v) for k, v in value.value if k.value != "<<"}
            merged = table.pop("<<", [])
            for base in merged if isinstance(merged, list) else [merged]:
                if not isinstance(base, dict):
                    raise UsageError(f"line {node.start_mark.line + 1}: << takes a table")
                table = base | table
            return table

    try:
        _check_yaml_size(yaml.parse(text, Loader))
        return yaml.load(text, Loader) or {}
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise UsageError(f"not valid YAML: {problem}{_last_line_named(problem, text)}") from None


def _check_yaml_size(events: Iterable[Any]) -> None:
    """Checks a YAML file against the limits before anything is built. An alias counts at its expanded size."""
    import yaml

    nodes = characters = 0
    anchors: dict[str | None, tuple[int, int]] = {}
    unclosed: list[tuple[str | None, int, int]] = []
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, nodes, characters))
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, nodes_before, characters_before = unclosed.pop()
            anchors[anchor] = nodes - nodes_before, characters - characters_before
        elif isinstance(event, yaml.NodeEvent):
            if isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = 1, len(event.value)
            more_nodes, more_characters = anchors.get(event.anchor, (0, 0))
            nodes, characters = nodes + more_nodes, characters + more_characters
        if len(unclosed) > MAX_DEPTH:
            raise UsageError(_TOO_DEEP)
        if nodes > MAX_NODES:
            raise UsageError(_TOO_MANY)
        if characters > MAX_BYTES:
            raise UsageError(f"with its aliases expanded, larger than the limit of {MAX_BYTES >> 20} MiB")


def _last_line_named(problem: str, text: str) -> str:
    """Quotes the last line that a parser's error names, as a repr, which shows a tab or a no-break space."""
    numbers = re.findall(r"at line (\d+)", problem)
    lines = text.split("\n")[int(numbers[-1]) - 1 :] if numbers else []
    return f": {lines[0][:120]!r}" if lines and lines[0] else ""


def _typed(node: Any, depth: int = 0) -> Any:
    """Returns a YAML node's value with the types that TOML would give it. Quoted text stays text."""
    if node.id == "sequence" and depth < 2:
        return [_typed(item, depth + 1) for item in node.value]
    if node.id != "scalar":
        raise UsageError(f"line {node.start_mark.line + 1}: an argument is a number, a flag, a text or a list of those")
    if node.style:
        return node.value
    for number in (int, float):
        with suppress(ValueError):
            return number(node.value)
    return _YAML_WORDS.get(node.value.lower(), node.value)


def _check_size(table: dict[str, Any]) -> None:
    level: list[Any] = [table]
    for _ in range(MAX_DEPTH):
        parents = [node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list)]
        if sum(map(len, parents)) > MAX_NODES:
            raise UsageError(_TOO_MANY)
        level = [child for children in parents for child in children]
        if any(type(node) is int and node.bit_length() > 64 for node in level):
            raise UsageError("holds a whole number beyond 64 bits")
    if level:
        raise UsageError(_TOO_DEEP)


def as_list(value: Any) -> list[Any]:
    """Returns a list, tuple or range as a list, and any other value as a list of one."""
    return list(value) if isinstance(value, list | tuple | range) else [value]
