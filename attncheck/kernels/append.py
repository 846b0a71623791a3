"""The step before attention that writes new keys and values into the cache, and applies RoPE."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attncheck.kernels import arguments, options, variants
from attncheck.kernels.arguments import Layout, Operand, Rules, null, operand
from attncheck.kernels.geometry import locate, query_rows
from attncheck.kernels.launch import launch, require_runnable
from attncheck.kernels.memory import Tokens, load, store, stored_keys
from attncheck.kernels.options import HALF, Options, Sizes, expect


@dataclass(frozen=True)
class AppendVariant:
    """Holds the compile-time constants of the append kernel. On a GPU only the dtype varies."""

    dtype: str
    queries: int  # the tile's sizes
    channels: int
    warps: int = 4
    stages: int = 1
    registers: int | None = None
    aligned: bool = False
    plain: bool = False
    paged: bool = True


class NewRows(NamedTuple):
    """The keyword arguments of `attention` that describe an append, in the order in which the custom op takes them."""

    k_new: Tensor | None = None
    v_new: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    rotary_interleaved: bool = False


class RotaryTables(NamedTuple):
    """Describes the rotation. Each table is an Operand with a token for each position and a channel for each pair."""

    cos: Any
    sin: Any
    positions: Any
    first: Any  # the first channel that is rotated
    interleaved: Any
    in_order: Any  # whether each query stands at its own new key; otherwise all stand at the first


@triton.jit
def _rotated(
    x: Operand, rows: Tokens, channels: tl.tensor, position: tl.tensor, rotary: RotaryTables, cfg: tl.constexpr
) -> tl.tensor:
    """Loads a tile and rotates it in float32. Channels outside the rotation keep their bits."""
    pairs, index = rotary.cos.dim, channels - rotary.first
    turns = (index >= 0) & (index < 2 * pairs)
    interleaved = rotary.interleaved != 0
    second = tl.where(interleaved, index & 1, (index >= pairs).to(tl.int32))
    sign = 2 * second - 1
    # `load` reads nothing for a channel equal to the tensor's size.
    pair = tl.where(turns, tl.where(interleaved, index >> 1, index - second * pairs), pairs)
    partner = tl.where(turns, channels - sign * tl.where(interleaved, 1, pairs), x.dim)

    angles = Tokens(rows.batch, position, rows.head, rows.valid & (position >= 0) & (position < rotary.positions))
    cos, sin = load(rotary.cos, angles, pair, cfg).to(tl.float32), load(rotary.sin, angles, pair, cfg).to(tl.float32)
    own, other = load(x, rows, channels, cfg), load(x, rows, partner, cfg)
    turned = own.to(tl.float32) * cos + other.to(tl.float32) * sin * sign.to(tl.float32)[None, :]
    return tl.where(turns[None, :], turned.to(own.dtype), own)


@triton.jit
def append_kernel(
    q: Operand,
    k_new: Operand,
    v_new: Operand,
    q_rotated: Operand,
    k: Operand,
    v: Operand,
    rotary: RotaryTables,
    layout: Layout,
    rules: Rules,
    tiles: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Rotates one tile of query rows. The row of each group's first head also writes its token's key and value.

    The grid is (batch · KV head · tile, block of channels).
    """
    seq = locate(layout, rules, tl.program_id(0) // tiles)
    rows = query_rows(tl.program_id(0) % tiles, seq, layout, rules, cfg)
    channels = tl.program_id(1) * cfg.channels + tl.arange(0, cfg.channels)
    cached = seq.kv_len - seq.q_len

    queries = Tokens(seq.batch, seq.q_start + rows.query, rows.head, rows.valid)
    q_tile = _rotated(q, queries, channels, cached + rows.query * rotary.in_order, rotary, cfg)
    store(q_rotated, queries, channels, q_tile, cfg)

    key = cached + rows.query
    slots = stored_keys(tl.where((rows.head % layout.group == 0) & (key >= 0), key, seq.kv_len), seq, layout, cfg)
    new = Tokens(seq.batch, queries.token, seq.kv_head, slots.valid)
    store(k, slots, channels, _rotated(k_new, new, channels, key, rotary, cfg), cfg)
    store(v, slots, channels, load(v_new, new, channels, cfg), cfg)


def append(q: Tensor, k: Tensor, v: Tensor | None, new: NewRows, o: Options) -> Tensor:
    """Writes the new rows into `k`, and into `v` unless it is shared. Returns q rotated, or empty without RoPE."""
    sizes = options.measure(q, k, k if v is None else v, o)
    if q.is_cpu:
        options.check_offsets(q, k, o, sizes)
        _check_lengths(new, o, sizes)
    require_runnable(q)

    def optional(x: Tensor | None) -> Operand:
        return Operand(null(q.dtype), 0, 0, 0, 1, 0) if x is None else operand(x)

    def angles(x: Tensor | None) -> Operand:
        return optional(None) if x is None else Operand(x, 0, x.stride(0), 0, x.stride(1), x.shape[1])

    positions, pairs = (0, 0) if new.rotary_cos is None else new.rotary_cos.shape
    rotary = RotaryTables(
        angles(new.rotary_cos),
        angles(new.rotary_sin),
        positions,
        first=sizes.dim - 2 * pairs if o.shared_kv else 0,
        interleaved=int(new.rotary_interleaved),
        in_order=int(bool(o.causal or o.chunk or max(o.left, o.right) >= 0)),
    )
    rotated = q.new_empty(0 if new.rotary_cos is None else q.shape)
    source, target = (None, None) if new.rotary_cos is None else (q, rotated)
    operands = map(optional, (source, new.k_new, None if v is None else new.v_new, target, k, v))

    tile = (128, 256) if variants.enlarge_tiles() else (16, 64)
    cfg = AppendVariant(str(q.dtype), *tile)
    tiles = -(-sizes.q_len * (sizes.heads // sizes.kv_heads) // cfg.queries)
    grid = (sizes.batch * sizes.kv_heads * tiles, -(-max(sizes.dim, sizes.v_dim) // cfg.channels))
    args = (*operands, rotary, arguments.layout(q, k, o, sizes), arguments.rules(o, sizes, q.dtype), tiles)
    launch(append_kernel, grid, q.device, args, cfg)
    return rotated


def check(q: Tensor, k: Tensor, v: Tensor, new: NewRows, o: Options) -> None:
    """Raises unless the append is valid. Reads no tensor's values."""
    options.check_devices(q, zip(NewRows._fields[:-1], new[:-1], strict=True))
    if new.k_new is None or (new.v_new is None and not o.shared_kv) or o.kv_lens is None:
        raise ValueError(
            "an append needs k_new, v_new (unless K and V are shared) and kv_lens, which counts the new keys"
        )
    if q.dtype not in (torch.float32, *HALF) or k.dtype != q.dtype:
        raise TypeError(f"new keys are not quantised, so q and k cannot be {q.dtype} and {k.dtype}")
    expect("k_new", new.k_new, (q.dtype,), (*q.shape[:-2], *k.shape[-2:]))
    expect("v_new", new.v_new, (q.dtype,), (*q.shape[:-2], *v.shape[-2:]))
    if (new.rotary_cos is None) != (new.rotary_sin is None):
        raise ValueError("give both rotary_cos and rotary_sin, or neither")
    if new.rotary_cos is not None:
        pairs = (q.shape[-1] - (v.shape[-1] if o.shared_kv else 0)) // 2
        if new.rotary_cos.dim() != 2 or new.rotary_cos.shape[1] > pairs:
            raise ValueError(
                f"rotary_cos must be (positions, at most {pairs} pairs), not {tuple(new.rotary_cos.shape)}"
            )
        expect("rotary_cos", new.rotary_cos, (q.dtype,))
        expect("rotary_sin", new.rotary_sin, (q.dtype,), new.rotary_cos.shape)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, *new[:-1])):
        raise ValueError("an append is forward only: call it under torch.no_grad()")


def _check_lengths(new: NewRows, o: Options, sizes: Sizes) -> None:
    assert o.kv_lens is not None
    if (o.kv_lens < (sizes.q_len if o.cu_seqlens_q is None else o.cu_seqlens_q.diff())).any():
        raise ValueError("kv_lens counts the new keys, so it cannot be below a sequence's number of queries")
    if new.rotary_cos is not None and (o.kv_lens > len(new.rotary_cos)).any():
        raise ValueError(f"rotary_cos has {len(new.rotary_cos)} positions, fewer than the longest sequence")
