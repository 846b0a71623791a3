"""Calls on disk: the files that attncheck writes, and the ones that users bring.

Format 1 is a safetensors file whose tensors have the names of `assert_attention_close`'s arguments, in (batch,
sequence, head, dim). Its metadata entry "attncheck" is JSON: the `Header` below. A capture is a folder of such files,
numbered in the order of the calls, with a `Manifest` in capture.json.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch
from safetensors.torch import save
from torch import Tensor

from attncheck.errors import UsageError
from attncheck.inputs import DTYPES, Outputs, Problem
from attncheck.inputs.quantize import to_codes
from attncheck.inputs.tensor_files import load_entries, load_tensors
from attncheck.judge.arguments import DESCALES, Arguments, name_of, read_arguments, recognise

FORMAT = 1
MANIFEST = "capture.json"
_HEADER = "attncheck"
_ANOTHER_OUTPUT = re.compile(r"(?:out|o|output|attn_output)(?:\d+|_\w+)|\w+_(?:out|o|output)|ref|expected|actual", re.I)
_NEVER_OPTIONS = ("format", "layer", "name")  # safetensors' own metadata, and labels


class _Versioned(msgspec.Struct):
    format: int


class Header(_Versioned, omit_defaults=True):
    layer: str = ""
    function: str = ""
    options: dict[str, Any] = {}
    strides: dict[str, list[int]] = {}  # in elements, as the tensors had them when they were passed
    notes: list[str] = []


class Manifest(_Versioned):
    complete: bool = False  # False until the capture has ended
    calls: int = 0
    skipped: dict[str, int] = {}  # why, to how many calls


Versioned = TypeVar("Versioned", bound=_Versioned)


def decode(text: str | bytes, kind: type[Versioned], path: Path) -> Versioned:
    try:
        if (found := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
            raise UsageError(f"{path}: has format {found}, and this attncheck reads up to {FORMAT}; upgrade attncheck")
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, TypeError, RecursionError) as error:
        raise UsageError(f"{path}: its description is damaged: {error}") from None


def snapshot(x: Tensor) -> Tensor:
    """A contiguous copy on the CPU."""
    return x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def write(path: Path, arguments: Arguments, header: Header) -> None:
    """Writes the whole file or nothing. The tensors are snapshots."""
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    header.options = {name: x for name, x in arguments.items() if name not in tensors and x is not None}
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(save(tensors, {_HEADER: msgspec.json.encode(header).decode()}))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def save_call(
    path: Path | str, problem: Problem, got: Outputs | None, *, precision: str = "", rule: str = "default"
) -> None:
    """Writes a problem and a backend's outputs for it as a file that `attncheck judge` opens with no further flags."""
    if Path(path).suffix != ".safetensors":
        raise UsageError(f"{path}: a call is saved as safetensors, so its name must end in .safetensors")
    same = ("q", "k", "v", "do", "mask", "bias", "sinks", "keep", "causal", "window", "chunk", "scale", "softcap")
    arguments = {name: getattr(problem, name) for name in (*same, "dropout")} | (got.tensors() if got else {})
    arguments |= {"alibi_slopes": problem.alibi, "precision": precision or None, "rule": rule}
    arguments["quantize"] = next((name for name, dtype in DTYPES.items() if dtype == problem.quantize), None)
    for name in ("q_lens", "kv_lens"):
        arguments[name] = torch.tensor(lens) if (lens := getattr(problem, name)) else None
    if problem.ignore_rows is not None:
        arguments["ignore_rows"] = problem.ignore_rows.expand(problem.q.shape[:3])
    if problem.fp8:
        for name, key, descale in zip("qkv", DESCALES, problem.descales or (None,) * 3, strict=True):
            arguments |= {name: to_codes(arguments[name], descale, problem.dtype), key: descale}
    copies = {name: snapshot(x) if isinstance(x, Tensor) else x for name, x in arguments.items()}
    write(Path(path), copies, Header(FORMAT))


@dataclass
class Saved:
    """A call from one or more files."""

    arguments: Arguments = field(default_factory=dict)  # all but the outputs
    outputs: dict[str, Tensor] = field(default_factory=dict)  # by the name that the user knows
    header: Header = field(default_factory=lambda: Header(FORMAT))
    unread: dict[str, Any] = field(default_factory=dict)  # under keys that mean nothing to attncheck


def load_call(path: Path, *more: Path) -> Saved:
    entries, saved = load_entries(path), Saved()
    for other in more:
        entries |= load_entries(other)
    if _HEADER in entries:
        saved.header = decode(entries.pop(_HEADER), Header, path)
        entries |= saved.header.options
    try:
        for key in sorted(entries, key=lambda key: (name_of(key) != "out", key)):
            named_so = name_of(key) == "out" or (name_of(key) is None and _ANOTHER_OUTPUT.fullmatch(key))
            if named_so and isinstance(entries[key], Tensor):
                saved.outputs[key] = read_arguments({"out": entries.pop(key)})["out"]
        saved.arguments, rest = recognise(entries)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    saved.unread = {key: x for key, x in rest.items() if key not in _NEVER_OPTIONS}
    return saved


def load_one(text: str, name: str) -> Tensor:
    """The tensor that `FILE` or `FILE:KEY` gives for an argument: the file's only one, or the one of that name."""
    file, _, key = (text, "", "") if Path(text).exists() or ":" not in text else text.rpartition(":")
    tensors = load_tensors(Path(file))
    chosen = [each for each in tensors if (each == key if key else len(tensors) == 1 or name_of(each) == name)]
    if len(chosen) != 1:
        held = ", ".join(list(tensors)[:20]) or "no tensors"
        raise UsageError(f"{file}: cannot tell which tensor is {key or name}; it holds {held}. Name one as FILE:KEY")
    return tensors[chosen[0]]
