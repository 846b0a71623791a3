"""Copies the tensors and options of one intercepted call, and writes them to its file."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from attncheck.errors import UsageError
from attncheck.judge.arguments import name_of, recognise
from attncheck.judge.capturing.conventions import unread_arguments
from attncheck.judge.capturing.invocation import Entries, Invocation
from attncheck.judge.layouts import Layouts
from attncheck.judge.storing import Header, snapshot, write

_GRADIENT_OF = {"q": "dq", "k": "dk", "v": "dv", "sinks": "dsinks", "bias": "dbias", "mask": "dbias"}


class CopiedCall:
    """Holds a call's arguments, with its tensors in (B, S, H, D). Raises `UsageError` if they cannot be judged."""

    def __init__(self, invocation: Invocation, header: Header) -> None:
        if any(torch._C._functorch.is_functorch_wrapped_tensor(x) for x in _tensors(invocation.entries).values()):
            raise UsageError("calls under torch.func transforms are not captured")
        translation = invocation.translate(invocation.entries)
        given, rest = recognise(translation.entries)
        if given.get("dropout"):
            raise UsageError("dropout is on, so the output cannot be judged; call model.eval()")
        self.header, self._layouts, self._buffer = header, Layouts.of(given), given.get("out")
        self._keyless_rows_are_padding = translation.keyless_rows_are_padding
        header.unread, switches = unread_arguments(rest)
        header.alternatives = translation.alternatives
        header.notes += translation.notes
        if switches:
            header.notes.append(f"switches that were not read: {', '.join(switches)}")

        arguments = {name: x for name, x in given.items() if not name.endswith("layout") and name not in ("out", "lse")}
        arguments |= {name: self._layouts.arrange(name, given[name]) for name in "qkv"}
        header.strides = {name: list(arguments[name].stride()) for name in "qkv"}
        for name in {"mask", "bias"} & set(arguments):  # an expanded mask is saved at its own size
            x = self._layouts.scores(name, given[name], given["q"])
            arguments[name] = x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]
        q, v = arguments["q"], arguments["v"]
        self.size = sum(x.nbytes for x in _tensors(arguments).values())
        self.size += q.shape[:3].numel() * v.shape[3] * max(q.element_size(), 2)  # the output
        self._arguments = arguments

    def copy_inputs(self) -> None:
        """Copies the inputs, before the call can change them."""
        self._arguments |= {name: snapshot(x) for name, x in _tensors(self._arguments).items()}

    def differentiable(self, entries: Entries) -> dict[str, Tensor]:
        """Returns the call's own tensors whose gradients can be judged, by parameter."""
        return {key: x for key, x in _tensors(entries).items() if x.requires_grad and name_of(key) in _GRADIENT_OF}

    def add_output(self, out: Any) -> None:
        """Copies the output: what the function returned or, if that is None, its `out` argument."""
        if not isinstance(out := self._buffer if out is None else out, Tensor):
            raise UsageError(f"{self.header.function} returns no tensor")
        arguments = self._arguments
        arguments["out"] = out = snapshot(self._layouts.arrange("out", out, arguments["q"].shape[2]))
        mask = arguments.get("mask")
        if self._keyless_rows_are_padding and mask is not None and mask.dtype == torch.bool:
            keyless, rows = ~mask.any(-1, keepdim=True).transpose(1, 2), out.float()
            if all(size in (1, full) for size, full in zip(keyless.shape, rows.shape, strict=True)):
                padding = rows.masked_fill(~keyless, 0)
                # Any finite value will do there, as under a finite mask. NaN would spread through the next layer.
                if padding.any() and padding.isfinite().all():
                    arguments["mask"] = torch.where(mask, 0.0, torch.finfo(torch.float16).min).half()

    def write(self, path: Path) -> None:
        """Writes the call, and lets go of its tensors: a backward may be far off."""
        write(path, self._arguments, self.header)
        self._path, self._arguments = path, self.header.options

    def add_gradients(self, gradients: dict[str, Tensor] | None) -> None:
        """Writes the file again with dO and the gradients, which come under the names of the call's parameters."""
        if not self._path.exists():  # the backward may come long after the capture
            return
        arguments = self._arguments | load_file(self._path)
        self.header.no_gradients = ""
        if gradients is None:
            self.header.no_gradients = "a result besides the output, such as the LSE, had a gradient too"
        else:
            do = self._layouts.arrange("do", gradients.pop("do"), arguments["q"].shape[2])
            found = {str(name_of(key)): x for key, x in gradients.items()}
            found |= {name: self._layouts.arrange(f"d{name}", found[name]) for name in "qkv" if name in found}
            if left_out := [name for name, x in found.items() if not _can_be_judged(name, x, arguments)]:
                self.header.notes.append(f"the gradient of {' and '.join(left_out)} was not judged in this form")
            kept = {_GRADIENT_OF[name]: x for name, x in found.items() if name not in left_out}
            arguments |= {name: snapshot(x) for name, x in (kept | {"do": do}).items()}
        write(self._path, arguments, self.header)


def _tensors(entries: Entries) -> dict[str, Tensor]:
    return {name: x for name, x in entries.items() if isinstance(x, Tensor)}


def _can_be_judged(name: str, gradient: Tensor, arguments: Entries) -> bool:
    if name not in arguments or gradient.numel() != arguments[name].numel():
        return False
    if name in ("mask", "bias"):
        return [each for each in ("mask", "bias") if each in arguments and arguments[each].is_floating_point()] == [
            name
        ]
    return name not in ("k", "v") or len(arguments[name]) == len(arguments["q"])  # or the batch shares its keys
