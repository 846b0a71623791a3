"""Reading users' tensor files without running code from them."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from attncheck.errors import UsageError

SUFFIXES = (".safetensors", ".pt", ".pth", ".npz", ".npy")
MAX_BYTES = 16 * 2**30  # of one file, unpacked


def load_tensors(path: Path) -> dict[str, Tensor]:
    """The file's tensors by name, on the CPU. A file that holds one bare tensor names it after the file."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UsageError(f"{path}: expected a file ending in {', '.join(SUFFIXES)}")
    try:
        if (size := _unpacked_size(path)) > MAX_BYTES:
            raise UsageError(f"{path}: holds {size / 2**30:.0f} GiB; the limit is {MAX_BYTES >> 30} GiB")
        content = _read(path, suffix)
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror or error}") from None
    except Exception as error:  # each format's reader has its own exceptions
        cause = "it holds pickled objects, which are not loaded" if "pickle" in repr(error).lower() else error
        raise UsageError(f"{path}: not a readable {suffix} file of plain tensors: {cause}") from None
    if isinstance(content, Tensor):
        return {path.stem: content.detach()}
    if not isinstance(content, Mapping):
        raise UsageError(f"{path}: holds a {type(content).__name__}; save a tensor or a dict of tensors")
    return {str(name): x.detach() for name, x in content.items() if isinstance(x, Tensor)}


def _unpacked_size(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def _read(path: Path, suffix: str) -> object:
    if suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    if suffix in (".pt", ".pth"):
        return torch.load(path, map_location="cpu", weights_only=True)

    import numpy as np

    if suffix == ".npy":
        return torch.from_numpy(np.load(path, allow_pickle=False))
    with np.load(path, allow_pickle=False) as arrays:
        return {name: torch.from_numpy(arrays[name]) for name in arrays.files if arrays[name].dtype.kind != "U"}
