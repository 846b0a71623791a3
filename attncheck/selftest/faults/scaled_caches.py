"""Faults in decoding a quantised cache."""

import torch
from torch import Tensor

from attncheck.selftest.correct import Flash
from attncheck.selftest.faults.fault import FaultClass

fault = FaultClass("Scaled caches")


@fault("cache=e4m3|nvfp4")
class CacheDescaleOfKForV(Flash):
    """K's scale for the whole cache is used for V too."""

    def descale(self, name: str) -> Tensor | None:
        return super().descale("k" if name == "v" and self.call.case.cache != "none" else name)


@fault("cache=int8")
class Int8ScaleOfFirstHead(Flash):
    """Every head gets the first one's scale for that token."""

    def cache_scale(self, name: str) -> Tensor | None:
        scale = super().cache_scale(name)
        return scale[..., :1] if scale is not None and self.call.case.cache == "int8" else scale


@fault("cache=mxfp8|nvfp4")
class BlockScalesInterleaved(Flash):
    """The scales of a row are taken to alternate between neighbouring channels, and not to cover blocks of them."""

    def block_of_channel(self, channels: int, blocks: int) -> Tensor:
        return self.arange(channels) % blocks


@fault("cache=nvfp4")
class HighNibbleFirst(Flash):
    """The two codes of a byte are exchanged."""

    def nibbles(self, pairs: Tensor) -> Tensor:
        return super().nibbles(pairs).unflatten(-1, (-1, 2)).flip(-1).flatten(-2)


@fault("dtype=e4m3fnuz|e5m2fnuz")
class FnuzWithUsualBias(Flash):
    """AMD's fp8 codes are read with the usual exponent bias, which doubles them."""

    def decode(self, name: str, x: Tensor) -> Tensor:
        return super().decode(name, x) * (2 if x.dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz) else 1)
