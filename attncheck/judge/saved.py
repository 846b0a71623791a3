"""Finds the calls in users' files, whatever their keys and nesting."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from attncheck.errors import UsageError, suggest
from attncheck.inputs.tensor_files import PICKLE_SUFFIXES, SUFFIXES, Key, load_entries
from attncheck.judge.arguments import Arguments, name_of, read_arguments, recognise
from attncheck.judge.storing import FORMAT, HEADER, Header, decode

_ANOTHER_OUTPUT = re.compile(r"(?:out|o|output|attn_output)(?:\d+|_\w+)|\w+_(?:out|o|output)|ref|expected|actual", re.I)
_NEVER_OPTIONS = ("format", "layer", "name")  # safetensors' own metadata, and labels
_SEPARATOR = re.compile(r"[./_]")
_GRADIENT = re.compile(r"(.*[./]|.*?_|)(q|k|v|o|out|query|key|value|output|bias|sinks)\.grad", re.I)
_POSITIONS = ("q", "k", "v", "out")  # of tensors that have no names
_SHOWN_KEYS = 20


@dataclass
class Saved:
    """A call from one or more files."""

    arguments: Arguments = field(default_factory=dict)  # all but the outputs
    outputs: dict[str, Tensor] = field(default_factory=dict)  # by the name that the user knows
    header: Header = field(default_factory=lambda: Header(FORMAT))
    unread: dict[str, Any] = field(default_factory=dict)  # under keys that mean nothing to attncheck
    part: str = ""  # where it lies in a file that holds several calls


@contextmanager
def located(source: object) -> Iterator[None]:
    """Prefixes a `UsageError` with the file that it is about, unless it names that file already."""
    try:
        yield
    except UsageError as error:
        raise UsageError(str(error) if not source or f"{source}:" in str(error) else f"{source}: {error}") from None


def listed(keys: list[str]) -> str:
    shown = [*keys[:_SHOWN_KEYS], "..."] if len(keys) > _SHOWN_KEYS else keys
    return ", ".join(shown) or "nothing"


def tensor_files_in(folder: Path) -> list[Path]:
    """Returns a folder's tensor files, with layer2 before layer10.

    Pickles hold all sorts of things, so beside other tensor files only those that are named like an argument count.
    """
    files = [path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES and not path.name.startswith(".")]
    if not files:
        raise UsageError(f"{folder}: holds no file ending in {', '.join(SUFFIXES)}")
    pickles = {path for path in files if path.suffix.lower() in PICKLE_SUFFIXES}
    if len(pickles) < len(files):
        files = [path for path in files if path not in pickles or name_of(path.stem.removesuffix(".grad"))]
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), path.name))


def load_call(path: Path, *more: Path) -> Saved:
    """Returns the one call that these files hold together."""
    entries = _named({key: x for file in (path, *more) for key, x in load_entries(file).items()})
    with located(path.parent if more else path):
        return _call(entries, path)


def load_calls(path: Path) -> list[Saved]:
    """Returns a call for each part of the file that has its own q, k, v and output. They share all other entries."""
    entries = _without_prefixes(_named(load_entries(path)))
    roots = _roots(entries)
    parts = {root: {key: x for key, x in entries.items() if key[: len(root)] == root} for root in roots}
    with located(path):
        if len(parts) < 2 or not all(any(map(_is_output, part.items())) for part in parts.values()):
            return [_call(entries, path)]
    inside = {key for part in parts.values() for key in part}
    shared = {key: x for key, x in entries.items() if key not in inside and not _is_output((key, x))}
    calls = []
    for root, part in parts.items():
        own = {name_of(key[-1]) for key in part}
        with located(f"{path}:{'.'.join(root)}"):
            calls.append(_call({key: x for key, x in shared.items() if name_of(key[-1]) not in own} | part, path))
        calls[-1].part = ".".join(root)
    return calls


def load_one(text: str, name: str) -> Tensor:
    """Returns the tensor that `FILE` or `FILE:KEY` names. With no key, that is the only one or the one so named."""
    file, _, wanted = (text, "", "") if Path(text).exists() or ":" not in text else text.rpartition(":")
    tensors = {key: x for key, x in load_entries(Path(file)).items() if isinstance(x, Tensor)}
    if wanted:
        chosen = [key for key in tensors if ".".join(key) == wanted] or [key for key in tensors if key[-1] == wanted]
    else:
        chosen = [key for key in tensors if len(tensors) == 1 or name_of(key[-1]) == name]
    held = [".".join(key) for key in chosen or tensors]
    if wanted and not chosen:
        raise UsageError(f"{file}: has no tensor {wanted!r}; {suggest(wanted, held[:1000])}")
    if len(chosen) != 1:
        raise UsageError(
            f"{file}: cannot tell which tensor is {wanted or name}; it holds {listed(held)}. Name one as FILE:KEY"
        )
    return tensors[chosen[0]]


def _named(entries: dict[Key, Any]) -> dict[Key, Any]:
    """Renames keys such as "q.grad" to "dq", and names the tensors of a (q, k, v, out) tuple if nothing is called q."""
    names: dict[Key, str] = {}
    for key in entries:
        if match := _GRADIENT.fullmatch(key[-1]):
            names[key] = f"{match[1]}d{name_of(match[2])}"
    if not _queries(_without_prefixes(entries)):
        for *outer, last in entries:
            if last in ("0", "arr_0"):  # numpy.savez numbers its arguments so
                keys = [(*outer, f"{last[:-1]}{index}") for index in range(len(_POSITIONS))]
                found = [key for key in keys if isinstance(entries.get(key), Tensor)]
                if found == keys or (not outer and found == keys[:3]):
                    names |= zip(found, _POSITIONS, strict=False)
    renamed = {key: (*key[:-1], name) for key, name in names.items() if (*key[:-1], name) not in entries}
    return {renamed.get(key, key): x for key, x in entries.items()}


def _without_prefixes(entries: dict[Key, Any]) -> dict[Key, Any]:
    """Splits flat keys such as "layers.0.attn.q" into a prefix and a name, where a q, a k and a v share the prefix."""
    if _queries(entries):
        return entries
    found: dict[str, set[str | None]] = {}
    for *_, last in entries:
        for separator in _SEPARATOR.finditer(last):
            if name := name_of(last[separator.end() :]):
                found.setdefault(last[: separator.end()], set()).add(name)
                break
    prefixes = sorted((prefix for prefix, names in found.items() if names >= set("qkv")), key=len, reverse=True)

    def split(key: Key) -> Key:
        prefix = next((prefix for prefix in prefixes if key[-1].startswith(prefix)), None)
        return key if prefix is None else (*key[:-1], prefix[:-1], key[-1][len(prefix) :])

    return {split(key): x for key, x in entries.items()}


def _queries(entries: Mapping[Key, Any]) -> list[Key]:
    return [key for key, x in entries.items() if name_of(key[-1]) == "q" and isinstance(x, Tensor)]


def _roots(entries: Mapping[Key, Any]) -> list[Key]:
    """Returns, for each of the outermost q's, the key of the largest part of the file that holds no other q."""
    depth = min(map(len, _queries(entries)), default=0)
    queries = [key for key in _queries(entries) if len(key) == depth]
    for length in range(1, depth):
        if len(roots := list(dict.fromkeys(key[:length] for key in queries))) == len(queries):
            return roots
    return []


def _is_output(entry: tuple[Key, Any]) -> bool:
    (*_, last), x = entry
    if name_of(last) is None:
        return isinstance(x, Tensor) and bool(_ANOTHER_OUTPUT.fullmatch(last))
    return name_of(last) == "out" and isinstance(x, Tensor | list)


def _call(entries: dict[Key, Any], path: Path) -> Saved:
    """Reads entries as one call. A nested key counts as a top-level one, unless the same key is further out."""
    depth = min(map(len, _queries(entries)), default=0)
    aside = {key[:-1] for key in _queries(entries) if len(key) > depth}  # as "grads" is, with a q of its own
    saved = Saved(unread={".".join(key): x for key, x in entries.items() if key[:-1] in aside})
    entries = {key: x for key, x in entries.items() if x is not None and key[:-1] not in aside}
    if (HEADER,) in entries:
        saved.header = decode(entries.pop((HEADER,)), Header, path)
        entries |= {(name,): x for name, x in saved.header.options.items()}
    outputs = sorted(filter(_is_output, entries.items()), key=lambda out: (name_of(out[0][-1]) != "out", out[0]))
    for key, x in outputs:
        alone = sum(key[-1] == other[-1] for other, _ in outputs) == 1
        saved.outputs[key[-1] if alone else ".".join(key)] = read_arguments({"out": entries.pop(key, x)})["out"]

    keys: dict[str, Key] = {}
    for key in sorted(entries, key=len):
        first = keys.setdefault(key[-1], key)
        if first != key and len(first) == len(key) and name_of(key[-1]) and not _same(entries[first], entries[key]):
            raise UsageError(
                f"both {'.'.join(first)!r} and {'.'.join(key)!r} stand for {name_of(key[-1])}; rename one, or give"
                " each tensor as in --q FILE:KEY"
            )
    saved.arguments, rest = recognise({last: entries[key] for last, key in keys.items()})
    read = {key for last, key in keys.items() if last not in rest}
    unread = [key for key in entries if key not in read and key[-1] not in _NEVER_OPTIONS]
    saved.unread |= {".".join(key): entries[key] for key in unread}
    return saved


def _same(a: object, b: object) -> bool:
    return a is b or (isinstance(a, str | int | float) and type(a) is type(b) and a == b)
