"""A worker notes in shared memory, which is quicker than its pipe, whether it is in the backend's code."""

import mmap
import struct
from typing import NamedTuple


class Phase(NamedTuple):
    """The worker has entered the backend's code, or left it."""

    inside: bool
    compiling: bool = False  # the first call of its kind
    extra_seconds: float = 0.0  # beyond the timeout
    known: bool = False  # a crash here is a known fault
    probe: int = 0  # identifies the call, while a bare function is probed


class Notice(NamedTuple):
    serial: int  # changes whenever the worker makes progress
    phase: Phase
    entry: Phase | None  # with which it last entered the backend's code, since its last message


_RECORD = struct.Struct("Q???d?Q")  # the serial, whether it is inside now, and the entry
SIZE = _RECORD.size
_OUTSIDE = Phase(inside=False)


class PhaseCell:
    """Holds a worker's phase in a file of `SIZE` bytes that both processes map, so it outlasts the worker."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, SIZE)
        self._serial, self._entry = 0, _OUTSIDE

    def post(self, phase: Phase) -> None:
        self._serial += 1
        self._entry = phase if phase.inside else self._entry
        self._memory[:] = _RECORD.pack(self._serial, phase.inside, *self._entry)

    def clear(self) -> None:
        self._entry = _OUTSIDE
        self.post(_OUTSIDE)

    def read(self) -> Notice:
        serial, inside, *fields = _RECORD.unpack(self._memory[:])
        entry = Phase(*fields)
        return Notice(serial, entry if inside else _OUTSIDE, entry if entry.inside else None)
