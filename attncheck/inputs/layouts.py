"""Memory layouts: the same values under other strides, offsets and neighbours."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

FILLER = 3.0  # in memory that nobody should read: finite, yet far enough from the data to show
_GUARD = 4096  # elements before and after a guarded tensor; a multiple of every alignment
# Filler follows every float tensor, so that NaN left by an earlier call cannot reach a kernel that reads past its end.
_TAIL_ROWS, _MAX_TAIL = 128, 2**18  # a tile; elements
_ALIGNED = 64  # elements
_INT32_RANGE = 2**31
# Axes of (batch, sequence, head, dim), outermost first.
_ORDERS = {"bshd": (0, 1, 2, 3), "bhsd": (0, 2, 1, 3), "sbhd": (1, 0, 2, 3), "hbsd": (2, 0, 1, 3), "bhds": (0, 2, 3, 1)}
_ORDER_OF_LAYOUT = {"bshd": "bshd", "bhsd": "bhsd", "sbhd": "sbhd", "3d": "bhsd", "5d": "bshd"}
_HUGE_AXIS = {"huge_batch": 0, "huge_seq": 1, "huge_head": 2}


def _strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return strides


@dataclass
class Allocator:
    """Copies 4-D tensors into fresh memory. Whatever lies between and around their elements holds `filler`."""

    order: str  # the backend's own, in which a `contiguous` case is contiguous
    filler: float = FILLER
    guarded: bool = False
    buffers: list[Tensor] = field(default_factory=list)

    def _filler_for(self, x: Tensor) -> float:
        return self.filler if x.is_floating_point() else 1

    def copy(self, x: Tensor, order: str = "", *, room: Sequence[int] = (), offset: int = 0) -> Tensor:
        """Copies x into the leading corner of a new tensor of shape `room`, which starts `offset` elements in."""
        room = room or x.shape
        guard = _GUARD if self.guarded else 0
        strides = _strides(room, _ORDERS[order or self.order])
        tail = max(guard, min(_TAIL_ROWS * strides[1], _MAX_TAIL) if x.is_floating_point() else 0)
        buffer = x.new_full((guard + offset + math.prod(room) + tail,), self._filler_for(x))
        self.buffers.append(buffer)
        return buffer.as_strided(x.shape, strides, guard + offset).copy_(x)

    def qkv(self, layout: str, q: Tensor, k: Tensor, v: Tensor, *, native: Sequence[str]) -> list[Tensor]:
        """Copies q, k and v into a case's `layout`. `native` is the order of each when the layout does not say."""
        if layout in _HUGE_AXIS:
            return _far_apart([q, k, v], _HUGE_AXIS[layout], native)
        if layout == "qkv":
            return (
                self._fused([q, k, v]) if q.shape[:2] == k.shape[:2] else [self.copy(q, "bshd"), *self._fused([k, v])]
            )
        return [self._one(layout, name, x, order) for name, x, order in zip("qkv", (q, k, v), native, strict=True)]

    def alone(self, layout: str, x: Tensor, native: str, live: Tensor | None = None) -> Tensor:
        """Copies one tensor into a layout. `live` is True at the first two indices of the rows that are in use."""
        if layout in _HUGE_AXIS:
            return _far_apart([x], _HUGE_AXIS[layout], [native], live)[0]
        return self._one(layout, "q", x, native)

    def _one(self, layout: str, name: str, x: Tensor, native: str) -> Tensor:
        batch, length, heads, dim = x.shape
        match layout:
            case "sliced":  # each tensor is cut from another size, so that no two share their strides
                extra = 1 + "qkv".index(name)
                return self.copy(x, native, room=(batch, length + extra, heads + 1, dim + 16 * extra))
            case "broadcast" if name != "q":
                return self.copy(x[:, :, :1], native).expand_as(x)
            case "v_transposed" if name == "v":
                return self.copy(x, "bhds")
            case "strided":
                return self._every_other(x, native)
            case "unaligned":
                return self.copy(x, native, offset=1)
        return self.copy(x, _ORDER_OF_LAYOUT.get(layout, native))

    def _every_other(self, x: Tensor, order: str) -> Tensor:
        wide = torch.stack((x, torch.full_like(x, self._filler_for(x))), -1).flatten(-2)
        return self.copy(wide, order)[..., ::2]

    def _fused(self, parts: list[Tensor]) -> list[Tensor]:
        """Returns copies that are slices of one tensor, like the output of a fused projection."""
        return list(self.copy(torch.cat(parts, 2), "bshd").split([x.shape[2] for x in parts], 2))

    def output_gradient(self, layout: str, do: Tensor, native: str) -> Tensor:
        match layout:
            case "permuted":
                return self.copy(do, "bhsd" if native == "bshd" else "bshd")
            case "strided":
                return self._every_other(do, native)
            case "broadcast":
                return self.copy(do[:1, :1, :1, :1]).expand_as(do)
        return self.copy(do, native)

    def table(self, x: Tensor, layout: str = "contiguous") -> Tensor:
        """Copies a 2-D tensor."""
        return self.alone(layout, x[None, None], "bshd")[0, 0]

    def matrix(self, x: Tensor, layout: str, *, permuted: bool = False) -> Tensor:
        """Copies a mask or bias (B, H, Sq, Sk). `permuted` exchanges its first two axes in memory."""
        if layout != "contiguous":  # its queries are the layout's sequence, and its keys the channels
            return self.alone(layout, x.transpose(1, 2), "bhsd").transpose(1, 2)
        return self.copy(x, "sbhd" if permuted else "bshd")


def _far_apart(tensors: list[Tensor], axis: int, orders: Sequence[str], live: Tensor | None = None) -> list[Tensor]:
    """Returns copies whose last index along `axis` lies past 2^31 elements, in one buffer that is mostly untouched.

    Where the axis has size 1, the next longer one takes its place. Strides themselves fit in 32 bits from size 3 on,
    so that it is the product of index and stride that overflows. With `live`, the last index in use takes the
    place of the last one, which in a pool may be a spare page.
    """
    layouts, start = [], 0
    for x, order in zip(tensors, orders, strict=True):
        far = next((a for a in (axis, 1, 0, 2) if x.shape[a] > 1), axis)
        inner = [1 if a == far else size for a, size in enumerate(x.shape)]
        layouts.append((far, _strides(inner, _ORDERS[order]), start))
        start += -(-math.prod(inner) // _ALIGNED) * _ALIGNED
    # Every far stride is a multiple of `start`, the size of one slab of all three, so that the views never overlap.
    end = start
    for x, (far, strides, _) in zip(tensors, layouts, strict=True):
        last = x.shape[far] - 1 if live is None or far > 1 else int(live.any(1 - far).nonzero().max())
        steps = max(last, 1)
        strides[far] = -(-_INT32_RANGE // (steps * start)) * start
        end = max(end, (x.shape[far] - 1) * strides[far] + start)
    buffer = torch.empty(end, dtype=tensors[0].dtype, device=tensors[0].device)
    return [
        buffer.as_strided(x.shape, strides, offset).copy_(x)
        for x, (_, strides, offset) in zip(tensors, layouts, strict=True)
    ]
