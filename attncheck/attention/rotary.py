"""Rotary position embedding (RoPE) inside the kernel.

A problem holds its queries and keys as already rotated, in float64, so the reference needs no step for it. Storing the
problem turns them back, and the budget allows for the rounding of the kernel's own rotation.
"""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from attncheck.attention.option import Sequences
from attncheck.attention.random import Draw

NOT_ROTATED = -1  # as a position: the key was rotated when it entered the cache


@dataclass(frozen=True)
class Rotary:
    cos: Tensor  # (positions, r / 2)
    sin: Tensor
    interleaved: bool  # pairs are neighbouring channels; otherwise they are r / 2 apart
    first: int  # the first of the r channels that are rotated
    q_positions: Tensor  # int64 (B, Sq)
    k_positions: Tensor  # int64 (B, Sk)

    @property
    def pairs(self) -> tuple[slice, slice]:
        """The first and the second channel of each pair."""
        start, half = self.first, self.cos.shape[1]
        if self.interleaved:
            return slice(start, start + 2 * half, 2), slice(start + 1, start + 2 * half, 2)
        return slice(start, start + half), slice(start + half, start + 2 * half)

    def part(self, batch: Sequences, rows: slice, keys: slice) -> "Rotary":
        q_positions, k_positions = self.q_positions[batch, rows], self.k_positions[batch, keys]
        return dataclasses.replace(self, q_positions=q_positions, k_positions=k_positions)

    def _angles(self, name: str, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns cos and sin for the rows of "q" or "k", (B, S, 1, r / 2), and which rows are rotated."""
        positions = self.q_positions if name == "q" else self.k_positions
        positions = pad(positions, (0, x.shape[1] - positions.shape[1]), value=NOT_ROTATED)  # a diagnosis may add keys
        rotated, at = (positions != NOT_ROTATED)[..., None, None], positions.clamp(min=0)[..., None]
        return self.cos.double()[at], self.sin.double()[at], rotated

    def rotate(self, name: str, x: Tensor, *, back: bool = False) -> Tensor:
        """Returns "q" or "k" (B, S, H, D) rotated, in float64. `back` inverts that."""
        cos, sin, rotated = self._angles(name, x)
        if back:  # rounded tables do not quite lie on the unit circle
            norm = cos * cos + sin * sin
            cos, sin = cos / norm, -sin / norm
        x, (first, second) = x.double(), self.pairs
        result = x.clone()
        result[..., first] = x[..., first] * cos - x[..., second] * sin
        result[..., second] = x[..., first] * sin + x[..., second] * cos
        return result.where(rotated, x)

    def rounded_squares(self, name: str, x: Tensor) -> Tensor:
        """Returns, for each element of a rotated x, the sum of the squares of its two products and of itself.

        A kernel may round all three. The result is 0 where nothing is rotated.
        """
        cos, sin, rotated = self._angles(name, x)
        before, (first, second) = self.rotate(name, x, back=True), self.pairs
        squares = torch.zeros_like(before)
        for own, other in ((first, second), (second, first)):
            products = (before[..., own] * cos).square() + (before[..., other] * sin).square()
            squares[..., own] = products + x[..., own].square()
        return squares.where(rotated, 0)


def draw_tables(draw: Draw, positions: int, channels: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns cos and sin of angles that are unrelated to each other, so that any wrong position or pair shows.

    They come from the tangent of the half angle, which needs no function whose last bit differs between machines.
    """
    tangent = draw.uniform("rope", positions, channels // 2) * 2 - 1
    sign = draw.integers("rope_sign", 2, positions, channels // 2) * 2 - 1
    square = tangent * tangent
    return ((1 - square) * sign / (1 + square)).to(dtype), (2 * tangent / (1 + square)).to(dtype)
