"""Answers a launcher's questions about the GPU on a machine that has none, so that it reaches Triton's interpreter.

The answers are an H100's. `torch.cuda.is_available()` stays False. Reproducers include this file, so it imports only
torch.
"""

import contextlib
import functools
import importlib
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

_H100 = types.SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=80 * 2**30,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_block_optin=227 * 2**10,
    shared_memory_per_multiprocessor=228 * 2**10,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=2**16,
    L2_cache_size=50 * 2**20,
    warp_size=32,
)
_ANSWERS = {
    "current_device": 0,
    "get_device_name": _H100.name,
    "get_device_capability": (_H100.major, _H100.minor),
    "get_device_properties": _H100,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "current_stream": types.SimpleNamespace(cuda_stream=0, synchronize=lambda: None),
    "set_device": None,
    "synchronize": None,
}
NO_CUDA = re.compile("not compiled with CUDA|no NVIDIA driver|No CUDA GPUs")  # what torch says of a tensor on "cuda"
ASKED: set[str] = set()  # the questions that were answered in this process


def _answerer(name: str, real: Any) -> Any:
    @functools.wraps(real)
    def answer(*args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):  # torch itself is told the truth
            return real(*args, **kwargs)
        ASKED.add(name)
        return _ANSWERS[name]

    return answer


class _AnyDevice(torch.cuda.device):
    def __init__(self, device: Any) -> None:
        ASKED.add("device")
        super().__init__(-1)  # which selects nothing


def _on_any_device(*args: Any, define: Any = torch.library.custom_op, device_types: Any = None, **kwargs: Any) -> Any:
    only_cuda = device_types in ("cuda", ["cuda"], ("cuda",))
    ASKED.update(["custom_op"] if only_cuda else [])
    return define(*args, device_types=None if only_cuda else device_types, **kwargs)


class CudaMeansCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device", "")).startswith(("cuda", "0")):
            ASKED.add("tensor")
            kwargs["device"] = "cpu"
        return func(*args, **kwargs)


class _Driver:
    """Stands in for Triton's driver."""

    def __init__(self) -> None:
        properties = {"max_shared_mem": _H100.shared_memory_per_block_optin, "max_num_regs": 2**16, "warpSize": 32}
        properties["multiprocessor_count"] = _H100.multi_processor_count
        self.utils = types.SimpleNamespace(get_device_properties=lambda device: properties)

    def get_current_target(self) -> Any:
        ASKED.add("target")
        return types.SimpleNamespace(backend="cuda", arch=90, warp_size=32)

    def get_active_torch_device(self) -> torch.device:
        ASKED.add("torch_device")
        return torch.device("cpu")

    def get_current_device(self) -> int:
        return 0


class _Compiled:
    """Stands in for what a warm-up returns, from which launchers read whether a kernel fits the device."""

    n_regs, n_spills = 32, 0

    def __init__(self, kernel: Any, num_warps: int) -> None:
        ASKED.add("warmup")
        self._kernel, self.metadata = kernel, types.SimpleNamespace(shared=1, num_warps=num_warps)

    def _init_handles(self) -> None:
        pass

    def __getitem__(self, grid: Any) -> Any:
        return self._kernel[grid]


def _warmups() -> list[tuple[Any, str, Any]]:
    """Returns the patch for the interpreter's warm-ups, which return None, if Triton has been imported."""
    if "triton" not in sys.modules:
        return []
    kind = importlib.import_module("triton.runtime.interpreter").InterpretedFunction

    def run(kernel: Any, *args: Any, warmup: bool, _run: Any = kind.run, **kwargs: Any) -> Any:
        return _Compiled(kernel, kwargs.get("num_warps", 4)) if warmup else _run(kernel, *args, warmup=False, **kwargs)

    return [(kind, "run", run)]


def stand_in_for_tritons_driver() -> bool:
    """Returns True if Triton has been imported and had no driver."""
    runtime = sys.modules.get("triton.runtime")
    if runtime is None or runtime.driver._active is not None:
        return False
    runtime.driver.set_active(_Driver())
    return True


@contextlib.contextmanager
def answering(*, as_cuda: bool = False) -> Iterator[None]:
    """Answers the questions. With `as_cuda`, tensors also claim to be on a GPU, and "cuda" means the CPU."""
    patches: list[tuple[Any, str, Any]] = [(torch.cuda, n, _answerer(n, getattr(torch.cuda, n))) for n in _ANSWERS]
    patches += [(torch.cuda, "device", _AnyDevice), (torch.library, "custom_op", _on_any_device), *_warmups()]
    stand_in_for_tritons_driver()
    with contextlib.ExitStack() as undo:
        for owner, name, value in patches:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        if as_cuda:
            ASKED.add("is_cuda")
            for name, claim in (("is_cuda", lambda tensor: True), ("is_cpu", lambda tensor: False)):
                setattr(torch.Tensor, name, property(claim))
                undo.callback(delattr, torch.Tensor, name)
            undo.enter_context(CudaMeansCpu())
        yield
