"""Draws the same bits as `Draw.normals`, in one launch for each tensor."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from attncheck.attention import random
from attncheck.attention.random import Draw, Shapes
from attncheck.fused_ref import tiles

_TILE = 1024
_INCREMENT = tl.constexpr(random.INCREMENT)
_SHIFT_1, _MULTIPLIER_1, _SHIFT_2, _MULTIPLIER_2, _SHIFT_3, _ = (tl.constexpr(x) for r in random.ROUNDS for x in r)


@triton.jit(do_not_specialize=["key", "size"])
def normal_kernel(Out: tl.tensor, Quantiles: tl.tensor, key: tl.int64, size: tl.int64, TILE: tl.constexpr) -> None:
    """Draws normal values. Each word of SplitMix64 gives four 16-bit indices into the table of quantiles."""
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    word = key.to(tl.int64).to(tl.uint64, bitcast=True) + (at // 4).to(tl.uint64) * _INCREMENT
    word = (word ^ (word >> _SHIFT_1)) * _MULTIPLIER_1
    word = (word ^ (word >> _SHIFT_2)) * _MULTIPLIER_2
    word = word ^ (word >> _SHIFT_3)
    level = (word >> (at % 4 * 16).to(tl.uint64)).to(tl.int32) & 0xFFFF
    tl.store(Out + at, tl.load(Quantiles + level), mask=at < size)


class FusedDraw(Draw):
    def normals(self, shapes: Shapes) -> dict[str, Tensor]:
        quantiles, drawn = random.normal_quantiles(self.device), {}
        for name, shape in shapes.items():
            out = drawn[name] = quantiles.new_empty(tuple(shape))
            if size := out.numel():
                grid, key = (-(-size // _TILE),), self.key(name, shape)
                tiles.launch(normal_kernel, grid, out, quantiles, key, size, sizes=(_TILE,))
        return drawn


@functools.cache
def builds_on(device: torch.device) -> bool:
    try:
        FusedDraw(0, device).normal("", 1)
    except Exception:  # Triton needs a C compiler, and fails in many ways without one
        return False
    return True
