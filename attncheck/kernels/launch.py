"""Compile a kernel once for each variant, and launch it.

Triton's own launcher compiles again whenever an integer becomes 1, a multiple of 16 or wider than 32 bits. Here the
variant alone decides the signature, which also keeps the work for each launch small.
"""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import torch
import triton
from torch import Tensor
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime import driver
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from attncheck.kernels import interpreter
from attncheck.kernels.arguments import Operand, Table
from attncheck.kernels.variants import ALIGNMENT


class Specialization(Hashable, Protocol):
    """Describes a kernel's last argument, its only constant, which determines the types of all the others."""

    @property
    def warps(self) -> int: ...
    @property
    def stages(self) -> int: ...
    @property
    def registers(self) -> int | None: ...
    @property
    def aligned(self) -> bool: ...


_compiled: dict[tuple[str, Specialization, int], Any] = {}


def launch(kernel: Any, grid: tuple[int, int], device: torch.device, args: Sequence[Any], cfg: Specialization) -> None:
    """Run `kernel(*args, cfg)` on the device's current stream."""
    if 0 in grid:
        return
    if interpreter.active():
        kernel[grid](*args, cfg)
        return
    index = device.index
    if index != torch.cuda.current_device():
        with torch.cuda.device(index):
            launch(kernel, grid, device, args, cfg)
        return
    key = (kernel.__name__, cfg, index)
    if (compiled := _compiled.get(key)) is None:
        compiled = _compiled[key] = build(kernel, args, cfg)
    compiled[(*grid, 1)](*args, cfg, stream=driver.active.get_current_stream(index))


def require_runnable(*tensors: Tensor) -> None:
    """Raise unless Triton can compute on these tensors correctly."""
    if interpreter.active():
        for x in tensors:
            if x.dtype in interpreter.repair():
                raise TypeError(f"{x.dtype} is not supported: Triton {triton.__version__}'s interpreter gets it wrong")
    elif not tensors[0].is_cuda:
        raise RuntimeError(
            f"tensors on {tensors[0].device} need Triton's interpreter, but Triton was imported without it: "
            "set TRITON_INTERPRET=1 before anything imports Triton"
        )


def descriptor(x: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """Returns a TMA descriptor for (rows, columns) tiles of a tensor laid out as (batch, row, head, column)."""
    (batch, length, heads, dim), strides = x.shape, x.stride()
    return TensorDescriptor(
        x, [batch, heads, length, dim], [strides[0], strides[2], strides[1], 1], [1, 1, rows, columns]
    )


def build(kernel: Any, args: Sequence[Any], cfg: Specialization, target: Any = None) -> Any:
    """Compile for `target`, by default the current GPU."""
    constants: dict[tuple[int, ...], Any] = {(len(args),): cfg}
    hints: dict[tuple[int, ...], Any] = {}

    def describe(value: Any, path: tuple[int, ...]) -> Any:
        if value is None:
            constants[path] = None
            return "constexpr"
        if isinstance(value, Operand) and cfg.aligned:
            elements = ALIGNMENT // value.ptr.element_size()
            for field in ("ptr", "batch", "token", "head", "dim"):
                multiple = ALIGNMENT if field == "ptr" else elements
                hints[*path, Operand._fields.index(field)] = [["tt.divisibility", multiple]]
            constants[*path, Operand._fields.index("channel")] = 1
            return Operand(mangle_type(value.ptr), "i64", "i64", "i64", "constexpr", "i32")
        if isinstance(value, Operand):
            return Operand(mangle_type(value.ptr), "i64", "i64", "i64", "i64", "i32")
        if isinstance(value, Table):
            return Table(mangle_type(value.ptr), "i64", "i64", "i64", "i64")
        if isinstance(value, tuple):
            return type(value)(*(describe(field, (*path, n)) for n, field in enumerate(value)))
        return "i32" if isinstance(value, int) else mangle_type(value)

    types = [describe(arg, (n,)) for n, arg in enumerate(args)]
    signature = dict(zip(kernel.arg_names, [*types, "constexpr"], strict=True))
    options = {"num_warps": cfg.warps, "num_stages": cfg.stages, "enable_fp_fusion": True}
    if cfg.registers is not None:
        options["maxnreg"] = cfg.registers
    source = GluonASTSource if kernel.is_gluon() else ASTSource
    return triton.compile(source(kernel, signature, constants, hints), target=target, options=options)
