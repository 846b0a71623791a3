"""The adapter for FlashAttention 3."""

import importlib
import importlib.util
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attncheck.backends.base import Backend
from attncheck.backends.external.flash_attn_2 import SERVING_LIMITS, cache_arguments
from attncheck.backends.external.translate import CACHES, FORWARD_ONLY, HALF, descales, gradient_buffers, stacked
from attncheck.backends.inline import inline
from attncheck.cases import Case
from attncheck.errors import Unsupported
from attncheck.inputs import Call, Outputs

_SAVED_LSE = 4  # its place among the tensors that the forward saves, after q, k, v and the output


def _options(call: Call) -> dict[str, Any]:
    options = {
        "softmax_scale": call.softmax_scale,
        "causal": call.is_causal,
        "window_size": call.window,
        "attention_chunk": call.chunk,
        "softcap": call.softcap,
    }
    if call.case.splits:
        options["num_splits"] = call.case.splits
    return options


def named_descales(call: Call) -> dict[str, Tensor | None]:
    return dict(zip(("q_descale", "k_descale", "v_descale"), descales(call), strict=True))


def _without_cache(call: Call, flash_attn_interface: Any, q: Tensor, options: dict[str, Any]) -> Any:
    options = options | {"deterministic": call.case.deterministic}
    if not call.case.packed_queries:
        return flash_attn_interface.flash_attn_func(q, call.k, call.v, **options)
    sequences = call.cu_seqlens_q, call.cu_seqlens_k, call.max_q_len, call.max_kv_len
    return flash_attn_interface.flash_attn_varlen_func(q, call.k, call.v, *sequences, **options)


class Interface(Backend):
    """Calls the Python functions of FlashAttention 3, which aiter has too."""

    lse_limits: dict[str, str] = {}  # noqa: RUF012
    library: Any

    def attend(self, call: Call) -> Outputs:
        options = named_descales(call) | _options(call)
        if call.kv_lens is not None:
            return self._with_cache(call, options)
        if not call.return_lse:
            return Outputs(_without_cache(call, self.library, call.q, options))
        # Not every release returns the LSE, but each saves it for the backward.
        with torch.enable_grad():
            q = call.q if call.q.requires_grad else call.q.detach().requires_grad_()
            out = _without_cache(call, self.library, q, options)
        return Outputs(out, out.grad_fn.saved_tensors[_SAVED_LSE])

    def cache_call(self, call: Call) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
        """Returns Q, K, V and the keywords about the cache, for `flash_attn_with_kvcache`."""
        return call.q, *cache_arguments(call)

    def _with_cache(self, call: Call, options: dict[str, Any]) -> Outputs:
        q, k, v, where = self.cache_call(call)
        if call.case.packed_queries:
            where |= {"cu_seqlens_q": call.cu_seqlens_q, "max_seqlen_q": call.max_q_len}
        out, lse, *_ = self.library.flash_attn_with_kvcache(
            q, k, v, **where, **options, page_table=call.page_table, return_softmax_lse=True
        )
        return Outputs(out, lse)


def backward_arguments(call: Call, out: Tensor, lse: Tensor, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Returns the positional arguments of the library's `bwd` op."""
    if call.kv_lens is not None:
        raise Unsupported("the KV cache call has no backward")
    longest = (call.max_q_len, call.max_kv_len) if call.case.packed_queries else (None, None)
    tensors = call.do, call.q, call.k, call.v, out, lse.contiguous(), *grads
    sequences = call.cu_seqlens_q, call.cu_seqlens_k, None, None, *longest
    return *tensors, *sequences, call.softmax_scale, call.is_causal, *call.window, call.softcap, call.case.deterministic


class FlashAttention3(Interface):
    devices = ("cuda",)
    dtypes: tuple[str, ...] = (*HALF, "e4m3")
    features: tuple[str, ...] = (
        *("dense", "packed", "padded", "gappy", "paged", "packed_paged", "gqa", "v_dim", "empty", "causal"),
        *("bottom_right", "window", "chunk", "scale", "softcap", "descale", "splits"),
    )
    limits = {  # noqa: RUF012
        "dim>256; dim%8!=0; v_dim%8!=0": "dim is a multiple of 8, up to 256",
        "dtype=e4m3,dim%16!=0; dtype=e4m3,v_dim%16!=0": "in fp8, dim is a multiple of 16",
        "batch=0": "needs at least one sequence",
        "splits>256": "takes up to 256 splits",
    }
    backward_limits = {  # noqa: RUF012
        CACHES: "the KV cache call has no backward",
        "dtype=e4m3; chunk>0; v_dim>256": "has no backward for fp8, chunks or v_dim over 256",
        "deterministic=true,dim>192; deterministic=true,v_dim>192": "has no deterministic backward for dim over 192",
    }
    refusals = (
        "This flash attention build does not support",
        "only supports? (head dimension|fp16|Ampere)",
        "If V headdim is different",
        "Only Hopper supports",
        "does not support FP8",
    )
    precision = "fused+fast_tanh"
    dead_lse = (-math.inf, math.inf)  # +inf where the whole call has no keys
    deterministic_backward = "flag"
    packages = ("flash-attn-3",)

    def setup(self) -> None:
        moved = importlib.util.find_spec("flash_attn_3") and not importlib.util.find_spec("flash_attn_interface")
        self.library = importlib.import_module(f"{'flash_attn_3.' if moved else ''}flash_attn_interface")
        if not hasattr(self.library, "flash_attn_combine"):
            raise ImportError("the installed flash_attn_interface is not FlashAttention 3")

    def forward(self, call: Call) -> Outputs:
        return self.attend(call)

    @torch.no_grad()
    def backward_from(self, call: Call, out: Tensor, lse: Tensor) -> Outputs:
        grads = gradient_buffers(call)
        torch.ops.flash_attn_3.bwd(*backward_arguments(call, out, lse, grads))
        return Outputs(out, lse, *grads)

    def merge(self, outs: Sequence[Tensor], lses: Sequence[Tensor]) -> Outputs:
        # It takes float32 parts, and LSEs indexed (part, B, Sq, H) that are contiguous along Sq.
        out, lse = self.library.flash_attn_combine(stacked(outs).float(), stacked(lses).mT, out_dtype=outs[0].dtype)
        return Outputs(out, lse.mT)

    def versions(self) -> dict[str, str]:
        return super().versions() or {"flash-attn-3": "unknown"}

    def script(self, case: Case, *, lse: bool, gradients: bool) -> str | None:
        if lse or case.fp8 or case.storage not in ("dense", "packed"):
            return None
        moved = self.library.__name__.startswith("flash_attn_3.")
        lines = [
            "from flash_attn_3 import flash_attn_interface" if moved else "import flash_attn_interface",
            inline(_options, case, into="options"),
            inline(_without_cache, case, into="out"),
        ]
        return "\n".join(lines)


class FlashAttention3Serving(FlashAttention3):
    """Calls `flash_attn_with_kvcache` with new keys, RoPE, `cache_batch_idx`, `cache_leftpad` or `qv`."""

    dtypes = HALF
    features = (
        *("padded", "paged", "packed_paged", "indexed", "left_padded", "gqa", "v_dim", "causal", "bottom_right"),
        *("window", "chunk", "scale", "softcap", "splits", "append", "rope", "shared_kv"),
    )
    limits = SERVING_LIMITS | {
        "shared_kv=false,dim>256; dim%8!=0; v_dim%8!=0": "dim is a multiple of 8, up to 256",
        "shared_kv=true,dim!=576; shared_kv=true,v_dim!=512": "shares K and V at dim 576 and v_dim 512",
        "shared_kv=true,append=true": "the adapter does not append to shared K and V",
        "splits>256": "takes up to 256 splits",
    }
    backward_limits = FORWARD_ONLY

    def cache_call(self, call: Call) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
        q, k, v, where = super().cache_call(call)
        if not call.shared_kv:
            return q, k, v, where
        latent = v.shape[-1]  # the score is q·k + qv·v
        return q[..., latent:], k[..., latent:], v, where | {"qv": q[..., :latent]}
