"""Random tensors that are the same, bit for bit, on every machine and device.

Each value is a hash of its index, in integer arithmetic. Whatever is built from these may use only operations that
IEEE 754 rounds exactly, one at a time: no transcendental function, no sum, no division by a Python number (which CUDA
turns into a product).
"""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from attncheck.cases.rng import stable_hash

LEVELS = 2**16  # distinct values of a draw
_NORMAL_GRID = 2.0**20  # quantiles are rounded to this grid, so the last bit of a maths library cannot show
# SplitMix64's increment, and its rounds as (shift, multiplier).
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


@functools.cache
def _normal_quantiles(device: torch.device) -> Tensor:
    centres = (torch.arange(LEVELS, dtype=torch.float64, device="cpu") + 0.5) / LEVELS
    return ((torch.special.ndtri(centres) * _NORMAL_GRID).round() / _NORMAL_GRID).float().to(device)


@dataclass(frozen=True)
class Draw:
    """A source of named random tensors. A tensor depends on the seed, its name and its shape alone."""

    seed: int
    device: torch.device

    def levels(self, name: str, *shape: int) -> Tensor:
        """int32, uniform in [0, LEVELS)."""
        count = math.prod(shape)
        words = torch.arange(-(-count // 4), dtype=torch.int64, device=self.device)
        words.mul_(_signed(_INCREMENT)).add_(_signed(stable_hash(self.seed, name, *shape)))
        for shift, multiplier in _ROUNDS:
            unsigned_shift = (words >> shift).bitwise_and_((1 << 64 - shift) - 1)
            words.bitwise_xor_(unsigned_shift).mul_(_signed(multiplier))
        return words.view(torch.int16)[:count].int().bitwise_and_(LEVELS - 1).view(shape)

    def integers(self, name: str, bound: int, *shape: int) -> Tensor:
        """int64 in [0, bound)."""
        return self.levels(name, *shape).long() * bound // LEVELS

    def uniform(self, name: str, *shape: int) -> Tensor:
        """float32 in [0, 1)."""
        return self.levels(name, *shape).float() * (1 / LEVELS)

    def normal(self, name: str, *shape: int) -> Tensor:
        """float32, standard normal out to 4.3 standard deviations."""
        return _normal_quantiles(self.device).index_select(0, self.levels(name, *shape).flatten()).view(shape)
