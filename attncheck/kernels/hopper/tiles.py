"""Device functions of the hopper path on a team's tiles of 64 rows: products, masks and stores."""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from attncheck.kernels.arguments import Operand
from attncheck.kernels.hopper.pipeline import ROWS, Job, Shape, Shared
from attncheck.kernels.scores import INF


@gluon.constexpr_function
def layout_of(columns: int) -> Any:
    """Returns how a team holds a product of this width in its registers."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, layout_of(COLUMNS))


@gluon.jit
def start_product(a: Shared, b: Shared) -> gl.tensor:
    """Starts a @ bᵀ of two tiles in shared memory."""
    return warpgroup_mma(a, b.permute((1, 0)), zeros(b.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def as_factor(x: gl.tensor, like: Shared) -> gl.tensor:
    """Rounds x, to be the left factor of a product with a tile like this."""
    return gl.convert_layout(x.to(like.dtype), gl.DotOperandLayout(0, layout_of(like.shape[-1]), 2))


@gluon.jit
def as_column(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Returns one number for each row, so that it broadcasts to a tile like this."""
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout))[:, None]


@gluon.jit
def positions(first: gl.tensor, like: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    """Returns the numbers of a tile's rows or columns, from `first` on."""
    return first + gl.arange(0, like.shape[AXIS], gl.SliceLayout(1 - AXIS, like.type.layout))


@gluon.jit
def is_before(ends: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Returns whether each column of a tile is before its row's end.

    Only bits 1 and 2 of a column differ between threads. Without them it is a constant, and needs no register.
    """
    columns = positions(0, like, 1)[None, :]
    return columns & -7 < ends[:, None] - (columns & 6)


@gluon.jit
def hide_keys(products: gl.tensor, row: gl.tensor, key: gl.tensor, shape: Shape) -> gl.tensor:
    """Returns a tile of (queries, keys) from `row` and `key` on, with -inf where a key is hidden."""
    if key + products.shape[1] > gl.minimum(row + shape.reach + 1, shape.kv_len):
        ends = gl.minimum(positions(row, products, 0) + shape.reach + 1, shape.kv_len) - key
        products = gl.where(is_before(ends, products), products, -INF)
    return products


@gluon.jit
def store_rows(x: Operand, tile: gl.tensor, job: Job, row: gl.tensor, length: gl.tensor) -> None:
    rows = positions(row, tile, 0)[:, None]
    start = x.ptr + job.batch * x.batch + job.head * x.head + rows * x.token
    gl.store(start + positions(0, tile, 1)[None, :], tile.to(x.ptr.dtype.element_ty), mask=rows < length)
