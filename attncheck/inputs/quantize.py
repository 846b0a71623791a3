"""fp8 inputs and quantised caches.

Scales have three significant bits, so code * scale is exact in fp16 and bf16. Quantisation is then only a way to
store a problem, and adds nothing to the error budget.
"""

import torch
from torch import Tensor

from attncheck.inputs.random import Draw

_DESCALES = (1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 3.5, 4.0)
_INT4_MAX = 7  # codes stand for -7 to 7 around a zero point
_E4M3_MAX = 448
_SCALE_RANGE = (2.0**-12, 64.0)  # products stay exact in fp16, and 512 * scale, which some kernels form, stays finite
_DROPPED_BITS = 2**21 - 1  # all but three significant bits of a float32


def _coarse(x: Tensor) -> Tensor:
    """Positive float32, rounded up to three significant bits."""
    return ((x.view(torch.int32) + _DROPPED_BITS) & ~_DROPPED_BITS).view(torch.float32)


def make_descale(kind: str, name: str, x: Tensor, kv_heads: int, dtype: torch.dtype, draw: Draw) -> Tensor:
    """float32 (1,), or (B, Hk) for `head`."""
    if kind == "amax" and x.numel():  # codes fill the dtype's range, as after calibration
        return _coarse((x.abs().max().clamp(min=1.0) * (1 / torch.finfo(dtype).max)).view(1))
    shape = (x.shape[0], kv_heads) if kind == "head" else (1,)
    descales = torch.tensor(_DESCALES, dtype=torch.float32, device=x.device)
    return descales[draw.integers(f"{name}_descale", len(_DESCALES), *shape)]


def spread(descale: Tensor, x: Tensor) -> Tensor:
    """A descale, shaped to broadcast against x (B, S, H, D)."""
    if descale.ndim < 2:
        return descale
    return descale.repeat_interleave(x.shape[2] // descale.shape[1], 1)[:, None, :, None]


def to_codes(x: Tensor, descale: Tensor | None, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    return (x if descale is None else x / spread(descale, x)).clamp(-limit, limit).to(dtype)


def round_to_fp8(x: Tensor, descale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The nearest values that codes can hold, in float32."""
    values = to_codes(x, descale, dtype).float()
    return values if descale is None else values * spread(descale, x)


def _grouped(x: Tensor, cache: str) -> tuple[Tensor, Tensor, int]:
    """x as (..., groups, channels), each group's largest magnitude, and the code that stands for that."""
    groups = x.float().unflatten(-1, (8 if cache == "int4_g8" else 1, -1))
    return groups, groups.abs().amax(-1, keepdim=True), _E4M3_MAX if cache == "fp8" else _INT4_MAX


def round_to_cache(x: Tensor, cache: str) -> Tensor:
    """Values near x that the cache holds exactly. Each group uses its top code, so `encode_cache` finds its scale."""
    groups, largest, top = _grouped(x, cache)
    codes = groups / largest.clamp(min=2.0**-60) * top
    codes = codes.to(torch.float8_e4m3fn).float() if cache == "fp8" else codes.round()
    return (codes * _coarse(largest * (1 / top)).clamp(*_SCALE_RANGE)).flatten(-2)


def encode_cache(x: Tensor, cache: str) -> tuple[Tensor, Tensor | None]:
    """(e4m3 codes, float32 scale (..., 1)) for fp8; (int32 words, None) for int4, as `Call` describes them."""
    groups, largest, top = _grouped(x, cache)
    scale = torch.where(largest > 0, largest / torch.full_like(largest, top), 1.0)
    if cache == "fp8":
        return (groups / scale).flatten(-2).to(torch.float8_e4m3fn), scale.flatten(-2)
    # Zero points alternate between 7 and 8, so that a kernel must read the shift.
    zero = _INT4_MAX + (groups[..., :1] < 0).float()
    codes = (groups / scale + zero).round().flatten(-2).to(torch.uint8)
    nibbles = (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous().view(torch.int32)
    constants = torch.cat((scale, -zero * scale), -1).half().view(torch.int32).flatten(-2)
    return torch.cat((constants, nibbles), -1), None
