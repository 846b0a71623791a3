"""Reading users' tensor files without running code from them."""

import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from attncheck.errors import UsageError

SUFFIXES = (".safetensors", ".pt", ".pth", ".npz", ".npy")
MAX_BYTES = 16 * 2**30  # of one file, unpacked
# Dtypes that numpy knows only through ml_dtypes, as JAX's arrays have them.
_BORROWED = {"bfloat16": torch.bfloat16, "float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}


def load_tensors(path: Path) -> dict[str, Tensor]:
    """The file's tensors by name, on the CPU."""
    return {name: x for name, x in load_entries(path).items() if isinstance(x, Tensor)}


def load_entries(path: Path) -> dict[str, Any]:
    """The file's tensors and plain values, such as safetensors' metadata. A bare tensor is named after the file."""
    suffix = path.suffix.lower()
    try:
        _check_file(path, suffix)
        content = _read(path, suffix)
        if not isinstance(content, Tensor | Mapping):
            raise UsageError(f"holds a {type(content).__name__}; save a tensor or a dict of tensors")
        entries = {path.stem: content} if isinstance(content, Tensor) else _flattened(content)
        _check_tensors({name: x for name, x in entries.items() if isinstance(x, Tensor)})
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except Exception as error:  # each format's reader has its own exceptions
        raise UsageError(f"{path}: {_cause(error, suffix)}") from None
    return {name: x.detach() if isinstance(x, Tensor) else x for name, x in entries.items()}


def from_array(array: np.ndarray[Any, Any]) -> Tensor:
    """A copy of the array, whatever its byte order and strides."""
    if array.dtype.name in _BORROWED:
        return from_array(array.view(f"i{array.itemsize}")).view(_BORROWED[array.dtype.name])
    if array.dtype.kind not in "biuf":
        raise UsageError(f"an array of dtype {array.dtype} is not numbers; numpy cannot store bf16, safetensors can")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def _flattened(content: Mapping[Any, Any]) -> dict[str, Any]:
    """The entries of an inner dict, such as "kwargs", join the others; under "kwargs.name" if the name is taken."""
    entries = {str(key): x for key, x in content.items() if not isinstance(x, Mapping)}
    for key, inner in content.items():
        if isinstance(inner, Mapping):
            entries |= {f"{key}.{name}" if name in entries else str(name): x for name, x in inner.items()}
    return entries


def _check_file(path: Path, suffix: str) -> None:
    size = path.stat().st_size
    if suffix not in SUFFIXES or not path.is_file():
        raise UsageError(f"expected a file ending in {', '.join(SUFFIXES)}")
    if not size:
        raise UsageError("the file is empty")
    if suffix not in (".safetensors", ".npy") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    _check_size(size)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UsageError(f"holds {size / 2**30:,.1f} GiB; the limit is {MAX_BYTES >> 30} GiB")


def _check_tensors(tensors: dict[str, Tensor]) -> None:
    for name, x in tensors.items():
        if x.layout != torch.strided or x.is_nested or x.is_meta or x.is_quantized:
            raise UsageError(f"{name!r} is a sparse, nested, quantized or meta tensor; save a plain one")
    _check_size(sum(x.numel() * x.element_size() for x in tensors.values()))  # a broadcast view is small on disk


def _cause(error: Exception, suffix: str) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        return error.strerror
    text = str(error)
    if "Object arrays" in text or (isinstance(error, pickle.UnpicklingError) and "GLOBAL" in text):
        return "holds pickled objects, which could run code and are not loaded; save plain tensors"
    # The readers' advice on pickles is to switch their protection off.
    detail = "" if "pickle" in repr(error).lower() else f" ({text.partition('. ')[0][:200]})"
    return f"is truncated, damaged or not a {suffix} file{detail}"


def _read(path: Path, suffix: str) -> object:
    if suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}) | {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if suffix in (".pt", ".pth"):
        with warnings.catch_warnings(action="ignore"):  # about pickle protocols, before the error that matters
            return torch.load(path, map_location="cpu", weights_only=True)
    if suffix == ".npy":
        return from_array(np.load(path, allow_pickle=False))
    with np.load(path, allow_pickle=False) as archive:
        arrays = {name: archive[name] for name in archive.files}
    return {name: x.tolist() if x.dtype.kind == "U" else from_array(x) for name, x in arrays.items()}
