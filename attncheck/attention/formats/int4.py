"""The int4 cache of xformers. The docstring of `Call` describes how it is packed."""

import torch
from torch import Tensor

from attncheck.attention.formats.cache import CacheFormat, Encoded

_DECODE = """\
def from_int4(words, groups={groups}):  # each group's fp16 scale and shift, then eight codes to a word
    step, shift = words[..., :groups].contiguous().view(torch.float16).double().unflatten(-1, (-1, 2)).split(1, -1)
    codes = words[..., groups:, None] >> torch.arange(0, 32, 4, device=device) & 15
    return (codes.flatten(-2).unflatten(-1, (groups, -1)) * step + shift).flatten(-2)
"""


class Int4(CacheFormat):
    top = 7  # codes stand for -7 to 7 around a zero point

    def nearest_codes(self, x: Tensor) -> Tensor:
        return x.round()

    def encode(self, x: Tensor, name: str) -> Encoded:
        groups, scale = self._scaled(x)
        # Zero points alternate between 7 and 8, so that a kernel must read the shift.
        zero = self.top + (groups[..., :1] < 0).float()
        codes = (groups / scale + zero).round().flatten(-2).to(torch.uint8)
        nibbles = (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous().view(torch.int32)
        constants = torch.cat((scale, -zero * scale), -1).half().view(torch.int32).flatten(-2)
        return Encoded(torch.cat((constants, nibbles), -1))

    def decode_source(self, name: str) -> tuple[str, str]:
        return _DECODE.format(groups=self.groups), f"from_int4(keys({name}, b))"
