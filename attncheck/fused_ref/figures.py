"""Computes `Comparison.figures` in one launch for each tensor, and one read from the device for them all."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from attncheck.fused_ref import tiles

_TILE = 512
_MAX_PROGRAMS = 512  # enough to fill a GPU, and few enough for the host to finish the reduction
_MAXIMA = ("max_error", "baseline_max", "sigmas", "fused_sigmas", "largest_sigma", "truth_sigmas")
_SUMS = ("mean_error", "baseline_mean", "dot", "value_norm", "truth_norm", "sigma_sum")


@triton.jit
def _ratio(error: tl.tensor, Bound: tl.tensor, at: tl.tensor, judged: tl.tensor) -> tl.tensor:
    bound = tl.load(Bound + at, mask=judged, other=1.0)
    return tl.where(bound > 0, error / bound, 0.0)  # a NaN σ bounds nothing


@triton.jit(do_not_specialize=["index", "size"])
def figures_kernel(
    Partial: tl.tensor,
    index: tl.tensor,
    Got: tl.tensor,
    Truth: tl.tensor,
    Baseline: tl.tensor,
    Sigma: tl.tensor,
    Bound: tl.tensor,
    FusedBound: tl.tensor,
    size: tl.int64,
    TILE: tl.constexpr,
) -> None:
    """Reduces one tensor's errors into Partial, which is (tensors, 12, programs): `_MAXIMA`, then `_SUMS`.

    A NaN that a maximum drops still shows in a sum.
    """
    zeros = tl.zeros([TILE], tl.float64)
    max_error, max_baseline, max_ratio, max_fused, max_sigma, max_truth = zeros, zeros, zeros, zeros, zeros, zeros
    errors, baselines, dot, got_squares, truth_squares, sigmas = zeros, zeros, zeros, zeros, zeros, zeros
    for tile in range(tl.program_id(0), tl.cdiv(size, TILE), tl.num_programs(0)):
        at = tl.arange(0, TILE).to(tl.int64) + tl.cast(tile, tl.int64) * TILE
        truth = tl.load(Truth + at, mask=at < size, other=float("inf"))
        judged = tl.abs(truth) < float("inf")
        truth, got = tl.where(judged, truth, 0.0), tl.load(Got + at, mask=judged, other=0.0).to(tl.float64)
        error, baseline = tl.abs(got - truth), tl.abs(tl.load(Baseline + at, mask=judged, other=0.0) - truth)
        sigma = tl.load(Sigma + at, mask=judged, other=0.0).to(tl.float64)
        max_error, max_baseline = tl.maximum(max_error, error), tl.maximum(max_baseline, baseline)
        max_ratio = tl.maximum(max_ratio, _ratio(error, Bound, at, judged))
        max_fused = tl.maximum(max_fused, _ratio(error, FusedBound, at, judged))
        max_truth = tl.maximum(max_truth, _ratio(tl.abs(truth), Bound, at, judged))
        max_sigma, sigmas = tl.maximum(max_sigma, sigma), sigmas + sigma
        errors, baselines, dot = errors + error, baselines + baseline, dot + got * truth
        got_squares, truth_squares = got_squares + got * got, truth_squares + truth * truth
    maxima = (max_error, max_baseline, max_ratio, max_fused, max_sigma, max_truth)
    sums = (errors, baselines, dot, got_squares, truth_squares, sigmas)
    column = Partial + index * 12 * tl.num_programs(0) + tl.program_id(0)
    for row in tl.static_range(6):
        tl.store(column + row * tl.num_programs(0), tl.max(maxima[row], 0))
    for row in tl.static_range(6):
        tl.store(column + (6 + row) * tl.num_programs(0), tl.sum(sums[row], 0))


def figures(compared: Sequence[Sequence[Tensor]]) -> list[dict[str, float] | None]:
    """Returns the figures of each (got, truth, baseline, σ, σ's bound, the bound for `fused`).

    They cover the elements whose truth is finite. An entry is None if any other value is not finite; that is rare, and
    the caller then computes it with torch.
    """
    sizes = [tensors[0].numel() for tensors in compared]
    programs = min(-(-max(sizes) // _TILE), _MAX_PROGRAMS)
    partial = compared[0][1].new_empty((len(compared), len(_MAXIMA) + len(_SUMS), programs), dtype=torch.float64)
    for index, (tensors, size) in enumerate(zip(compared, sizes, strict=True)):
        tiles.launch(figures_kernel, (programs,), partial, index, *map(tiles.dense, tensors), size, sizes=(_TILE,))
    on_host = partial.cpu().numpy()
    maxima, sums = on_host[:, : len(_MAXIMA)].max(2).tolist(), on_host[:, len(_MAXIMA) :].sum(2).tolist()
    return list(map(_named, maxima, sums, sizes))


def _named(maxima: list[float], sums: list[float], size: int) -> dict[str, float] | None:
    if not all(map(math.isfinite, sums)):
        return None
    found = dict(zip((*_MAXIMA, *_SUMS), maxima + sums, strict=True))
    del found["sigma_sum"]
    means = {name: found[name] / size for name in ("mean_error", "baseline_mean")}
    return found | means | {name: found[name] ** 0.5 for name in ("value_norm", "truth_norm")} | {"not_finite": 0}
