"""Writes an object that holds tensors to a file, and maps it back.

`torch.load` takes several times as long for a file of a dozen small tensors, and a worker loads hundreds of them.
"""

import io
import os
import pickle
import struct
from typing import IO, Any

import cloudpickle
import torch
from torch import Tensor

_ALIGNMENT = 256  # bytes, as a GPU's allocator gives
_END = struct.Struct("Q")  # a file holds the tensors' bytes, the pickle, and where the pickle starts


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, pickled: IO[bytes], data: IO[bytes]) -> None:
        super().__init__(pickled)
        self._data = data
        self._starts: dict[int, int] = {}  # by the address of a storage, so that views stay views

    def persistent_id(self, x: object) -> tuple[object, ...] | None:
        if not isinstance(x, Tensor):
            return None
        storage = x.untyped_storage()
        if storage.data_ptr() not in self._starts:
            self._data.write(bytes(-self._data.tell() % _ALIGNMENT))
            self._starts[storage.data_ptr()] = self._data.tell()
            self._data.write(torch.empty(0, dtype=torch.uint8, device=x.device).set_(storage).cpu().numpy().data)
        offset = self._starts[storage.data_ptr()] // x.element_size() + x.storage_offset()
        return x.is_cpu, x.dtype, offset, tuple(x.shape), x.stride()


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: IO[bytes], mapped: Tensor, device: torch.device) -> None:
        super().__init__(pickled)
        self._mapped, self._on_device = mapped, mapped.to(device)

    def persistent_load(self, place: Any) -> Tensor:
        is_cpu, dtype, offset, shape, strides = place
        data = self._mapped if is_cpu else self._on_device
        return data.new_empty(0, dtype=dtype).set_(data.untyped_storage(), offset, shape, strides)


def save(value: object, path: str) -> None:
    """Writes the file. It has its name only once it is whole."""
    pickled, partial = io.BytesIO(), f"{path}.partial"
    with open(partial, "wb") as file:
        _Pickler(pickled, file).dump(value)
        file.write(pickled.getvalue() + _END.pack(file.tell()))
    os.replace(partial, path)


def load(path: str, device: torch.device) -> Any:
    """Returns the object. Writing to its tensors changes neither the file nor what another process sees."""
    mapped = torch.from_file(path, shared=False, size=os.path.getsize(path), dtype=torch.uint8)
    (start,) = _END.unpack(mapped[-_END.size :].numpy().tobytes())
    return _Unpickler(io.BytesIO(mapped[start : -_END.size].numpy().tobytes()), mapped, device).load()
