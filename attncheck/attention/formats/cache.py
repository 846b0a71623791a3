"""The base of quantised caches, in which each group of channels in a row of K or V has a scale of its own."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from attncheck.attention.formats.floats import coarse

_SCALE_RANGE = (2.0**-12, 64.0)  # products stay exact in fp16, and 512 * scale, which some kernels form, stays finite


@dataclass(frozen=True)
class CacheFormat:
    groups: int = 1

    top: ClassVar[int]  # the code that stands for a group's largest magnitude

    def nearest_codes(self, x: Tensor) -> Tensor:
        """Returns the nearest codes, as float32."""
        raise NotImplementedError

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the stored tensor for values from `snap`, and its scales (..., 1) unless it holds them itself."""
        raise NotImplementedError

    def decode_source(self, name: str) -> tuple[str, str]:
        """Returns a reproducer's definitions, and its expression for the float64 rows of sequence b in "k" or "v"."""
        raise NotImplementedError

    def snap(self, x: Tensor) -> Tensor:
        """Returns values near x that the cache holds exactly. Each group uses its top code, so its scale is known."""
        groups, largest = self._grouped(x)
        codes = self.nearest_codes(groups / largest.clamp(min=2.0**-60) * self.top)
        return (codes * coarse(largest * (1 / self.top)).clamp(*_SCALE_RANGE)).flatten(-2)

    def _grouped(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns x as (..., groups, channels), and each group's largest magnitude."""
        groups = x.float().unflatten(-1, (self.groups, -1))
        return groups, groups.abs().amax(-1, keepdim=True)

    def _scaled(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns x as (..., groups, channels), and each group's scale."""
        groups, largest = self._grouped(x)
        return groups, (largest / largest.new_full(largest.shape, self.top)).where(largest > 0, 1.0)
