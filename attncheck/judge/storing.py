"""Writes and describes the files in which attncheck stores calls.

Format 1 is a safetensors file whose tensors have the names of `assert_attention_close`'s arguments, in (batch,
sequence, head, dim). Its metadata entry "attncheck" is JSON: the `Header` below. A capture is a folder of such files,
numbered in the order of the calls, with a `Manifest` in capture.json.
"""

from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from attncheck.attention.formats import DTYPE_NAMES
from attncheck.attention.formats.floats import FloatFormat
from attncheck.diagnose.hypothesis import given_mask
from attncheck.disk import write_atomically
from attncheck.errors import UsageError
from attncheck.inputs import Outputs, Problem
from attncheck.judge.arguments import DESCALES, Arguments

FORMAT = 1
MANIFEST = "capture.json"
HEADER = "attncheck"


class Versioned(msgspec.Struct):
    format: int


class Header(Versioned, omit_defaults=True):
    layer: str = ""
    function: str = ""
    options: dict[str, Any] = {}
    strides: dict[str, list[int]] = {}  # in elements, as the tensors had them when they were passed
    notes: list[str] = []
    unread: dict[str, str] = {}  # unknown arguments that may have changed the result, with their values in words
    alternatives: list[dict[str, Any]] = []  # other options that the function may have meant by the same arguments
    no_gradients: str = ""  # why the call has no gradients, if it might have had some
    after_routing: bool = False  # a mixture of experts ran earlier in the same forward pass
    backward_after: int = 0  # how many calls the capture held when the gradients came


class Manifest(Versioned):
    complete: bool = False  # False until the capture has ended
    calls: int = 0
    skipped: dict[str, int] = {}  # the number of calls that were left out, by reason
    notes: list[str] = []


_Kind = TypeVar("_Kind", bound=Versioned)


def decode(text: str | bytes, kind: type[_Kind], path: Path, newest: int = FORMAT) -> _Kind:
    try:
        if (found := msgspec.json.decode(text, type=Versioned).format) > newest:
            raise UsageError(f"{path}: has format {found}, and this attncheck reads up to {newest}; upgrade attncheck")
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, TypeError, RecursionError) as error:
        raise UsageError(f"{path}: its description is damaged: {error}") from None


def read_header(path: Path) -> Header:
    """Returns a stored call's header, without reading its tensors."""
    try:
        with safe_open(path, "pt") as file:
            return decode((file.metadata() or {})[HEADER], Header, path)
    except (SafetensorError, OSError, KeyError):
        raise UsageError(f"{path}: is damaged, or is not a call that attncheck saved") from None


def snapshot(x: Tensor) -> Tensor:
    """Returns a contiguous copy on the CPU."""
    return x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def write(path: Path, arguments: Arguments, header: Header) -> None:
    """Writes the whole file or nothing. The tensors must come from `snapshot`."""
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    header.options = {name: x for name, x in arguments.items() if name not in tensors and x is not None}
    write_atomically(path, save(tensors, {HEADER: msgspec.json.encode(header).decode()}))


def save_call(
    path: Path | str, problem: Problem, got: Outputs | None, *, precision: str = "", rule: str = "default"
) -> None:
    """Writes a problem and a backend's outputs for it as a file that `attncheck judge` opens with no further flags."""
    if Path(path).suffix != ".safetensors":
        raise UsageError(f"{path}: a call is saved as safetensors, so its name must end in .safetensors")
    if (mask := given_mask(problem)) is not problem.mask:
        problem = problem.replace(mask=mask, predicate=None)
    if functions := [option.words for option in problem.options if option.kind == "function"]:
        raise UsageError(f"{path}: {functions[0]} is code, which a file of tensors cannot hold")
    if problem.rotary is not None:
        raise UsageError(f"{path}: a saved call cannot hold RoPE inside the kernel")
    arguments = {name: getattr(problem, name) for name in ("q", "k", "v", "do", "keep", "scale", "dropout")}
    arguments |= {option.keyword or option.name: option.value for option in problem.options}
    arguments |= (got.tensors() if got else {}) | {"precision": precision or None, "rule": rule}
    arguments["quantize"] = DTYPE_NAMES[problem.quantize] if problem.quantize else None
    for name in ("q_lens", "kv_lens"):
        arguments[name] = torch.tensor(lens) if (lens := getattr(problem, name)) else None
    if problem.ignore_rows is not None:
        arguments["ignore_rows"] = problem.ignore_rows.expand(problem.q.shape[:3])
    if problem.fp8:
        for name, key, descale in zip("qkv", DESCALES, problem.descales or (None,) * 3, strict=True):
            arguments |= {name: FloatFormat(problem.dtype).encode(arguments[name], descale), key: descale}
    copies = {name: snapshot(x) if isinstance(x, Tensor) else x for name, x in arguments.items()}
    write(Path(path), copies, Header(FORMAT))
