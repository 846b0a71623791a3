"""Lets Triton's interpreter run the methods of aggregates, the classes in which newer kernels keep their state."""

import functools
import inspect

import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction


def mend() -> None:
    """Mends the aggregates that have been defined so far."""
    for kind in tl.core.base_value.__subclasses__():
        if vars(kind).get("__triton_aggregate__") and kind.__setattr__ is not _set_field:
            _mend(kind)


def _mend(kind: type) -> None:
    # Triton's decorator makes a new class, and copies only the methods that its compiler would take.
    written = inspect.getclosurevars(kind.__setattr__).nonlocals["cls"]
    for name, member in inspect.getmembers(written, lambda member: isinstance(member, InterpretedFunction)):
        is_static = isinstance(inspect.getattr_static(written, name), staticmethod)
        setattr(kind, name, member if is_static else functools.partialmethod(member))
    kind.__setattr__ = _set_field  # type: ignore[method-assign,assignment]


def _set_field(aggregate: object, name: str, value: object) -> None:
    """Keeps constants as plain numbers, as the interpreter does elsewhere. Triton's own method would refuse those."""
    object.__setattr__(aggregate, name, value.value if isinstance(value, tl.constexpr) else value)
