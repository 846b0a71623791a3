"""Computes the terms of `noise.py` for one tile, under the same names. Each works on a matrix or on its transpose.

Products of variances run in bfloat16, which has float32's range. That moves σ by under 1%.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attncheck.attention.units import DOT32 as _DOT32
from attncheck.budget import noise
from attncheck.fused_ref import tiles
from attncheck.fused_ref.tiles import Head

DOT32 = tl.constexpr(_DOT32)
_FLOOR_SQUARED = tl.constexpr(noise.FLOOR**2)


class Roundings(NamedTuple):
    """Holds `noise.Units`, and what else the precision class decides, as float32 arguments."""

    p: Any
    p_tiny: Any
    ds_tiny: Any
    out: Any
    out_tiny: Any
    dot: Any
    score: Any
    operand: Any
    total: Any
    lse: Any
    denominator: Any  # of each term in the softmax's sum
    eager: Any  # 1 or 0
    dq_accumulations: Any
    dkv_accumulations: Any


class Row(NamedTuple):
    """Holds what the forward stores for each query, with an axis added to broadcast over the keys."""

    top: Any  # the largest score
    norm: Any  # P = exp(S - top) · norm, so this is also the largest P
    rel_row: Any


@triton.jit
def square(x: tl.tensor) -> tl.tensor:
    wide = x.to(tl.float32)
    return wide * wide


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16))


@triton.jit
def underflow(x: tl.tensor, tiny: tl.tensor) -> tl.tensor:
    return square(tl.minimum(tl.abs(x), tiny))


@triton.jit
def stored(u: Roundings, x: tl.tensor) -> tl.tensor:
    return square(u.out * x.to(tl.float32)) + u.out_tiny * u.out_tiny


@triton.jit
def larger(independent: tl.tensor, same_signed: tl.tensor) -> tl.tensor:
    return tl.maximum(independent, square(same_signed), tl.PropagateNan.ALL)


@triton.jit
def signed_root(var: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.where(like < 0, -tl.sqrt(var), tl.sqrt(var))


@triton.jit
def sigma(var: tl.tensor) -> tl.tensor:
    return tl.sqrt(var + _FLOOR_SQUARED)


@triton.jit
def scores_of(
    h: Head, u: Roundings, a: tl.tensor, b: tl.tensor, query: tl.tensor, key: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns S and its variance from Q and K, or their transposes from K and Q.

    `query` and `key` broadcast to them.
    """
    scale, seen = h.scale.to(tl.float32), tiles.visible(h, query, key)
    raw = tl.dot(a, tl.trans(b)) * scale
    var = (product(square(a), tl.trans(square(b))) * square(scale) + square(raw)) * (
        square(u.score) + square(u.operand)
    )
    return tl.where(seen, raw, float("-inf")), tl.where(seen, var, 0.0)


@triton.jit
def probabilities(u: Roundings, row: Row, scores: tl.tensor, var_score: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns P and its relative variance."""
    p = tl.exp(tl.minimum(scores - row.top, 0.0, tl.PropagateNan.ALL)) * row.norm
    return p, var_score + (row.rel_row + square(u.p) + square(u.operand))


@triton.jit
def ds_of(
    u: Roundings, p: tl.tensor, rel_p: tl.tensor, a: tl.tensor, b: tl.tensor, delta: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns dP, dS and the variance of dS from dO and V, or their transposes from V and dO."""
    dp = tl.dot(a, tl.trans(b))
    ds, dp_terms = p * (dp - delta), product(square(a), tl.trans(square(b)))
    var_dp = square(u.score * dp) + (square(u.dot) + square(u.operand)) * dp_terms + u.eager * square(u.out_tiny)
    var_ds = square(ds) * rel_p + underflow(p, u.p_tiny) * square(dp - delta) + square(p) * var_dp
    return dp, ds, var_ds + underflow(ds, u.ds_tiny)


@triton.jit
def key_squares(Effective: tl.tensor, h: Head, key: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Returns the effective squares of a tile of K or V. `Effective` is None where no rows are near-duplicates."""
    return square(tile) if Effective is None else tiles.load_keys(Effective, h, key, tile.shape[1])


@triton.jit
def query_squares(Effective: tl.tensor, h: Head, query: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return square(tile) if Effective is None else tiles.load_queries(Effective, h, query, tile.shape[1])


@triton.jit
def over_twins(Count: tl.tensor, h: Head, key: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Sums x (N, M) over the keys, each weighted by its count of near-duplicates."""
    return tl.sum(x if Count is None else x * tl.trans(tiles.load_keys(Count, h, key, 1)), 1)
