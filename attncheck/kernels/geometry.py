"""Device functions: which sequence, rows and tiles a program works on.

Causality, windows and chunks all leave each query one interval of keys, and each key one interval of queries. Both
ends of these intervals rise with position, so the first and last rows of a tile bound those of the others.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attncheck.kernels.arguments import Layout, Rules


class Sequence(NamedTuple):
    """Describes the sequence of one batch entry and KV head."""

    batch: Any
    kv_head: Any
    q_start: Any
    q_len: Any
    kv_start: Any
    kv_len: Any
    offset: Any  # query i stands at key position i + offset


class Rows(NamedTuple):
    """Describes a tile's queries. The heads of a group take consecutive rows, so that they share each tile of keys."""

    query: Any
    head: Any
    valid: Any
    first_key: Any
    end_key: Any


class Walk(NamedTuple):
    """The tiles `first` to `stop` hold something visible. Those from `inner_first` to `inner_stop` need no mask."""

    first: Any
    inner_first: Any
    inner_stop: Any
    stop: Any


@triton.jit
def given(ptr: tl.tensor) -> tl.tensor:
    return ptr.to(tl.int64) != 0


@triton.jit
def load_or(ptr: tl.tensor, offset: tl.tensor, default: tl.tensor) -> tl.tensor:
    return tl.load(ptr + offset, mask=given(ptr), other=default)


@triton.jit
def clip(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def locate(layout: Layout, rules: Rules, index: tl.tensor) -> Sequence:
    """Returns the sequence numbered `index` over (batch, KV head). Clipping keeps bad offsets inside the tensors."""
    batch = index // layout.kv_heads
    q_start = clip(load_or(layout.cu_seqlens_q, batch, 0), 0, layout.q_capacity)
    q_len = clip(load_or(layout.cu_seqlens_q, batch + 1, layout.q_capacity), q_start, layout.q_capacity) - q_start
    kv_start = clip(load_or(layout.kv_starts, batch, 0), 0, layout.kv_capacity)
    kv_len = load_or(layout.kv_lens, batch, load_or(layout.cu_seqlens_k, batch + 1, layout.kv_capacity) - kv_start)
    kv_len = clip(kv_len, 0, layout.kv_capacity - kv_start)
    offset = tl.where(rules.top_left != 0, 0, kv_len - q_len)
    return Sequence(batch, index % layout.kv_heads, q_start, q_len, kv_start, kv_len, offset)


@triton.jit
def _reach(position: tl.tensor, before: tl.tensor, after: tl.tensor, chunk: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the half-open interval of positions within the window and the chunk of `position`."""
    first = position - before
    end = position + after + 1
    if chunk > 0:
        chunk_start = tl.where(position < 0, -chunk, position // chunk * chunk)  # no key has a negative position
        first = tl.maximum(first, chunk_start)
        end = tl.minimum(end, chunk_start + chunk)
    return first, end


@triton.jit
def keys_seen_by(query: tl.tensor, seq: Sequence, rules: Rules) -> tuple[tl.tensor, tl.tensor]:
    first, end = _reach(query + seq.offset, rules.left, rules.right, rules.chunk)
    return clip(first, 0, seq.kv_len), clip(end, 0, seq.kv_len)


@triton.jit
def queries_seeing(key: tl.tensor, seq: Sequence, rules: Rules) -> tuple[tl.tensor, tl.tensor]:
    first, end = _reach(key, rules.right, rules.left, rules.chunk)
    return clip(first - seq.offset, 0, seq.q_len), clip(end - seq.offset, 0, seq.q_len)


@triton.jit
def query_rows(tile: tl.tensor, seq: Sequence, layout: Layout, rules: Rules, cfg: tl.constexpr) -> Rows:
    row = tile * cfg.queries + tl.arange(0, cfg.queries)
    query = row // layout.group
    valid = query < seq.q_len
    first_key, end_key = keys_seen_by(query, seq, rules)
    return Rows(query, seq.kv_head * layout.group + row % layout.group, valid, first_key, tl.where(valid, end_key, 0))


@triton.jit
def _walk(top: tl.tensor, bottom: tl.tensor, split: tl.tensor, splits: tl.tensor, SIZE: tl.constexpr) -> Walk:
    """Returns one split's share of the tiles, given the intervals (first, end) of the top and bottom rows."""
    first = top[0] // SIZE
    stop = tl.maximum(tl.cdiv(bottom[1], SIZE), first)
    share = (stop - first + splits - 1) // splits
    first = tl.minimum(first + split * share, stop)
    stop = tl.minimum(first + share, stop)
    inner_first = clip(tl.cdiv(bottom[0], SIZE), first, stop)
    return Walk(first, inner_first, clip(top[1] // SIZE, inner_first, stop), stop)


@triton.jit
def walk_keys(
    tile: tl.tensor, split: tl.tensor, splits: tl.tensor, seq: Sequence, layout: Layout, rules: Rules, cfg: tl.constexpr
) -> Walk:
    """Returns the key tiles that a tile of query rows visits."""
    top = tile * cfg.queries // layout.group
    bottom = tl.minimum(((tile + 1) * cfg.queries - 1) // layout.group, seq.q_len - 1)
    return _walk(keys_seen_by(top, seq, rules), keys_seen_by(bottom, seq, rules), split, splits, cfg.keys)


@triton.jit
def walk_queries(tile: tl.tensor, seq: Sequence, rules: Rules, cfg: tl.constexpr) -> Walk:
    """Returns the query tiles that a tile of keys visits, for each head of its group."""
    top = tile * cfg.keys
    bottom = tl.minimum(top + cfg.keys, seq.kv_len) - 1
    return _walk(queries_seeing(top, seq, rules), queries_seeing(bottom, seq, rules), 0, 1, cfg.queries)


@triton.jit
def steps(walk: Walk, MASKED: tl.constexpr, cfg: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns a pass's loop bounds. Plain variants make an unmasked and a masked pass; others mask every tile."""
    if not cfg.plain:
        bounds = walk.first, walk.stop
    elif MASKED:
        bounds = walk.first, walk.stop - (walk.inner_stop - walk.inner_first)
    else:
        bounds = walk.inner_first, walk.inner_stop
    return bounds


@triton.jit
def tile_at(step: tl.tensor, walk: Walk, MASKED: tl.constexpr, cfg: tl.constexpr) -> tl.tensor:
    """Returns the tile of a step. The masked pass jumps over the inner tiles."""
    tile = step
    if cfg.plain and MASKED:
        tile += tl.where(tile < walk.inner_first, 0, walk.inner_stop - walk.inner_first)
    return tile
