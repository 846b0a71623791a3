"""The hopper path: plain dense attention in Gluon, in which one warp loads tiles while others multiply them.

Gluon's interface changes between releases of Triton, so the kernels are imported only where they are to run.
"""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType, NoneType

import torch
import triton
from torch import Tensor

from attncheck.kernels import interpreter, variants
from attncheck.kernels.options import HALF, TENSOR_OPTIONS, Options, Sizes

_TRITON_RELEASE = "3.6."
_CAPABILITY = (9, 0)
_DIMS = (64, 128)


@functools.cache
def runs_on(device: torch.device) -> bool:
    is_compiled = device.type == "cuda" and not torch.version.hip and not interpreter.active()
    is_tested = triton.__version__.startswith(_TRITON_RELEASE)
    return is_compiled and is_tested and torch.cuda.get_device_capability(device) == _CAPABILITY


@functools.cache
def launchers() -> ModuleType:
    return importlib.import_module(f"{__name__}.calls")


def takes(operands: Sequence[Tensor], o: Options, sizes: Sizes) -> bool:
    """Returns whether this path covers a call whose operands begin with q, k and v. Every query must see a key."""
    q, k = operands[:2]
    return (
        q.dtype == k.dtype in HALF
        and sizes.dim == sizes.v_dim in _DIMS
        and sizes.q_len > variants.DECODE_ROWS
        and _has_plain_options(o)
        and (o.causal != "bottom_right" or sizes.q_len <= sizes.kv_len)
        and all(map(variants.is_dense, operands))
        and all(map(variants.is_aligned, operands))
        and runs_on(q.device)
    )


def _has_plain_options(o: Options) -> bool:
    has_tensors = set(map(type, o[:TENSOR_OPTIONS])) != {NoneType}
    has_numbers = max(o.left, o.right) >= 0 or o.chunk or o.softcap or o.dropout or o.splits > 1 or o.shared_kv
    return not (has_tensors or has_numbers) and (o.scale is None or o.scale > 0)
