"""An e4m3 cache with one scale for all of K and one for all of V, beside half-precision queries."""

import torch
from torch import Tensor

from attncheck.attention.formats.cache import CacheFormat, Encoded
from attncheck.attention.formats.floats import FloatFormat

_E4M3 = FloatFormat(torch.float8_e4m3fn)
_DESCALES = {"k": 7 / 16, "v": 7 / 32}  # they differ, so that a kernel cannot take one for the other


class Fp8Tensor(CacheFormat):
    def snap(self, x: Tensor, name: str) -> Tensor:
        codes, _, descale = self.encode(x, name)
        return _E4M3.decode(codes, descale)

    def encode(self, x: Tensor, name: str) -> Encoded:
        descale = torch.tensor([_DESCALES[name]], dtype=torch.float32, device=x.device)
        return Encoded(_E4M3.encode(x.float(), descale), descale=descale)

    def decode_source(self, name: str) -> tuple[str, str]:
        return "", f"keys({name}.detach().double(), b)"
