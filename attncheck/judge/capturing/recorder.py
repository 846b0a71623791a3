"""Implements `capture`, which saves a running model's attention calls."""

import os
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from attncheck.disk import write_atomically
from attncheck.errors import UsageError
from attncheck.inputs.tensor_files import SUFFIXES
from attncheck.judge.arguments import Arguments, read_arguments, recognise
from attncheck.judge.capturing import intercept
from attncheck.judge.layouts import Layouts
from attncheck.judge.storing import FORMAT, MANIFEST, Header, Manifest, snapshot, write

MAX_BYTES = 2 * 2**30
_LONGEST_NAME = 120  # characters of a layer's name in a file name


@contextmanager
def capture(
    folder: str | os.PathLike[str],
    *,
    max_bytes: int = MAX_BYTES,
    functions: Sequence[Callable[..., Any]] = (),
    layout: str = "bshd",
    out_layout: str | None = None,
) -> Iterator[None]:
    """Saves the attention calls made inside the `with` block into `folder`, for `attncheck judge`.

    It sees `scaled_dot_product_attention` however it was imported, `nn.MultiheadAttention` with `need_weights=False`,
    and flash_attn's functions. `functions` adds your own, whose tensors are in `layout` (and `out_layout`). Once
    `max_bytes` are saved, later calls are left out, with a warning.

    Raises `UsageError` if the folder already holds a capture, or if no call was saved.
    """
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, int | float) or not max_bytes > 0:
        raise UsageError(f"max_bytes must be a positive number, got {max_bytes!r}")
    layouts = read_arguments({"layout": layout, "out_layout": out_layout})
    layers = intercept.Layers()
    recorder = CallRecorder(Path(folder), max_bytes, layers)
    with ExitStack() as stack:
        for function in [functions] if callable(functions) else functions:
            stack.enter_context(intercept.own_function(function, recorder.record, layouts))
        for function in intercept.flash_functions():
            stack.enter_context(intercept.flash_function(function, recorder.record))
        stack.enter_context(recorder.claimed())
        stack.enter_context(layers.tracked())
        if "torch._dynamo" in sys.modules:  # a compiled graph makes no calls that Python can see
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(intercept.TorchCalls(recorder.record, recorder.skip))
        yield
    left_out = "; ".join(f"{why} ({number:,})" for why, number in recorder.skipped.items())
    if not recorder.calls:
        advice = "name the model's attention function in functions=, or select its SDPA implementation"
        raise UsageError(
            f"capture saved no call: {left_out}" if left_out else f"capture saw no attention call; {advice}"
        )
    if left_out:
        warnings.warn(f"capture left some calls out: {left_out}", stacklevel=3)


class CallRecorder:
    def __init__(self, folder: Path, max_bytes: int, layers: intercept.Layers) -> None:
        self.folder, self.max_bytes, self.layers = folder, max_bytes, layers
        self.calls, self.size = 0, 0
        self.skipped: Counter[str] = Counter()
        self._inside = False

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
                final = Manifest(FORMAT, complete, self.calls, dict(self.skipped))
                write_atomically(manifest, msgspec.json.encode(final))
            else:
                manifest.unlink()

    def skip(self, why: str) -> None:
        self.skipped[why] += 1

    def record(self, function: str, entries: Mapping[str, Any], call: Callable[[], Any]) -> Any:
        """Makes the call and saves it. A call that cannot be saved is counted, and never disturbs the model."""
        if self._inside:  # a captured function calls another
            return call()
        header = Header(FORMAT, self.layers.current, function)
        try:
            given, rest = recognise(entries)
            layouts, arguments = self._inputs(given, header)
        except UsageError as error:
            self.skip(str(error))
            return call()
        if unread := [name for name, x in rest.items() if isinstance(x, Tensor)]:
            header.notes.append(f"arguments that were not captured: {', '.join(unread)}")
        self._inside = True
        try:
            result = call()
        finally:
            self._inside = False
        out = result[0] if isinstance(result, tuple | list) and result else result
        try:
            if not isinstance(out := given.get("out") if out is None else out, Tensor):
                raise UsageError(f"{function} returns no tensor")
            arguments["out"] = snapshot(layouts.arrange("out", out, arguments["q"].shape[2]))
        except UsageError as error:
            self.skip(str(error))
            return result
        name = re.sub(r"[^\w.]+", "_", header.layer or function, flags=re.ASCII)[-_LONGEST_NAME:]
        write(self.folder / f"{self.calls:05d}-{name}.safetensors", arguments, header)
        self.calls += 1
        return result

    def _inputs(self, given: Arguments, header: Header) -> tuple[Layouts, Arguments]:
        """Returns copies of the inputs in (B, S, H, D), taken before the call can change them."""
        if not set("qkv") <= set(given):
            raise UsageError(f"{header.function} has no parameters that are named like q, k and v")
        if given.get("dropout"):
            raise UsageError("dropout is on, so the output cannot be judged; call model.eval()")
        if any(torch._C._functorch.is_functorch_wrapped_tensor(given[name]) for name in "qkv"):
            raise UsageError("calls under torch.func transforms are not captured")
        layouts = Layouts.of(given)
        arguments = {name: x for name, x in given.items() if not name.endswith("layout") and name not in ("out", "lse")}
        arguments |= {name: layouts.arrange(name, given[name]) for name in "qkv"}
        arguments |= {name: layouts.scores(name, given[name], given["q"]) for name in ("mask", "bias") if name in given}
        header.strides = {name: list(arguments[name].stride()) for name in "qkv"}
        for name in {"mask", "bias"} & set(arguments):  # an expanded mask is saved at its own size
            x = arguments[name]
            arguments[name] = x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]
        q, v = arguments["q"], arguments["v"]
        self.size += sum(x.nbytes for x in arguments.values() if isinstance(x, Tensor))
        self.size += q.shape[:3].numel() * v.shape[3] * max(q.element_size(), 2)  # the output
        if self.size > self.max_bytes:  # smaller calls are then left out too, so a capture has no gaps
            raise UsageError(f"past the limit of max_bytes={self.max_bytes:,}")
        return layouts, {name: snapshot(x) if isinstance(x, Tensor) else x for name, x in arguments.items()}
