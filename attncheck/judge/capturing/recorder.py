"""Implements `capture`, which saves a running model's attention calls."""

import os
import re
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from attncheck.disk import write_atomically
from attncheck.errors import UsageError
from attncheck.inputs.tensor_files import SUFFIXES
from attncheck.judge.arguments import name_of, read_arguments
from attncheck.judge.capturing.copying import CopiedCall
from attncheck.judge.capturing.gradients import GradientTap
from attncheck.judge.capturing.intercept import Interceptor
from attncheck.judge.capturing.invocation import Invocation
from attncheck.judge.capturing.layers import Layers
from attncheck.judge.storing import FORMAT, MANIFEST, Header, Manifest

MAX_BYTES = 2 * 2**30
_LONGEST_NAME = 120  # characters of a layer's name in a file name
_COMPILED = (
    "compiled code was not judged: capture ran it eagerly. To judge a compiled attention function, list it in"
    " functions= and call it from code that is not compiled"
)


@contextmanager
def capture(
    folder: str | os.PathLike[str],
    *,
    max_bytes: int = MAX_BYTES,
    functions: Sequence[Callable[..., Any]] = (),
    layout: str = "bshd",
    out_layout: str | None = None,
    gradients: bool = False,
) -> Iterator[None]:
    """Saves the attention calls made inside the `with` block into `folder`, for `attncheck judge` and `diff`.

    It sees every attention implementation of transformers, `scaled_dot_product_attention` and `flex_attention` however
    they were imported, `nn.MultiheadAttention` with `need_weights=False`, and flash_attn's functions. `functions` adds
    your own, whose tensors are in `layout` (and `out_layout`). With `gradients`, the backward adds dO and the gradients
    to each call. Once `max_bytes` are saved, later calls are left out, with a warning.

    Raises `UsageError` if the folder already holds a capture, or if no call was saved.
    """
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, int | float) or not max_bytes > 0:
        raise UsageError(f"max_bytes must be a positive number, got {max_bytes!r}")
    layouts = read_arguments({"layout": layout, "out_layout": out_layout})
    recorder = CallRecorder(Path(folder).absolute(), max_bytes, gradients=gradients)
    interceptor = Interceptor(recorder.record, recorder.skip)
    listed = [functions] if callable(functions) else functions
    with recorder.claimed(), recorder.layers.tracked(), interceptor.active(listed, layouts):
        yield
        recorder.notes += [
            f"{name} is listed in functions= and was not judged: it was never called through a module's global"
            for name in interceptor.never_called.values()
        ]
    left_out = "; ".join([*(f"{why} ({number:,})" for why, number in recorder.skipped.items()), *recorder.notes])
    if not recorder.calls:
        advice = "name the model's attention function in functions=, or select its SDPA implementation"
        raise UsageError(
            f"capture saved no call: {left_out}" if left_out else f"capture saw no attention call; {advice}"
        )
    if left_out:
        warnings.warn(f"capture left some calls out: {left_out}", stacklevel=3)


class CallRecorder:
    def __init__(self, folder: Path, max_bytes: int, *, gradients: bool) -> None:
        self.folder, self.max_bytes, self.gradients = folder, max_bytes, gradients
        self.calls, self.size = 0, 0
        self.skipped: Counter[str] = Counter()
        self.notes: list[str] = []
        self.layers = Layers(self._note_unseen)
        self._lock = threading.Lock()
        self._tapped_layers: set[str] = set()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Claims the folder by creating its manifest, so that two processes cannot capture into it."""
        manifest = self.folder / MANIFEST
        taken = UsageError(
            f"{self.folder} already holds a capture or tensor files; choose another folder, or delete it"
        )
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if manifest.exists() or any(path.suffix in SUFFIXES for path in self.folder.iterdir()):
                raise taken
            with manifest.open("xb") as file:
                file.write(msgspec.json.encode(Manifest(FORMAT)))
        except OSError as error:
            raise UsageError(f"cannot capture into {self.folder}: {error.strerror}") from None
        complete = False
        try:
            yield
            complete = True
        finally:
            if self.calls:
                final = Manifest(FORMAT, complete, self.calls, dict(self.skipped), self.notes)
                write_atomically(manifest, msgspec.json.encode(final))
            else:
                manifest.unlink()

    def skip(self, why: str) -> None:
        self.layers.note_call()
        with self._lock:
            self.skipped[why] += 1

    def _note_unseen(self, module: nn.Module) -> None:
        self.skip(f"{type(module).__name__} called no attention function that capture knows; name one in functions=")

    def record(self, invocation: Invocation, is_compiled: bool) -> Any:
        """Makes the call and saves it. A call that cannot be saved is counted, and never disturbs the model."""
        if self.layers.is_inside_call:  # a captured function calls another
            return invocation.run({})
        if not set("qkv") <= {name_of(key) for key, x in invocation.entries.items() if isinstance(x, Tensor)}:
            self.skip(f"{invocation.name} has no parameters that are named like q, k and v")
            return invocation.run({})
        self.layers.is_inside_call = True
        try:
            header = Header(FORMAT, self.layers.note_call(), invocation.name, notes=[_COMPILED] if is_compiled else [])
            header.after_routing = self.layers.has_routed
            return invocation.run({}) if self._is_repeated(header.layer) else self._save(invocation, header)
        finally:
            self.layers.is_inside_call = False

    def _is_repeated(self, layer: str) -> bool:
        """Returns whether checkpointing is repeating a saved call. The reentrant kind has its gradients only then."""
        is_in_backward = torch._C._current_graph_task_id() != -1
        return is_in_backward and (not self.gradients or layer in self._tapped_layers)

    def _save(self, invocation: Invocation, header: Header) -> Any:
        try:
            self._reserve(0)
            with torch.no_grad():
                call = CopiedCall(invocation, header)
            differentiable = call.differentiable(invocation.entries) if torch.is_grad_enabled() else {}
            self._reserve(call.size * (2 if self.gradients and differentiable else 1))
        except UsageError as error:
            self.skip(str(error))
            return invocation.run({})
        call.copy_inputs()
        tap = GradientTap(differentiable) if self.gradients and differentiable else None
        result = invocation.run(tap.inputs if tap else {})
        out = result[0] if isinstance(result, tuple | list) and result else result
        try:
            call.add_output(out)
        except UsageError as error:
            self.skip(str(error))
            return result
        if tap and isinstance(out, Tensor) and out.requires_grad:
            tap.on_gradients = partial(self._add_gradients, call)
            self._tapped_layers.add(header.layer)
            result, header.no_gradients = tap.after(result), "no backward reached the call"
        elif tap:
            header.no_gradients = "the output does not require grad, though the inputs do"
        elif self.gradients:
            header.no_gradients = "the inputs do not require grad"
        elif differentiable:
            header.no_gradients = "capture saves them only with gradients=True"
        name = re.sub(r"[^\w.]+", "_", header.layer or header.function, flags=re.ASCII)[-_LONGEST_NAME:]
        with self._lock:
            call.write(self.folder / f"{self.calls:05d}-{name}.safetensors")
            self.calls += 1
        return result

    def _reserve(self, size: int) -> None:
        with self._lock:
            self.size += size
        if self.size > self.max_bytes:  # smaller calls are then left out too, so a capture has no gaps
            raise UsageError(f"past the limit of max_bytes={self.max_bytes:,}")

    def _add_gradients(self, call: CopiedCall, gradients: dict[str, Tensor] | None) -> None:
        call.header.backward_after = self.calls
        call.add_gradients(gradients)
