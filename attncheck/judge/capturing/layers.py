"""Tracks which module of a model is running."""

import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

_ROUTER = re.compile("Mo[eE]|Router|Experts")  # in the name of a module's class


@dataclass
class _Running:
    module: nn.Module
    has_call: bool = False  # capture has seen an attention call inside it


class Layers(threading.local):
    """Holds each thread's running modules. `on_unseen` gets each attention module in which no call was seen."""

    def __init__(self, on_unseen: Callable[[nn.Module], None]) -> None:
        self._on_unseen = on_unseen
        self._running: list[_Running] = []
        self._names: dict[nn.Module, str] = {}
        self.is_inside_call = False
        self.has_routed = False  # a mixture of experts has run since the outermost module began

    def note_call(self) -> str:
        """Notes that the running modules have made a call, and returns the innermost one's path from the outermost."""
        if not self._running:
            return ""
        for each in self._running:
            each.has_call = True
        if self._running[-1].module not in self._names:
            # Earlier names stay: a checkpointed layer runs again in the backward, without the model around it.
            self._names = {module: name for name, module in self._running[0].module.named_modules()} | self._names
        known = (self._names.get(each.module) for each in reversed(self._running))
        return next(filter(None, known), type(self._running[-1].module).__name__)

    def _enter(self, module: nn.Module, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self.has_routed = bool(self._running and (self.has_routed or _ROUTER.search(type(module).__name__)))
            self._running.append(_Running(module, self.is_inside_call))

    def _leave(self, module: nn.Module, *_: object) -> None:
        if torch.compiler.is_compiling() or not self._running or self._running[-1].module is not module:
            return
        if type(module).__name__.endswith("Attention") and not self._running[-1].has_call and not sys.exception():
            self.note_call()  # so that the modules around it are not reported too
            self._on_unseen(module)
        self._running.pop()

    @contextmanager
    def tracked(self) -> Iterator[None]:
        with register_module_forward_pre_hook(self._enter), register_module_forward_hook(self._leave, always_call=True):
            yield
