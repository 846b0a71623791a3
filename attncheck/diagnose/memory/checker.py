"""Checks every load and store of Triton's interpreter. A bad one is recorded and not carried out.

Each pointer remembers the kernel's argument that it was derived from, so an address that lands in a neighbouring tensor
is found too. Pointers of unknown origin, such as those loaded from a table, are not checked.
"""

import inspect
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import triton
from torch import Tensor
from triton.runtime import interpreter

from attncheck.diagnose.allocations import MARKER, takes_marker
from attncheck.inputs import Call

Kind = Literal["reads outside", "writes outside", "reads unwritten", "reads unused", "writes"]

_ORIGIN = "attncheck.origin"  # among the attributes of a pointer's handle
_DERIVING = ("addptr", "splat", "broadcast", "expand_dims", "reshape", "trans", "bitcast")  # one pointer from another
_TRITON = str(Path(triton.__file__).parent)
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_LARGE = 1000.0  # in an unused slot, which a kernel may multiply by 0; it need not expect NaN there


class TooSlow(BaseException):
    """The deadline has passed. It is no `Exception`, so that nothing takes it for the kernel's own."""


class Access(NamedTuple):
    """One kind of access to one argument, by one line."""

    file: str
    line: int
    kind: Kind
    argument: str


@dataclass
class _Origin:
    """A kernel's argument, and the memory that pointers derived from it may reach."""

    name: str
    tensor: Tensor
    inputs: list[Tensor]  # the call's tensors that it is a part of; if there are none, its whole allocation

    def holds(self, addresses: Any) -> Any:
        if self.inputs:
            return np.logical_or.reduce([_within(x, addresses) for x in self.inputs])
        storage = self.tensor.untyped_storage()
        return (addresses >= storage.data_ptr()) & (addresses < storage.data_ptr() + storage.nbytes())

    def is_marker(self, data: Any) -> Any:
        x = self.tensor
        if not takes_marker(x) or data.itemsize != x.element_size():
            return np.zeros(data.shape, bool)
        marker = torch.tensor(MARKER, dtype=x.dtype).view(_INTEGERS[data.itemsize]).numpy()
        return data.view(marker.dtype) == marker


def _within(x: Tensor, addresses: Any) -> Any:
    """Returns which addresses are elements of x, whose axes must not interleave."""
    rest = addresses.astype(np.int64) - x.data_ptr()
    inside = (rest >= 0) & (x.numel() > 0)
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True), reverse=True):
        if stride and size > 1:
            index, rest = np.divmod(rest, stride * x.element_size())
            inside &= index < size
    return inside & (rest < x.element_size())


def _calling_line() -> tuple[str, int]:
    frame = sys._getframe()
    while frame.f_back and (frame.f_code.co_filename == __file__ or frame.f_code.co_filename.startswith(_TRITON)):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


class Checker:
    """Watches one call. Bad loads give 0, except that the `poisoned` one gives a value that would show."""

    def __init__(self, call: Call, deadline: float, poisoned: Access | None = None) -> None:
        self.bad: dict[Access, str] = {}  # in the order in which they came, each with its first element
        self.stores: dict[int, dict[Access, None]] = {}  # by the address of the allocation
        self.allocations: dict[Access, int] = {}  # the address of the one that each bad access meant
        self.launches = 0
        self._inputs, self._deadline, self._poisoned = list(call.tensors().values()), deadline, poisoned
        self._names: dict[tuple[Any, ...], str] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        builder = interpreter.InterpreterBuilder
        hooks: list[tuple[Any, str, Callable[..., Any]]] = [
            (interpreter.GridExecutor, "__call__", self._launch),
            (interpreter, "_implicit_cvt", self._argument),
            *((builder, f"create_{name}", _derive) for name in _DERIVING),
            (builder, "create_masked_load", self._load),
            (builder, "create_masked_store", self._store),
            (builder, "create_atomic_rmw", self._update),
        ]
        for name in ("TensorDescHandle", "BlockPointerHandle"):  # the second is gone from later releases
            if hasattr(interpreter, name):
                hooks.append((getattr(interpreter, name), "materialize_pointers", _materialize))
        with ExitStack() as stack:
            for owner, name, hook in hooks:
                stack.enter_context(patch.object(owner, name, _wrapped(getattr(owner, name), hook)))
            yield

    def _launch(self, launch: Any, executor: Any, *args: Any, **kwargs: Any) -> Any:
        self.launches += 1
        given = dict(zip(inspect.signature(executor.fn).parameters, args, strict=False)) | kwargs
        tensors = {name: getattr(x, "base", x) for name, x in given.items()}  # a descriptor has its tensor as `base`
        self._names = {_identity(x): name for name, x in reversed(tensors.items()) if isinstance(x, Tensor)}
        return launch(executor, *args, **kwargs)

    def _argument(self, convert: Any, argument: Any) -> Any:
        converted = convert(argument)
        if isinstance(argument, Tensor):
            first = np.array(argument.data_ptr())
            inputs = [x for x in self._inputs if x is argument or _within(x, first)]
            name = self._names.get(_identity(argument), "an argument")
            converted.handle.set_attr(_ORIGIN, _Origin(name, argument, inputs))
        return converted

    def _record(self, kind: Kind, origin: _Origin, pointers: Any, lanes: Any) -> Access | None:
        if not lanes.any():
            return None
        access, x = Access(*_calling_line(), kind, origin.name), origin.tensor
        if access not in self.bad:
            offset = (int(pointers.data[lanes][0].astype(np.int64)) - x.data_ptr()) // x.element_size()
            program = interpreter.interpreter_builder.grid_idx
            self.allocations[access] = x.untyped_storage().data_ptr()
            self.bad[access] = (
                f"offset {offset:,} of shape {tuple(x.shape)}, strides {x.stride()}, in program {program}"
            )
        return access

    def _split(self, origin: _Origin, pointers: Any, mask: Any) -> tuple[Any, Any]:
        """Returns the mask of the lanes that are inside the tensor, and the lanes that are outside."""
        if time.monotonic() > self._deadline:
            raise TooSlow
        active, inside = np.broadcast_to(mask.data, pointers.data.shape).astype(bool), origin.holds(pointers.data)
        return interpreter.TensorHandle(active & inside, mask.dtype), active & ~inside

    def _load(self, load: Any, builder: Any, pointers: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        if (origin := pointers.attr.get(_ORIGIN)) is None:
            return load(builder, pointers, mask, *args, **kwargs)
        mask, outside = self._split(origin, pointers, mask)
        loaded = load(builder, pointers, mask, *args, **kwargs)
        marked: Kind = "reads unused" if origin.inputs else "reads unwritten"
        found: dict[Kind, Any] = {"reads outside": outside, marked: origin.is_marker(loaded.data) & mask.data}
        for kind, lanes in found.items():
            if access := self._record(kind, origin, pointers, lanes):
                loaded.data[lanes] = _poison(builder, loaded, kind) if access == self._poisoned else 0
        return loaded

    def _written(self, pointers: Any, mask: Any) -> Any:
        """Records a store, and returns the mask of the lanes that may be carried out."""
        if (origin := pointers.attr.get(_ORIGIN)) is None:
            return mask
        mask, outside = self._split(origin, pointers, mask)
        self._record("writes outside", origin, pointers, outside)
        allocation = origin.tensor.untyped_storage().data_ptr()
        self.stores.setdefault(allocation, {})[Access(*_calling_line(), "writes", origin.name)] = None
        return mask

    def _store(self, store: Any, builder: Any, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
        if (origin := pointers.attr.get(_ORIGIN)) and (alike := origin.is_marker(value.data)).any():
            value = value.clone()  # a wild result that equals the marker would later read as never written
            value.data.view(f"u{value.data.itemsize}")[alike] ^= 1
        return store(builder, pointers, value, self._written(pointers, mask), *args)

    def _update(
        self, update: Any, builder: Any, operation: Any, pointers: Any, value: Any, mask: Any, *args: Any
    ) -> Any:
        return update(builder, operation, pointers, value, self._written(pointers, mask), *args)


def _poison(builder: Any, loaded: Any, kind: Kind) -> Any:
    if not loaded.dtype.is_floating():
        return 1
    value = builder.get_fp32(_LARGE if kind == "reads unused" else np.nan)
    return builder.cast_impl(value, loaded.dtype).data[0]


def _identity(x: Tensor) -> tuple[Any, ...]:
    return x.data_ptr(), x.shape, x.stride()


def _wrapped(original: Any, hook: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: hook(original, *args, **kwargs)


def _derive(create: Any, builder: Any, *args: Any, **kwargs: Any) -> Any:
    result = create(builder, *args, **kwargs)
    for source in args:
        if isinstance(source, interpreter.TensorHandle) and _ORIGIN in source.attr:
            result.set_attr(_ORIGIN, source.attr[_ORIGIN])
    return result


def _materialize(materialize: Any, block: Any, *args: Any) -> Any:
    pointers, mask = materialize(block, *args)
    pointers.set_attr(_ORIGIN, block.base.attr.get(_ORIGIN))
    # A block pointer's mask is a bare array.
    return pointers, interpreter.TensorHandle(mask, triton.language.int1) if isinstance(mask, np.ndarray) else mask
