"""Device functions: addresses, loads, stores and products of tiles. Every offset is computed in 64 bits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attncheck.kernels.arguments import Layout, Operand, Table
from attncheck.kernels.geometry import Sequence, given


class Tokens(NamedTuple):
    """The rows of a tile, as indices into an Operand, and which of them exist."""

    batch: Any
    token: Any
    head: Any
    valid: Any


@triton.jit
def cell(x: Table, batch: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor) -> tl.tensor:
    row = tl.cast(batch, tl.int64) * x.batch + tl.cast(head, tl.int64) * x.head + tl.cast(query, tl.int64) * x.query
    return x.ptr + row + tl.cast(key, tl.int64) * x.key


@triton.jit
def row_cell(x: Table, rows: Tokens) -> tl.tensor:
    """Returns the address of each row's entry in a (batch, head, token) table, such as the LSE."""
    return cell(x, rows.batch, rows.head, rows.token, 0)


@triton.jit
def descale(x: Table, seq: Sequence) -> tl.tensor:
    return tl.load(cell(x, seq.batch, seq.kv_head, 0, 0), mask=given(x.ptr), other=1.0)


@triton.jit
def key_tokens(first: tl.tensor, seq: Sequence, layout: Layout, cfg: tl.constexpr) -> Tokens:
    """Returns where the keys from `first` on are stored."""
    return stored_keys(first + tl.arange(0, cfg.keys), seq, layout, cfg)


@triton.jit
def stored_keys(key: tl.tensor, seq: Sequence, layout: Layout, cfg: tl.constexpr) -> Tokens:
    """Returns where these keys are stored. Without a page table, a sequence is one huge page."""
    valid = key < seq.kv_len
    if cfg.paged:
        entry = cell(layout.page_table, seq.batch, 0, 0, key // layout.page_size)
        has_table = given(layout.page_table.ptr)
        page = tl.load(entry, mask=valid & has_table, other=0) + tl.where(has_table, 0, seq.batch)
        tokens = Tokens(page, seq.kv_start + key % layout.page_size, seq.kv_head, valid)
    else:
        tokens = Tokens(seq.batch, seq.kv_start + key, seq.kv_head, valid)
    return tokens


@triton.jit
def _addresses(x: Operand, rows: Tokens, columns: tl.tensor) -> tl.tensor:
    starts = rows.batch.to(tl.int64) * x.batch + rows.head.to(tl.int64) * x.head + rows.token.to(tl.int64) * x.token
    return (x.ptr + starts)[:, None] + columns.to(tl.int64)[None, :] * x.channel


@triton.jit
def _inside(x: Operand, rows: Tokens, channels: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    inside = rows.valid[:, None]
    if not cfg.plain:
        inside = inside & (channels < x.dim)[None, :]
    return inside


@triton.jit
def load(x: Operand, rows: Tokens, channels: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Loads a (rows, channels) tile, with zeros outside the tensor."""
    return tl.load(_addresses(x, rows, channels), mask=_inside(x, rows, channels, cfg), other=0.0)


@triton.jit
def store(x: Operand, rows: Tokens, channels: tl.tensor, tile: tl.tensor, cfg: tl.constexpr) -> None:
    tl.store(_addresses(x, rows, channels), tile.to(x.ptr.dtype.element_ty), mask=_inside(x, rows, channels, cfg))


@triton.jit
def stream(
    x: Operand, desc: tl.tensor, first: tl.tensor, rows: Tokens, channels: tl.tensor, cfg: tl.constexpr
) -> tl.tensor:
    """Loads a tile in an inner loop, through TMA if the variant has it: one head's tokens from `first` on."""
    if cfg.tma:
        tile = desc.load([rows.batch, rows.head, first, 0]).reshape(rows.token.shape[0], cfg.channels)
    else:
        tile = load(x, rows, channels, cfg)
    return tile


@triton.jit
def load_cache(
    x: Operand, scales: Table, rows: Tokens, channels: tl.tensor, layout: Layout, cfg: tl.constexpr
) -> tl.tensor:
    """Loads a tile of keys or values. Quantised ones are decoded to float32."""
    if cfg.cache == "int4":
        inside = _inside(x, rows, channels, cfg)
        header = tl.load(_addresses(x, rows, channels // (x.dim // layout.int4_groups)), mask=inside, other=0)
        words = tl.load(_addresses(x, rows, layout.int4_groups + channels // 8), mask=inside, other=0)
        codes = (words >> (channels % 8 * 4)[None, :]) & 0xF
        scale = header.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        shift = (header >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        tile = codes.to(tl.float32) * scale + shift
    elif cfg.cache == "fp8":
        scale = tl.load(row_cell(scales, rows), mask=rows.valid, other=0.0)
        tile = load(x, rows, channels, cfg).to(tl.float32) * scale[:, None]
    else:
        tile = load(x, rows, channels, cfg)
    return tile


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Returns a @ b in float32. A dequantised `b` is split into three terms of a's dtype, so that it is not rounded."""
    if a.dtype == tl.float32:
        # A sum of one term stops the compiler from recomputing `a` in the dot's layout, which holds 16 copies of it.
        result = tl.dot(tl.sum(a[:, :, None], 2), b, input_precision="ieee")
    elif a.dtype == b.dtype:
        result = tl.dot(a, b)
    else:
        result = tl.zeros((a.shape[0], b.shape[1]), tl.float32)
        for _ in tl.static_range(3):
            term = b.to(a.dtype)
            result = tl.dot(a, term, result)
            b -= term.to(tl.float32)
    return result


@triton.jit
def accumulate(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Returns total + a @ b.

    Only half-precision products add straight into the total. Hopper's fp8 instructions keep about 14 bits of it, and
    float32 would lose accuracy in one long chain. The fma stops the compiler from folding the sum back into the dot.
    """
    if a.dtype == b.dtype and a.dtype.primitive_bitwidth == 16:
        total = tl.dot(a, b, total)
    else:
        total = tl.fma(product(a, b), tl.full(total.shape, 1.0, tl.float32), total)
    return total


@triton.jit
def wide_product(
    a: Operand, a_rows: Tokens, b: Operand, b_scales: Table, b_rows: Tokens, layout: Layout, cfg: tl.constexpr
) -> tl.tensor:
    """Returns a @ bᵀ for heads that are wider than a tile, a block of channels at a time."""
    total = tl.zeros((a_rows.token.shape[0], b_rows.token.shape[0]), tl.float32)
    for first in tl.range(0, a.dim, cfg.channels, num_stages=1):
        channels = first + tl.arange(0, cfg.channels)
        b_tile = load_cache(b, b_scales, b_rows, channels, layout, cfg)
        total = accumulate(total, load(a, a_rows, channels, cfg), tl.trans(b_tile))
    return total
