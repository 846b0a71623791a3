"""Caches whose scales are powers of two: int8 with one for each token and head, and MXFP8 with one for each block.

MXFP8 has no other scales. An int8 code takes 7 of bf16's 8 bits, so with any other scale its value would not be exact.
"""

from typing import ClassVar

import torch
from torch import Tensor

from attncheck.attention.formats.cache import CacheFormat, Encoded
from attncheck.attention.formats.floats import coarse

_LEAST_SCALE = 2.0**-12  # products stay exact in fp16


class _PowerOfTwo(CacheFormat):
    dtype: ClassVar[torch.dtype]
    has_coarse_scales = True

    def _codes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        groups, least = self._scaled(x)
        scale = coarse(least, bits=1).clamp(min=_LEAST_SCALE)
        return self.nearest_codes(groups / scale), scale

    def snap(self, x: Tensor, name: str) -> Tensor:
        codes, scale = self._codes(x)
        return (codes * scale).flatten(-2)

    def encode(self, x: Tensor, name: str) -> Encoded:
        codes, scale = self._codes(x)
        return Encoded(codes.flatten(-2).to(self.dtype), scale.flatten(-2))


class Int8(_PowerOfTwo):
    top, dtype = 127, torch.int8

    def nearest_codes(self, x: Tensor) -> Tensor:
        return x.round()


class Mxfp8(_PowerOfTwo):
    top, dtype, block = 448, torch.float8_e4m3fn, 32

    def nearest_codes(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).float()
