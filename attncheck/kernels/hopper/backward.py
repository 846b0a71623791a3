"""The backward kernels of the hopper path. As on the other paths, each owns its outputs and needs no atomics."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from attncheck.kernels.arguments import Operand
from attncheck.kernels.hopper.pipeline import ROWS, Shape, Source, free, job_at, job_count, run_teams, stats_at, take
from attncheck.kernels.hopper.tiles import (
    as_column,
    as_factor,
    hide_keys,
    is_before,
    layout_of,
    positions,
    start_product,
    store_rows,
    zeros,
)
from attncheck.kernels.scores import INF, LOG2_E


@gluon.jit
def _sum_dq(team: gl.constexpr, rings: gl.tuple, more: gl.tuple, shape: Shape, cfg: gl.constexpr) -> None:
    owned, streamed = rings
    dq, lse, stats = more
    scale, n = shape.scale * LOG2_E, gl.to_tensor(0)
    for number in range(job_count(shape)):
        job = job_at(number, shape, cfg)
        row, own, dq_sum = job.row + team * ROWS, (number * cfg.teams + team) * 3, zeros(cfg.dim)
        rows, start = positions(row, dq_sum, 0), (job.batch * shape.heads + job.head).to(gl.int64) * shape.q_len
        shift = gl.load(lse + start + rows, mask=rows < shape.q_len, other=0.0) * LOG2_E
        out, dout, q = take(owned, own), take(owned, own + 1), take(owned, own + 2)
        delta = gl.sum(out.load(dq_sum.type.layout).to(gl.float32) * dout.load(dq_sum.type.layout).to(gl.float32), 1)
        free(owned, own, 1)
        shifts, deltas = stats_at(job.batch, job.head, shape.heads, shape, cfg)
        gl.store(stats + shifts + rows, shift)
        gl.store(stats + deltas + rows, delta)

        for step in range(job.stop):
            k = take(streamed, n)
            scoring, weighing = start_product(q, k), start_product(dout, take(streamed, n + 1))
            products = hide_keys(warpgroup_mma_wait(1, [scoring]), row, step * cfg.step, shape)
            weights = gl.exp2(products * scale - as_column(shift, products))
            take(streamed, n)  # again, to keep the next wait below the exponentials
            d_scores = weights * (warpgroup_mma_wait(0, [weighing]) - as_column(delta, products))
            dq_sum = warpgroup_mma(as_factor(d_scores, k), k, dq_sum)
            free(streamed, n, 2)
            n += 2
        free(owned, own + 1, 2)
        store_rows(dq, dq_sum * shape.scale, job, row, shape.q_len)


@gluon.jit
def hopper_dq(
    out: Source, dout: Source, q: Source, k: Source, v: Source, dq: Operand, lse: gl.tensor, stats: gl.tensor,
    shape: Shape, cfg: gl.constexpr,
) -> None:  # fmt: skip
    """Computes dQ. It also stores each row's Δ, and its LSE as a shift, for `hopper_dkv`."""
    run_teams(_sum_dq, (out, dout, q), (k, v), (dq, lse, stats), shape, cfg)


@gluon.jit
def _sum_dkv(team: gl.constexpr, rings: gl.tuple, more: gl.tuple, shape: Shape, cfg: gl.constexpr) -> None:
    """Tiles are (keys, queries). Queries past the end have a Q, dO, shift and Δ of 0, and so add nothing."""
    owned, streamed, stats = rings
    dk, dv = more
    by_query: gl.constexpr = gl.SliceLayout(0, layout_of(cfg.step))
    scale, n = shape.scale * LOG2_E, gl.to_tensor(0)
    for number in range(job_count(shape)):
        job = job_at(number, shape, cfg)
        row, own = job.row + team * ROWS, (number * cfg.teams + team) * 2
        k, v = take(owned, own), take(owned, own + 1)
        dk_sum, dv_sum = zeros(cfg.dim), zeros(cfg.dim)
        for _ in range(shape.group):
            for step in range(job.first, job.stop):
                q, dout = take(streamed, n), take(streamed, n + 1)
                scoring, weighing = start_product(k, q), start_product(v, dout)
                shift = take(stats, n).load(by_query)
                products, seen = warpgroup_mma_wait(1, [scoring]), step * cfg.step + shape.reach
                if row + ROWS > seen + 1:
                    products = gl.where(is_before(positions(row - seen, products, 0), products), -INF, products)
                weights = gl.exp2(products * scale - shift[None, :])
                deltas = take(stats, n + 1)
                d_scores = weights * (warpgroup_mma_wait(0, [weighing]) - deltas.load(by_query)[None, :])
                rounded = as_factor(weights, q)
                adding_dv = warpgroup_mma(rounded, dout, dv_sum, is_async=True)
                d_rounded = as_factor(d_scores, q)
                adding_dk = warpgroup_mma(d_rounded, q, dk_sum, is_async=True)
                free(stats, n, 2)
                dv_sum, dk_sum, _a, _b = warpgroup_mma_wait(0, [adding_dv, adding_dk, rounded, d_rounded])
                free(streamed, n, 2)
                n += 2
        free(owned, own, 2)
        store_rows(dk, dk_sum * shape.scale, job, row, shape.kv_len)
        store_rows(dv, dv_sum, job, row, shape.kv_len)


@gluon.jit
def hopper_dkv(
    k: Source,
    v: Source,
    q: Source,
    dout: Source,
    stats: Source,
    dk: Operand,
    dv: Operand,
    shape: Shape,
    cfg: gl.constexpr,
) -> None:
    run_teams(_sum_dkv, (k, v), (q, dout, stats), (dk, dv), shape, cfg)
