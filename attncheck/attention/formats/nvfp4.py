"""An NVFP4 cache: e2m1 codes, two to a byte, times an e4m3 scale for each 16, times one for the whole tensor."""

from itertools import pairwise

import torch
from torch import Tensor

from attncheck.attention.formats.cache import CacheFormat, Encoded

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of the codes 0 to 7; the fourth bit is the sign
_E2M1 = (*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES))
_DESCALES = {"k": 3 / 16, "v": 3 / 32}  # two significant bits, so that code * scale * descale has at most bf16's eight
_SCALE_RANGE = (2.0**-6, 448.0)  # e4m3's normal numbers

_DECODE = f"""\
def from_e2m1(pairs):  # two codes to a byte, the low half first
    codes = torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2).long()
    magnitudes = torch.tensor({_MAGNITUDES}, dtype=torch.float64, device=device)
    return magnitudes[codes % 8] * (1 - codes // 8 * 2)
"""


def from_e2m1(pairs: Tensor) -> Tensor:
    """Returns the float32 values of uint8 pairs of codes, the low half first."""
    codes = torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2).long()
    return torch.tensor(_E2M1, dtype=torch.float32, device=pairs.device)[codes]


class Nvfp4(CacheFormat):
    top, block = 6, 16

    def snap(self, x: Tensor, name: str) -> Tensor:
        pairs, scale, descale = self.encode(x, name)
        assert scale is not None and descale is not None
        return from_e2m1(pairs) * scale.repeat_interleave(self.block, -1) * descale

    def encode(self, x: Tensor, name: str) -> Encoded:
        descale = torch.tensor([_DESCALES[name]], dtype=torch.float32, device=x.device)
        groups, scale = self._scaled(x / descale)
        scale = scale.clamp(*_SCALE_RANGE).to(torch.float8_e4m3fn).float()
        midpoints = groups.new_tensor([(low + high) / 2 for low, high in pairwise(_MAGNITUDES)])
        magnitudes = torch.bucketize((groups / scale).abs().contiguous(), midpoints)
        codes = (magnitudes + len(_MAGNITUDES) * (groups < 0)).flatten(-2).to(torch.uint8)
        return Encoded(codes[..., 0::2] | codes[..., 1::2] << 4, scale.flatten(-2), descale)

    def decode_source(self, name: str) -> tuple[str, str]:
        return _DECODE, f"from_e2m1(keys({name}, b)) * keys({name}_scale, b).repeat_interleave({self.block}, -1)"
