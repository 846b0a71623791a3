"""Computes `ref.baseline` in three kernels, with every rounding that plain PyTorch makes on a GPU.

    S  = round(round(Q Kᵀ) · c)      P = round(softmax(S))       O  = round(P V)
    dP = round(dO Vᵀ)                T = round(dP ∘ P)           dS = round(round(T - P · Σ T) · c)

PyTorch on a CPU does not round T, so its gradients differ from these by that one rounding.
"""

import torch
import triton
import triton.language as tl

from attncheck.fused_ref import tiles
from attncheck.fused_ref.tiles import Head, Operands, Tiling
from attncheck.inputs import Outputs

_FORWARD = {64: Tiling(64, 64, 4), 128: Tiling(64, 64, 4), 256: Tiling(64, 32, 4, 2)}
_DQ = {64: Tiling(64, 32, 4), 128: Tiling(64, 64, 4, 2), 256: Tiling(64, 32, 4)}
_DKV = {64: Tiling(64, 64, 4, 2), 128: Tiling(32, 64, 4, 2), 256: Tiling(64, 32, 8)}


@triton.jit
def _rounded(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    return x.to(like.dtype).to(tl.float32)


@triton.jit
def _scores(h: Head, a: tl.tensor, b: tl.tensor, query: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Returns S from Q and K, or its transpose from K and Q. `query` and `key` broadcast to the result."""
    scores = _rounded(_rounded(tl.dot(a, tl.trans(b)), a) * h.scale.to(tl.float32), a)
    return tl.where(tiles.visible(h, query, key), scores, float("-inf"))


@triton.jit
def _probabilities(scores: tl.tensor, top: tl.tensor, norm: tl.tensor, like: tl.tensor) -> tl.tensor:
    return (tl.exp(tl.minimum(scores - top, 0.0, tl.PropagateNan.ALL)) * norm).to(like.dtype)


@triton.jit
def _weighted_dp(p: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Returns T from dO and V, or its transpose from V and dO."""
    return _rounded(_rounded(tl.dot(a, tl.trans(b)), p) * p.to(tl.float32), p)


@triton.jit
def _ds(h: Head, p: tl.tensor, weighted_dp: tl.tensor, delta: tl.tensor) -> tl.tensor:
    return (_rounded(weighted_dp - p.to(tl.float32) * delta, p) * h.scale.to(tl.float32)).to(p.dtype)


@triton.jit
def forward_kernel(
    table: tl.tensor,
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    Lse: tl.tensor,
    Top: tl.tensor,
    Norm: tl.tensor,
    D: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    """Computes the output and the LSE. P is rounded after it is normalised, so the keys are walked twice."""
    h, query = tiles.head_of(table, tl.program_id(1)), tl.program_id(0) * N + tl.arange(0, N)
    q = tiles.load_queries(Q, h, query, D)
    top, total = tl.full([N], float("-inf"), tl.float32), tl.zeros([N], tl.float32)
    start, stop = tiles.keys_seen(h, N)
    for first in range(start, stop, M):
        key = first + tl.arange(0, M)
        scores = _scores(h, q, tiles.load_keys(K, h, key, D), query[:, None], key[None, :])
        top, fade, weights = tiles.advance(scores, top)
        total = total * fade + tl.sum(weights, 1)
    top, norm = tiles.or_zero(top), tiles.reciprocal(total)

    out = tl.zeros([N, D], tl.float32)
    for first in range(start, stop, M):
        key = first + tl.arange(0, M)
        scores = _scores(h, q, tiles.load_keys(K, h, key, D), query[:, None], key[None, :])
        out += tl.dot(_probabilities(scores, top[:, None], norm[:, None], q), tiles.load_keys(V, h, key, D))
    tiles.store_queries(Out, h, query, _rounded(out, q))
    tiles.store_rows(Lse, h, query, top + tl.log(total))
    tiles.store_rows(Top, h, query, top)
    tiles.store_rows(Norm, h, query, norm)


@triton.jit
def dq_kernel(
    table: tl.tensor,
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    DO: tl.tensor,
    Top: tl.tensor,
    Norm: tl.tensor,
    Delta: tl.tensor,
    DQ: tl.tensor,
    D: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    """Computes dQ. A first pass over the keys sums T, and a second uses that sum."""
    h, query = tiles.head_of(table, tl.program_id(1)), tl.program_id(0) * N + tl.arange(0, N)
    q, do = tiles.load_queries(Q, h, query, D), tiles.load_queries(DO, h, query, D)
    top, norm = tiles.load_rows(Top, h, query)[:, None], tiles.load_rows(Norm, h, query)[:, None]
    delta, dq = tl.zeros([N], tl.float32), tl.zeros([N, D], tl.float32)
    start, stop = tiles.keys_seen(h, N)
    for walk in tl.static_range(2):
        for first in range(start, stop, M):
            key = first + tl.arange(0, M)
            k = tiles.load_keys(K, h, key, D)
            p = _probabilities(_scores(h, q, k, query[:, None], key[None, :]), top, norm, q)
            weighted_dp = _weighted_dp(p, do, tiles.load_keys(V, h, key, D))
            if walk == 0:
                delta += tl.sum(weighted_dp, 1)
            else:
                dq += tl.dot(_ds(h, p, weighted_dp, delta[:, None]), k)
    tiles.store_rows(Delta, h, query, delta)
    tiles.store_queries(DQ, h, query, _rounded(dq, q))


@triton.jit
def dkv_kernel(
    table: tl.tensor,
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    DO: tl.tensor,
    Top: tl.tensor,
    Norm: tl.tensor,
    Delta: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    D: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    """Computes dK and dV for a tile of keys. Its matrices are transposed, (M, N)."""
    group, key = tiles.first_of_group(table), tl.program_id(0) * M + tl.arange(0, M)
    k, v = tiles.load_keys(K, group, key, D), tiles.load_keys(V, group, key, D)
    dk, dv = tl.zeros([M, D], tl.float32), tl.zeros([M, D], tl.float32)
    start, stop = tiles.queries_seeing(group, M)
    for member in range(group.group):
        h = tiles.head_of(table, group.head + member)
        for first in range(start, stop, N):
            query = first + tl.arange(0, N)
            q, do = tiles.load_queries(Q, h, query, D), tiles.load_queries(DO, h, query, D)
            top, norm = tiles.load_rows(Top, h, query)[None, :], tiles.load_rows(Norm, h, query)[None, :]
            p = _probabilities(_scores(h, k, q, query[None, :], key[:, None]), top, norm, q)
            dv += tl.dot(p, do)
            dk += tl.dot(_ds(h, p, _weighted_dp(p, v, do), tiles.load_rows(Delta, h, query)[None, :]), q)
    tiles.store_keys(DK, group, key, _rounded(dk, k))
    tiles.store_keys(DV, group, key, _rounded(dv, k))


def baseline(x: Operands) -> Outputs:
    out = torch.empty_like(x.q, dtype=torch.float32)
    lse, top, norm = (x.rows(torch.float32) for _ in range(3))
    x.over_queries(forward_kernel, _FORWARD, out, lse, top, norm)
    if x.do is None:
        return Outputs(out, lse)
    dq, dk, dv = (torch.empty_like(like, dtype=torch.float32) for like in (x.q, x.k, x.v))
    delta = x.rows(torch.float32)
    x.over_queries(dq_kernel, _DQ, x.do, top, norm, delta, dq)
    x.over_keys(dkv_kernel, _DKV, x.do, top, norm, delta, dk, dv)
    return Outputs(out, lse, dq, dk, dv)
