"""Launches the kernels of the hopper path."""

from dataclasses import dataclass
from typing import Any

import torch
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from attncheck.kernels.arguments import operand
from attncheck.kernels.helpers import multiprocessors
from attncheck.kernels.hopper.backward import hopper_dkv, hopper_dq
from attncheck.kernels.hopper.forward import hopper_forward
from attncheck.kernels.hopper.pipeline import ROWS, Shape
from attncheck.kernels.launch import launch
from attncheck.kernels.options import HALF, MAX_LENGTH, Options, Sizes


@dataclass(frozen=True)
class Pipeline:
    """Holds the compile-time constants of one kernel."""

    dtype: str
    dim: int
    owns_keys: bool
    teams: int
    step: int  # rows in a streamed tile
    slots: int  # streamed tiles in shared memory
    depth: int  # jobs whose own rows are in shared memory
    aligned: bool = True
    warps: int = 4
    stages: int = 1

    @property
    def registers(self) -> int:
        """An equal share of a multiprocessor's, for each thread of the teams and of the loading warp's group."""
        return 512 // (self.teams + 1) // 8 * 8


# By kernel and head size: teams, step, slots and depth. The fastest of three to eleven candidates on an H200.
_TUNED = {
    ("forward", 64): (3, 128, 8, 2),
    ("forward", 128): (2, 128, 4, 2),
    ("dq", 64): (2, 128, 8, 2),
    ("dq", 128): (2, 128, 4, 1),
    ("dkv", 64): (2, 128, 8, 2),
    ("dkv", 128): (2, 64, 4, 2),
}
PIPELINES = {
    (kernel, dim, dtype): Pipeline(str(dtype), dim, kernel == "dkv", *sizes)
    for (kernel, dim), sizes in _TUNED.items()
    for dtype in HALF
}
_TILE_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
_STATS_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1)


class _Rows(TensorDescriptor):  # type: ignore[misc]
    """Describes tiles of a tensor laid out as (batch, row, head, channel). The path's choice has checked it already."""

    def __init__(self, x: Tensor, rows: int) -> None:
        (batch, length, heads, dim), strides = x.shape, x.stride()
        self.base, self.shape, self.strides = x, [batch, heads, length, dim], [strides[0], strides[2], strides[1], 1]
        self.block_shape, self.layout = [1, 1, rows, dim], _TILE_LAYOUT


def _launch(
    kernel: Any, cfg: Pipeline, owned: tuple[Tensor, ...], streamed: tuple[Tensor, ...], more: tuple[Any, ...],
    o: Options, s: Sizes,
) -> None:  # fmt: skip
    (_, length, heads, _), device = owned[0].shape, owned[0].device
    tiles = -(-length // (cfg.teams * ROWS.value))
    jobs = s.batch * heads * tiles
    reach = MAX_LENGTH if o.causal is None else 0 if o.causal == "top_left" else s.kv_len - s.q_len
    scale = s.dim**-0.5 if o.scale is None else float(o.scale)
    shape = Shape(jobs, tiles, heads, s.heads // s.kv_heads, s.q_len, s.kv_len, reach, scale)
    sources = [_Rows(x, ROWS.value) for x in owned] + [_Rows(x, cfg.step) for x in streamed]
    launch(kernel, (min(-(-jobs // 2), multiprocessors(device)), 1), device, (*sources, *more, shape), cfg)


def forward(q: Tensor, k: Tensor, v: Tensor, o: Options, sizes: Sizes) -> tuple[Tensor, Tensor]:
    """Returns the output and the LSE."""
    out, lse = q.new_empty(q.shape), q.new_empty((sizes.batch, sizes.heads, sizes.q_len), dtype=torch.float32)
    _launch(hopper_forward, PIPELINES["forward", sizes.dim, q.dtype], (q,), (k, v), (operand(out), lse), o, sizes)
    return out, lse


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, o: Options, sizes: Sizes
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns dq, dk and dv."""
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    cfg = PIPELINES["dq", sizes.dim, q.dtype]
    padded = sizes.q_len + -sizes.q_len % (cfg.teams * ROWS.value)
    stats = lse.new_empty(sizes.batch * sizes.heads * 2 * padded)
    _launch(hopper_dq, cfg, (out, dout, q), (k, v), (operand(dq), lse.contiguous(), stats), o, sizes)
    cfg = PIPELINES["dkv", sizes.dim, q.dtype]
    source = TensorDescriptor(stats, [len(stats)], [1], [cfg.step], _STATS_LAYOUT)
    _launch(hopper_dkv, cfg, (k, v), (q, dout), (source, operand(dk), operand(dv)), o, sizes)
    return dq, dk, dv
