"""Adds correct bf16 and fp8 arithmetic to Triton's interpreter.

The interpreter stores these types as unsigned integers, computes on the bit patterns and truncates in casts.
Each patch here decodes to float32, lets the interpreter compute, and rounds the result as a GPU does.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

Method = Callable[..., Any]

NARROW = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}
_UNPATCHED = {"fp8e4b15", "fp8e4b8", "fp8e5b16"}  # rare formats, which stay as Triton has them
_FP8_VALUES = {
    name: torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().numpy()
    for name, dtype in NARROW.items()
    if dtype.itemsize == 1
}


def _is_narrow(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar.name in NARROW


def _widen(value: Any) -> Any:
    """Returns a bf16 or fp8 handle as an exact float32 one, and any other value unchanged."""
    if not _is_narrow(value):
        return value
    name = value.dtype.scalar.name
    if name == "bf16":
        return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return TensorHandle(_FP8_VALUES[name][value.data], tl.float32)


def _round(data: Any, dtype: tl.dtype) -> TensorHandle:
    """Round to nearest even. fp8 saturates, as the GPU's conversion does."""
    if dtype.name not in NARROW:
        return TensorHandle(data.astype(interpreter._get_np_dtype(dtype)), dtype)
    target = NARROW[dtype.name]
    values = torch.from_numpy(np.array(data, dtype=np.float32, order="C"))
    if target.itemsize == 1:
        values = values.clamp(torch.finfo(target).min, torch.finfo(target).max)
    return TensorHandle(values.to(target).view(torch.uint8 if target.itemsize == 1 else torch.uint16).numpy(), dtype)


def _round_toward_zero(data: Any, dtype: tl.dtype) -> TensorHandle:
    nearest = _round(data, dtype)
    bits = nearest.data.view(f"uint{dtype.primitive_bitwidth}")
    bits -= np.abs(_widen(nearest).data) > np.abs(data)
    return nearest


def _cast(original: Method) -> Method:
    def cast(self: Any, source: TensorHandle, target: tl.dtype, *rounding: Any) -> TensorHandle:
        if source.dtype.scalar.name in _UNPATCHED or target.scalar.name in _UNPATCHED:
            return original(self, source, target, *rounding)
        toward_zero = bool(rounding) and rounding[0] == ir.ROUNDING_MODE.RTZ
        return (_round_toward_zero if toward_zero else _round)(_widen(source).data, target.scalar)

    return cast


def _elementwise(original: Method) -> Method:
    def compute(self: Any, *args: Any) -> TensorHandle:
        narrow = next((arg.dtype.scalar for arg in args if _is_narrow(arg)), None)
        result = original(self, *(args if narrow is None else map(_widen, args)))
        if result.data.dtype == np.bool_:  # the interpreter labels a comparison with its operands' type
            return TensorHandle(result.data, tl.int1)
        return result if narrow is None else _round(result.data, narrow)

    return compute


def _dot(original: Method) -> Method:
    return lambda self, a, b, *rest: original(self, _widen(a), _widen(b), *rest)


def _reduction(original: Method) -> Method:
    def reduce(self: Any, tile: tl.tensor, *args: Any, **kwargs: Any) -> Any:
        if not _is_narrow(getattr(tile, "handle", None)):
            return original(self, tile, *args, **kwargs)

        def narrow(result: tl.tensor) -> tl.tensor:
            if not result.dtype.is_floating():  # the index of a maximum
                return result
            kind = tl.block_type(tile.dtype, result.shape) if result.type.is_block() else tile.dtype
            return tl.tensor(_round(result.handle.data, tile.dtype), kind)

        wide = tl.tensor(_widen(tile.handle), tl.block_type(tl.float32, tile.shape))
        results = original(self, wide, *args, **kwargs)
        return narrow(results) if isinstance(results, tl.tensor) else tuple(map(narrow, results))

    return reduce


def _atomic(original: Method) -> Method:
    def update(self: Any, operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> TensorHandle:
        if operation != ir.ATOMIC_OP.FADD or not _is_narrow(value):
            return original(self, operation, pointers, value, mask, *rest)
        addresses, addends = pointers.data.ravel(), _widen(value).data.ravel()
        pending = np.broadcast_to(mask.data, pointers.data.shape).astype(bool).ravel()
        before = np.zeros(addresses.shape, value.data.dtype)
        while pending.any():  # each round serves every address once
            lanes = np.flatnonzero(pending)[np.unique(addresses[pending], return_index=True)[1]]
            old = interpreter._interpreter.load(addresses[lanes], pending[lanes], before[lanes], before.dtype)
            new = _round(_widen(TensorHandle(old, value.dtype)).data + addends[lanes], value.dtype.scalar)
            interpreter._interpreter.store(addresses[lanes], new.data, pending[lanes])
            before[lanes], pending[lanes] = old, False
        return TensorHandle(before.reshape(pointers.data.shape), value.dtype.scalar)

    return update


def _constant(dtype: tl.dtype) -> Method:
    return lambda self, value: _round(np.array([value]), dtype)


def patch() -> None:
    """Install the patches. Call it once."""
    for owner, wrap, names in (
        (InterpreterBuilder, _cast, ("cast_impl", "create_fp_to_fp")),
        (InterpreterBuilder, _elementwise, ("unary_op", "binary_op", "create_clampf", "create_fma")),
        (InterpreterBuilder, _dot, ("create_dot",)),
        (InterpreterBuilder, _atomic, ("create_atomic_rmw",)),
        (ReduceOps, _reduction, ("sum", "min_max")),
        (ScanOps, _reduction, ("cumsum", "cumprod")),
    ):
        for name in names:
            if hasattr(owner, name):  # what a later Triton renames shows up in `unreliable`
                setattr(owner, name, wrap(getattr(owner, name)))
    for name in NARROW:
        setattr(InterpreterBuilder, f"get_{name}", _constant(tl.dtype(name)))


def _probe(source: tl.tensor, rounded: tl.tensor, products: tl.tensor, affine: tl.tensor, SIZE: tl.constexpr) -> None:
    cells = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    x = tl.load(source + cells).to(rounded.dtype.element_ty)
    tl.store(rounded + cells, x)
    tl.store(products + cells, tl.dot(x, x))
    y = x.to(tl.bfloat16)
    tl.store(affine + cells, y * y - 1.5)


def _works(dtype: torch.dtype, size: int = 32) -> bool:
    source = torch.linspace(-2, 2, size * size, dtype=torch.float32, device="cpu").reshape(size, size) ** 3
    rounded, products, affine = torch.empty_like(source, dtype=dtype), source.clone(), source.clone()
    try:
        InterpretedFunction(_probe)[(1,)](source, rounded, products, affine, size)
    except Exception:
        return False
    x = source.to(dtype).float()
    return (
        torch.equal(rounded.float(), x)
        and torch.allclose(products, x @ x, rtol=1e-5, atol=1e-4)
        and torch.equal(affine, (x.bfloat16() * x.bfloat16() - 1.5).float())
    )


def unreliable() -> frozenset[torch.dtype]:
    """Returns the dtypes for which a small kernel of casts, dots, arithmetic and constants disagrees with torch."""
    return frozenset(dtype for dtype in NARROW.values() if not _works(dtype))
