"""Floating-point formats, and the descales that go with 8-bit ones."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from attncheck.attention.random import Draw

FP8_P_GAIN = 256  # kernels scale P by up to this before rounding it to fp8, so that small probabilities survive
_DESCALES = (1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 3.5, 4.0)
_FLOAT32_BITS = 24  # significant ones
# The truth is no more exact than float64, which is therefore held to float32's budget. For e5m2fnuz, `torch.finfo`
# gives half the real step.
_ROUNDS_AS = {torch.float64: torch.float32, torch.float8_e5m2fnuz: torch.float8_e5m2}


def coarse(x: Tensor, bits: int = 3) -> Tensor:
    """Returns positive float32 values, rounded up to this many significant bits."""
    dropped = 2 ** (_FLOAT32_BITS - bits) - 1
    return ((x.view(torch.int32) + dropped) & ~dropped).view(torch.float32)


def spread(descale: Tensor, x: Tensor) -> Tensor:
    """Returns a descale, (1,) or (B, Hk), shaped to broadcast against x (B, S, H, D)."""
    if descale.ndim < 2:
        return descale
    return descale.repeat_interleave(x.shape[2] // descale.shape[1], 1)[:, None, :, None]


@dataclass(frozen=True)
class FloatFormat:
    dtype: torch.dtype

    @property
    def is_fp8(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def out_dtype(self) -> torch.dtype:
        """The dtype of the results for inputs in this format."""
        return torch.bfloat16 if self.is_fp8 else self.dtype

    @property
    def unit(self) -> float:
        """The largest relative rounding error."""
        return torch.finfo(_ROUNDS_AS.get(self.dtype, self.dtype)).eps / 2

    @property
    def tiny(self) -> float:
        """The largest absolute rounding error among the subnormals."""
        return self.unit * max(torch.finfo(dtype).smallest_normal for dtype in (self.dtype, torch.float32))

    @property
    def p_gain(self) -> float:
        """The power of two by which a kernel can scale probabilities before it rounds them to this format."""
        return min(FP8_P_GAIN, 2 ** math.floor(math.log2(torch.finfo(self.dtype).max))) if self.is_fp8 else 1

    def encode(self, x: Tensor, descale: Tensor | None = None) -> Tensor:
        limit = torch.finfo(self.dtype).max
        return (x if descale is None else x / spread(descale, x)).clamp(-limit, limit).to(self.dtype)

    @staticmethod
    def decode(codes: Tensor, descale: Tensor | None = None) -> Tensor:
        return codes.float() if descale is None else codes.float() * spread(descale, codes)

    def snap(self, x: Tensor, descale: Tensor | None = None) -> Tensor:
        """Returns the nearest values that the format holds. Those of an fp8 format stay in float32."""
        return self.decode(self.encode(x, descale), descale) if self.is_fp8 else x.to(self.dtype)

    def draw_descale(self, kind: str, name: str, x: Tensor, kv_heads: int, draw: Draw) -> Tensor:
        """Returns float32 (1,), or (B, Hk) for `head`. `kind` is a word of the `descale` axis."""
        if kind == "amax" and x.numel():  # codes fill the dtype's range, as after calibration
            return coarse((x.abs().max().clamp(min=1.0) * (1 / torch.finfo(self.dtype).max)).view(1))
        shape = (x.shape[0], kv_heads) if kind == "head" else (1,)
        descales = torch.tensor(_DESCALES, dtype=torch.float32, device=x.device)
        return descales[draw.integers(f"{name}_descale", len(_DESCALES), *shape)]
