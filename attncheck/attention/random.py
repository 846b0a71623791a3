"""Random tensors that are the same, bit for bit, on every machine and device.

Each value is a hash of its index, in integer arithmetic. Whatever is built from these may use only operations that
IEEE 754 rounds exactly, one at a time: no transcendental function, no sum, no division by a Python number (which CUDA
turns into a product).
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attncheck.cases.rng import stable_hash

LEVELS = 2**16  # distinct values of a draw
_NORMAL_GRID = 2.0**20  # quantiles are rounded to this grid, so the last bit of a maths library cannot show
# SplitMix64's increment, and its rounds as (shift, multiplier).
INCREMENT = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_LEVELS_PER_WORD = 4
_JOINED_WORDS = 2**20  # the most that several tensors are drawn in together; more would only raise the peak of memory

Shapes = Mapping[str, Sequence[int]]


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _words(shape: Sequence[int]) -> int:
    return -(-math.prod(shape) // _LEVELS_PER_WORD)


def _parted(joined: Tensor, shapes: Shapes) -> dict[str, Tensor]:
    parts = joined.split([_LEVELS_PER_WORD * _words(shape) for shape in shapes.values()])
    return {name: x[: math.prod(shape)].view(shape) for (name, shape), x in zip(shapes.items(), parts, strict=True)}


@functools.cache
def normal_quantiles(device: torch.device) -> Tensor:
    centres = (torch.arange(LEVELS, dtype=torch.float64, device="cpu") + 0.5) / LEVELS
    return ((torch.special.ndtri(centres) * _NORMAL_GRID).round() / _NORMAL_GRID).float().to(device)


@dataclass(frozen=True)
class Draw:
    """A source of named random tensors. A tensor depends on the seed, its name and its shape alone."""

    seed: int
    device: torch.device

    def key(self, name: str, shape: Sequence[int]) -> int:
        """Returns the generator's first state for a tensor, as an int64."""
        return _signed(stable_hash(self.seed, name, *shape))

    def _joined_levels(self, shapes: Shapes) -> Tensor:
        """Returns the levels of all the tensors end to end, each padded to whole words."""
        sizes = [_words(shape) for shape in shapes.values()]
        words = torch.arange(sum(sizes), dtype=torch.int64, device=self.device).mul_(_signed(INCREMENT))
        first = 0
        for (name, shape), own in zip(shapes.items(), words.split(sizes), strict=True):
            own.add_(_signed(self.key(name, shape) - first * INCREMENT))  # each counts from 0
            first += len(own)
        for shift, multiplier in ROUNDS:
            unsigned_shift = (words >> shift).bitwise_and_((1 << 64 - shift) - 1)
            words.bitwise_xor_(unsigned_shift).mul_(_signed(multiplier))
        return words.view(torch.int16).int().bitwise_and_(LEVELS - 1)

    def levels(self, name: str, *shape: int) -> Tensor:
        """Returns int32 values that are uniform in [0, LEVELS)."""
        return _parted(self._joined_levels({name: shape}), {name: shape})[name]

    def integers(self, name: str, bound: int, *shape: int) -> Tensor:
        """Returns int64 values in [0, bound)."""
        return self.levels(name, *shape).long() * bound // LEVELS

    def uniform(self, name: str, *shape: int) -> Tensor:
        """Returns float32 values in [0, 1)."""
        return self.levels(name, *shape).float() * (1 / LEVELS)

    def normal(self, name: str, *shape: int) -> Tensor:
        """Returns float32 values that are standard normal, out to 4.3 standard deviations."""
        return self.normals({name: shape})[name]

    def normals(self, shapes: Shapes) -> dict[str, Tensor]:
        """Returns `normal` for each name. Small tensors are drawn together, which saves launches on a GPU."""
        if len(shapes) > 1 and sum(map(_words, shapes.values())) > _JOINED_WORDS:
            return {name: self.normal(name, *shape) for name, shape in shapes.items()}
        return _parted(normal_quantiles(self.device).index_select(0, self._joined_levels(shapes)), shapes)
