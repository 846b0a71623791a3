"""A block of the score matrix, and the logical positions in it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attncheck.attention.tensors import uploaded

if TYPE_CHECKING:
    from attncheck.attention.problem import Problem


@dataclass(frozen=True)
class Block:
    """A block holds n queries and m keys of b sequences, and all heads. Its tensors broadcast to (b, H, n, m)."""

    problem: Problem
    batch: slice
    rows: slice
    keys: slice

    @classmethod
    def whole(cls, problem: Problem) -> Block:
        batch, _, q_len, kv_len = problem.shape
        return cls(problem, slice(0, batch), slice(0, q_len), slice(0, kv_len))

    @property
    def at_rows(self) -> tuple[slice, slice, slice]:
        return self.batch, slice(None), self.rows

    @property
    def at_keys(self) -> tuple[slice, slice, slice]:
        return self.batch, slice(None), self.keys

    def of(self, x: Tensor) -> Tensor:
        """Returns this block's part of a tensor that broadcasts to (B, H, Sq, Sk)."""
        wanted = (self.batch, slice(None), self.rows, self.keys)
        return x[tuple(part if size > 1 else slice(None) for part, size in zip(wanted, x.shape, strict=True))]

    def _positions(self, part: slice, axis: int) -> Tensor:
        shape = [-1 if other == axis else 1 for other in range(4)]
        return torch.arange(part.start, part.stop, device=self.problem.q.device).view(shape)

    def _by_sequence(self, numbers: list[int]) -> Tensor | int:
        if len(set(numbers)) == 1:
            return numbers[0]
        return uploaded(numbers, self.problem.q.device).view(-1, 1, 1, 1)

    @cached_property
    def query(self) -> Tensor:
        return self._positions(self.rows, 2)

    @cached_property
    def key(self) -> Tensor:
        return self._positions(self.keys, 3)

    @property
    def indices(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The batch, head, query and key index, as a user's function takes them."""
        return self._positions(self.batch, 0), self._positions(slice(0, self.problem.shape[1]), 1), self.query, self.key

    @cached_property
    def diagonal(self) -> Tensor:
        """The key at which each query stands."""
        return self.query + self._by_sequence(self.problem.offsets[self.batch])

    @property
    def diagonal_range(self) -> tuple[int, int]:
        """The least and the greatest of `diagonal`."""
        offsets = self.problem.offsets[self.batch]
        return self.rows.start + min(offsets), self.rows.stop - 1 + max(offsets)

    @cached_property
    def allowed(self) -> Tensor:
        """bool: the pairs that no option hides, whether or not they lie within their sequence."""
        allowed = torch.ones_like(self.key, dtype=torch.bool)
        for option in self.problem.options:
            if (visible := option.visible(self)) is not None:
                allowed = allowed & visible
        return allowed

    @cached_property
    def visible(self) -> Tensor:
        """bool: the pairs that exist and that no option hides."""
        if self.problem.q_lens is None and self.problem.kv_lens is None:
            return self.allowed
        queries, keys = (self._by_sequence(list(side)) for side in zip(*self.problem.lengths[self.batch], strict=True))
        return self.allowed & (self.query < queries) & (self.key < keys)

    @property
    def is_all_visible(self) -> bool:
        """Whether the lengths and the masks' reach alone show that no pair is hidden."""
        problem = self.problem
        (left, right), (lowest, highest) = problem.reach, self.diagonal_range
        in_band = problem.has_only_bands and highest - left <= self.keys.start and self.keys.stop - 1 <= lowest + right
        return in_band and all(n >= self.rows.stop and m >= self.keys.stop for n, m in problem.lengths[self.batch])

    def masked(self, scores: Tensor) -> Tensor:
        """Returns the scores with -inf in the pairs that are not visible."""
        return scores if self.is_all_visible else scores.where(self.visible, -torch.inf)

    def dropout(self, dtype: torch.dtype) -> Tensor | None:
        """Returns Z, the dropout mask divided by 1 - p."""
        keep = self.problem.keep
        return None if keep is None else self.of(keep).to(dtype) / (1 - self.problem.dropout)
