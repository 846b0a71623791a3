"""Exact tests that a dropout mask is what independent coin flips would give."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attncheck.cases.grid import MAX_CASES

# A right kernel fails a whole run with probability under 1e-6. Each case gets its share of the largest run allowed,
# so that its verdict does not depend on which other cases are run.
CASE_ALPHA = 1e-6 / MAX_CASES
_LAGS = (1, 2, 3, 4, 8, 16, 32, 64, 128, 256)  # neighbours, and the tile sizes at which a mask might repeat


@dataclass
class Counts:
    """One family of tests: in each, `dropped` is binomial over `draws` with the dropout rate if the kernel is right."""

    complaint: str
    dropped: Tensor
    draws: Tensor


def rate_tests(dropped: Tensor, drawn: Tensor, axes: dict[str, tuple[int, ...]]) -> Iterator[Counts]:
    """Yields a test of the drop rate for each entry of `axes`, which names the axes to sum the counts over."""
    for what, summed in axes.items():
        yield Counts(f"the drop rate {what} is off", dropped.sum(summed), drawn.sum(summed))


def _given(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor], complaint: str) -> Counts:
    """Returns a test that the second mask drops at the usual rate where the first dropped a key."""
    draws = first[0] & second[1]
    return Counts(complaint, (draws & second[0]).sum(), draws.sum())


def lag_tests(dropped: Tensor, visible: Tensor, axis: int, what: str) -> Iterator[Counts]:
    """Yields tests of elements a lag apart along one axis. None is in two pairs, which keeps each test exact."""
    size = dropped.shape[axis]
    for lag in (lag for lag in _LAGS if lag < size):
        index = torch.arange(size - lag, device=dropped.device)
        index = index[index // lag % 2 == 0]
        first, second = ((dropped.index_select(axis, i), visible.index_select(axis, i)) for i in (index, index + lag))
        yield _given(first, second, f"{what} {lag} apart do not draw independently")


def diagonal_tests(dropped: Tensor, visible: Tensor) -> Iterator[Counts]:
    """Yields tests that a row is not a shifted copy of the one before, as it is with a counter such as row + key."""
    rows, keys = dropped.shape[-2] // 2 * 2, dropped.shape[-1]
    for shift in (lag for lag in _LAGS if lag < keys):
        for a, b in ((slice(shift, None), slice(-shift)), (slice(-shift), slice(shift, None))):
            upper, lower = (..., slice(0, rows, 2), a), (..., slice(1, rows, 2), b)
            complaint = f"each row repeats the one before, shifted by {shift}"
            yield _given((dropped[upper], visible[upper]), (dropped[lower], visible[lower]), complaint)


def at_least(hits: NDArray[Any], draws: NDArray[Any], p: float) -> NDArray[Any]:
    """Returns the binomial distribution's upper tail. `scipy.stats` has it too, but takes a second to import."""
    from scipy.special import betainc

    return np.where(hits > 0, betainc(np.maximum(hits, 1), draws - hits + 1, p), 1.0)


def first_rejection(families: list[Counts], p: float, step: float) -> str:
    """Returns the first complaint that no drop rate within `step` of p explains, or "". It corrects by Bonferroni."""
    sizes = [family.draws.numel() for family in families]
    dropped, draws = (
        torch.cat([getattr(f, n).flatten() for f in families]).cpu().numpy() for n in ("dropped", "draws")
    )
    # Many tests have the same counts.
    (unique_dropped, unique_draws), inverse = np.unique(np.stack((dropped, draws)), axis=1, return_inverse=True)
    too_few = at_least(unique_draws - unique_dropped, unique_draws, 1 - max(p - step, 0))
    too_many = at_least(unique_dropped, unique_draws, min(p + step, 1))
    p_values = 2 * np.minimum(too_few, too_many)[inverse.ravel()]
    start = 0
    for family, size in zip(families, sizes, strict=True):
        worst = start + int(p_values[start : start + size].argmin())
        if not p_values[worst] >= CASE_ALPHA / len(families) / size:
            return (
                f"{family.complaint}: {dropped[worst]:,} of {draws[worst]:,} dropped "
                f"({dropped[worst] / draws[worst]:.4f}) for p = {p:g}"
            )
        start += size
    return ""


def keep_rate(dropped: int, draws: int) -> dict[str, float | None]:
    """Returns the measured keep rate with its exact 99.9% interval."""
    from scipy.special import betaincinv

    if not draws:
        return {}
    kept = draws - dropped
    low = float(betaincinv(kept, dropped + 1, 0.0005)) if kept else 0.0
    high = float(betaincinv(kept + 1, dropped, 0.9995)) if dropped else 1.0
    return {"keep_rate": kept / draws, "keep_rate_low": low, "keep_rate_high": high, "draws": draws}
