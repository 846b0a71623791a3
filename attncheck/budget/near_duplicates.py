"""Finds near-duplicate rows: rows so alike that their rounding errors add up instead of cancelling.

Repeated tokens and attention sinks have them. For m such rows the error of a sum is (Σ x)² rather than Σ x², so each
of them counts with the effective square (Σ x)² / m.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Past this many rows, they are counted in a sample. That keeps the cost linear, and errs towards a wider budget.
_MAX_CANDIDATES = 4096
_MIN_CANDIDATES = 256
_FREE_PAIRS = 2**24  # beyond these, the search may cost no more pairs than the attention itself has
_BLOCK_PAIRS = {"cpu": 2**19}
_DEFAULT_BLOCK_PAIRS = 2**24


@dataclass
class NearDuplicates:
    """Holds the counts and effective squares of the rows of K and V, or of Q and dO, each (B, H, S, D)."""

    count: Tensor | None  # (B, H, S, 1); None if every row is alone
    first: Tensor  # effective squares of K or Q
    second: Tensor  # of V or dO


def alone(first: Tensor, second: Tensor) -> NearDuplicates:
    return NearDuplicates(None, *(x.to(torch.float32, copy=True).square_() for x in (first, second)))


def find_near_duplicates(
    first: Tensor, second: Tensor, weight: Tensor, tolerances: Sequence[float], partners: int
) -> NearDuplicates:
    """Counts the rows of `first` (float64) whose scores typically differ by at most a tolerance.

    `weight` (B, H, 1, D) is what a unit step in each channel typically does to a score. With several tolerances, the
    largest result counts: a wider set of rows can cancel where a narrower one does not. `partners` is the length
    of the other sequence.
    """
    batch, heads, length, _ = first.shape
    features = (first - first.mean(-2, keepdim=True)) * weight
    rows = torch.cat((first, second, torch.ones_like(first[..., :1])), -1).float()
    # A stride near the golden ratio samples every period of a repeating pattern evenly.
    sampled = min(length, _MAX_CANDIDATES, max(_FREE_PAIRS // length, partners, _MIN_CANDIDATES))
    sample = torch.arange(sampled, device=first.device)
    if sampled < length:
        sample = (sample.double() * 0.6180339887498949 % 1 * length).long()
    candidate_rows = rows[:, :, sample] * (length / sampled)
    # |a - b|² = (-2a, |a|², 1) · (b, 1, |b|²), in one product.
    norms = features.square().sum(-1, keepdim=True)
    left = torch.cat((-2 * features, norms, torch.ones_like(norms)), -1)
    right = torch.cat((features, torch.ones_like(norms), norms), -1)[:, :, sample]

    effective = rows.square()  # the last channel is the count
    step = max(_BLOCK_PAIRS.get(first.device.type, _DEFAULT_BLOCK_PAIRS) // (batch * heads * sampled), 16)
    for start in range(0, length, step):
        part = slice(start, start + step)
        distance_squared = (left[:, :, part] @ right.mT).float()
        itself = torch.arange(length, device=first.device)[part, None] == sample
        distance_squared.masked_fill_(itself, torch.inf)
        for tolerance in tolerances:
            total = (distance_squared <= tolerance**2).float() @ candidate_rows + rows[:, :, part]
            effective[:, :, part] = torch.maximum(effective[:, :, part], total.square() / total[..., -1:])
    first_squares, second_squares, count = effective.split((first.shape[-1], second.shape[-1], 1), -1)
    return NearDuplicates(count, first_squares, second_squares)
