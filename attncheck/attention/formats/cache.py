"""The base of quantised caches, in which each group of channels in a row of K or V has a scale of its own."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from attncheck.attention.formats.floats import coarse

_SCALE_RANGE = (2.0**-12, 64.0)  # products stay exact in fp16, and 512 * scale, which some kernels form, stays finite


class Encoded(NamedTuple):
    codes: Tensor
    scale: Tensor | None = None  # float32 (..., groups); None if there is none, or if `codes` holds it
    descale: Tensor | None = None  # float32 (1,): a further factor for the whole tensor


@dataclass(frozen=True)
class CacheFormat:
    """The methods' `name` is "k" or "v"."""

    groups: int = 1

    top: ClassVar[float]  # the largest code
    block: ClassVar[int] = 0  # if not 0, each group has this many channels, however many groups that makes
    has_coarse_scales: ClassVar[bool] = False  # rows of normal values would nearly all have the same scale

    def nearest_codes(self, x: Tensor) -> Tensor:
        """Returns the nearest codes, as float32."""
        raise NotImplementedError

    def encode(self, x: Tensor, name: str) -> Encoded:
        """Returns the stored form of values that came from `snap`."""
        raise NotImplementedError

    def decode_source(self, name: str) -> tuple[str, str]:
        """Returns a reproducer's definitions, and its expression for sequence b's float64 rows before any descale."""
        spread = f".repeat_interleave({self.block}, -1)" if self.block else "[..., None]"
        return "", f"keys({name}.detach().double(), b) * keys({name}_scale, b){spread}"

    def snap(self, x: Tensor, name: str) -> Tensor:
        """Returns values near x that the cache holds exactly. Each group uses its top code, so its scale is known."""
        groups, largest = self._grouped(x)
        codes = self.nearest_codes(groups / largest.clamp(min=2.0**-60) * self.top)
        return (codes * coarse(largest * (1 / self.top)).clamp(*_SCALE_RANGE)).flatten(-2)

    def groups_in(self, channels: int) -> int:
        return channels // self.block if self.block else self.groups

    def _grouped(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns x as (..., groups, channels), and each group's largest magnitude."""
        groups = x.float().unflatten(-1, (self.groups_in(x.shape[-1]), -1))
        return groups, groups.abs().amax(-1, keepdim=True)

    def _scaled(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns x as (..., groups, channels), and each group's scale."""
        groups, largest = self._grouped(x)
        return groups, (largest / largest.new_full(largest.shape, self.top)).where(largest > 0, 1.0)
