"""The backward pass, in two kernels that each own their outputs, so that it needs no atomics and repeats bitwise.

P = exp(S - lse)      Δ = rowsum(dO ∘ O) - dlse      dS = P ∘ (dO Vᵀ - Δ)
dQ = scale · dS K     dK = scale · dSᵀ Q             dV = Pᵀ dO
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from attncheck.kernels import arguments, variants
from attncheck.kernels.arguments import Layout, Operand, Rules, Table, operand, table
from attncheck.kernels.geometry import (
    Sequence,
    given,
    locate,
    queries_seeing,
    query_rows,
    steps,
    tile_at,
    walk_keys,
    walk_queries,
)
from attncheck.kernels.launch import descriptor, launch
from attncheck.kernels.memory import (
    Tokens,
    accumulate,
    cell,
    descale,
    key_tokens,
    load,
    product,
    row_cell,
    store,
    stream,
    wide_product,
)
from attncheck.kernels.options import Options, Sizes
from attncheck.kernels.scores import INF, Cells, cells_of, kept, power, score_scale, scores_of, to_units


@triton.jit
def _score_gradients(
    scaled: tl.tensor,
    d_weights: tl.tensor,
    shift: tl.tensor,
    delta: tl.tensor,
    cells: Cells,
    seq: Sequence,
    rules: Rules,
    MASKED: tl.constexpr,
    cfg: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile's P after dropout, its dS, and the gradient of its scaled products before the softcap."""
    scores, cap_slope = scores_of(scaled, cells, seq, rules, MASKED, cfg)
    probabilities = power(scores - shift, cfg)
    weights = probabilities
    if not cfg.plain and given(rules.seed):
        keep = kept(cells, seq, rules)
        weights *= keep
        d_weights *= keep
    d_scores = probabilities * (d_weights - delta)
    return weights, d_scores, d_scores if cfg.plain else d_scores * cap_slope


@triton.jit
def _row_dots(a: Operand, b: Operand, rows: Tokens, cfg: tl.constexpr) -> tl.tensor:
    total = tl.full((cfg.queries,), 0.0, tl.float32)
    for first in range(0, a.dim if cfg.wide else cfg.channels, cfg.channels):
        channels = first + tl.arange(0, cfg.channels)
        total += tl.sum(load(a, rows, channels, cfg).to(tl.float32) * load(b, rows, channels, cfg).to(tl.float32), 1)
    return total


@triton.jit
def _load_row_stat(
    x: Table, first: tl.tensor, queries: Tokens, seq: Sequence, MASKED: tl.constexpr, cfg: tl.constexpr
) -> tl.tensor:
    """Loads one head's entries from query `first` on. Each thread needs many, so their addresses must be cheap."""
    start = cell(x, seq.batch, queries.head, 0, 0) + (seq.q_start + first)
    if cfg.tma:
        start = tl.multiple_of(start, 16)
    entries = start + tl.arange(0, cfg.queries)
    return tl.load(entries, mask=queries.valid, other=0.0) if MASKED else tl.load(entries)


@triton.jit
def dq_kernel(
    q: Operand,
    k: Operand,
    v: Operand,
    dout: Operand,
    k_desc: tl.tensor,
    v_desc: tl.tensor,
    out: Operand,
    dq: Operand,
    lse: Table,
    dlse: Table,
    shifts: Table,
    deltas: Table,
    dbias: Table,
    layout: Layout,
    rules: Rules,
    tiles: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Computes dQ for a tile of query rows. It also stores each row's Δ, and its LSE as a shift, for `dkv_kernel`."""
    tile = tiles - 1 - tl.program_id(0) % tiles
    seq = locate(layout, rules, tl.program_id(0) // tiles)
    if tile * cfg.queries >= seq.q_len * layout.group:
        return

    rows = query_rows(tile, seq, layout, rules, cfg)
    queries = Tokens(seq.batch, seq.q_start + rows.query, rows.head, rows.valid)
    leads = tl.program_id(1) == 0  # of the programs that share these rows, the first writes the per-row results
    channels = tl.arange(0, cfg.channels)
    if cfg.wide:
        channels += tl.program_id(1) * cfg.channels
    q_tile, dout_tile = load(q, queries, channels, cfg), load(dout, queries, channels, cfg)

    shift = tl.load(row_cell(lse, queries), mask=rows.valid, other=0.0)
    shift = tl.where(shift == -INF, INF, to_units(shift, cfg))  # gives P = 0 in a row without keys
    delta = _row_dots(dout, out, queries, cfg)
    delta -= tl.load(row_cell(dlse, queries), mask=rows.valid & given(dlse.ptr), other=0.0)
    tl.store(row_cell(shifts, queries), shift, mask=rows.valid & leads)
    tl.store(row_cell(deltas, queries), delta, mask=rows.valid & leads)

    scale = score_scale(seq, rules, cfg)
    value_scale = descale(rules.v_descale, seq) * rules.keep_scale
    walk = walk_keys(tile, 0, 1, seq, layout, rules, cfg)
    dq_sum = tl.full((cfg.queries, cfg.channels), 0.0, tl.float32)
    for MASKED in tl.static_range(0 if cfg.plain else 1, 2):
        first_step, end_step = steps(walk, MASKED, cfg)
        for step in range(first_step, end_step):
            first_key = tile_at(step, walk, MASKED, cfg) * cfg.keys
            keys = key_tokens(first_key, seq, layout, cfg)
            k_tile = stream(k, k_desc, first_key, keys, channels, cfg)
            if cfg.wide:
                products = wide_product(q, queries, k, None, keys, layout, cfg)
                d_weights = wide_product(dout, queries, v, None, keys, layout, cfg)
            else:
                products = product(q_tile, tl.trans(k_tile))
                d_weights = product(dout_tile, tl.trans(stream(v, v_desc, first_key, keys, channels, cfg)))

            cells = cells_of(rows, first_key, cfg)
            _weights, d_scores, d_products = _score_gradients(
                products * scale, d_weights * value_scale, shift[:, None], delta[:, None],
                cells, seq, rules, MASKED, cfg,
            )  # fmt: skip
            dq_sum = accumulate(dq_sum, d_products.to(k_tile.dtype), k_tile)
            if not cfg.plain and given(dbias.ptr) & leads:
                tl.store(cell(dbias, seq.batch, cells.head, cells.query, cells.key), d_scores, mask=cells.visible)

    store(dq, queries, channels, dq_sum * (rules.scale * descale(rules.k_descale, seq)), cfg)


@triton.jit
def dkv_kernel(
    q: Operand,
    k: Operand,
    v: Operand,
    dout: Operand,
    q_desc: tl.tensor,
    dout_desc: tl.tensor,
    dk: Operand,
    dv: Operand,
    shifts: Table,
    deltas: Table,
    dbias_by_key: Table,
    layout: Layout,
    rules: Rules,
    tiles: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Computes dK and dV for a tile of keys, from the queries of each head of its group. Tiles are (keys, queries)."""
    tile = tl.program_id(0) % tiles
    seq = locate(layout, rules, tl.program_id(0) // tiles)
    first_key = tile * cfg.keys
    if first_key >= seq.kv_len:
        return

    key = first_key + tl.arange(0, cfg.keys)
    keys = key_tokens(first_key, seq, layout, cfg)
    first_query, end_query = queries_seeing(key, seq, rules)
    end_query = tl.where(keys.valid, end_query, 0)
    channels = tl.arange(0, cfg.channels)
    if cfg.wide:
        channels += tl.program_id(1) * cfg.channels
    k_tile, v_tile = load(k, keys, channels, cfg), load(v, keys, channels, cfg)

    scale = score_scale(seq, rules, cfg)
    value_scale = descale(rules.v_descale, seq) * rules.keep_scale
    walk = walk_queries(tile, seq, rules, cfg)
    dk_sum = tl.full((cfg.keys, cfg.channels), 0.0, tl.float32)
    dv_sum = tl.full((cfg.keys, cfg.channels), 0.0, tl.float32)
    for member in range(layout.group):
        head = seq.kv_head * layout.group + member
        dbias_sum = tl.full((cfg.keys,), 0.0, tl.float32)
        for MASKED in tl.static_range(0 if cfg.plain else 1, 2):
            first_step, end_step = steps(walk, MASKED, cfg)
            for step in range(first_step, end_step):
                first = tile_at(step, walk, MASKED, cfg) * cfg.queries
                query = first + tl.arange(0, cfg.queries)
                queries = Tokens(seq.batch, seq.q_start + query, head, query < seq.q_len)
                q_tile = stream(q, q_desc, first, queries, channels, cfg)
                dout_tile = stream(dout, dout_desc, first, queries, channels, cfg)
                shift = _load_row_stat(shifts, first, queries, seq, MASKED, cfg)
                delta = _load_row_stat(deltas, first, queries, seq, MASKED, cfg)
                if cfg.wide:
                    products = wide_product(k, keys, q, None, queries, layout, cfg)
                    d_weights = wide_product(v, keys, dout, None, queries, layout, cfg)
                else:
                    products = product(k_tile, tl.trans(q_tile))
                    d_weights = product(v_tile, tl.trans(dout_tile))

                visible = (query[None, :] >= first_query[:, None]) & (query[None, :] < end_query[:, None])
                weights, d_scores, d_products = _score_gradients(
                    products * scale, d_weights * value_scale, shift[None, :], delta[None, :],
                    Cells(head, query[None, :], key[:, None], visible), seq, rules, MASKED, cfg,
                )  # fmt: skip
                dv_sum = accumulate(dv_sum, weights.to(dout_tile.dtype), dout_tile)
                dk_sum = accumulate(dk_sum, d_products.to(q_tile.dtype), q_tile)
                if not cfg.plain and given(dbias_by_key.ptr):
                    dbias_sum += tl.sum(d_scores, 1)
        if not cfg.plain:
            wanted = given(dbias_by_key.ptr) & (tl.program_id(1) == 0)
            tl.store(cell(dbias_by_key, seq.batch, head, 0, key), dbias_sum, mask=keys.valid & wanted)

    store(dk, keys, channels, dk_sum * (rules.scale * descale(rules.q_descale, seq)), cfg)
    store(dv, keys, channels, dv_sum * rules.keep_scale, cfg)


def backward(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    o: Options,
    sizes: Sizes,
    wants_dbias: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """Returns dq, dk, dv, dbias and dsinks. q, k, v, out and dout share a dtype."""
    dq = q.new_empty(q.shape)
    dk, dv = (x.new_empty(x.shape) if o.kv_lens is None else x.new_zeros(x.shape) for x in (k, v))
    tokens = lse.shape[-1]
    shift, delta = lse.new_empty((2, *lse.shape[:-1], tokens + -tokens % 4))[..., :tokens]  # rows of 16-byte vectors
    row_stats = (table(shift, last_axis="query"), table(delta, last_axis="query"))
    bias = o.bias if wants_dbias else None
    full_dbias, dbias_by_key = _bias_buffers(bias, sizes)

    inputs = tuple(map(operand, (q, k, v, dout)))
    shared = (arguments.layout(q, k, o, sizes), arguments.rules(o, sizes, q.dtype))
    sequences = sizes.batch * sizes.kv_heads

    cfg = variants.choose("dq", (q, k, v, dout, out, dq), o, sizes)
    tiles = -(-sizes.q_len * (sizes.heads // sizes.kv_heads) // cfg.queries)
    descs = [descriptor(x, cfg.keys, cfg.channels) if cfg.tma else None for x in (k, v)]
    stats = (table(lse, last_axis="query"), table(dlse, last_axis="query"), *row_stats)
    args = (*inputs, *descs, operand(out), operand(dq), *stats, table(full_dbias), *shared, tiles)
    launch(dq_kernel, (sequences * tiles, -(-sizes.dim // cfg.channels)), q.device, args, cfg)

    cfg = variants.choose("dkv", (q, k, v, dout, dk, dv), o, sizes)
    tiles = -(-sizes.kv_len // cfg.keys)
    descs = [descriptor(x, cfg.queries, cfg.channels) if cfg.tma else None for x in (q, dout)]
    args = (*inputs, *descs, operand(dk), operand(dv), *row_stats, table(dbias_by_key), *shared, tiles)
    launch(dkv_kernel, (sequences * tiles, -(-max(sizes.dim, sizes.v_dim) // cfg.channels)), q.device, args, cfg)

    dbias = dsinks = None
    if o.sinks is not None:
        dsinks = _sink_gradients(o.sinks, lse, delta).sum_to_size(sizes.heads, 1)[:, 0]
    if bias is not None:
        sums = dbias_by_key if full_dbias is None else full_dbias
        if sums is None:
            sums = _row_sums(o.sinks, lse, dlse, delta)[..., None]
        dbias = sums.sum_to_size(bias.shape).to(bias.dtype).contiguous()
    return dq, dk, dv, dbias, dsinks


def _bias_buffers(bias: Tensor | None, sizes: Sizes) -> tuple[Tensor | None, Tensor | None]:
    """Returns float32 buffers for dS, of which a bias needs at most one: whole, or summed over queries."""
    queries, keys = (1, 1) if bias is None else (1, 1, *bias.shape)[-2:]
    if bias is None or keys == 1:
        return None, None
    buffer = bias.new_zeros((sizes.batch, sizes.heads, queries, keys), dtype=torch.float32)
    return (None, buffer) if queries == 1 else (buffer, None)


def _sink_gradients(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """Returns each row's dS at its sink. A sink is a key of value 0, so that is -P Δ."""
    return -torch.exp(sinks[:, None] - lse.masked_fill(lse == -math.inf, math.inf)) * delta


def _row_sums(sinks: Tensor | None, lse: Tensor, dlse: Tensor | None, delta: Tensor) -> Tensor:
    """Returns dS summed over keys, as dlse minus the sink's share. That is exact, whereas adding it up leaves noise."""
    sums = torch.zeros_like(delta) if dlse is None else dlse.masked_fill(lse == -math.inf, 0)
    return sums if sinks is None else sums - _sink_gradients(sinks, lse, delta)
