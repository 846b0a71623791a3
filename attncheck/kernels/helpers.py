"""The steps around the forward pass: planning and joining splits, and transposing fp8 values."""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from attncheck.kernels import variants
from attncheck.kernels.arguments import Operand, null, operand
from attncheck.kernels.launch import launch
from attncheck.kernels.memory import Tokens, load, store
from attncheck.kernels.scores import INF, finite_or_zero

_FEW_SPLITS = 4  # up to which a program joins several rows, so that its tile is not mostly empty


@dataclass(frozen=True)
class HelperConfig:
    """The compile-time constants of a helper kernel."""

    dtype: str
    rows: int
    channels: int
    splits: int = 1
    aligned: bool = False
    plain: bool = False
    warps: int = 4
    stages: int = 1
    registers: int | None = None


@triton.jit
def join_kernel(
    parts: tl.tensor,
    part_lses: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    dim: tl.tensor,
    splits: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Joins splits by a softmax.

    All tensors are contiguous: parts is (row, split, dim), rows are (batch, token, head).
    """
    row = tl.program_id(0).to(tl.int64) * cfg.rows + tl.arange(0, cfg.rows)
    valid = row < sequences.to(tl.int64) * tokens * heads
    channel = tl.program_id(1) * cfg.channels + tl.arange(0, cfg.channels)

    peak = tl.full((cfg.rows,), -INF, tl.float32)
    total = tl.full((cfg.rows,), 0.0, tl.float32)
    weighted = tl.full((cfg.rows, cfg.channels), 0.0, tl.float32)
    for first in range(0, splits, cfg.splits):
        split = first + tl.arange(0, cfg.splits)[None, :]
        part, inside = row[:, None] * splits + split, valid[:, None] & (split < splits)
        logs = tl.load(part_lses + part, mask=inside, other=-INF)
        cells = part[:, :, None] * dim + channel[None, None, :]
        values = tl.load(parts + cells, mask=inside[:, :, None] & (channel < dim)[None, None, :], other=0.0)
        new_peak = tl.maximum(peak, tl.max(logs, 1))
        shift = finite_or_zero(new_peak)
        weights, shrink = tl.exp(logs - shift[:, None]), tl.exp(peak - shift)
        total = total * shrink + tl.sum(weights, 1)
        weighted = weighted * shrink[:, None] + tl.sum(weights[:, :, None] * values, 1)
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)
    result = (weighted / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + row[:, None] * dim + channel[None, :], result, mask=valid[:, None] & (channel < dim)[None, :])
    batch, token, head = row // heads // tokens, row // heads % tokens, row % heads
    tl.store(lse + (batch * heads + head) * tokens + token, peak + tl.log(total), mask=valid & (tl.program_id(1) == 0))


def choose_splits(programs: int, most: int, per_multiprocessor: int, device: torch.device) -> int:
    """Returns the number of splits that gives each multiprocessor of a GPU about this many programs."""
    if device.type != "cuda" or programs == 0:
        return 1
    wanted = per_multiprocessor * multiprocessors(device) // programs
    return max(1, min(wanted, most))


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def split_buffers(out: Tensor, lse: Tensor, splits: int) -> tuple[Operand, Tensor]:
    """Returns where splits write their float32 outputs and LSEs, as extra heads. A single one writes `lse` itself."""
    if splits == 1:
        return Operand(null(torch.float32), 0, 0, 0, 1, 0), lse
    *rows, heads, dim = out.shape
    return operand(lse.new_empty((*rows, heads * splits, dim))), lse.new_empty((*rows, heads * splits)).mT


def join_splits(parts: Tensor, part_lses: Tensor, out: Tensor, lse: Tensor, splits: int) -> None:
    """Fill `out` and `lse` from the float32 results of the splits."""
    tokens, heads, dim = out.shape[-3:]
    rows, at_once = (128, 4) if variants.enlarge_tiles() else (8, 4) if splits <= _FEW_SPLITS else (1, 32)
    cfg = HelperConfig(str(out.dtype), rows, 128, at_once)
    grid = (-(-lse.numel() // cfg.rows), -(-dim // cfg.channels))
    args = (parts, part_lses, out, lse, lse.numel() // (tokens * heads), tokens, heads, dim, splits)
    launch(join_kernel, grid, out.device, args, cfg)


@triton.jit
def transpose_kernel(source: Operand, target: Operand, tokens: tl.tensor, heads: tl.tensor, cfg: tl.constexpr) -> None:
    tiles = tl.cdiv(tokens, cfg.rows)
    program = tl.program_id(0)
    batch, head = program // heads // tiles, program % heads
    token = program // heads % tiles * cfg.rows + tl.arange(0, cfg.rows)
    channel = tl.arange(0, cfg.channels)
    tile = load(source, Tokens(batch, token, head, token < tokens), channel, cfg)
    store(target, Tokens(batch, channel, head, channel < source.dim), token, tl.trans(tile), cfg)


def keys_last(v: Tensor) -> Tensor:
    """Copies fp8 `v` to (batch, dim, head, key), since Hopper's fp8 instructions need the summed axis contiguous."""
    batch, tokens, heads, dim = v.shape
    cfg = HelperConfig("uint8", rows=128, channels=dim, aligned=True, plain=True)
    tiles = -(-tokens // cfg.rows)
    target = v.new_empty((batch, heads, dim, tiles * cfg.rows), dtype=torch.uint8).transpose(1, 2)
    args = (operand(v.view(torch.uint8)), operand(target), tokens, heads)
    launch(transpose_kernel, (batch * tiles * heads, 1), v.device, args, cfg)
    return target.view(v.dtype)
