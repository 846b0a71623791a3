"""Join attention over disjoint sets of keys."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Merge partial outputs (B, Sq, H, Dv) by their natural-log LSEs (B, H, Sq), or (T, H, Dv) by (H, T).

        lse = log Σ exp(lse_p)        out = Σ exp(lse_p - lse) out_p

    Differentiable in both. A row of a part whose LSE is -inf is ignored, whatever its output holds.
    """
    _check(outs, lses)
    logs = torch.stack([lse.to(torch.promote_types(lse.dtype, torch.float32)) for lse in lses])
    unused = logs == -math.inf
    empty = unused.all(0)
    peak = logs.detach().amax(0).masked_fill(empty, 0)
    weights = torch.exp(logs - peak)
    total = weights.sum(0).masked_fill(empty, 1)

    shares, unused = (weights / total).mT[..., None], unused.mT[..., None]  # (parts, B, Sq, H, 1)
    out = (torch.stack(list(outs)).masked_fill(unused, 0) * shares).sum(0)
    return out.to(outs[0].dtype), (peak + total.log()).masked_fill(empty, -math.inf)


def _check(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(f"merge needs one LSE for each output, and at least one: got {len(outs)} and {len(lses)}")
    first = outs[0]
    if first.dim() < 3:
        raise ValueError(f"outputs must be (B, Sq, H, Dv) or (T, H, Dv), not {tuple(first.shape)}")
    lse_shape = (*first.shape[:-3], first.shape[-2], first.shape[-3])
    for out, lse in zip(outs, lses, strict=True):
        if out.shape != first.shape or lse.shape != lse_shape:
            raise ValueError(
                f"each part must have an output {tuple(first.shape)} and an LSE {lse_shape}, "
                f"not {tuple(out.shape)} and {tuple(lse.shape)}"
            )
        if out.dtype != first.dtype:
            raise TypeError(f"outputs must share a dtype: got {first.dtype} and {out.dtype}")
        if out.device != first.device or lse.device != first.device:
            raise ValueError(f"all parts must be on {first.device}")
