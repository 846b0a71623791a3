"""Adapters for FlashInfer, which compiles for each dtype, head size, window or none, and softcap or none."""

import importlib
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from attncheck.backends.base import Backend
from attncheck.backends.external.translate import (
    FORWARD_ONLY,
    HALF,
    LATENT_ONLY,
    lse_from_rows,
    merge_rows,
    out_from_rows,
    query_offsets,
    query_rows,
    stacked,
)
from attncheck.errors import Unsupported
from attncheck.inputs import Call, Outputs

_WORKSPACE_BYTES = 2**29  # for split partial results; four times what its manual suggests
_LN2 = math.log(2)  # its LSE is in base 2
_SCORES = ("gqa", "causal", "bottom_right", "window", "scale", "softcap")
_STORAGE = ("dense", "packed", "padded", "gappy", "paged", "packed_paged")
_LIMITS = {
    "dim==v_dim,dim!=64|128|256; dim!=v_dim,dim!=192; dim!=v_dim,v_dim!=128": "dim is 64, 128, 256, or 192 with 128",
    "causal=none,window_right>=0": "a window has only a left side",
    "mask!=none,causal!=none": "a custom mask replaces the causal one",
}


def _int32(numbers: Sequence[int], call: Call) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int32, device=call.q.device)


def _as_pages(x: Tensor, call: Call) -> Tensor:
    """Returns K or V as a pool of pages: each dense or padded sequence is one page, and so is each gappy row."""
    return x[:, None] if call.case.storage == "gappy" else x


def _page_lists(call: Call, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each sequence's offset into the list of pages, that list, and the keys in each sequence's last page."""
    lens = [keys for _, keys in call.lengths]
    counts = [-(-keys // page_size) for keys in lens]
    if call.page_table is not None:
        rows = call.page_table.tolist()
    elif call.kv_starts is not None:
        rows = [range(start, start + keys) for start, keys in zip(call.kv_starts.tolist(), lens, strict=True)]
    else:
        rows = [[b] for b in range(len(lens))]
    pages = [page for row, count in zip(rows, counts, strict=True) for page in row[:count]]
    last = [keys - max(count - 1, 0) * page_size for keys, count in zip(lens, counts, strict=True)]
    return _int32([0, *accumulate(counts)], call), _int32(pages, call), _int32(last, call)


def _masks(call: Call, mask: Tensor) -> list[Tensor]:
    """Returns each sequence's mask as (queries, keys)."""
    if mask.shape[1] > 1:
        raise Unsupported("all heads share one mask")
    full = mask[:, 0].expand(len(call.lengths), call.q.shape[1], call.k.shape[1])
    return [full[b, :queries, :keys] for b, (queries, keys) in enumerate(call.lengths)]


def _head_scales(call: Call) -> list[Tensor]:
    """Returns the descales of fp8 inputs, as one number for each head."""
    if not call.case.fp8:
        return []
    one = torch.ones(1, device=call.q.device)
    scales = (one if x is None else x.flatten() for x in (call.q_descale, call.k_descale, call.v_descale))
    heads = (x.shape[-2] for x in (call.q, call.k, call.v))
    return [scale.repeat_interleave(count // len(scale)) for scale, count in zip(scales, heads, strict=True)]


def _options(call: Call) -> dict[str, Any]:
    return {"sm_scale": call.scale, "window_left": call.window[0], "logits_soft_cap": call.softcap}


def _dtypes(call: Call) -> dict[str, Any]:
    out = torch.bfloat16 if call.case.fp8 else call.q.dtype
    return {"q_data_type": call.q.dtype, "kv_data_type": call.k.dtype, "o_data_type": out}


def _outputs(result: Any, call: Call) -> Outputs:
    """Converts the library's result: `out` (T, H, Dv), with a base-2 `lse` (T, H) if that was asked for."""
    if not call.return_lse:
        return Outputs(out_from_rows(result, call))
    return Outputs(out_from_rows(result[0], call), lse_from_rows(result[1].T.double() * _LN2, call))


class _FlashInfer(Backend):
    devices = ("cuda",)
    dtypes: tuple[str, ...] = HALF
    limits = _LIMITS
    lse_limits: dict[str, str] = {}  # noqa: RUF012
    backward_limits = FORWARD_ONLY
    check_limits = dict.fromkeys(("graph", "compile"), "each call is planned on the host")
    refusals: tuple[str, ...] = (
        "Unsupported (group_size|head_dim)",
        "must mirror the KV layout",
        "K/V strides differ|K and V must have same (page stride|stride_n)",
        ": [qkv] must be contiguous",  # the decode function for one request
        "exceeds this GPU's",
        "kv_len must be greater than or equal",
        "Increase the workspace|Buffer overflow when allocating",
    )
    compile_seconds = 400
    packages = ("flashinfer-python",)

    def setup(self) -> None:
        self._library = importlib.import_module("flashinfer")
        self._workspace: Tensor | None = None

    @property
    def workspace(self) -> Tensor:
        if self._workspace is None:
            self._workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=self.device)
        return self._workspace

    def merge(self, outs: Sequence[Tensor], lses: Sequence[Tensor]) -> Outputs:
        values = stacked(outs, 2).flatten(0, 1)  # (T, parts, H, Dv)
        states = stacked([(lse.mT.double() / _LN2).float() for lse in lses], 2).flatten(0, 1)
        out, lse = self._library.merge_states(values, states.contiguous())
        return Outputs(out.view(outs[0].shape), lse.unflatten(0, outs[0].shape[:2]).mT.double() * _LN2)


class _Prefill(_FlashInfer):
    """Calls the batch prefill wrappers. The ragged and the paged one share a compilation."""

    kernels: str

    def forward(self, call: Call) -> Outputs:
        options = _options(call) | _dtypes(call) | {"causal": call.is_causal, "head_dim_vo": call.v.shape[-1]}
        options |= {"num_qo_heads": call.q.shape[-2], "num_kv_heads": call.k.shape[-2], "head_dim_qk": call.q.shape[-1]}
        if call.mask is not None:
            options["custom_mask"] = torch.cat([mask.flatten() for mask in _masks(call, call.mask)])
        ragged = call.kv_lens is None and call.k_scale is None
        return _outputs(self._ragged(call, options) if ragged else self._paged(call, options), call)

    def _ragged(self, call: Call, options: dict[str, Any]) -> Any:
        q = query_rows(call)
        k, v = (x if call.case.packed_queries else merge_rows(x) for x in (call.k, call.v))
        offsets = _int32([0, *accumulate(keys for _, keys in call.lengths)], call)
        wrapper = self._library.BatchPrefillWithRaggedKVCacheWrapper(self.workspace, backend=self.kernels)
        wrapper.plan(query_offsets(call), offsets, **options)
        return wrapper.run(q, k, v, *_head_scales(call), return_lse=call.return_lse)

    def _paged(self, call: Call, options: dict[str, Any]) -> Any:
        q, k, v = query_rows(call), _as_pages(call.k, call), _as_pages(call.v, call)
        scales = {}
        if call.k_scale is not None and call.v_scale is not None:
            options["use_token_head_sf"] = True
            scales["kv_cache_sf"] = _as_pages(call.k_scale, call), _as_pages(call.v_scale, call)
        wrapper = self._library.BatchPrefillWithPagedKVCacheWrapper(self.workspace, backend=self.kernels)
        wrapper.plan(query_offsets(call), *_page_lists(call, k.shape[1]), page_size=k.shape[1], **options)
        return wrapper.run(q, (k, v), *_head_scales(call), **scales, return_lse=call.return_lse)


class Fa2(_Prefill):
    kernels = "fa2"
    features = (*_SCORES, *_STORAGE, "v_dim", "mask", "fp8_cache")
    precision = "fused+fast_tanh+half_sum+half_splits"
    nan_in_unused_slots = True


class Fa3(_Prefill):
    kernels = "fa3"
    dtypes = (*HALF, "e4m3", "e5m2")
    features = (*_SCORES, *_STORAGE, "v_dim", "descale")
    limits = _LIMITS | {
        "dtype=e4m3|e5m2,descale=head,batch>1": "all sequences share their descales",
        "dtype=e4m3|e5m2,softcap>0; dtype=e4m3|e5m2,dim!=v_dim": "fp8 has no softcap or v_dim",
    }
    precision = "fused+fast_tanh"

    def setup(self) -> None:
        super().setup()
        if torch.cuda.get_device_capability(self.device)[0] != 9:
            raise Unsupported("runs on Hopper GPUs only")


class Decode(_FlashInfer):
    """Calls the batch decode wrapper without tensor cores. With them, it would run the `fa2` prefill kernel."""

    features = (*_SCORES, "dense", "padded", "gappy", "paged")
    limits = _LIMITS | {"q_len>1": "decodes one query", "group!=1|2|3|4|6|8|16": "has no kernel for this group size"}
    precision = "fused+fast_tanh+half_splits"
    nan_in_unused_slots = True

    def forward(self, call: Call) -> Outputs:
        q, k, v = query_rows(call), _as_pages(call.k, call), _as_pages(call.v, call)
        sizes = q.shape[1], k.shape[2], q.shape[2], k.shape[1]  # heads, KV heads, dim, page size
        wrapper = self._library.BatchDecodeWithPagedKVCacheWrapper(self.workspace, backend="fa2")
        wrapper.plan(*_page_lists(call, k.shape[1]), *sizes, **_options(call), **_dtypes(call))
        return _outputs(wrapper.run(q, (k, v), return_lse=call.return_lse), call)


class FlashInferMla(_FlashInfer):
    """Calls the `fa2` back end of `BatchMLAPagedAttentionWrapper`, with Q and the cache each as one tensor."""

    features = ("padded", "paged", "packed_paged", "gqa", "v_dim", "causal", "bottom_right", "scale", "shared_kv")
    limits = LATENT_ONLY
    refusals = ("causal tile boundary is unsupported", "shared-memory bytes", "native capacity")
    precision = "fused+half_sum+half_splits"

    def setup(self) -> None:
        super().setup()
        self._mla = importlib.import_module("flashinfer.mla")
        if not hasattr(self._mla, "MLAPlanMetadata"):
            raise ImportError("this release of flashinfer has no MLAPlanMetadata")

    def forward(self, call: Call) -> Outputs:
        q, cache, latent = query_rows(call), call.k[:, :, 0], call.v.shape[-1]
        offsets, pages, _ = _page_lists(call, cache.shape[1])
        wrapper = self._mla.BatchMLAPagedAttentionWrapper(self.workspace, backend="fa2")
        wrapper.plan(
            metadata=self._mla.MLAPlanMetadata.csr(query_offsets(call), offsets, pages, call.kv_lens),
            num_heads=q.shape[1],
            head_dim_ckv=latent,
            head_dim_kpe=q.shape[2] - latent,
            page_size=cache.shape[1],
            causal=call.is_causal,
            sm_scale=call.softmax_scale,
            q_data_type=q.dtype,
            kv_data_type=cache.dtype,
            lse_mode="base2" if call.return_lse else "none",
        )
        return _outputs(wrapper.run(query=q, kv_cache=cache, return_lse=call.return_lse), call)


class Single(_FlashInfer):
    """Calls the functions for one request: decode for one query without a mask, and the `fa2` prefill otherwise."""

    features = (*_SCORES, "dense", "mask")
    limits = _LIMITS | {"batch>1": "takes one sequence", "causal!=none,q_len>kv_len": "causal needs enough keys"}
    precision = Fa2.precision

    def forward(self, call: Call) -> Outputs:
        q, k, v = call.q[0], call.k[0], call.v[0]
        options = _options(call) | {"return_lse": call.return_lse}
        if len(q) == 1 and call.mask is None:
            result = self._library.single_decode_with_kv_cache(q[0], k, v, **options)
            return _outputs([x[None] for x in result] if call.return_lse else result[None], call)
        options |= {"causal": call.is_causal, "custom_mask": None if call.mask is None else _masks(call, call.mask)[0]}
        return _outputs(self._library.single_prefill_with_kv_cache(q, k, v, backend="fa2", **options), call)
