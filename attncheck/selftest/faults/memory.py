"""Simulates wrong addresses and unwritten buffers, without undefined behaviour in the self-test's own process."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attncheck.attention.tensors import bits


def offsets(shape: Sequence[int], strides: Sequence[int], device: torch.device) -> list[Tensor]:
    """Returns index times stride for each axis, shaped to broadcast against each other."""
    ones = [1] * len(shape)
    return [
        (torch.arange(size, device=device) * stride).view([*ones[:axis], size, *ones[axis + 1 :]])
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
    ]


def read(x: Tensor, at: Tensor) -> Tensor:
    """Returns the elements at these offsets from x's first. Memory outside x's allocation reads as zero."""
    size = x.untyped_storage().nbytes() // x.element_size()
    if not size:
        return x.new_zeros(at.shape)
    at = at + int(x.storage_offset())
    found = bits(x).as_strided((size,), (1,), 0)[at.clamp(0, size - 1)]
    return (found * ((at >= 0) & (at < size))).view(x.dtype)


def reread(x: Tensor, strides: Sequence[int], *, shift: int = 0, shape: Sequence[int] = ()) -> Tensor:
    """Returns what a kernel reads if it assumes that x has these strides and this shape, and starts `shift` later."""
    if tuple(strides) == x.stride() and not shift and not shape:
        return x
    return read(x, sum(offsets(shape or x.shape, strides, x.device), torch.tensor(shift)))


def reread_terms(x: Tensor, change: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Returns what a kernel reads from x if each axis's part of the offset goes through `change(axis, part)`."""
    parts = [change(axis, part) for axis, part in enumerate(offsets(x.shape, x.stride(), x.device))]
    return read(x, sum(parts, torch.tensor(0)))


def dense_strides(x: Tensor) -> tuple[int, ...]:
    return torch.empty(x.shape, device="meta").stride()


def uninitialised(like: Tensor) -> Tensor:
    """Returns a buffer that has not been cleared.

    On a CPU it is zeros, like fresh pages, unless torch is set to poison new memory. That hides a fault as well
    as any memory can, and it makes runs repeatable.
    """
    recycled = like.is_cuda or torch.are_deterministic_algorithms_enabled()
    return torch.empty_like(like) if recycled else torch.zeros_like(like)
