"""What the forward and backward kernels fix at compile time, and their table of tile sizes. Nothing is autotuned.

    path       serves
    dense      aligned dense tensors of a tuned head size, with no score option; tiles come through TMA descriptors
    ragged     the same for packed, padded and gappy batches, and broadcast heads; tiles come through pointers
    decode     the same for a few query rows, over any storage, pages included
    aligned    every option, as run-time flags, on rows that can be read 16 bytes at a time
    strided    everything else

The first three are the plain paths: they skip masking on tiles that are wholly visible. Calls that the hopper path
takes do not come here.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attncheck.kernels import interpreter
from attncheck.kernels.options import FP8, Options, Sizes

ALIGNMENT = 16  # bytes in a vector load, and the granule of TMA
DECODE_ROWS = 64  # query rows for each KV head up to which a call counts as decoding
HOPPER_SHARED_BYTES = 227 * 1024  # what the tuned tiles need


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a cap for each thread, so that more programs share a multiprocessor


# By kernel, path and head size. From benchmarks/kernel_tiles.py on an H200, except where a line says otherwise.
TUNED = {
    ("forward", "dense", 64): Tiles(64, 128, 4, 2, 168),
    ("forward", "dense", 128): Tiles(64, 64, 4, 3),
    ("forward", "dense", 256): Tiles(128, 64, 8, 2),
    ("forward", "ragged", 64): Tiles(128, 64, 8, 3, 128),
    ("forward", "ragged", 128): Tiles(128, 128, 8, 3),
    ("forward", "decode", 64): Tiles(16, 128, 4, 5),
    ("forward", "decode", 128): Tiles(16, 32, 4, 5, 128),
    ("forward", "decode", 256): Tiles(16, 32, 4, 3),  # not swept
    ("forward_fp8", "dense", 64): Tiles(64, 128, 4, 3, 168),
    ("forward_fp8", "dense", 128): Tiles(64, 128, 4, 2, 168),
    ("dq", "dense", 64): Tiles(64, 64, 4, 3, 168),
    ("dq", "dense", 128): Tiles(64, 64, 4, 2),
    ("dq", "dense", 256): Tiles(128, 32, 8, 2),  # not swept
    ("dq", "ragged", 64): Tiles(64, 64, 4, 3),
    ("dq", "ragged", 128): Tiles(128, 64, 8, 3),  # not swept
    ("dkv", "dense", 64): Tiles(32, 64, 4, 3, 168),
    ("dkv", "dense", 128): Tiles(64, 64, 4, 2),
    ("dkv", "dense", 256): Tiles(32, 64, 8, 2),  # not swept
    ("dkv", "ragged", 64): Tiles(64, 64, 4, 3),  # not swept
    ("dkv", "ragged", 128): Tiles(32, 64, 4, 3),
}


@dataclass(frozen=True)
class Variant:
    """Holds the compile-time constants of one kernel."""

    dtypes: tuple[str, ...]  # of all its operands
    cache: str  # "", "int4" or "fp8"
    queries: int  # the tile's sizes
    keys: int
    channels: int
    warps: int
    stages: int
    registers: int | None
    aligned: bool
    plain: bool
    tma: bool
    paged: bool  # whether it can follow a page table
    wide: bool  # heads exceed the tile: products loop over channels, and each program writes one block of them


def choose(kernel: str, operands: Sequence[Tensor], o: Options, sizes: Sizes) -> Variant:
    """Returns the variant of `kernel` ("forward", "dq" or "dkv") for operands that begin with q and k."""
    q, k = operands[:2]
    rows = sizes.q_len * (sizes.heads // sizes.kv_heads)
    cache = "" if k.dtype == q.dtype else "fp8" if k.dtype in FP8 else "int4"
    tuned_as = "forward_fp8" if q.dtype in FP8 else kernel
    aligned = cache != "int4" and all(map(is_aligned, operands))

    tunable = aligned and not cache and q.dtype != torch.float32
    path = _plain_path(kernel, operands, o, sizes, rows) if tunable else None
    if path is not None and (tuned_as, path, sizes.dim) in TUNED:
        tiles, channels = TUNED[tuned_as, path, sizes.dim], sizes.dim
    else:
        path = "aligned" if aligned else "strided"
        channels = 64 if max(sizes.dim, sizes.v_dim) <= 64 or q.dtype == torch.float32 else 128
        tiles = _general_tiles(kernel, q.dtype, cache, path)
    if enlarge_tiles():
        tiles = Tiles(cover(sizes.q_len if kernel == "dkv" else rows, 256), cover(sizes.kv_len, 128), 4, 1)
        channels = cover(max(sizes.dim, sizes.v_dim), 1024)

    plain = path not in ("aligned", "strided")
    return Variant(
        dtypes=tuple(str(x.dtype) for x in operands),
        cache=cache,
        channels=channels,
        aligned=path != "strided",
        plain=plain,
        tma=path == "dense",
        paged=kernel == "forward" and (path == "decode" or not plain),
        wide=max(sizes.dim, sizes.v_dim) > channels,
        **tiles._asdict(),
    )


def enlarge_tiles() -> bool:
    """Returns whether tiles grow to fit the problem. The interpreter pays for each operation and compiles nothing."""
    return interpreter.active()


def cover(size: int, limit: int) -> int:
    return min(max(16, 1 << (size - 1).bit_length()), limit)


def is_aligned(x: Tensor) -> bool:
    strides = x.stride()
    return strides[-1] == 1 and (x.data_ptr() | math.gcd(x.size(-1), *strides[:-1]) * x.itemsize) % ALIGNMENT == 0


def is_dense(x: Tensor) -> bool:
    """Returns whether TMA can describe the tensor, if it is aligned."""
    return x.dim() == 4 and x.numel() > 0 and all(x.stride())


def changes_scores(o: Options) -> bool:
    return o.mask is not None or o.bias is not None or o.alibi_slopes is not None or bool(o.softcap or o.dropout)


def _plain_path(kernel: str, operands: Sequence[Tensor], o: Options, sizes: Sizes, rows: int) -> str | None:
    if changes_scores(o) or (o.scale is not None and o.scale <= 0) or sizes.dim != sizes.v_dim:
        return None
    if kernel == "forward" and rows <= DECODE_ROWS:
        return "decode"
    if o.page_table is not None or not fits_tuned_tiles(operands[0].device):
        return None
    dense = o.kv_lens is None and all(map(is_dense, operands))
    return "dense" if dense else "ragged"


@functools.cache
def fits_tuned_tiles(device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    return getattr(torch.cuda.get_device_properties(device), "shared_memory_per_block_optin", 0) >= HOPPER_SHARED_BYTES


def _general_tiles(kernel: str, dtype: torch.dtype, cache: str, path: str) -> Tiles:
    """Returns small tiles, which compile quickly and fit any GPU."""
    if cache:
        return Tiles(16, 32, 4, 1)
    if dtype == torch.float32:
        return Tiles(32, 32, 4, 1)
    stages = 2 if path == "aligned" else 1
    return Tiles(32, 64, 4, stages) if kernel == "dkv" else Tiles(64, 32, 4, stages)
