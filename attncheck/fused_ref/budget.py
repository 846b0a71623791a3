"""Computes `noise.budget` in four kernels: one for each of the output, dQ, dK and dV.

They need P and dS only roughly, so they compute them again in float32, where `noise.py` rounds the float64 ones.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attncheck import ref
from attncheck.budget import noise
from attncheck.budget.precision import Precision
from attncheck.fused_ref import tiles, variances
from attncheck.fused_ref.tiles import Head, Operands, Tiling
from attncheck.fused_ref.variances import DOT32, Roundings, Row, product, square
from attncheck.inputs import Outputs

_FORWARD = {64: Tiling(64, 64, 4), 128: Tiling(64, 32, 4), 256: Tiling(32, 64, 4)}
_DQ = {64: Tiling(64, 32, 4), 128: Tiling(32, 32, 4, 2), 256: Tiling(16, 32, 4)}
_DK = {64: Tiling(64, 32, 4, 2), 128: Tiling(64, 16, 4, 2), 256: Tiling(64, 16, 8)}
_DV = {64: Tiling(64, 64, 4), 128: Tiling(64, 32, 4), 256: Tiling(64, 16, 4)}


@triton.jit
def _load_row(Rows: tl.tuple, h: Head, query: tl.tensor, KEY_AXIS: tl.constexpr) -> Row:
    top = tl.expand_dims(tiles.load_rows(Rows[0], h, query), KEY_AXIS)
    norm = tl.expand_dims(tiles.load_rows(Rows[1], h, query), KEY_AXIS)
    return Row(top, norm, tl.expand_dims(tiles.load_rows(Rows[2], h, query), KEY_AXIS))


@triton.jit
def forward_kernel(
    table: tl.tensor,
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    u: Roundings,
    TwinCount: tl.tensor,
    TwinV: tl.tensor,
    Out: tl.tensor,
    Rows: tl.tuple,
    SigmaOut: tl.tensor,
    SigmaLse: tl.tensor,
    Wild: tl.tensor,
    D: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    """Computes σ of the output and the LSE.

    A first pass over the keys finds the errors that a row shares, and a second carries them into the output.
    """
    h, query = tiles.head_of(table, tl.program_id(1)), tl.program_id(0) * N + tl.arange(0, N)
    q = tiles.load_queries(Q, h, query, D)
    top, total = tl.full([N], float("-inf"), tl.float32), tl.zeros([N], tl.float32)
    from_scores, score_error = tl.zeros([N], tl.float32), tl.zeros([N], tl.float32)
    start, stop = tiles.keys_seen(h, N)
    for first in range(start, stop, M):
        key = first + tl.arange(0, M)
        scores, var_score = variances.scores_of(h, u, q, tiles.load_keys(K, h, key, D), query[:, None], key[None, :])
        top, fade, weights = tiles.advance(scores, top)
        total = total * fade + tl.sum(weights, 1)
        score_error = score_error * fade + tl.sum(weights * tl.sqrt(var_score), 1)
        from_scores = from_scores * square(fade) + variances.over_twins(TwinCount, h, key, square(weights) * var_score)
    top, norm = tiles.or_zero(top), tiles.reciprocal(total)
    lse, score_error = tiles.or_zero(top + tl.log(total)), score_error * norm
    rel_row = square(u.total) + square(lse * DOT32) + from_scores * square(norm)
    var_lse = square(score_error) + square(u.total) + square(u.lse * lse) + square(u.denominator)
    tiles.store_rows(Rows[0], h, query, top)
    tiles.store_rows(Rows[1], h, query, norm)
    tiles.store_rows(Rows[2], h, query, rel_row)
    tiles.store_rows(SigmaLse, h, query, variances.sigma(var_lse))
    tiles.store_rows(Wild, h, query, score_error > 1)

    row = Row(top[:, None], norm[:, None], rel_row[:, None])
    tiny = u.p_tiny * tl.where(u.eager != 0, 1.0, row.norm)  # a fused forward rounds exp(S - max), not P
    independent, same_signed = tl.zeros([N, D], tl.float32), tl.zeros([N, D], tl.float32)
    for first in range(start, stop, M):
        key = first + tl.arange(0, M)
        scores, var_score = variances.scores_of(h, u, q, tiles.load_keys(K, h, key, D), query[:, None], key[None, :])
        p, rel_p = variances.probabilities(u, row, scores, var_score)
        var_weights, v = square(p) * rel_p + variances.underflow(p, tiny), tiles.load_keys(V, h, key, D)
        independent += product(var_weights, variances.key_squares(TwinV, h, key, v))
        same_signed += product(tl.sqrt(var_weights), v)
    var_out = variances.larger(independent, same_signed) + variances.stored(u, tiles.load_queries(Out, h, query, D))
    tiles.store_queries(SigmaOut, h, query, variances.sigma(var_out))


@triton.jit
def dq_kernel(
    table: tl.tensor,
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    u: Roundings,
    DO: tl.tensor,
    TwinCount: tl.tensor,
    TwinK: tl.tensor,
    Out: tl.tensor,
    DQ: tl.tensor,
    Rows: tl.tuple,
    SigmaOut: tl.tensor,
    Delta: tl.tensor,
    VarDelta: tl.tensor,
    SigmaDQ: tl.tensor,
    D: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    h, query = tiles.head_of(table, tl.program_id(1)), tl.program_id(0) * N + tl.arange(0, N)
    q, do = tiles.load_queries(Q, h, query, D), tiles.load_queries(DO, h, query, D)
    row = _load_row(Rows, h, query, 1)
    delta = tl.sum(do.to(tl.float64) * tiles.load_queries(Out, h, query, D), 1).to(tl.float32)
    var_delta = tl.sum(square(do.to(tl.float32) * tiles.load_queries(SigmaOut, h, query, D)), 1) + square(u.out * delta)
    independent, same_signed = tl.zeros([N, D], tl.float32), tl.zeros([N, D], tl.float32)
    mean_key = tl.zeros([N, D], tl.float32)
    start, stop = tiles.keys_seen(h, N)
    for first in range(start, stop, M):
        key = first + tl.arange(0, M)
        k = tiles.load_keys(K, h, key, D)
        scores, var_score = variances.scores_of(h, u, q, k, query[:, None], key[None, :])
        p, rel_p = variances.probabilities(u, row, scores, var_score)
        dp, ds, var_ds = variances.ds_of(u, p, rel_p, do, tiles.load_keys(V, h, key, D), delta[:, None])
        through_p = (square(u.p * p) + variances.underflow(p, u.p_tiny)) * square(dp) + square(ds) * var_score
        var_delta += variances.over_twins(TwinCount, h, key, through_p)
        independent += product(var_ds, variances.key_squares(TwinK, h, key, k))
        same_signed += product(variances.signed_root(var_ds, ds), k)
        mean_key += tl.dot(p, k.to(tl.float32), input_precision="tf32")  # it cancels too far for bfloat16
    var_dq = square(h.scale) * (variances.larger(independent, same_signed) + var_delta[:, None] * square(mean_key))
    var_dq += variances.stored(u, tiles.load_queries(DQ, h, query, D))
    tiles.store_rows(Delta, h, query, delta)
    tiles.store_rows(VarDelta, h, query, var_delta)
    tiles.store_queries(SigmaDQ, h, query, variances.sigma(var_dq * u.dq_accumulations))


@triton.jit
def _store_group(Sigma: tl.tensor, Truth: tl.tensor, u: Roundings, h: Head, key: tl.tensor, var: tl.tensor) -> None:
    """Stores σ of a KV head's gradient, given `var`, the sum of its query heads' variances."""
    var += tl.where(h.group > 1, variances.stored(u, tiles.load_keys(Truth, h, key, var.shape[1])), 0.0)
    tiles.store_keys(Sigma, h, key, variances.sigma(var * u.dkv_accumulations))


@triton.jit
def dk_kernel(
    table: tl.tensor,
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    u: Roundings,
    DO: tl.tensor,
    TwinQ: tl.tensor,
    DK: tl.tensor,
    Rows: tl.tuple,
    Delta: tl.tensor,
    VarDelta: tl.tensor,
    SigmaDK: tl.tensor,
    D: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    """Computes σ of dK for a tile of keys. Its matrices are transposed, (M, N)."""
    group, key = tiles.first_of_group(table), tl.program_id(0) * M + tl.arange(0, M)
    k, v = tiles.load_keys(K, group, key, D), tiles.load_keys(V, group, key, D)
    var_dk = tl.zeros([M, D], tl.float32)
    start, stop = tiles.queries_seeing(group, M)
    for member in range(group.group):
        h, zeros = tiles.head_of(table, group.head + member), tl.zeros([M, D], tl.float32)
        dk, independent, same_signed, delta_independent, delta_same_signed = zeros, zeros, zeros, zeros, zeros
        for first in range(start, stop, N):
            query = first + tl.arange(0, N)
            q, do = tiles.load_queries(Q, h, query, D), tiles.load_queries(DO, h, query, D)
            scores, var_score = variances.scores_of(h, u, k, q, query[None, :], key[:, None])
            p, rel_p = variances.probabilities(u, _load_row(Rows, h, query, 0), scores, var_score)
            _, ds, var_ds = variances.ds_of(u, p, rel_p, v, do, tiles.load_rows(Delta, h, query)[None, :])
            from_delta = square(p) * tiles.load_rows(VarDelta, h, query)[None, :]
            q_squares = variances.query_squares(TwinQ, h, query, q)
            dk += product(ds, q)
            independent += product(var_ds, q_squares)
            same_signed += product(variances.signed_root(var_ds, ds), q)
            delta_independent += product(from_delta, q_squares)
            delta_same_signed += product(tl.sqrt(from_delta), q)
        var = variances.larger(independent, same_signed) + variances.larger(delta_independent, delta_same_signed)
        var_dk += square(h.scale) * var + variances.stored(u, h.scale.to(tl.float32) * dk)
    _store_group(SigmaDK, DK, u, group, key, var_dk)


@triton.jit
def dv_kernel(
    table: tl.tensor,
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    u: Roundings,
    DO: tl.tensor,
    TwinDO: tl.tensor,
    DV: tl.tensor,
    Rows: tl.tuple,
    SigmaDV: tl.tensor,
    D: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    """Computes σ of dV for a tile of keys. Its matrices are transposed, (M, N)."""
    group, key = tiles.first_of_group(table), tl.program_id(0) * M + tl.arange(0, M)
    k = tiles.load_keys(K, group, key, D)
    var_dv = tl.zeros([M, D], tl.float32)
    start, stop = tiles.queries_seeing(group, M)
    for member in range(group.group):
        h, zeros = tiles.head_of(table, group.head + member), tl.zeros([M, D], tl.float32)
        dv, independent, same_signed = zeros, zeros, zeros
        for first in range(start, stop, N):
            query = first + tl.arange(0, N)
            q, do = tiles.load_queries(Q, h, query, D), tiles.load_queries(DO, h, query, D)
            scores, var_score = variances.scores_of(h, u, k, q, query[None, :], key[:, None])
            p, rel_p = variances.probabilities(u, _load_row(Rows, h, query, 0), scores, var_score)
            var_p = square(p) * rel_p + variances.underflow(p, u.p_tiny)
            dv += product(p, do)
            independent += product(var_p, variances.query_squares(TwinDO, h, query, do))
            same_signed += product(tl.sqrt(var_p), do)
        var_dv += variances.larger(independent, same_signed) + variances.stored(u, dv)
    _store_group(SigmaDV, DV, u, group, key, var_dv)


def _roundings(x: Operands, precision: Precision) -> Roundings:
    units, (_, _, q_len, kv_len) = noise.units_of(x.problem, precision), x.problem.shape
    shared = {name: float(size) for name, size in vars(units).items() if name in Roundings._fields}
    return Roundings(
        **shared,
        eager=float(precision.eager),
        dq_accumulations=noise.accumulations(precision, kv_len),
        dkv_accumulations=noise.accumulations(precision, q_len, x.problem.group),
    )


def _near_duplicates(x: Operands, precision: Precision) -> list[Tensor | None]:
    """Returns the keys' near-duplicate counts and the effective squares of K, V, Q and dO, in the inputs' layout."""
    if x.problem.independent_rows:
        return [None] * 5
    keys, queries = noise.near_duplicates_of(x.problem, precision, *ref.operands(x.problem, torch.float64))
    found = (keys.count, keys.first, keys.second, queries.first, queries.second)
    return [None if each is None else tiles.dense(each.transpose(1, 2)) for each in found]


def budget(x: Operands, precision: Precision, truth: Outputs) -> noise.Budget:
    u = _roundings(x, precision)
    count, k_squares, v_squares, q_squares, do_squares = _near_duplicates(x, precision)
    sigma = Outputs(**{name: torch.empty_like(t, dtype=torch.float32) for name, t in truth.tensors().items()})
    rows, unbounded_rows = tuple(x.rows(torch.float32) for _ in Row._fields), x.rows(torch.bool)
    x.over_queries(forward_kernel, _FORWARD, u, count, v_squares, truth.out, rows, sigma.out, sigma.lse, unbounded_rows)
    if x.do is not None:
        deltas = x.rows(torch.float32), x.rows(torch.float32)
        x.over_queries(
            dq_kernel, _DQ, u, x.do, count, k_squares, truth.out, truth.dq, rows, sigma.out, *deltas, sigma.dq
        )
        x.over_keys(dk_kernel, _DK, u, x.do, q_squares, truth.dk, rows, *deltas, sigma.dk)
        x.over_keys(dv_kernel, _DV, u, x.do, do_squares, truth.dv, rows, sigma.dv)
    return noise.Budget(sigma, unbounded_rows)
