"""Views and metadata that several libraries need."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attncheck.errors import Unsupported
from attncheck.inputs import Call

HALF = ("fp16", "bf16")
FORWARD_ONLY = {"": "has no backward"}
CACHES = "storage=padded|gappy|paged|packed_paged"  # a selector
LATENT_ONLY = {"shared_kv=false; kv_heads>1; dim!=576; v_dim!=512": "takes one shared KV head of dim 576 and v_dim 512"}


def merge_rows(x: Tensor) -> Tensor:
    """Returns (B, S, ...) as a view (B·S, ...). Raises `Unsupported` if that would need a copy."""
    batch, length = x.shape[:2]
    if min(batch, length) > 1 and x.stride(0) != length * x.stride(1):
        raise Unsupported("takes the batch as one run of tokens, which this layout is not")
    return x.flatten(0, 1)


def query_rows(call: Call) -> Tensor:
    """Returns the queries as (T, H, D)."""
    return call.q if call.case.packed_queries else merge_rows(call.q)


def query_offsets(call: Call) -> Tensor:
    """Returns where each sequence starts in `query_rows`, as int32 (B + 1,)."""
    if call.cu_seqlens_q is not None:
        return call.cu_seqlens_q
    return torch.arange(len(call.lengths) + 1, dtype=torch.int32, device=call.q.device) * call.q.shape[1]


def out_from_rows(out: Tensor, call: Call) -> Tensor:
    """Returns an output (T, H, Dv) with the leading axes of the queries."""
    return out.unflatten(0, call.q.shape[:-2])


def lse_from_rows(lse: Tensor, call: Call) -> Tensor:
    """Returns an LSE (H, T) as (B, H, Sq), or unchanged if the queries are packed."""
    return lse if call.case.packed_queries else lse.unflatten(1, call.q.shape[:2]).transpose(0, 1)


def pack_lse(lse: Tensor, call: Call) -> Tensor:
    """Returns a padded LSE (B, H, at least the longest sequence) as (H, T)."""
    return torch.cat([lse[b, :, :queries] for b, (queries, _) in enumerate(call.lengths)], -1)


def descales(call: Call) -> list[Tensor | None]:
    """Returns the descales of q, k and v, each as (B, Hk) or None."""
    shape = len(call.lengths), call.k.shape[-2]
    return [None if x is None else x.expand(shape) for x in (call.q_descale, call.k_descale, call.v_descale)]


def batch_slopes(call: Call) -> Tensor | None:
    """Returns the ALiBi slopes as (B, H)."""
    return None if call.alibi is None else call.alibi.expand(len(call.lengths), -1)


def gradient_buffers(call: Call, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [x.new_empty(x.shape, dtype=dtype) for x in (call.q, call.k, call.v)]


def stacked(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Stacks partial results and detaches them, for merge functions that have no backward."""
    return torch.stack([part.detach() for part in parts], axis)
