"""An e4m3 cache with a float32 scale for each row."""

import torch
from torch import Tensor

from attncheck.attention.formats.cache import CacheFormat


class Fp8Rows(CacheFormat):
    top = 448

    def nearest_codes(self, x: Tensor) -> Tensor:
        return x.to(torch.float8_e4m3fn).float()

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        groups, scale = self._scaled(x)
        return (groups / scale).flatten(-2).to(torch.float8_e4m3fn), scale.flatten(-2)

    def decode_source(self, name: str) -> tuple[str, str]:
        return "", f"keys({name}.detach().double(), b) * keys({name}_scale, b)[..., None]"
