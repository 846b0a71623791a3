"""Lets Triton's interpreter run CUDA's extra functions, and builtins that a kernel's module knows by another name."""

import functools
import importlib
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_CUDA = "triton.language.extra.cuda"
_LIBDEVICES = ("triton.language.extra.libdevice", f"{_CUDA}.libdevice")
_ORDERING = ("gdc_wait", "gdc_launch_dependents")  # of overlapping launches; the interpreter runs one at a time
_AS_IN_TORCH = "tanh exp exp2 expm1 log log2 log1p sqrt rsqrt pow erf sin cos floor ceil abs isnan isinf"
_ARITHMETIC = {name: name for name in _AS_IN_TORCH.split()} | {
    "fast_expf": "exp",
    "fast_logf": "log",
    "fast_log2f": "log2",
    "fast_tanhf": "tanh",
    "fast_powf": "pow",
    "fast_dividef": "div",
    "div_rn": "div",
    "rcp_rn": "reciprocal",
    "sqrt_rn": "sqrt",
    "rint": "round",
}
_INSTRUCTIONS = {"ex2": "exp2", "lg2": "log2", "tanh": "tanh", "rcp": "reciprocal", "rsqrt": "rsqrt", "sqrt": "sqrt"}
_ONE_INSTRUCTION = re.compile(rf"\s*({'|'.join(_INSTRUCTIONS)})\.approx(\.ftz)?\.f32\s+\$0,\s*\$1;\s*")


def patch_extras() -> None:
    """The interpreter has no libdevice. The functions that attention uses are computed by torch instead."""
    # `tl.extra.cuda` is another object than the module that an import statement gives.
    for package in (tl.extra.cuda, importlib.import_module(_CUDA)):
        for name in _ORDERING:
            setattr(package, name, _nothing)
    for module in (tl.extra.cuda.libdevice, *map(importlib.import_module, _LIBDEVICES)):
        for name, own in _ARITHMETIC.items():
            setattr(module, name, functools.partial(_elementwise, getattr(torch, own)))
    InterpreterBuilder.create_inline_asm = functools.partialmethod(_assembly, InterpreterBuilder.create_inline_asm)
    InterpreterBuilder.create_descriptor_reduce = _add_through_descriptor


def _add_through_descriptor(builder: Any, kind: Any, descriptor: Any, value: TensorHandle, offsets: Any) -> None:
    if kind != ir.DESCRIPTOR_REDUCE_KIND.ADD or not value.dtype.is_floating():
        raise NotImplementedError("a descriptor's only reduction here is the sum of floats")
    pointers, mask = descriptor.materialize_pointers(offsets)
    builder.create_atomic_rmw(ir.ATOMIC_OP.FADD, pointers, value, mask, ir.MEM_SEMANTIC.RELAXED, ir.MEM_SYNC_SCOPE.GPU)


def _assembly(builder: Any, refuse: Callable[..., Any], text: str, constraints: str, values: Any, *more: Any) -> Any:
    """Computes assembly that is one approximate instruction, exactly."""
    found = _ONE_INSTRUCTION.fullmatch(text)
    if not found or values[0].data.dtype != np.float32:
        return refuse(builder, text, constraints, values, *more)
    result = getattr(torch, _INSTRUCTIONS[found[1]])(torch.from_numpy(np.array(values[0].data)))
    return types.SimpleNamespace(get_result=lambda index: TensorHandle(result.numpy(), tl.float32))


def _nothing() -> None:
    return None


def _elementwise(function: Callable[..., torch.Tensor], *operands: Any) -> tl.tensor:
    first = next(x for x in operands if isinstance(x, tl.tensor))
    if first.dtype not in (tl.float32, tl.float64):
        raise TypeError(f"libdevice takes float32 or float64, not {first.dtype}")
    values = (x.handle.data if isinstance(x, tl.tensor) else getattr(x, "value", x) for x in operands)
    result = function(*(torch.from_numpy(np.array(x, first.handle.data.dtype)) for x in values)).numpy()
    dtype = tl.int1 if result.dtype == bool else first.dtype
    is_block = any(x.shape for x in operands if isinstance(x, tl.tensor))
    return tl.tensor(TensorHandle(result, dtype), tl.block_type(dtype, list(result.shape)) if is_block else dtype)


def redirect_aliases(names: dict[str, Any]) -> None:
    """Mends globals such as `log2 = tl.log2`, which still hold the function that the interpreter has replaced."""
    for alias, value in list(names.items()):
        if type(value) is not types.FunctionType or names.get("__name__", "").startswith("triton."):
            continue
        if value.__module__ in _LIBDEVICES:
            names[alias] = getattr(sys.modules[value.__module__], value.__name__)
        elif str(value.__module__).startswith(_CUDA) and value.__name__ in _ORDERING:
            names[alias] = _nothing
        elif tl.core.is_builtin(value) and hasattr(tl, value.__name__):
            names[alias] = functools.partial(_builtin, value.__name__)


def _builtin(name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(tl, name)(*args, **kwargs)
