"""Reads pickled tensors and numpy values without running code from the file.

A pickle names functions to call. Only the names in this file are answered, and numpy's are answered by stand-ins that
build arrays of plain numbers from bytes: numpy's own would accept arrays of objects.
"""

import io
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import numpy as np
import torch

from attncheck.errors import UsageError

Array = np.ndarray[Any, Any]


class _Dtype:
    """Stands in for `numpy.dtype`, for numbers and text only."""

    def __init__(self, code: str, *flags: object) -> None:
        if not re.fullmatch(r"[biufcSU]\d+", code):
            raise UsageError(f"holds a numpy array of pickled objects or records ({code!r:.20}), which is not loaded")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


def _array(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any, axes: Any = None) -> Array:
    flat = np.frombuffer(data, dtype.dtype)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


class PickledArray:
    """Stands in for a `numpy.ndarray`, which a pickle creates empty and then fills."""

    array: Array

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, shape, dtype, is_fortran, data = state
        self.array = _array(data, dtype, shape, "F" if is_fortran else "C")


_STAND_INS: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": PickledArray,
    "torch.torch_version.TorchVersion": str,
    **dict.fromkeys(("builtins.bytes", "__builtin__.bytes"), lambda: b""),  # the data of an empty array
}
for _core in ("numpy.core", "numpy._core"):  # numpy 1 and numpy 2
    _STAND_INS[f"{_core}.multiarray._reconstruct"] = lambda *placeholders: PickledArray()
    _STAND_INS[f"{_core}.multiarray.scalar"] = lambda dtype, data: _array(data, dtype, (), "C").item()
    _STAND_INS[f"{_core}.numeric._frombuffer"] = lambda *parts: _array(*parts)


def load_torch(stream: IO[bytes]) -> Any:
    """Returns the content of a file that `torch.save` wrote."""
    with torch.serialization.safe_globals([(stand_in, name) for name, stand_in in _STAND_INS.items()]):
        return torch.load(stream, map_location="cpu", weights_only=True)


# What `pickle.dump` writes for tensors and bytes. `torch.load` has its own list of these.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch.storage._load_from_bytes": lambda data: load_torch(io.BytesIO(data)),
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_parameter": lambda tensor, *flags: tensor,
    "torch.Size": tuple,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda text, encoding: str.encode(text, "latin1"),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        found = (_STAND_INS | _FUNCTIONS).get(f"{module}.{name}")
        if found is None:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")  # as torch words it
        # A pickle can set attributes on what it is given, so it gets a wrapper of its own. `str` takes none.
        return found if found is str else partial(found)


def load_pickle(stream: IO[bytes]) -> Any:
    """Returns the content of a file that `pickle.dump` wrote."""
    return _Unpickler(stream).load()
