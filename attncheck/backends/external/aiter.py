"""Adapters for the Triton attention kernels of AMD's aiter."""

import importlib
import importlib.util
import inspect
import math
from typing import Any

import torch
from torch import Tensor

from attncheck.backends.external import flash_attn_3
from attncheck.backends.external.translate import (
    FORWARD_ONLY,
    HALF,
    batch_slopes,
    gradient_buffers,
    out_from_rows,
    query_offsets,
    query_rows,
)
from attncheck.backends.external.triton_library import TritonLibrary
from attncheck.errors import Unsupported
from attncheck.inputs import Call, Outputs

_CHIP = "gfx950"  # assumed without ROCm: it has tables of tile sizes, and the same e4m3 as NVIDIA
_COMMON = ("gqa", "causal", "bottom_right", "scale")
_DIMS = {"dim>256; v_dim>256": "dim is at most 256"}


def _module(name: str) -> Any:
    """Imports a module of `aiter.ops.triton`. Later releases keep the attention modules in a subpackage."""
    moved = importlib.util.find_spec(f"aiter.ops.triton.{name}") is None
    return importlib.import_module(f"aiter.ops.triton.{'attention.' if moved else ''}{name}")


class Aiter(TritonLibrary):
    module = "aiter"
    written_for_amd = True
    entry_module: str
    dtypes: tuple[str, ...] = ("fp32", *HALF)
    limits = _DIMS
    precision = "fused"
    packages = ("amd-aiter", "triton")

    def load(self) -> None:
        if self.off_rocm:
            _module("utils._triton.arch_info").get_arch = lambda: _CHIP
        self.library = _module(self.entry_module)
        if "e4m3" in self.dtypes and _module("utils.types").get_fp8_e4m3_dtype() == torch.float8_e4m3fnuz:  # MI300
            self.dtypes = tuple("e4m3fnuz" if name == "e4m3" else name for name in self.dtypes)


class Mha(Aiter):
    entry_module = "mha"
    features: tuple[str, ...] = (*_COMMON, "dense", "packed", "v_dim", "alibi", "dropout", "partition")
    limits = _DIMS | {"v_dim>dim": "v_dim is at most dim"}
    lse_limits: dict[str, str] = {}  # noqa: RUF012
    refusals = ("Positional encoding support requires", "window_size_right is not supported")
    dead_lse = (0.0,)
    deterministic_backward = "always"

    def load(self) -> None:
        super().load()
        if "sink" in inspect.signature(self.library.flash_attn_func).parameters:
            self.features = (*self.features, "sinks")
        # Every release has `window_size`, but those without this parameter refuse it.
        if "sliding_window" in inspect.signature(self.library.flash_attn_onekernel_backward).parameters:
            self.features = (*self.features, "window")

    def attend(self, call: Call) -> Outputs:
        options: dict[str, Any] = {"dropout_p": call.dropout, "softmax_scale": call.scale, "causal": call.is_causal}
        options |= {"alibi_slopes": batch_slopes(call), "return_lse": True}
        if call.sinks is not None:
            options["sink"] = call.sinks
        if call.window != (-1, -1):  # it takes no right side, which a causal mask makes redundant
            options["window_size"] = call.window[0], -1 if call.is_causal else call.window[1]
        if not call.case.packed_queries:
            return Outputs(*self.library.flash_attn_func(call.q, call.k, call.v, **options))
        sequences = call.cu_seqlens_q, call.cu_seqlens_k, call.max_q_len, call.max_kv_len
        out, lse = self.library.flash_attn_varlen_func(call.q, call.k, call.v, *sequences, **options)
        return Outputs(out, lse.T)

    @torch.no_grad()
    def backward_from(self, call: Call, out: Tensor, lse: Tensor) -> Outputs:
        if call.case.storage != "dense" or call.q.shape[-1] % 8:
            raise Unsupported("its backward takes an LSE for dense input with dim a multiple of 8")
        if call.sinks is not None or call.window != (-1, -1):
            raise Unsupported("the adapter gives its backward an LSE only without sinks and a window")
        grads = gradient_buffers(call)
        grads[0].zero_()  # as the library's autograd function does
        tensors = call.do, call.q, call.k, call.v, out, lse.contiguous(), *grads, None
        options = call.softmax_scale, batch_slopes(call), call.is_causal, None, None, call.max_q_len, call.max_kv_len
        with self.running():
            self.library.flash_attn_onekernel_backward(*tensors, *options, dropout_p=0.0, USE_INT64_STRIDES=True)
        return Outputs(out, lse, *grads)


class MhaV3(Aiter, flash_attn_3.Interface):
    """Calls `mha_v3`. It passes the window to the backward too, because the functions accept it."""

    entry_module = "mha_v3"
    dtypes: tuple[str, ...] = ("fp32", *HALF, "e4m3")
    features: tuple[str, ...] = (*_COMMON, "dense", "packed", "v_dim", "window", "descale", "partition")
    refusals = ("not (yet )?(supported|implemented)",)
    dead_lse = (0.0, -math.inf)
    deterministic_backward = "always"
    compiles_per_shape = True

    def load(self) -> None:
        super().load()
        if not self.off_rocm:
            return
        # Its fp8 path checks the chip, which newer releases describe by an object and older ones by its name.
        utils = _module("_triton_kernels.flash_attn_triton_amd.utils")
        if hasattr(utils, "GpuArch"):
            utils.FP8_ARCHS |= {utils.get_arch().name}
        else:
            utils.get_arch = lambda: _CHIP

    def attend(self, call: Call) -> Outputs:
        explicit_backward = call.case.fp8 and call.do is not None
        return flash_attn_3.Interface.attend(self, call.replace(return_lse=True) if explicit_backward else call)

    def backward(self, call: Call, outputs: Outputs) -> Outputs:
        if not call.case.fp8:
            return super().backward(call, outputs)
        assert outputs.lse is not None
        return self.backward_from(call, outputs.out, outputs.lse)  # autograd would round the gradients to fp8

    @torch.no_grad()
    def backward_from(self, call: Call, out: Tensor, lse: Tensor) -> Outputs:
        bwd = self.library.flash_attn_3.bwd
        # The releases that take the descales only by keyword fill the caller's gradients. Older ones return their own.
        fills = inspect.signature(bwd).parameters["q_descale"].kind is inspect.Parameter.KEYWORD_ONLY
        grads = gradient_buffers(call, torch.float32 if call.case.fp8 else None) if fills else [None] * 3
        with self.running():
            result = bwd(
                *flash_attn_3.backward_arguments(call, out, lse, grads), 0, **flash_attn_3.named_descales(call)
            )
        return Outputs(out, lse, *(grads if fills else result[:3]))


class AiterDecode(MhaV3):
    """Calls `mha_v3.flash_attn_with_kvcache`, whose kernel rounds Q again after scaling it."""

    dtypes = HALF
    features = (*_COMMON, "padded", "paged", "window", "append", "rope")
    limits = _DIMS | {"rope=interleaved": "its RoPE always pairs the two halves"}
    backward_limits = FORWARD_ONLY
    precision = "eager"
    compiles_per_shape = False

    def cache_call(self, call: Call) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
        q, k, v, where = super().cache_call(call)
        where.pop("rotary_interleaved", None)  # not a parameter here
        return q, k, v, where


class Unified(Aiter):
    entry_module = "unified_attention"
    dtypes = ("fp32", *HALF, "e4m3")
    features = (*_COMMON, "paged", "packed_paged", "window", "softcap", "alibi", "sinks", "tree", "e4m3_cache")
    limits = _DIMS | {
        "causal=none": "is always causal",
        "alibi!=none,sinks=true": "its ALiBi differs by a constant in each row, which a sink does not cancel",
        "alibi=batch": "takes one ALiBi slope for each head",
        "tree=random,batch>1": "takes one tree for all sequences",
        "page_size!=16|32|64|128|256": "a page is a tile: a power of two from 16 to 256",
    }
    backward_limits = FORWARD_ONLY
    refusals = ("kv_cache_dtype only supports",)
    nan_in_unused_slots = True

    def load(self) -> None:
        super().load()
        if self.off_rocm and self.device.type == "cuda":
            self.limits = self.limits | {"dim<=8": "Triton has no product this short for NVIDIA's GPUs"}
        if "e4m3" not in self.dtypes:
            self.limits = self.limits | {"cache=e4m3": "this chip's fp8 is e4m3fnuz"}

    def attend(self, call: Call) -> Outputs:
        q = query_rows(call)
        out = torch.full(q.shape, math.nan, dtype=torch.bfloat16 if call.case.fp8 else q.dtype, device=q.device)
        self.library.unified_attention(
            q,
            call.k,
            call.v,
            out,
            cu_seqlens_q=query_offsets(call),
            max_seqlen_q=call.max_q_len,
            seqused_k=call.kv_lens,
            max_seqlen_k=call.max_kv_len,
            softmax_scale=call.softmax_scale,
            causal=call.is_causal,
            window_size=call.window,
            block_table=call.page_table,
            softcap=call.softcap,
            q_descale=None,
            k_descale=None if call.case.fp8 else call.k_descale,
            v_descale=None if call.case.fp8 else call.v_descale,
            qq_bias=None if call.tree is None else call.tree[0].float().log(),
            alibi_slopes=call.alibi,
            sinks=call.sinks,
        )
        return Outputs(out_from_rows(out, call))
