"""The forward pass: each program streams tiles of keys past one tile of query rows, with an online softmax."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attncheck.kernels import arguments, variants
from attncheck.kernels.arguments import Layout, Operand, Rules, Table, operand, table
from attncheck.kernels.geometry import Sequence, given, locate, query_rows, steps, tile_at, walk_keys
from attncheck.kernels.helpers import choose_splits, join_splits, keys_last, split_buffers
from attncheck.kernels.launch import descriptor, launch
from attncheck.kernels.memory import (
    Tokens,
    accumulate,
    cell,
    descale,
    key_tokens,
    load,
    load_cache,
    product,
    row_cell,
    store,
    stream,
    wide_product,
)
from attncheck.kernels.options import FP8, Options, Sizes, lse_shape
from attncheck.kernels.scores import (
    INF,
    Cells,
    cells_of,
    finite_or_zero,
    from_units,
    kept,
    power,
    score_scale,
    scores_of,
)

FP8_GAIN = tl.constexpr(256.0)  # lifts small probabilities over fp8's underflow; e4m3 reaches 448
LOG2_FP8_GAIN = tl.constexpr(8.0)

PROGRAMS_PER_MULTIPROCESSOR = 4  # what automatic splitting aims at; measured with benchmarks/kernel_tiles.py
MIN_KEYS_PER_SPLIT = 256  # below this, joining the splits costs more than they gain


@triton.jit
def _weigh(
    products: tl.tensor,
    scale: tl.tensor,
    old_peak: tl.tensor,
    cells: Cells,
    seq: Sequence,
    rules: Rules,
    IS_FP8: tl.constexpr,
    MASKED: tl.constexpr,
    cfg: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile's weights, the new peak, and the factor by which earlier sums shrink."""
    if MASKED:
        scores, _ = scores_of(products * scale, cells, seq, rules, MASKED, cfg)
        peak = tl.maximum(old_peak, tl.max(scores, 1))
        shift = finite_or_zero(peak)
        weights = power(scores - shift[:, None], cfg)
        if IS_FP8:
            weights *= FP8_GAIN
    else:  # the scale is positive here, so each weight costs one fma and one exp2
        peak = tl.maximum(old_peak, tl.max(products, 1) * scale)
        shift = peak
        weights = tl.exp2(products * scale - (shift - LOG2_FP8_GAIN if IS_FP8 else shift)[:, None])
    return weights, peak, power(old_peak - shift, cfg)


@triton.jit
def finish(
    peak: tl.tensor, total: tl.tensor, sink: tl.tensor, IS_FP8: tl.constexpr, cfg: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the factor that normalises each row's weighted sum, and the LSE. Both count the sink's logit."""
    gain: tl.constexpr = FP8_GAIN if IS_FP8 else 1.0
    peak = from_units(peak, cfg)
    top = tl.maximum(peak, sink)
    shrink = tl.where(peak >= sink, 1.0, tl.exp(peak - sink))
    total = total / gain * shrink + tl.exp(sink - finite_or_zero(top))
    total = tl.where(total == 0, 1.0, total)
    return shrink / (total * gain), top + tl.log(total)


@triton.jit
def forward_kernel(
    q: Operand,
    k: Operand,
    v: Operand,
    k_desc: tl.tensor,
    v_desc: tl.tensor,
    k_scale: Table,
    v_scale: Table,
    out: Operand,
    parts: Operand,
    lse: Table,
    layout: Layout,
    rules: Rules,
    tiles: tl.tensor,
    splits: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Attends for one tile of query rows.

    The grid is (batch · KV head · split · tile, block of channels). Splits write to `parts`, as extra heads.
    """
    IS_FP8: tl.constexpr = q.ptr.dtype.element_ty.is_fp8()
    program = tl.program_id(0)
    tile = tiles - 1 - program % tiles  # under a causal mask the last tiles take longest, so they start first
    split = program // tiles % splits
    seq = locate(layout, rules, program // tiles // splits)
    if tile * cfg.queries >= seq.q_len * layout.group:
        return

    rows = query_rows(tile, seq, layout, rules, cfg)
    queries = Tokens(seq.batch, seq.q_start + rows.query, rows.head, rows.valid)
    channels = tl.arange(0, cfg.channels)
    if cfg.wide:
        channels += tl.program_id(1) * cfg.channels
    q_tile = load(q, queries, channels, cfg)
    scale = score_scale(seq, rules, cfg)
    walk = walk_keys(tile, split, splits, seq, layout, rules, cfg)

    # A key's weight is exp(score - peak), times FP8_GAIN in fp8. `total` sums weights, `weighted` weights · values.
    peak = tl.full((cfg.queries,), -INF, tl.float32)
    total = tl.full((cfg.queries,), 0.0, tl.float32)
    weighted = tl.full((cfg.queries, cfg.channels), 0.0, tl.float32)
    for MASKED in tl.static_range(0 if cfg.plain else 1, 2):
        first_step, end_step = steps(walk, MASKED, cfg)
        for step in range(first_step, end_step):
            first_key = tile_at(step, walk, MASKED, cfg) * cfg.keys
            keys = key_tokens(first_key, seq, layout, cfg)
            if cfg.wide:
                products = wide_product(q, queries, k, k_scale, keys, layout, cfg)
            elif cfg.tma:
                products = product(q_tile, tl.trans(stream(k, k_desc, first_key, keys, channels, cfg)))
            else:
                products = product(q_tile, tl.trans(load_cache(k, k_scale, keys, channels, layout, cfg)))

            cells = cells_of(rows, first_key, cfg)
            weights, peak, shrink = _weigh(products, scale, peak, cells, seq, rules, IS_FP8, MASKED, cfg)
            total = total * shrink + tl.sum(weights, 1)
            if not cfg.plain and given(rules.seed):
                weights *= kept(cells, seq, rules)

            if cfg.tma and IS_FP8:
                v_tile = tl.trans(v_desc.load([seq.batch, seq.kv_head, 0, first_key]).reshape(cfg.channels, cfg.keys))
            elif cfg.tma:
                v_tile = stream(v, v_desc, first_key, keys, channels, cfg)
            else:
                v_tile = load_cache(v, v_scale, keys, channels, layout, cfg)
            weighted = accumulate(weighted * shrink[:, None], weights.to(q_tile.dtype), v_tile)

    has_sink = rows.valid & (given(rules.sinks.ptr) & (split == 0))
    sink = tl.load(cell(rules.sinks, 0, rows.head, 0, 0), mask=has_sink, other=-INF)
    norm, row_lse = finish(peak, total, sink, IS_FP8, cfg)
    result = weighted * (norm * (descale(rules.v_descale, seq) * rules.keep_scale))[:, None]
    targets = Tokens(seq.batch, queries.token, rows.head * splits + split, rows.valid)
    if splits > 1:
        store(parts, targets, channels, result, cfg)
    else:
        store(out, targets, channels, result, cfg)
    tl.store(row_cell(lse, targets), row_lse, mask=rows.valid & (tl.program_id(1) == 0))


def forward(q: Tensor, k: Tensor, v: Tensor, o: Options, sizes: Sizes, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the output, in `dtype`, and the LSE."""
    out = q.new_empty((*q.shape[:-1], sizes.v_dim), dtype=dtype)
    lse = q.new_empty(lse_shape(q), dtype=torch.float32)
    cfg = variants.choose("forward", (q, k, v, out), o, sizes)
    rows = sizes.q_len * (sizes.heads // sizes.kv_heads)
    tiles = -(-rows // cfg.queries)
    programs = sizes.batch * sizes.kv_heads * tiles
    if programs == 0:
        return out, lse

    splits = o.splits or 1
    if not o.splits and rows <= variants.DECODE_ROWS:
        splits = choose_splits(programs, sizes.kv_len // MIN_KEYS_PER_SPLIT, PROGRAMS_PER_MULTIPROCESSOR, q.device)
    parts, part_lses = split_buffers(out, lse, splits)

    k_desc = v_desc = None
    if cfg.tma:
        k_desc = descriptor(k, cfg.keys, cfg.channels)
        if v.dtype in FP8:
            v_desc = descriptor(keys_last(v), cfg.channels, cfg.keys)
        else:
            v_desc = descriptor(v, cfg.keys, cfg.channels)
    k_scale, v_scale = (table(None if x is None else x.mT, last_axis="query") for x in (o.k_scale, o.v_scale))
    args = (
        *(operand(q), operand(k, sizes.dim), operand(v, sizes.v_dim), k_desc, v_desc, k_scale, v_scale),
        *(operand(out), parts, table(part_lses, last_axis="query")),
        *(arguments.layout(q, k, o, sizes), arguments.rules(o, sizes, dtype), tiles, splits),
    )
    launch(forward_kernel, (programs * splits, -(-sizes.v_dim // cfg.channels)), q.device, args, cfg)
    if splits > 1:
        join_splits(parts.ptr, part_lses.mT, out, lse, splits)
    return out, lse
