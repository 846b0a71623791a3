"""What the fused kernels share: where a head's rows lie, which tiles can see each other, and the launch.

Inputs and results are contiguous (B, S, H, D), and values of a whole row (B, H, Sq). A program takes one tile of N
queries or M keys of one head, and walks the tiles of the other sequence.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attncheck import ref
from attncheck.attention.tensors import uploaded
from attncheck.inputs import Problem

_FIELDS = tl.constexpr(9)  # in a row of the table


class Tiling(NamedTuple):
    queries: int  # N
    keys: int  # M
    warps: int
    stages: int = 1


_compiled: dict[Hashable, Any] = {}


def launch(
    kernel: Any, grid: tuple[int, ...], *args: Any, sizes: tuple[int, ...], warps: int = 4, stages: int = 1
) -> None:
    """Launches the kernel on the device of its first argument. `sizes` are the constants that end its parameters.

    Triton takes longer to choose a kernel's variant than to launch it, so the choice is kept. That holds because every
    tensor is `dense` or fresh, and no integer argument is specialised.
    """
    device = args[0].get_device()
    if device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, grid, *args, sizes=sizes, warps=warps, stages=stages)
    variant = id(kernel), device, sizes, warps, stages, *[getattr(arg, "dtype", None) for arg in args]
    if (compiled := _compiled.get(variant)) is None:  # and always under the interpreter
        _compiled[variant] = kernel[grid](*args, *sizes, num_warps=warps, num_stages=stages)
    else:
        compiled[(*grid, 1, 1)](*args, *sizes)
    return None


def dense(x: Tensor) -> Tensor:
    """Returns x contiguous and aligned, since Triton would compile again for any other address."""
    return (
        x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.detach().clone(memory_format=torch.contiguous_format)
    )


@dataclass(frozen=True)
class Operands:
    """Holds a problem as the kernels read it."""

    problem: Problem
    table: Tensor  # float64 (B, 9), read by `head_of`. Sizes in memory, unlike arguments, never cause a compile
    q: Tensor
    k: Tensor
    v: Tensor
    do: Tensor | None
    launch: Callable[..., None]

    @classmethod
    def of(cls, problem: Problem) -> "Operands":
        _, heads, q_size, kv_size = problem.shape
        rows = [
            (heads, problem.group, q_size, kv_size, *lens, *ref.band(problem, sequence), problem.softmax_scale)
            for sequence, lens in enumerate(problem.lengths)
        ]
        table = uploaded(rows, problem.q.device, torch.float64)
        q, k, v = map(dense, (problem.q, problem.k, problem.v))
        return cls(problem, table, q, k, v, None if problem.do is None else dense(problem.do), launch)

    def rows(self, dtype: torch.dtype) -> Tensor:
        """Returns an empty tensor with one value for each query, (B, H, Sq)."""
        return self.q.new_empty(self.problem.shape[:3], dtype=dtype)

    def over_queries(self, kernel: Any, tilings: Mapping[int, Tiling], *args: Any) -> None:
        tiling = tilings[max(self.q.shape[-1], min(tilings))]
        self._launch(kernel, self.q, tiling.queries, tiling, args)

    def over_keys(self, kernel: Any, tilings: Mapping[int, Tiling], *args: Any) -> None:
        tiling = tilings[max(self.q.shape[-1], min(tilings))]
        self._launch(kernel, self.k, tiling.keys, tiling, args)

    def _launch(self, kernel: Any, over: Tensor, tile: int, tiling: Tiling, args: tuple[Any, ...]) -> None:
        batch, length, heads, dim = over.shape
        inputs = (self.table, self.q, self.k, self.v)
        grid, sizes = (-(-length // tile), heads, batch), (dim, tiling.queries, tiling.keys)
        self.launch(kernel, grid, *inputs, *args, sizes=sizes, warps=tiling.warps, stages=tiling.stages)


class Head(NamedTuple):
    """Describes one query head of one sequence."""

    batch: Any
    head: Any
    heads: Any
    group: Any
    q_size: Any  # of the tensors
    kv_size: Any
    q_len: Any  # of this sequence
    kv_len: Any
    lowest: Any  # query i sees the keys from i + lowest to i + highest
    highest: Any
    scale: Any  # float64


@triton.jit
def _field(row: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return tl.load(row + index).to(tl.int32)


@triton.jit
def head_of(table: tl.tensor, head: tl.tensor) -> Head:
    row = table + tl.program_id(2) * _FIELDS
    heads, group, q_size, kv_size = _field(row, 0), _field(row, 1), _field(row, 2), _field(row, 3)
    q_len, kv_len, lowest, highest = _field(row, 4), _field(row, 5), _field(row, 6), _field(row, 7)
    batch = tl.program_id(2).to(tl.int64)
    return Head(batch, head, heads, group, q_size, kv_size, q_len, kv_len, lowest, highest, tl.load(row + 8))


@triton.jit
def first_of_group(table: tl.tensor) -> Head:
    """Returns the first query head of the group, in a program that works on one KV head."""
    return head_of(table, tl.program_id(1) * _field(table, 1))


@triton.jit
def visible(h: Head, query: tl.tensor, key: tl.tensor) -> tl.tensor:
    return (query < h.q_len) & (key < h.kv_len) & (key - query >= h.lowest) & (key - query <= h.highest)


@triton.jit
def keys_seen(h: Head, N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the range of keys outside which this program's queries see nothing."""
    first = tl.program_id(0) * N
    stop = tl.minimum(tl.minimum(first + N, h.q_len) + h.highest, h.kv_len)
    return tl.maximum(first + h.lowest, 0), tl.where(first < h.q_len, stop, 0)


@triton.jit
def queries_seeing(h: Head, M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the range of queries outside which none sees this program's keys."""
    first = tl.program_id(0) * M
    stop = tl.minimum(tl.minimum(first + M, h.kv_len) - h.lowest, h.q_len)
    return tl.maximum(first - h.highest, 0), tl.where(first < h.kv_len, stop, 0)


@triton.jit
def _at_queries(h: Head, query: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return (((h.batch * h.q_size + query) * h.heads + h.head) * D)[:, None] + tl.arange(0, D)[None, :]


@triton.jit
def _at_keys(h: Head, key: tl.tensor, D: tl.constexpr) -> tl.tensor:
    row = (h.batch * h.kv_size + key) * (h.heads // h.group) + h.head // h.group
    return (row * D)[:, None] + tl.arange(0, D)[None, :]


@triton.jit
def load_queries(x: tl.tensor, h: Head, query: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Loads (N, D) of a tensor shaped like Q, with zeros past the sequence's end."""
    return tl.load(x + _at_queries(h, query, D), mask=(query < h.q_len)[:, None], other=0.0)


@triton.jit
def load_keys(x: tl.tensor, h: Head, key: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return tl.load(x + _at_keys(h, key, D), mask=(key < h.kv_len)[:, None], other=0.0)


@triton.jit
def store_queries(x: tl.tensor, h: Head, query: tl.tensor, tile: tl.tensor) -> None:
    tl.store(x + _at_queries(h, query, tile.shape[1]), tile, mask=(query < h.q_size)[:, None])


@triton.jit
def store_keys(x: tl.tensor, h: Head, key: tl.tensor, tile: tl.tensor) -> None:
    tl.store(x + _at_keys(h, key, tile.shape[1]), tile, mask=(key < h.kv_size)[:, None])


@triton.jit
def load_rows(x: tl.tensor, h: Head, query: tl.tensor) -> tl.tensor:
    return tl.load(x + (h.batch * h.heads + h.head) * h.q_size + query, mask=query < h.q_len, other=0.0)


@triton.jit
def store_rows(x: tl.tensor, h: Head, query: tl.tensor, values: tl.tensor) -> None:
    tl.store(x + (h.batch * h.heads + h.head) * h.q_size + query, values, mask=query < h.q_size)


@triton.jit
def or_zero(top: tl.tensor) -> tl.tensor:
    """Returns 0 for -inf, the maximum and LSE of a row without keys. Subtracting -inf from -inf would give NaN."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def advance(scores: tl.tensor, top: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes one online softmax step over scores (N, M).

    Returns the maximum, the factor for earlier sums, the weights.
    """
    higher = tl.maximum(top, tl.max(scores, 1))
    return higher, tl.exp(top - or_zero(higher)), tl.exp(scores - or_zero(higher)[:, None])


@triton.jit
def reciprocal(total: tl.tensor) -> tl.tensor:
    """Returns 1 / total, or 0 for a row without keys. NaN stays NaN."""
    return tl.where(total == 0, 0.0, 1 / total)
