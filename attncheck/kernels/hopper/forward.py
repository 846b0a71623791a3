"""The forward kernel of the hopper path.

One tile's softmax runs while the tile before it is multiplied by V, and the teams take turns at starting products.
"""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from attncheck.kernels.arguments import Operand
from attncheck.kernels.hopper.pipeline import (
    ROWS,
    Shape,
    Source,
    free,
    job_at,
    job_count,
    new_barriers,
    run_teams,
    take,
)
from attncheck.kernels.hopper.tiles import as_column, as_factor, hide_keys, positions, start_product, store_rows, zeros
from attncheck.kernels.scores import INF, LN_2, LOG2_E


@gluon.jit
def _weigh(products: gl.tensor, old_peak: gl.tensor, total: gl.tensor, scale: gl.tensor) -> tuple[Any, ...]:
    """Returns a tile's weights, the new peak and total, and the factor by which earlier sums shrink."""
    peak = gl.maximum(old_peak, gl.max(products, 1) * scale)
    weights, shrink = gl.exp2(products * scale - peak[:, None]), gl.exp2(old_peak - peak)
    return weights, peak, total * shrink + gl.sum(weights, 1), shrink


@gluon.jit
def _attend(team: gl.constexpr, rings: gl.tuple, more: gl.tuple, shape: Shape, cfg: gl.constexpr) -> None:
    owned, streamed = rings
    out, lse, turns = more
    scale, n = shape.scale * LOG2_E, gl.to_tensor(0)  # the nth streamed tile is a K, and the next its V
    parity = gl.to_tensor(1 if team == 0 else 0)  # a new barrier lets the first team through
    for number in range(job_count(shape)):
        job = job_at(number, shape, cfg)
        row, own = job.row + team * ROWS, number * cfg.teams + team
        q = take(owned, own)
        products = warpgroup_mma_wait(0, [start_product(q, take(streamed, n))])
        free(streamed, n, 1)
        peak = gl.full([ROWS], -INF, gl.float32, gl.SliceLayout(1, products.type.layout))
        weights, peak, total, shrink = _weigh(hide_keys(products, row, 0, shape), peak, gl.zeros_like(peak), scale)
        rounded, v, weighted = as_factor(weights, q), take(streamed, n + 1), zeros(cfg.dim)
        for step in range(1, job.stop):
            k = take(streamed, n + 2)
            mbarrier.wait(turns.index(team), parity)
            scoring, adding = start_product(q, k), warpgroup_mma(rounded, v, weighted, is_async=True)
            mbarrier.arrive(turns.index((team + 1) % cfg.teams))
            products = hide_keys(warpgroup_mma_wait(1, [scoring]), row, step * cfg.step, shape)
            weights, peak, total, shrink = _weigh(products, peak, total, scale)
            v = take(streamed, n + 3)
            weighted, _ = warpgroup_mma_wait(0, [adding, rounded])
            free(streamed, n + 1, 2)
            rounded, weighted = as_factor(weights, q), weighted * as_column(shrink, weighted)
            n, parity = n + 2, parity ^ 1
        free(owned, own, 1)
        weighted = warpgroup_mma(rounded, v, weighted)
        free(streamed, n + 1, 1)
        n += 2

        store_rows(out, weighted * as_column(1 / total, weighted), job, row, shape.q_len)
        rows, start = positions(row, products, 0), (job.batch * shape.heads + job.head).to(gl.int64) * shape.q_len
        gl.store(lse + start + rows, peak * LN_2 + gl.log(total), mask=rows < shape.q_len)


@gluon.jit
def hopper_forward(
    q: Source, k: Source, v: Source, out: Operand, lse: gl.tensor, shape: Shape, cfg: gl.constexpr
) -> None:
    run_teams(_attend, (q,), (k, v), (out, lse, new_barriers(cfg.teams, 1)), shape, cfg)
