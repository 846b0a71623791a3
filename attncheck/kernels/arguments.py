"""The structures that the kernels take, and how they are made from tensors and options.

Fields hold tensors and numbers on the host, and pointers and scalars in a kernel. An absent tensor is a null pointer
of the usual dtype, so that its absence is a run-time flag and needs no compile of its own.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attncheck.kernels.options import MAX_LENGTH, Options, Sizes, kv_capacity


class Operand(NamedTuple):
    """A (batch or page, token, head, channel) tensor: its address, its strides and its number of channels."""

    ptr: Any
    batch: Any
    token: Any
    head: Any
    channel: Any
    dim: Any


class Table(NamedTuple):
    """A tensor broadcast to (batch, head, query, key): its address and its strides."""

    ptr: Any
    batch: Any
    head: Any
    query: Any
    key: Any


class Layout(NamedTuple):
    """Says where each sequence's rows are stored."""

    kv_heads: Any
    group: Any  # query heads for each KV head
    q_capacity: Any
    kv_capacity: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    kv_starts: Any
    kv_lens: Any
    page_table: Any  # a Table, with pages on its key axis
    page_size: Any
    int4_groups: Any


class Rules(NamedTuple):
    """Says which keys a query sees, and how their scores are computed."""

    scale: Any
    top_left: Any
    left: Any  # the window, with causality folded in
    right: Any
    chunk: Any
    softcap: Any
    mask: Any
    float_bias: Any
    half_bias: Any
    slopes: Any
    sinks: Any
    seed: Any
    drop_below: Any  # a key is dropped if its random int32 is below this
    keep_scale: Any
    q_descale: Any
    k_descale: Any
    v_descale: Any


@functools.cache
def null(dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu")


def operand(x: Tensor, dim: int | None = None) -> Operand:
    """Returns x as an `Operand`, with a batch stride of 0 if packed.

    `dim` is for int4, whose last axis counts words.
    """
    batch, token, head, channel = x.stride() if x.dim() == 4 else (0, *x.stride())
    return Operand(x, batch, token, head, channel, x.shape[-1] if dim is None else dim)


def table(x: Tensor | None, dtype: torch.dtype = torch.float32, last_axis: str = "key") -> Table:
    """Returns x as a broadcast `Table`, with its last axis on `last_axis` and the others before it."""
    if x is None:
        return Table(null(dtype), 0, 0, 0, 0)
    strides = [0 if size == 1 else stride for size, stride in zip(x.shape, x.stride(), strict=True)]
    strides += [0] * _AXES_AFTER[last_axis]
    return Table(x, *[0] * (4 - len(strides)), *strides)


_AXES_AFTER = {"head": 2, "query": 1, "key": 0}


def layout(q: Tensor, k: Tensor, o: Options, sizes: Sizes) -> Layout:
    def indices(x: Tensor | None) -> Tensor:
        return null(torch.int32) if x is None else x.to(torch.int32).contiguous()

    starts = o.kv_leftpad if o.kv_starts is None else o.kv_starts  # each counts from the start of a row of k
    return Layout(
        kv_heads=sizes.kv_heads,
        group=sizes.heads // sizes.kv_heads,
        q_capacity=q.shape[-3],
        kv_capacity=kv_capacity(k, o),
        cu_seqlens_q=indices(o.cu_seqlens_q),
        cu_seqlens_k=indices(o.cu_seqlens_k),
        kv_starts=indices(o.cu_seqlens_k if starts is None else starts),
        kv_lens=indices(o.kv_lens),
        page_table=table(None if o.page_table is None else o.page_table[:, None, None], torch.int32),
        page_size=MAX_LENGTH if o.page_table is None else k.shape[1],
        int4_groups=k.shape[-1] - sizes.dim // 8,
    )


def rules(o: Options, sizes: Sizes, out_dtype: torch.dtype) -> Rules:
    def reach(window: int) -> int:
        return MAX_LENGTH if window < 0 else min(window, MAX_LENGTH)

    is_float = o.bias is not None and o.bias.dtype == torch.float32
    return Rules(
        scale=sizes.dim**-0.5 if o.scale is None else float(o.scale),
        top_left=int(o.causal == "top_left"),
        left=reach(o.left),
        right=0 if o.causal else reach(o.right),
        chunk=min(o.chunk, MAX_LENGTH),
        softcap=float(o.softcap),
        mask=table(None if o.mask is None else o.mask.view(torch.uint8), torch.uint8),
        float_bias=table(o.bias if is_float else None),
        half_bias=table(None if is_float else o.bias, out_dtype),
        slopes=table(o.alibi_slopes, last_axis="head"),
        sinks=table(o.sinks, last_axis="head"),
        seed=o.seed if o.dropout else null(torch.int64),
        drop_below=int(o.dropout * 2**32) - 2**31,
        keep_scale=1 / (1 - o.dropout),
        q_descale=table(o.q_descale, last_axis="head"),
        k_descale=table(o.k_descale, last_axis="head"),
        v_descale=table(o.v_descale, last_axis="head"),
    )
