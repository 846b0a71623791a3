"""Reading the TOML and YAML files that people type."""

import codecs
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from attncheck.errors import UsageError

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 8  # a config needs 5
MAX_NODES = 1_000_000  # after YAML's aliases are expanded
_YAML_WORDS = {"true": True, "yes": True, "false": False, "no": False, "null": None, "~": None}


def read_table(path: Path) -> dict[str, Any]:
    """The top-level table of a TOML or YAML file. Errors name the file."""
    try:
        text = _read_text(path)
        table = _parse_yaml(text) if path.suffix.lower() in (".yaml", ".yml", ".json") else _parse_toml(text)
        if not isinstance(table, dict):
            raise UsageError("expected keys and values at the top level")
        _check_size(table)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except RecursionError:
        raise UsageError(f"{path}: nested deeper than the limit of {MAX_DEPTH} levels") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None
    return table


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise UsageError(f"larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse_toml(text: str) -> Any:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        # As a repr, the line shows what an editor hides, such as a no-break space.
        line = f": {text.split(chr(10))[int(place[1]) - 1][:120]!r}" if place else ""
        raise UsageError(f"not valid TOML: {error}{line}") from None


def _parse_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.BaseLoader):
        """Leaves every scalar as text, for its reader to interpret: YAML's own guesses turn `64:0` into 3840."""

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
        return yaml.load(text, Loader) or {}
    except yaml.YAMLError as error:
        raise UsageError(" ".join(str(error).replace('in "<unicode string>",', "at").split())) from None


def _typed(node: Any, depth: int = 0) -> Any:
    """A YAML node's value with the types that TOML would give it. Quoted text stays text."""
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
            raise UsageError(f"holds more than the limit of {MAX_NODES:,} values")
        level = [child for children in parents for child in children]
    if level:
        raise UsageError(f"nested deeper than the limit of {MAX_DEPTH} levels")


def as_list(value: Any) -> list[Any]:
    """A scalar where a list is expected is a list of one."""
    return list(value) if isinstance(value, list | tuple | range) else [value]
