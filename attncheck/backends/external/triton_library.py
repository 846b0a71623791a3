"""Lets a library's Triton kernels start on a device that they were not written for. No library file is edited."""

import functools
import importlib.util
import os
import sys
import types
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from attncheck.backends.base import Backend
from attncheck.backends.interpreted import mark_interpreted
from attncheck.errors import Unsupported
from attncheck.inputs import Call, Outputs

ON_ROCM = torch.version.hip is not None
_AMD_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")  # launch options that only AMD's compiler knows
# What a wrapper learns about the GPU under the interpreter, to choose tiles and splits by: an H100's figures.
_CAPABILITY = (9, 0)
_MULTIPROCESSORS = 132


def _dot_uses_tf32(device: torch.device) -> bool:
    """Returns whether TF32 is the default of `tl.dot`, as it is on NVIDIA's GPUs and on MI300."""
    return not ON_ROCM or torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx942")


@contextmanager
def _as_if_on_gpu() -> Iterator[None]:
    """Makes CPU tensors pass a library's checks that they are on the current GPU, and answers its device queries."""
    answers: dict[str, Any] = {
        "current_device": lambda: None,  # equal to a CPU tensor's device index
        "set_device": lambda device: None,
        "get_device_capability": lambda device=None: _CAPABILITY,
        "get_device_properties": lambda device: types.SimpleNamespace(multi_processor_count=_MULTIPROCESSORS),
    }
    with mock.patch.object(Tensor, "is_cuda", True), mock.patch.multiple(torch.cuda, **answers):
        yield


@functools.cache
def _accept_amd_kernels(interpreted: bool) -> None:
    """Patches Triton to accept kernels written for AMD. It affects the process, so these backends get own workers."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.interpreter import InterpretedFunction

    kernel_type = InterpretedFunction if interpreted else triton.JITFunction
    launch, autotune = kernel_type.run, triton.autotune

    def launch_without_amd_options(kernel: Any, *args: Any, **options: Any) -> Any:
        for name in set(_AMD_OPTIONS) - set(kernel.arg_names):
            options.pop(name, None)
        return launch(kernel, *args, **options)

    def autotune_by_real_arguments(configs: Any, key: list[str], **options: Any) -> Any:
        # These kernels name keys that they have no argument for, which newer Tritons reject.
        return lambda kernel: autotune(configs, [name for name in key if name in kernel.arg_names], **options)(kernel)

    kernel_type.run = launch_without_amd_options
    triton.autotune = autotune_by_real_arguments
    if interpreted:  # the libraries ask the driver for its target while they are imported
        target = GPUTarget("cpu", "interpreter", 32)
        driver = types.SimpleNamespace(get_current_target=lambda: target, get_benchmarker=lambda: None)
        triton.runtime.driver.set_active(driver)


def _prepare_amd_imports() -> None:
    """Lets aiter's Triton modules be imported without ROCm. Newer releases of flash_attn import them too."""
    os.environ.setdefault("FLASH_ATTENTION_TRITON_AMD_AUTOTUNE", "0")  # the interpreter cannot time a config
    # These packages are left empty: the first one's `__init__` builds ROCm extensions, and the second's needs those.
    for package in ("aiter", "aiter.ops.triton"):
        with suppress(ModuleNotFoundError):
            if package not in sys.modules and (spec := importlib.util.find_spec(package)):
                sys.modules[package] = importlib.util.module_from_spec(spec)


class TritonLibrary(Backend):
    """Runs natively on a GPU, and under the interpreter on a CPU. Subclasses write `load` and `attend`."""

    devices = ("cpu", "cuda")
    module: str  # the top-level package
    written_for_amd = False

    def load(self) -> None:
        """Imports the library."""
        raise NotImplementedError

    def attend(self, call: Call) -> Outputs:
        raise NotImplementedError

    @property
    def off_rocm(self) -> bool:
        return self.written_for_amd and (self.interpreted or not ON_ROCM)

    def setup(self) -> None:
        if importlib.util.find_spec(self.module) is None:  # before Triton is imported, which takes seconds
            raise ModuleNotFoundError(f"No module named {self.module!r}")
        if self.device.type == "cpu":
            from attncheck.kernels import interpreter

            if not interpreter.active():
                raise Unsupported("on a CPU, TRITON_INTERPRET=1 must be set before Triton is imported")
            mark_interpreted(self)
        elif "fp32" in self.dtypes and _dot_uses_tf32(self.device):
            self.precision += "+tf32"
        if self.off_rocm:
            _accept_amd_kernels(self.interpreted)
            _prepare_amd_imports()
            self.refusals = (*self.refusals, "out of resource")  # the tiles were sized for another chip
        self.load()

    def running(self) -> AbstractContextManager[None]:
        """Returns the context manager in which every call of the library must run."""
        return _as_if_on_gpu() if self.interpreted else nullcontext()

    def forward(self, call: Call) -> Outputs:
        with self.running():
            return self.attend(call)

    def backward(self, call: Call, outputs: Outputs) -> Outputs:
        with self.running():
            return super().backward(call, outputs)

    def notes(self) -> list[str]:
        notes = ["runs under Triton's interpreter, on the smaller cases"] if self.interpreted else []
        if self.off_rocm:
            notes.append("runs without ROCm: this tests AMD's kernel source, not its compiler or chips")
        return notes
