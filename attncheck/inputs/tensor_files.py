"""Reading users' tensor files without running code from them."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from attncheck.attention.formats import DTYPES
from attncheck.errors import UsageError, is_out_of_memory

SUFFIXES = (".safetensors", ".pt", ".pth", ".npz", ".npy")
MAX_BYTES = 16 * 2**30  # of one file, unpacked
# A pickle can refer to one list many times, so a file of a few bytes can hold endless entries.
_MAX_ENTRIES, _MAX_DEPTH = 2**20, 16
# Dtypes that numpy knows only through ml_dtypes, as JAX's arrays have them.
_BORROWED = {str(dtype).removeprefix("torch."): dtype for name, dtype in DTYPES.items() if not name.startswith("fp")}
_NOT_LOADED = "which could run code and are not loaded"

Key = tuple[str, ...]  # the way to an entry through nested dicts and lists


def load_tensors(path: Path) -> dict[str, Tensor]:
    """The file's tensors on the CPU, by their innermost key. Of several under one key, the outermost."""
    tensors: dict[str, Tensor] = {}
    for key, x in sorted(load_entries(path).items(), key=lambda entry: len(entry[0])):
        if isinstance(x, Tensor):
            tensors.setdefault(key[-1], x)
    return tensors


def load_entries(path: Path) -> dict[Key, Any]:
    """The file's tensors and plain values, such as safetensors' metadata. A bare tensor is named after the file."""
    kind = path.suffix.lower()
    try:
        kind = _checked_format(path)
        content = _read(path, kind)
        _check_nesting(content)
        if not isinstance(content, Tensor) and not _is_container(content):
            raise UsageError(f"holds a {type(content).__name__}; save a tensor or a dict of tensors")
        entries = dict(_flattened(content, (path.stem,) if isinstance(content, Tensor) else ()))
        _check_tensors({".".join(key): x for key, x in entries.items() if isinstance(x, Tensor)})
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except Exception as error:  # each format's reader has its own exceptions
        raise UsageError(f"{path}: {_cause(error, kind)}") from None
    return {key: x.detach() if isinstance(x, Tensor) else x for key, x in entries.items()}


def from_array(array: np.ndarray[Any, Any]) -> Tensor:
    """A copy of the array, whatever its byte order and strides."""
    if array.dtype.name in _BORROWED:
        return from_array(array.view(f"i{array.itemsize}")).view(_BORROWED[array.dtype.name])
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        hint = "; numpy cannot store bf16 or fp8, safetensors can" if array.dtype.kind == "V" else ""
        raise UsageError(f"has dtype {array.dtype}, not real numbers of up to 64 bits{hint}")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def _checked_format(path: Path) -> str:
    """The suffix that the content calls for; failing that, the file's own."""
    size = path.stat().st_size
    if not path.is_file():
        raise UsageError("is not a regular file")
    if not size:
        raise UsageError("the file is empty")
    with path.open("rb") as file:
        start = file.read(32)
    kind = path.suffix.lower().replace(".pth", ".pt")
    if start.startswith(b"\x93NUMPY"):
        kind = ".npy"
    elif start[8:9] == b"{" and start[5:8] == bytes(3):  # the length of a JSON header, and its start
        kind = ".safetensors"
    elif start.startswith(b"PK") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            kind = ".pt" if any(name.endswith("data.pkl") for name in archive.namelist()) else ".npz"
    elif start.startswith(b"\x80") and b"\x8a\x0a" not in start:  # torch's older format pickles a long number first
        raise UsageError(f"holds pickled objects, {_NOT_LOADED}; save tensors with torch.save")
    elif start.startswith(b"\x80"):
        kind = ".pt"
    elif start.startswith(b"version https://git-lfs"):
        raise UsageError("is a Git LFS pointer; fetch its content with `git lfs pull`")
    if kind not in SUFFIXES:
        raise UsageError(f"expected a file in one of the formats {', '.join(SUFFIXES)}")
    _check_size(size)
    return kind


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UsageError(f"holds {size / 2**30:,.1f} GiB; the limit is {MAX_BYTES >> 30} GiB")


def _read(path: Path, kind: str) -> object:
    if kind == ".safetensors":
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}) | {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if kind == ".pt":
        # The warnings are about pickle protocols, and come before the error that matters.
        with path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
            return torch.load(stream, map_location="cpu", weights_only=True)
    if kind == ".npy":
        return from_array(np.load(path, allow_pickle=False))
    with np.load(path, allow_pickle=False) as archive:
        return {name: _member(archive, name) for name in archive.files}


def _member(archive: Mapping[str, Any], name: str) -> object:
    try:
        array = archive[name]
        return array.astype(str).tolist() if array.dtype.kind in "SU" else from_array(array)
    except ValueError as error:
        raise UsageError(f"{name!r} {error if isinstance(error, UsageError) else _cause(error, '.npy')}") from None


def _cause(error: Exception, kind: str) -> str:
    text = str(error)
    if is_out_of_memory(error):
        return "there is not enough memory to load it"
    if isinstance(error, OSError) and error.strerror and error.filename:
        return error.strerror
    if "Object arrays" in text:
        return f"holds pickled objects, {_NOT_LOADED}; numpy pickles None, dicts and ragged lists"
    if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL ([\w.]{1,100})", text)):
        advice = "convert numpy's values with torch.as_tensor" if "numpy" in named[1] else "save plain tensors"
        return f"holds pickled objects ({named[1]}), {_NOT_LOADED}; {advice}"
    if "Unsupported operand 149" in text:  # the opcode that opens a pickle of protocol 4 or later
        return "has a pickle protocol that torch cannot load safely; save it without pickle_protocol"
    if "TorchScript" in text:
        return "is a TorchScript program; save plain tensors"
    # The readers' advice on pickles is to switch their protection off.
    detail = "" if "pickle" in repr(error).lower() else f" ({text.partition('. ')[0][:200]})"
    return f"is truncated, damaged or not a {kind} file{detail}"


def _check_nesting(content: object) -> None:
    level, entries = [content], 0
    for _ in range(_MAX_DEPTH + 1):
        inner = [x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list | tuple)]
        if (entries := entries + sum(map(len, inner))) > _MAX_ENTRIES:
            raise UsageError(f"its dicts and lists hold over {_MAX_ENTRIES:,} entries; save numbers as tensors")
        if not (level := [x for each in inner for x in each]):
            return
    raise UsageError(f"its dicts and lists are nested over {_MAX_DEPTH} deep")


def _is_container(x: object) -> bool:
    """A list of numbers is one value, such as a window or offsets."""
    if isinstance(x, list | tuple):
        return any(_is_container(item) or (isinstance(item, Tensor) and item.ndim > 0) for item in x)
    return isinstance(x, dict)


def _flattened(content: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    if not _is_container(content):
        yield key, content
        return
    for name, x in content.items() if isinstance(content, dict) else enumerate(content):
        yield from _flattened(x, (*key, str(name) if isinstance(name, str | int) else type(name).__name__))


def _check_tensors(tensors: dict[str, Tensor]) -> None:
    for name, x in tensors.items():
        if x.layout != torch.strided or x.is_nested or x.is_meta or x.is_quantized:
            raise UsageError(f"{name!r} is a sparse, nested, quantized or meta tensor; save a plain one")
    _check_size(sum(x.numel() * x.element_size() for x in tensors.values()))  # a broadcast view is small on disk
