"""Dequantises a user's cache that has a scale for each token and head, or for each block of channels."""

from typing import Any

import torch
from torch import Tensor

from attncheck.attention.formats.nvfp4 import from_e2m1
from attncheck.errors import UsageError
from attncheck.judge.arguments import as_tensor


def dequantised(name: str, codes: Any, scale: Any) -> Tensor:
    """Returns the float32 values of the cache "k" or "v", whose last axis is its channels."""
    codes, scale = as_tensor(name, codes).detach(), as_tensor(f"{name}_scale", scale).detach()
    if not scale.is_floating_point():
        raise UsageError(f"{name}_scale has dtype {scale.dtype}; view its bytes as float8_e8m0fnu or float8_e4m3fn")
    is_e2m1 = codes.dtype in (torch.uint8, torch.float4_e2m1fn_x2)
    x, scale = from_e2m1(codes.view(torch.uint8)) if is_e2m1 else codes.float(), scale.to(codes.device).float()
    if scale.numel() == 1:
        return x * scale.reshape(())
    scale = scale[..., None] if scale.shape == x.shape[:-1] else scale
    if scale.shape[:-1] != x.shape[:-1] or not scale.shape[-1] or x.shape[-1] % scale.shape[-1]:
        raise UsageError(
            f"{name}_scale has shape {tuple(scale.shape)}; expected one number, or {tuple(x.shape[:-1])} with or"
            f" without a last axis of blocks that divide the {x.shape[-1]} channels"
        )
    return x * scale.repeat_interleave(x.shape[-1] // scale.shape[-1], -1)
