"""Keeps what a kernel does to the process's global state away from the reference, and from other kernels.

A kernel may switch on autocast, change the working directory or replace `Tensor.__matmul__`, and may rely on that in
its later calls. So its changes are undone when its code returns, and made again when its code is next entered.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, _pop_mode, _push_mode

_ABSENT = object()
# The reference computes with these.
_NAMESPACES: tuple[Any, ...] = (torch.Tensor, torch, torch.nn.functional)


def _set_function_modes(modes: list[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def _set_dispatch_modes(modes: list[Any]) -> None:
    for mode in reversed(_get_current_dispatch_mode_stack()):
        _pop_mode(getattr(mode, "_mode_key", None))
    for mode in modes:
        _push_mode(mode)


# How each setting is read and written. TF32 is not here: `ref.true_float32` switches it off where it matters.
_SETTINGS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (os.getcwd, os.chdir),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_grad_enabled, torch._C._set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    *((partial(torch.is_autocast_enabled, d), partial(torch.set_autocast_enabled, d)) for d in ("cpu", "cuda")),
    *((partial(torch.get_autocast_dtype, d), partial(torch.set_autocast_dtype, d)) for d in ("cpu", "cuda")),
    (_get_current_function_mode_stack, _set_function_modes),  # torch.set_default_device is one of these
    (_get_current_dispatch_mode_stack, _set_dispatch_modes),
)

_Change = tuple[Callable[[Any], Any], Any]  # a setter, and the value for it


class _Snapshot:
    def __init__(self) -> None:
        self.settings = [read() for read, _ in _SETTINGS]
        self.attributes = [vars(namespace).copy() for namespace in _NAMESPACES]

    def differences(self) -> Iterator[tuple[Callable[[Any], Any], Any, Any]]:
        """Yields the setter, the old value and the present value of everything that has changed since."""
        for (read, write), old in zip(_SETTINGS, self.settings, strict=True):
            if (now := read()) != old:
                yield write, old, now
        for namespace, old in zip(_NAMESPACES, self.attributes, strict=True):
            present = vars(namespace)
            if present == old:
                continue
            for name, now in list(present.items()):
                # A new name, such as a submodule that was imported, replaces nothing.
                replaces = name in old or (namespace is torch.Tensor and hasattr(torch._C.TensorBase, name))
                if replaces and callable(now) and now is not old.get(name):
                    yield partial(_set_attribute, namespace, name), old.get(name, _ABSENT), now

    def restore(self) -> list[_Change]:
        """Undoes everything that has changed since, and returns those changes."""
        found = list(self.differences())
        _make([(write, old) for write, old, _ in found])
        return [(write, now) for write, _, now in found]


_entered: list[_Snapshot] = []  # the state before each block of a backend's code that is running


def _make(changes: list[_Change]) -> None:
    for write, value in changes:
        write(value)


def _set_attribute(namespace: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        delattr(namespace, name)
    else:
        setattr(namespace, name, value)


class GlobalState:
    """The changes that one backend has made to the process."""

    def __init__(self) -> None:
        self._changes: list[_Change] = []

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Runs the backend's code under its own changes, records its new ones, and undoes them all."""
        _entered.append(_Snapshot())
        _make(self._changes)
        try:
            yield
        finally:
            self._changes = _entered.pop().restore()


@contextmanager
def without_the_backends_changes() -> Iterator[None]:
    """Runs the reference in the middle of a backend's setup, where a bare function is probed."""
    changes = _entered[0].restore() if _entered else []
    try:
        yield
    finally:
        _make(changes)
