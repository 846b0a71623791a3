"""An e4m3 cache with a float32 scale for each row."""

import torch
from torch import Tensor

from attncheck.attention.formats.cache import CacheFormat, Encoded


class Fp8Rows(CacheFormat):
    top = 448

    def nearest_codes(self, x: Tensor) -> Tensor:
        return x.to(torch.float8_e4m3fn).float()

    def encode(self, x: Tensor, name: str) -> Encoded:
        groups, scale = self._scaled(x)
        return Encoded((groups / scale).flatten(-2).to(torch.float8_e4m3fn), scale.flatten(-2))
