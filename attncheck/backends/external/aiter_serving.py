"""Adapters for aiter's Triton kernels for serving: latent attention, paged decode and extend. None returns an LSE."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from attncheck.backends.external.aiter import Aiter
from attncheck.backends.external.translate import (
    FORWARD_ONLY,
    HALF,
    LATENT_ONLY,
    merge_rows,
    out_from_rows,
    query_offsets,
    query_rows,
)
from attncheck.errors import Unsupported
from attncheck.inputs import Call, Outputs

_COMMON = ("paged", "gqa", "scale")
_CAUSAL = ("causal", "bottom_right")
_ONE_QUERY = {"q_len>1": "decodes one query"}
# They take no stride for the last axis, and 32-bit offsets.
_PLAIN = {
    "layout=strided|v_transposed|huge_batch|huge_seq|huge_head": "takes rows of adjacent channels, below 2^31",
    "empty_rows=true": "needs a key for each query",
}
_DEFAULT_SPLITS = 2


def _slots(call: Call) -> list[Tensor]:
    """Returns each sequence's rows in a pool whose pages are merged into one run of tokens."""
    assert call.page_table is not None
    page = call.k.shape[1]
    table = call.page_table[..., None] * page + torch.arange(page, dtype=torch.int32, device=call.q.device)
    return [table[b].flatten()[:keys] for b, (_, keys) in enumerate(call.lengths)]


def _joined(parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns where each part starts, as int32 (parts + 1,), and the parts in one tensor."""
    offsets = torch.tensor([0, *accumulate(map(len, parts))], dtype=torch.int32, device=parts[0].device)
    return offsets, torch.cat(list(parts))


class _Serving(Aiter):
    """Hands the kernel the queries as (T, H, D), and an output to fill. Subclasses write `launch`."""

    dtypes: tuple[str, ...] = HALF
    backward_limits = FORWARD_ONLY
    check_limits = dict.fromkeys(("graph", "compile"), "the adapter builds its lists on the host")
    nan_in_unused_slots = True

    def launch(self, call: Call, q: Tensor, out: Tensor) -> None:
        raise NotImplementedError

    def attend(self, call: Call) -> Outputs:
        q = query_rows(call)
        out = q.new_full((*q.shape[:2], call.v.shape[-1]), math.nan)
        self.launch(call, q, out)
        return Outputs(out_from_rows(out, call))


class AiterMla(_Serving):
    """Calls `decode_attention_fwd_grouped_rope` without its RoPE, which leaves the write of the key to the caller."""

    entry_module = "mla_decode_rope"
    features = (*_COMMON, *_CAUSAL, "v_dim", "shared_kv", "softcap", "splits")
    limits = LATENT_ONLY | _ONE_QUERY | _PLAIN

    def launch(self, call: Call, q: Tensor, out: Tensor) -> None:
        latent, splits = out.shape[-1], call.case.splits or _DEFAULT_SPLITS
        self.library.decode_attention_fwd_grouped_rope(
            *(q, merge_rows(call.k), merge_rows(call.v), out, *_joined(_slots(call))),
            k_pe_tokens=None,
            kv_lora_rank=latent,
            rotary_dim=q.shape[-1] - latent,
            cos_sin_cache=None,
            positions=None,
            attn_logits=q.new_empty((*q.shape[:2], splits, latent + 1), dtype=torch.float32),
            num_kv_splits=splits,
            sm_scale=call.softmax_scale,
            logit_cap=call.softcap,
        )


class SparseMla(_Serving):
    """Calls `unified_attention_sparse_mla`, whose lists name slots of the pool."""

    entry_module = "unified_attention_sparse_mla"
    features = (*_COMMON, "packed_paged", "v_dim", "shared_kv", "index_lists")
    limits = (
        LATENT_ONLY
        | _PLAIN
        | {
            "index_lists=none; list_invalid=past; list_holes=rows": "needs a key in each list, and -1 for a hole",
            "heads%16!=0": "takes heads in tiles of 16",
            "page_size!=16|32|64": "a page is a tile: 16, 32 or 64 keys",
        }
    )

    def launch(self, call: Call, q: Tensor, out: Tensor) -> None:
        assert call.index_lists is not None
        lists = call.index_lists.reshape(len(q), -1).split([queries for queries, _ in call.lengths])
        slots = [own[keys.clamp(min=0)].where(keys >= 0, -1) for own, keys in zip(_slots(call), lists, strict=True)]
        sequences = query_offsets(call), call.max_q_len, call.kv_lens, call.max_kv_len
        self.library.unified_attention_sparse_mla(
            q, call.k, out, *sequences, call.softmax_scale, torch.cat(slots), call.page_table, out.shape[-1]
        )


class PagedDecode(_Serving):
    """Calls `paged_attention_decode`, which addresses V with K's strides."""

    entry_module = "pa_decode"
    features = (*_COMMON, *_CAUSAL, "alibi", "e4m3_cache", "fp8_cache")
    limits = (
        _ONE_QUERY
        | _PLAIN
        | {
            "dim<16; dim>256": "dim is from 16 to 256",
            "page_size!=16|32|64|128|256": "a page is a tile: a power of two from 16 to 256",
            "alibi=batch": "takes one ALiBi slope for each head",
        }
    )
    layout = "bhsd"
    precision = "eager+half_splits"  # it rounds Q again after scaling it

    def launch(self, call: Call, q: Tensor, out: Tensor) -> None:
        import triton.language as tl

        if call.k.stride() != call.v.stride():
            raise Unsupported("takes one set of strides for K and V")
        if call.k_scale is not None and call.v_scale is not None:
            scales = [call.k_scale.transpose(1, 2), call.v_scale.transpose(1, 2)]
        else:
            scales = [torch.ones(1) if x is None else x for x in (call.k_descale, call.v_descale)]
        cache = call.k.transpose(1, 2), call.v.transpose(1, 2), call.kv_lens, call.page_table
        compute_type = tl.float16 if q.dtype == torch.float16 else tl.bfloat16
        self.library.paged_attention_decode(
            out, q, *cache, call.softmax_scale, call.max_kv_len, compute_type, *scales, alibi_slopes=call.alibi
        )


def _flat_masks(call: Call) -> list[Tensor]:
    """Returns each sequence's (queries, keys) mask, flattened. It takes the place of the causal mask."""
    masks = []
    for b, (queries, keys) in enumerate(call.lengths):
        visible = torch.ones(queries, keys, dtype=torch.bool, device=call.q.device)
        if call.tree is not None:
            visible[:, keys - queries :] = call.tree[b, :queries, :queries]
        if call.mask is not None:
            if call.mask.shape[1] > 1:
                raise Unsupported("all heads share one mask")
            visible &= call.mask.expand(len(call.lengths), -1, -1, -1)[b, 0, :queries, :keys]
        masks.append((visible.tril(keys - queries) if call.is_causal else visible).flatten())
    return masks


class Extend(_Serving):
    """Calls `extend_attention_fwd`. Each sequence's last keys are gathered for it, since it takes them apart."""

    entry_module = "extend_attention"
    dtypes = ("fp32", *HALF)
    features = (*_COMMON, *_CAUSAL, "packed_paged", "v_dim", "shared_kv", "softcap", "tree", "mask", "ragged_mask")
    limits = _PLAIN | {
        "dim<16; v_dim<16; dim>256,dim!=288|576; v_dim>512": "dim is from 16 to 256, or 288 or 576",
        "scale=0": "takes a scale of 0 for the default",
    }

    def launch(self, call: Call, q: Tensor, out: Tensor) -> None:
        cached = [keys - queries for queries, keys in call.lengths]
        if min(cached) < 0:
            raise Unsupported("a sequence's queries are its last keys")
        k, v, slots = merge_rows(call.k), merge_rows(call.v), _slots(call)
        prefixes = _joined([own[:count] for own, count in zip(slots, cached, strict=True)])
        new = torch.cat([own[count:] for own, count in zip(slots, cached, strict=True)])
        mask_offsets, mask = (None, None) if call.tree is None and call.mask is None else _joined(_flat_masks(call))
        self.library.extend_attention_fwd(
            *(q, k[new], v[new], out, k, v, query_offsets(call), *prefixes),
            custom_mask=mask,
            is_causal=call.is_causal,
            mask_indptr=mask_offsets,
            max_len_extend=call.max_q_len,
            sm_scale=call.softmax_scale,
            logit_cap=call.softcap,
            skip_prefix_custom_mask=call.mask is None,
        )
