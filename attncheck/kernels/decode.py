"""The split-KV decode kernel for shared K and V, index lists and trees. It has no backward pass.

A program holds the query heads of one group in a tile, and streams one split of the keys past them. A key's channels
are a main block, which is also its value where K and V are shared, and an optional tail: 512 and 64 in DeepSeek's MLA.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attncheck.kernels import arguments, variants
from attncheck.kernels.arguments import Layout, Operand, Rules, Table, operand, table
from attncheck.kernels.forward import finish
from attncheck.kernels.geometry import Rows, Sequence, given, keys_seen_by, locate, query_rows, walk_keys
from attncheck.kernels.helpers import choose_splits, join_splits, split_buffers
from attncheck.kernels.launch import launch
from attncheck.kernels.memory import Tokens, accumulate, cell, load, product, row_cell, store, stored_keys
from attncheck.kernels.options import Options, Sizes, lse_shape
from attncheck.kernels.scores import INF, Cells, finite_or_zero, power, scores_of, to_units
from attncheck.kernels.variants import Tiles

TAIL = 64  # channels of K past the main block
MAIN_BLOCKS = (64, 128, 256, 512)
FIXED_PAGE_SIZES = (1, 16, 64)  # the usual ones, which get a compile of their own
FEW_ROWS = 16  # the least that a product of tiles takes
PROGRAMS_PER_MULTIPROCESSOR = {4: 3, 8: 1}  # what automatic splitting aims at, by a program's warps
MIN_KEYS_PER_SPLIT = 64  # below this, joining the splits costs more than they gain

# By the main block, for few query rows and for more. Here `stages` counts the tiles of keys that are loaded ahead.
TILES = {
    64: (Tiles(16, 64, 4, 2), Tiles(64, 32, 4, 2)),
    128: (Tiles(16, 32, 4, 2), Tiles(64, 32, 4, 2)),
    256: (Tiles(16, 32, 4, 2), Tiles(64, 32, 8, 2)),
    512: (Tiles(16, 32, 4, 1, 168), Tiles(16, 32, 4, 1, 168)),
}
# For 512 shared channels, as in MLA. They fill Hopper's shared memory, and only they were timed, on an H200.
LATENT_TILES = Tiles(16, 64, 8, 2), Tiles(64, 64, 8, 1)


@dataclass(frozen=True)
class DecodeVariant:
    """Holds the compile-time constants of the decode kernel."""

    dtype: str
    queries: int  # the tile's sizes
    keys: int
    channels: int
    tail: int
    warps: int
    stages: int
    registers: int | None
    aligned: bool
    plain: bool  # the heads fill the tile exactly, and no option changes the scores
    shared: bool
    lists: str  # "", "tokens" or "blocks"
    tree: bool
    paged: bool  # whether it can follow a page table
    page_size: int  # 0: known only at run time


class Lists(NamedTuple):
    """Describes the index lists."""

    entries: Any  # a Table, with KV heads on its head axis and adjacent entries on its key axis
    block: Any  # keys for each entry
    keys: Any  # keys for each list, holes included


@triton.jit
def _heads_of(
    query: tl.tensor, tile: tl.tensor, seq: Sequence, layout: Layout, rules: Rules, cfg: tl.constexpr
) -> Rows:
    """Returns one tile of a single query's heads."""
    member = tile * cfg.queries + tl.arange(0, cfg.queries)
    queries = query + tl.zeros_like(member)
    first_key, end_key = keys_seen_by(queries, seq, rules)
    valid = member < layout.group
    return Rows(queries, seq.kv_head * layout.group + member, valid, first_key, tl.where(valid, end_key, 0))


@triton.jit
def _listed_keys(place: tl.tensor, query: tl.tensor, lists: Lists, seq: Sequence, cfg: tl.constexpr) -> tl.tensor:
    """Returns the keys at these places of a query's list, with its blocks written out. A hole gives `seq.kv_len`."""
    entries = cell(lists.entries, seq.batch, seq.kv_head, seq.q_start + query, 0)
    if cfg.lists == "tokens":
        entry = tl.load(entries + place.to(tl.uint32), mask=place < lists.keys, other=-1)
        key = tl.minimum(entry.to(tl.uint32), seq.kv_len.to(tl.uint32)).to(tl.int32)  # unsigned, a hole is too large
    else:
        entry = tl.load(entries + place // lists.block, mask=place < lists.keys, other=-1)
        named = (entry >= 0) & (entry < tl.cdiv(seq.kv_len, lists.block))
        key = tl.where(named, entry * lists.block + place % lists.block, seq.kv_len)
    return key


@triton.jit
def _stored(key: tl.tensor, seq: Sequence, layout: Layout, cfg: tl.constexpr) -> Tokens:
    """Returns where these keys are stored. Every thread does this for many keys, so a division would be slow."""
    if cfg.page_size:
        valid, key = key < seq.kv_len, key.to(tl.uint32)
        pages = cell(layout.page_table, seq.batch, 0, 0, 0)
        page = tl.load(pages + key // cfg.page_size, mask=valid, other=0)
        keys = Tokens(page.to(tl.uint32), key % cfg.page_size, seq.kv_head, valid)
    else:
        keys = stored_keys(key, seq, layout, cfg)
        keys = Tokens(keys.batch, keys.token.to(tl.uint32), keys.head, keys.valid)  # which widens more cheaply
    return keys


@triton.jit
def _under_tree(scores: tl.tensor, tree: Table, cells: Cells, seq: Sequence) -> tl.tensor:
    """Returns the scores with -inf for each draft that is not the query or one of its ancestors."""
    draft = cells.key - (seq.kv_len - seq.q_len)
    related = tl.load(cell(tree, seq.batch, 0, cells.query, draft), mask=cells.visible & (draft >= 0), other=1)
    return tl.minimum(scores, (related.to(tl.float32) - 0.5) * INF)  # a ceiling, as for the mask in `scores_of`


@triton.jit
def decode_kernel(
    q: Operand,
    k: Operand,
    v: Operand,
    lists: Lists,
    tree: Table,
    out: Operand,
    parts: Operand,
    lse: Table,
    layout: Layout,
    rules: Rules,
    tiles: tl.tensor,
    splits: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Attends for one tile of query rows over one split of their keys.

    The grid is batch · KV head · split · tile, so that programs which read the same keys run together.
    """
    program = tl.program_id(0)
    tile, split = program % tiles, program // tiles % splits
    seq = locate(layout, rules, program // tiles // splits)
    if cfg.lists != "":  # each query has keys of its own, so it shares no tile with another
        tiles_per_query = tl.cdiv(layout.group, cfg.queries)
        query = tile // tiles_per_query
        rows = _heads_of(query, tile % tiles_per_query, seq, layout, rules, cfg)
        all_steps = tl.cdiv(lists.keys, cfg.keys)
        first_step = split * tl.cdiv(all_steps, splits)
        end_step = tl.minimum(first_step + tl.cdiv(all_steps, splits), all_steps)
    else:
        query = tile * cfg.queries // layout.group
        rows = query_rows(tile, seq, layout, rules, cfg)
        walk = walk_keys(tile, split, splits, seq, layout, rules, cfg)
        first_step, end_step = walk.first, walk.stop
    if query >= seq.q_len:
        return

    queries = Tokens(seq.batch, seq.q_start + rows.query, rows.head, rows.valid)
    channels = tl.arange(0, cfg.channels)
    q_main = load(q, queries, channels, cfg)
    if cfg.tail:
        tail = cfg.channels + tl.arange(0, cfg.tail)
        q_tail = load(q, queries, tail, cfg)
    scale = to_units(rules.scale, cfg)

    peak = tl.full((cfg.queries,), -INF, tl.float32)
    total = tl.full((cfg.queries,), 0.0, tl.float32)
    weighted = tl.full((cfg.queries, cfg.channels), 0.0, tl.float32)
    for step in range(first_step, end_step):
        key = step * cfg.keys + tl.arange(0, cfg.keys)
        if cfg.lists != "":
            key = _listed_keys(key, query, lists, seq, cfg)
        keys = _stored(key, seq, layout, cfg)
        k_main = load(k, keys, channels, cfg)
        products = product(q_main, tl.trans(k_main))
        if cfg.tail:
            products = accumulate(products, q_tail, tl.trans(load(k, keys, tail, cfg)))

        visible = (key[None, :] >= rows.first_key[:, None]) & (key[None, :] < rows.end_key[:, None])
        cells = Cells(rows.head[:, None], rows.query[:, None], key[None, :], visible)
        scores, _ = scores_of(products * scale, cells, seq, rules, True, cfg)
        if cfg.tree:
            scores = _under_tree(scores, tree, cells, seq)

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = finite_or_zero(new_peak)
        weights, shrink = power(scores - shift[:, None], cfg), power(peak - shift, cfg)
        peak, total = new_peak, total * shrink + tl.sum(weights, 1)
        values = k_main if cfg.shared else load(v, keys, channels, cfg)
        weighted = accumulate(weighted * shrink[:, None], weights.to(values.dtype), values)

    counts_sink = given(rules.sinks.ptr) & (split == 0)
    sink = tl.load(cell(rules.sinks, 0, rows.head, 0, 0), mask=rows.valid & counts_sink, other=-INF)
    norm, row_lse = finish(peak, total, sink, False, cfg)
    targets = Tokens(seq.batch, queries.token, rows.head * splits + split, rows.valid)
    tl.store(row_cell(lse, targets), row_lse, mask=rows.valid)
    if splits > 1:
        store(parts, targets, channels, weighted * norm[:, None], cfg)
    else:
        store(out, targets, channels, weighted * norm[:, None], cfg)


def decode(q: Tensor, k: Tensor, v: Tensor, o: Options, sizes: Sizes) -> tuple[Tensor, Tensor]:
    """Returns the output and the LSE."""
    out = q.new_empty((*q.shape[:-1], sizes.v_dim))
    lse = q.new_empty(lse_shape(q), dtype=torch.float32)
    if out.numel() == 0:
        return out, lse

    group = sizes.heads // sizes.kv_heads
    if o.index_lists is None:
        lists = Lists(table(None, torch.int32), 1, 0)
        runs, rows, keys = 1, sizes.q_len * group, sizes.kv_len  # a run of rows has the same keys
    else:
        entries = table(o.index_lists.contiguous().transpose(-2, -3))
        lists = Lists(entries, o.list_block, o.index_lists.shape[-1] * o.list_block)
        runs, rows, keys = sizes.q_len, group, lists.keys
    cfg = _choose((q, k, v, out), o, sizes, rows, keys)
    tiles = runs * -(-rows // cfg.queries)
    programs = sizes.batch * sizes.kv_heads * tiles
    wanted = PROGRAMS_PER_MULTIPROCESSOR[cfg.warps]
    splits = o.splits or choose_splits(programs, keys // MIN_KEYS_PER_SPLIT, wanted, q.device)
    parts, part_lses = split_buffers(out, lse, splits)
    tree = table(None if o.tree is None else o.tree.view(torch.uint8)[:, None], torch.uint8)
    args = (
        *(operand(q), operand(k), operand(v), lists, tree, operand(out), parts, table(part_lses, last_axis="query")),
        *(arguments.layout(q, k, o, sizes), arguments.rules(o, sizes, q.dtype), tiles, splits),
    )
    launch(decode_kernel, (programs * splits, 1), q.device, args, cfg)
    if splits > 1:
        join_splits(parts.ptr, part_lses.mT, out, lse, splits)
    return out, lse


def _choose(operands: tuple[Tensor, ...], o: Options, sizes: Sizes, rows: int, keys: int) -> DecodeVariant:
    """Returns the variant for runs of `rows` query rows that share up to `keys` keys."""
    dtype = operands[0].dtype
    lists = "" if o.index_lists is None else "tokens" if o.list_block == 1 else "blocks"
    channels = next(size for size in MAIN_BLOCKS if sizes.v_dim <= size and sizes.dim <= size + TAIL)
    tail = TAIL if sizes.dim > channels else 0
    aligned = all(map(variants.is_aligned, operands))
    fills_tile = (sizes.dim, sizes.v_dim) == (channels + tail, channels)
    plain = aligned and fills_tile and dtype != torch.float32 and not variants.changes_scores(o)
    if variants.enlarge_tiles():
        tiles = Tiles(variants.cover(rows, 256), variants.cover(keys, 256), 4, 1)
    elif plain:
        is_latent = o.shared_kv and channels == MAIN_BLOCKS[-1] and variants.fits_tuned_tiles(operands[0].device)
        tiles = (LATENT_TILES if is_latent else TILES[channels])[rows > FEW_ROWS]
        chain = 1 + bool(lists) + (o.page_table is not None)  # of loads that lead to a key; they share the stages
        tiles = tiles._replace(stages=1 + tiles.stages * chain)
    else:  # left to itself, ptxas gives the widest float32 variant 32 registers and spills the rest
        tiles = Tiles(FEW_ROWS, 32 if channels <= 128 else 16, 4, 1, registers=255)
    page_size = operands[1].shape[1] if plain and o.page_table is not None and o.page_table.stride(1) == 1 else 0
    return DecodeVariant(
        str(dtype), channels=channels, tail=tail, aligned=aligned, plain=plain, shared=o.shared_kv, lists=lists,
        tree=o.tree is not None, paged=o.page_table is not None or not plain,
        page_size=page_size if page_size in FIXED_PAGE_SIZES else 0, **tiles._asdict(),
    )  # fmt: skip
