"""Describes one intercepted call of an attention function."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

Function = Callable[..., Any]
Entries = dict[str, Any]  # a call's arguments, by the names of their parameters


@dataclass
class Translation:
    """A call's arguments in attncheck's conventions, with what a reader of the capture should know."""

    entries: Entries
    notes: list[str] = field(default_factory=list)
    alternatives: list[Entries] = field(default_factory=list)  # as `Header.alternatives`
    keyless_rows_are_padding: bool = False  # the model does not use the output of a query that sees no key


@dataclass
class Invocation:
    name: str
    function: Function
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    parameters: Sequence[str]  # the names of the positional ones
    translate: Callable[[Entries], Translation]  # raises `UsageError` for a call that cannot be described
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def _positional(self) -> Iterator[tuple[str, Any]]:
        for index, value in enumerate(self.args):
            yield self.parameters[index] if index < len(self.parameters) else f"args[{index}]", value

    @property
    def entries(self) -> Entries:
        return {**self.defaults, **dict(self._positional()), **self.kwargs}

    def run(self, replaced: Mapping[str, Tensor]) -> Any:
        """Makes the call, with some tensors replaced. A replaced parameter of a `module` argument changes there too."""
        args = [replaced.get(name, value) for name, value in self._positional()]
        kwargs = {name: replaced.get(name, value) for name, value in self.kwargs.items()}
        entries = self.entries
        with ExitStack() as stack:
            if replaced and isinstance(module := entries.get("module"), nn.Module):
                own = module._parameters
                same = {name: x for key, x in replaced.items() for name in own if own[name] is entries[key]}
                stack.enter_context(patch.dict(own, same))
            return self.function(*args, **kwargs)


def under_autocast(entries: Entries, q: Tensor) -> Entries:
    """Returns the entries with their tensors as autocast hands them to a kernel."""
    if not (torch.amp.is_autocast_available(q.device.type) and torch.is_autocast_enabled(q.device.type)):
        return entries
    dtype = torch.get_autocast_dtype(q.device.type)
    return {name: x.to(dtype) if _is_autocast(x) else x for name, x in entries.items()}


def _is_autocast(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
