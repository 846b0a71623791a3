"""Computes `ref.truth` in three float64 kernels, by the equations at the top of `ref.py`."""

import torch
import triton
import triton.language as tl

from attncheck.fused_ref import tiles
from attncheck.fused_ref.tiles import Head, Operands, Tiling
from attncheck.inputs import Outputs

# By head size: within 5% of the best that benchmarks/reference_tiles.py found on an H200, as in the other tables.
_FORWARD = {64: Tiling(64, 64, 4), 128: Tiling(16, 64, 4), 256: Tiling(16, 32, 4)}
_DQ = {64: Tiling(64, 32, 4), 128: Tiling(16, 32, 4, 2), 256: Tiling(16, 32, 4)}
_DKV = {64: Tiling(32, 32, 4), 128: Tiling(32, 32, 4), 256: Tiling(16, 16, 4)}


@triton.jit
def _widened(x: tl.tensor) -> tl.tensor:
    """Returns x in float64, through a sum of one term.

    Triton 3.6 cannot compile a float64 product of tiles that it traces to 16-bit loads, and a sum ends that trace.
    """
    return tl.sum(x.to(tl.float64)[:, :, None], 2)


@triton.jit
def _queries(x: tl.tensor, h: Head, query: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return _widened(tiles.load_queries(x, h, query, D))


@triton.jit
def _keys(x: tl.tensor, h: Head, key: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return _widened(tiles.load_keys(x, h, key, D))


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, out_dtype=tl.float64)


@triton.jit
def _scores(h: Head, a: tl.tensor, b: tl.tensor, query: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Returns S from Q and K, or its transpose from K and Q. `query` and `key` broadcast to the result."""
    return tl.where(tiles.visible(h, query, key), _dot(a, tl.trans(b)) * h.scale, float("-inf"))


@triton.jit
def forward_kernel(
    table: tl.tensor,
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    Lse: tl.tensor,
    D: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    h, query = tiles.head_of(table, tl.program_id(1)), tl.program_id(0) * N + tl.arange(0, N)
    q = _queries(Q, h, query, D)
    top, total = tl.full([N], float("-inf"), tl.float64), tl.zeros([N], tl.float64)
    out = tl.zeros([N, D], tl.float64)
    start, stop = tiles.keys_seen(h, N)
    for first in range(start, stop, M):
        key = first + tl.arange(0, M)
        top, fade, weights = tiles.advance(_scores(h, q, _keys(K, h, key, D), query[:, None], key[None, :]), top)
        total = total * fade + tl.sum(weights, 1)
        out = out * fade[:, None] + _dot(weights, _keys(V, h, key, D))
    tiles.store_queries(Out, h, query, out * tiles.reciprocal(total)[:, None])
    tiles.store_rows(Lse, h, query, tiles.or_zero(top) + tl.log(total))


@triton.jit
def dq_kernel(
    table: tl.tensor,
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    DO: tl.tensor,
    Out: tl.tensor,
    Lse: tl.tensor,
    Delta: tl.tensor,
    DQ: tl.tensor,
    D: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    h, query = tiles.head_of(table, tl.program_id(1)), tl.program_id(0) * N + tl.arange(0, N)
    q, do = _queries(Q, h, query, D), _queries(DO, h, query, D)
    lse, delta = tiles.or_zero(tiles.load_rows(Lse, h, query)), tl.sum(do * _queries(Out, h, query, D), 1)
    dq = tl.zeros([N, D], tl.float64)
    start, stop = tiles.keys_seen(h, N)
    for first in range(start, stop, M):
        key = first + tl.arange(0, M)
        k = _keys(K, h, key, D)
        p = tl.exp(_scores(h, q, k, query[:, None], key[None, :]) - lse[:, None])
        dq += _dot(p * (_dot(do, tl.trans(_keys(V, h, key, D))) - delta[:, None]), k)
    tiles.store_rows(Delta, h, query, delta)
    tiles.store_queries(DQ, h, query, dq * h.scale)


@triton.jit
def dkv_kernel(
    table: tl.tensor,
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    DO: tl.tensor,
    Lse: tl.tensor,
    Delta: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    D: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    """Computes dK and dV for a tile of keys. Its matrices are transposed, (M, N)."""
    group, key = tiles.first_of_group(table), tl.program_id(0) * M + tl.arange(0, M)
    k, v = _keys(K, group, key, D), _keys(V, group, key, D)
    dk, dv = tl.zeros([M, D], tl.float64), tl.zeros([M, D], tl.float64)
    start, stop = tiles.queries_seeing(group, M)
    for member in range(group.group):
        h = tiles.head_of(table, group.head + member)
        for first in range(start, stop, N):
            query = first + tl.arange(0, N)
            q, do = _queries(Q, h, query, D), _queries(DO, h, query, D)
            lse, delta = tiles.or_zero(tiles.load_rows(Lse, h, query)), tiles.load_rows(Delta, h, query)
            p = tl.exp(_scores(h, k, q, query[None, :], key[:, None]) - lse[None, :])
            dv += _dot(p, do)
            dk += _dot(p * (_dot(v, tl.trans(do)) - delta[None, :]), q)
    tiles.store_keys(DK, group, key, dk * group.scale)
    tiles.store_keys(DV, group, key, dv)


def truth(x: Operands) -> Outputs:
    out, lse = torch.empty_like(x.q, dtype=torch.float64), x.rows(torch.float64)
    x.over_queries(forward_kernel, _FORWARD, out, lse)
    if x.do is None:
        return Outputs(out, lse)
    dq, dk, dv = (torch.empty_like(like, dtype=torch.float64) for like in (x.q, x.k, x.v))
    delta = x.rows(torch.float64)
    x.over_queries(dq_kernel, _DQ, x.do, out, lse, delta, dq)
    x.over_keys(dkv_kernel, _DKV, x.do, lse, delta, dk, dv)
    return Outputs(out, lse, dq, dk, dv)
