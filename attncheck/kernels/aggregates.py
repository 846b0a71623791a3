"""Lets Triton's interpreter run the methods of aggregates, the classes in which newer kernels keep their state."""

import functools
import inspect

import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction


def mend() -> None:
    """Mends the aggregates that have been defined so far."""
    for kind in tl.core.base_value.__subclasses__():
        if vars(kind).get("__triton_aggregate__") and kind.__setattr__ is not object.__setattr__:
            _mend(kind)


def _mend(kind: type) -> None:
    # Triton's decorator makes a new class, and copies only the methods that its compiler would take.
    written = inspect.getclosurevars(kind.__setattr__).nonlocals["cls"]
    for name, member in inspect.getmembers(written, lambda member: isinstance(member, InterpretedFunction)):
        is_static = isinstance(inspect.getattr_static(written, name), staticmethod)
        setattr(kind, name, member if is_static else functools.partialmethod(member))
    # The interpreter passes constants as plain numbers, which the check of each field's type would refuse.
    kind.__setattr__ = object.__setattr__  # type: ignore[method-assign,assignment]
