"""Helpers for tensors of any dtype and class."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_SAME_SIZE_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(x: Tensor) -> Tensor:
    """Returns the same memory as integers, which compare exactly and, unlike fp8, can be indexed."""
    return x.detach().view(_SAME_SIZE_INTEGER[x.element_size()])


def uploaded(numbers: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Returns numbers as a tensor. `torch.tensor` would wait for the GPU, which is slow when workers share one."""
    return torch.tensor(numbers, dtype=dtype, device="cpu").to(device, non_blocking=True)


def plain_tensor(x: Tensor) -> Tensor:
    """Returns the values of a tensor subclass as an ordinary tensor, so that its overrides cannot sway a verdict."""
    if type(x) is Tensor:
        return x
    with torch._C.DisableTorchFunctionSubclass():
        return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x.detach())
