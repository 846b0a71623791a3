"""Device functions: from products to scores, and dropout.

Plain variants keep scores in base 2, which saves a multiplication for each. The others keep natural units, in which a
bias near the float32 limit still fits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attncheck.kernels.arguments import Rules
from attncheck.kernels.geometry import Rows, Sequence, given
from attncheck.kernels.memory import cell, descale

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
INF = tl.constexpr(float("inf"))


class Cells(NamedTuple):
    """The coordinates of a tile of scores, each broadcastable to it. Keys may run along either axis."""

    head: Any
    query: Any
    key: Any
    visible: Any


@triton.jit
def cells_of(rows: Rows, first_key: tl.tensor, cfg: tl.constexpr) -> Cells:
    """Returns the coordinates of a (queries, keys) tile."""
    key = first_key + tl.arange(0, cfg.keys)[None, :]
    visible = (key >= rows.first_key[:, None]) & (key < rows.end_key[:, None])
    return Cells(rows.head[:, None], rows.query[:, None], key, visible)


@triton.jit
def to_units(x: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return x * LOG2_E if cfg.plain else x


@triton.jit
def from_units(x: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return x * LN_2 if cfg.plain else x


@triton.jit
def power(x: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return tl.exp2(x) if cfg.plain else tl.exp(x)


@triton.jit
def finite_or_zero(peak: tl.tensor) -> tl.tensor:
    """Returns the peak with 0 for -inf. In a row that has seen no key, -inf minus the peak would be NaN."""
    return tl.where(peak == -INF, 0.0, peak)


@triton.jit
def score_scale(seq: Sequence, rules: Rules, cfg: tl.constexpr) -> tl.tensor:
    return to_units(rules.scale * descale(rules.q_descale, seq) * descale(rules.k_descale, seq), cfg)


@triton.jit
def _tanh(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns tanh(x) and its derivative, each to a few ulps. The hardware's tanh has 11 bits."""
    decay = tl.exp(-2.0 * tl.abs(x))
    inverse = 1.0 / (1.0 + decay)
    far = (1.0 - decay) * inverse
    # 1 - decay cancels near 0. There, five terms of Lambert's continued fraction are within 1e-9.
    square = x * x
    near = x - x * square * (315.0 + 14.0 * square) / (945.0 + square * (420.0 + 15.0 * square))
    return tl.where(square < 0.4, near, tl.where(x < 0, -far, far)), 4.0 * decay * inverse * inverse


@triton.jit
def scores_of(
    scaled: tl.tensor, cells: Cells, seq: Sequence, rules: Rules, MASKED: tl.constexpr, cfg: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns scores from scaled products, -inf where hidden, and the derivative of the softcap."""
    scores = scaled
    cap_slope = tl.full(scaled.shape, 1.0, tl.float32)
    if not cfg.plain:
        if rules.softcap > 0:
            capped, cap_slope = _tanh(scores / rules.softcap)
            scores = capped * rules.softcap
        if given(rules.float_bias.ptr):
            scores += _look_up(rules.float_bias, cells, seq)
        if given(rules.half_bias.ptr):
            scores += _look_up(rules.half_bias, cells, seq).to(tl.float32)
        if given(rules.slopes.ptr):
            slope = tl.load(cell(rules.slopes, seq.batch, cells.head, 0, 0))
            scores -= slope * tl.abs(cells.query + seq.offset - cells.key).to(tl.float32)
        if given(rules.mask.ptr):
            # A ceiling of ±inf, not a select: Triton fails when it moves a loaded boolean tile through shared memory.
            scores = tl.minimum(scores, (_look_up(rules.mask, cells, seq).to(tl.float32) - 0.5) * INF)
    if MASKED:
        scores = tl.where(cells.visible, scores, -INF)
    return scores, cap_slope


@triton.jit
def _look_up(x: tl.tensor, cells: Cells, seq: Sequence) -> tl.tensor:
    return tl.load(cell(x, seq.batch, cells.head, cells.query, cells.key), mask=cells.visible, other=0)


@triton.jit
def kept(cells: Cells, seq: Sequence, rules: Rules) -> tl.tensor:
    """Returns the dropout mask as ones and zeros. The Philox counter is the position itself, whatever the tiling."""
    draws, _b, _c, _d = tl.philox(tl.load(rules.seed), cells.key, cells.query, cells.head, seq.batch)
    return tl.where(draws.to(tl.int32, bitcast=True) >= rules.drop_below, 1.0, 0.0)
