"""Quantise half-precision inputs to fp8, with one scale for each sequence and KV head."""

import torch
from torch import Tensor

from attncheck.kernels.options import Options, Sizes

CODE = torch.float8_e4m3fn


def quantize(q: Tensor, k: Tensor, v: Tensor, o: Options, sizes: Sizes) -> tuple[Tensor, Tensor, Tensor, Options]:
    """Returns the fp8 codes of q, k and v, and the options with their descales."""
    q, q_descale = _quantize(q, o.cu_seqlens_q, None, sizes)
    k, k_descale = _quantize(k, o.cu_seqlens_k, o.kv_lens, sizes)
    v, v_descale = _quantize(v, o.cu_seqlens_k, o.kv_lens, sizes)
    return q, k, v, o._replace(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)


def _quantize(x: Tensor, offsets: Tensor | None, lengths: Tensor | None, sizes: Sizes) -> tuple[Tensor, Tensor]:
    if x.numel() == 0:
        return x.to(CODE), x.new_ones(1, dtype=torch.float32)
    grouped = x.unflatten(-2, (sizes.kv_heads, -1))  # (..., token, KV head, group, dim)
    peaks = grouped.abs().amax((-2, -1)).float()
    position = torch.arange(x.shape[-3], device=x.device, dtype=torch.int32)
    if offsets is None:
        if lengths is not None:
            peaks = peaks.masked_fill((position >= lengths[:, None])[..., None], 0)
        descale = _descale(peaks.amax(1))
        by_token = descale[:, None]
    else:
        owner = torch.bucketize(position, offsets[1:-1].contiguous(), right=True)
        amax = peaks.new_zeros(sizes.batch, sizes.kv_heads)
        descale = _descale(amax.scatter_reduce_(0, owner[:, None].expand_as(peaks), peaks, "amax"))
        by_token = descale[owner]
    limit = torch.finfo(CODE).max
    codes = (grouped / by_token[..., None, None]).clamp_(-limit, limit).to(CODE)
    return codes.flatten(-3, -2), descale


def _descale(amax: Tensor) -> Tensor:
    return torch.where(amax > 0, amax / torch.finfo(CODE).max, 1.0)
