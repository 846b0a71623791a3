"""Adapters for FlashAttention 2: its compiled kernels, and the Triton back end that it has for AMD GPUs."""

import importlib
import math
import os
from typing import Any

import torch
from torch import Tensor

from attncheck.backends.base import Backend
from attncheck.backends.external.translate import CACHES, FORWARD_ONLY, HALF, batch_slopes, gradient_buffers, pack_lse
from attncheck.backends.external.triton_library import ON_ROCM, TritonLibrary
from attncheck.backends.inline import inline
from attncheck.cases import Case
from attncheck.errors import Unsupported
from attncheck.inputs import Call, Outputs

_TRITON_SWITCH = "FLASH_ATTENTION_TRITON_AMD_ENABLE"
_SCORES = ("gqa", "causal", "bottom_right", "window", "scale", "softcap", "alibi")
_STORAGE = ("dense", "packed", "padded", "gappy", "paged", "packed_paged")
_LIMITS = {"dim>256": "dim is at most 256", "softcap>0,dropout>0": "has no dropout with softcap"}

# The limits of appending, and of a backend that adds to another only what serving needs.
SERVING_LIMITS = {
    "append=false,shared_kv=false,storage!=indexed|left_padded": "is covered by the backend without `-serving`",
    "append=true,storage=gappy": "sequences that share a cache entry cannot append to it",
    "rope!=none,rope_dim%16!=0; rope!=none,rope_dim=0,dim%16!=0": "rotates a multiple of 16 channels",
}
_CUDA_PAGES = "storage=paged|packed_paged,page_size%256!=0"
_ROCM_LIMITS = {
    "storage=paged|packed_paged,page_size%128!=0": "a page is a multiple of 128 keys",
    "softcap>0; storage=gappy|left_padded": "the ROCm build ignores softcap and cache_leftpad",
}


def cache_arguments(call: Call) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Returns K, V and the keywords that locate and append rows, for `flash_attn_with_kvcache` of versions 2 and 3."""
    k, v, ends = call.k, call.v, call.kv_lens
    if ends is None:
        return k, v, {"cache_seqlens": None}
    rows, skipped = call.kv_rows, call.kv_leftpad
    if call.kv_starts is not None:  # gappy keys are one cache entry, of which each sequence skips some leading rows
        k, v, rows, skipped = k[None], v[None], torch.zeros_like(ends), call.kv_starts
    where: dict[str, Any] = {"cache_batch_idx": rows, "cache_leftpad": skipped}
    if skipped is not None:
        ends = skipped + ends
    if call.k_new is not None:
        where |= {"k": call.k_new, "v": call.v_new, "cu_seqlens_k_new": call.cu_seqlens_q}
        ends = ends - (call.q.shape[1] if call.cu_seqlens_q is None else call.cu_seqlens_q.diff())
    if call.rotary_cos is not None:
        where |= {name: getattr(call, name) for name in ("rotary_cos", "rotary_sin", "rotary_interleaved")}
    return k, v, {name: x for name, x in where.items() if x is not None} | {"cache_seqlens": ends}


def _uses_cache(case: Case) -> bool:
    return not case.packed_queries and (case.storage != "dense" or case.splits > 0)


def _options(call: Call) -> dict[str, Any]:
    return {
        "softmax_scale": call.softmax_scale,
        "causal": call.is_causal,
        "softcap": call.softcap,
        "alibi_slopes": call.alibi,
    }


def _without_cache(
    call: Call, flash_attn_interface: Any, options: dict[str, Any], cu_seqlens_k: Tensor | None, with_probs: bool
) -> tuple[Any, ...]:
    """Returns the output, the LSE and the signed probabilities. The last two are None unless `with_probs` is set."""
    options = options | {"window_size": call.window, "dropout_p": call.dropout, "return_attn_probs": with_probs}
    options["deterministic"] = call.case.deterministic
    if call.case.packed_queries:
        sequences = call.cu_seqlens_q, cu_seqlens_k, call.max_q_len, call.max_kv_len
        options["block_table"] = call.page_table
        result = flash_attn_interface.flash_attn_varlen_func(call.q, call.k, call.v, *sequences, **options)
    else:
        result = flash_attn_interface.flash_attn_func(call.q, call.k, call.v, **options)
    return result if with_probs else (result, None, None)


def _key_offsets(call: Call) -> Tensor | None:
    """Returns `cu_seqlens_k`, by which the library also takes the lengths of paged keys."""
    if call.kv_lens is None:
        return call.cu_seqlens_k
    return torch.nn.functional.pad(call.kv_lens.cumsum(0, dtype=torch.int32), (1, 0))


class _Interface(Backend):
    """Calls the library's Python functions, which are the same for both back ends."""

    dtypes: tuple[str, ...] = HALF
    precision = "fused"
    lse_limits: dict[str, str] = {}  # noqa: RUF012

    def import_interface(self, *, triton: bool) -> None:
        try:
            package = importlib.import_module("flash_attn")
        except ModuleNotFoundError as error:
            if error.name == "flash_attn_2_cuda":
                raise ImportError("the installed flash_attn has no compiled kernels") from error
            raise
        if not hasattr(package, "flash_attn_interface"):
            raise ImportError("the installed flash_attn is not FlashAttention 2")
        self._library, self._version = package.flash_attn_interface, package.__version__
        if getattr(self._library, "USE_TRITON_ROCM", False) != triton:
            raise ImportError(f"{_TRITON_SWITCH} selects the other back end of flash_attn")

    def versions(self) -> dict[str, str]:
        return {"flash-attn": self._version} | super().versions()

    def attend(self, call: Call) -> Outputs:
        options = _options(call)
        if _uses_cache(call.case):
            k, v, where = cache_arguments(call)
            options |= where | {"window_size": call.window, "block_table": call.page_table}
            out, lse = self._library.flash_attn_with_kvcache(
                call.q, k, v, **options, num_splits=call.case.splits, return_softmax_lse=True
            )
            return Outputs(out, lse)
        with_probs = call.return_lse or call.return_keep
        out, lse, signed = _without_cache(call, self._library, options, _key_offsets(call), with_probs)
        # `signed` is padded, and its sign bit marks the dropped probabilities.
        keep = ~signed[..., : call.max_q_len, : call.max_kv_len].signbit() if call.return_keep else None
        return Outputs(out, lse, keep=keep)

    @torch.no_grad()
    def backward_from(self, call: Call, out: Tensor, lse: Tensor) -> Outputs:
        if call.case.storage != "dense" or call.alibi is not None or call.q.shape[-1] % 8:
            raise Unsupported("its backward takes an LSE for dense input, without ALiBi, with dim a multiple of 8")
        grads = gradient_buffers(call)
        options = _options(call) | {"dropout_p": 0.0, "deterministic": call.case.deterministic}
        options |= {"window_size_left": call.window[0], "window_size_right": call.window[1]}
        self._library._flash_attn_backward(call.do, call.q, call.k, call.v, out, lse.contiguous(), *grads, **options)
        return Outputs(out, lse, *grads)


class Compiled(_Interface):
    devices = ("cuda",)
    features: tuple[str, ...] = (*_SCORES, *_STORAGE, "empty", "dropout", "splits")
    limits = _LIMITS | {
        "batch=0; q_len=0": "needs at least one query",
        _CUDA_PAGES: "a page is a multiple of 256 keys",
        "splits>0,storage=packed|packed_paged; splits>128": "only the KV cache call takes splits, up to 128",
        "dropout>0,storage=padded|gappy; dropout>0,splits>0": "the KV cache call has no dropout",
        "kv_len=0,splits>0": "the KV cache call needs a cache",
    }
    backward_limits = {f"{CACHES}; splits>0": "the KV cache call has no backward"}  # noqa: RUF012
    refusals: tuple[str, ...] = (
        "this build has only",
        "This flash attention build does not support",
        "only supports Ampere",
    )
    precision = "fused+fast_tanh"
    dead_lse: tuple[float, ...] = (math.inf,)
    deterministic_backward = "flag"
    nan_in_unused_slots = True
    returns_keep = True

    def setup(self) -> None:
        if os.environ.get(_TRITON_SWITCH) == "TRUE":
            raise ImportError(f"{_TRITON_SWITCH} selects the Triton back end of flash_attn")
        self.import_interface(triton=False)
        if ON_ROCM:
            self._declare_rocm_build()

    def _declare_rocm_build(self) -> None:
        """Declares the Composable Kernel build. What its source does not settle is left unjudged."""
        self.limits = {cases: why for cases, why in self.limits.items() if cases != _CUDA_PAGES} | _ROCM_LIMITS
        self.lse_limits = {"alibi!=none": "the ROCm build's LSE under ALiBi may be shifted"}
        self.refusals = (*self.refusals, "invalid argument for fmha_")  # no kernel was built for the call
        self.dead_lse = ()
        self.nan_in_unused_slots = False
        self.returns_keep = False  # it returns its random bytes, so the mask is read from the outputs

    def forward(self, call: Call) -> Outputs:
        outputs = self.attend(call)
        if call.return_lse and outputs.lse is not None and call.alibi is not None and _causal_kernel(call):
            outputs.lse = outputs.lse.double() - _alibi_shift(call, call.alibi)
        return outputs

    def script(self, case: Case, *, lse: bool, gradients: bool) -> str | None:
        if case.storage not in ("dense", "packed") or case.splits or (lse and case.alibi != "none"):
            return None
        lines = [
            "from flash_attn import flash_attn_interface",
            f"with_probs = {lse}",
            inline(_options, case, into="options"),
            inline(_without_cache, case, into="out, lse, _"),
        ]
        return "\n".join(lines)


class CompiledServing(Compiled):
    """Calls `flash_attn_with_kvcache` with new keys, RoPE, `cache_batch_idx` or `cache_leftpad`."""

    features = (*_SCORES, "padded", "paged", "indexed", "left_padded", "splits", "append", "rope")
    limits = Compiled.limits | SERVING_LIMITS
    backward_limits = FORWARD_ONLY


def _causal_kernel(call: Call) -> bool:
    """Returns whether the library picks its causal kernel. A left window that spans all key slots counts as open."""
    left, right = call.window
    if call.case.packed_queries:
        room = call.max_kv_len
    else:
        room = call.k.shape[-3] * (1 if call.page_table is None else call.page_table.shape[1])
    return (call.is_causal or right == 0) and (left < 0 or left >= room)


def _alibi_shift(call: Call, slopes: Tensor) -> Tensor:
    """Returns slope · diagonal, the excess in the LSE of the causal kernel, whose ALiBi term is slope · key."""
    offsets = torch.tensor([keys - queries for queries, keys in call.lengths], device=slopes.device)
    diagonal = offsets[:, None, None] + torch.arange(call.max_q_len, device=slopes.device)  # (B, 1, Sq)
    shift = slopes.double()[..., None] * diagonal
    return pack_lse(shift, call) if call.case.packed_queries else shift


class Triton(TritonLibrary, _Interface):
    """Runs the Triton back end. It passes on the window and softcap, because the functions accept them."""

    module = "flash_attn"
    written_for_amd = True
    dtypes = ("fp32", *HALF)
    features: tuple[str, ...] = (*_SCORES, "dense", "packed", "dropout", "partition")
    limits = _LIMITS
    refusals = ("softcap is not supported",)
    dead_lse: tuple[float, ...] = (0.0,)
    deterministic_backward = "always"
    compiles_per_shape = True
    packages = ("triton",)

    def load(self) -> None:
        if os.environ.get(_TRITON_SWITCH) != "TRUE":
            raise ImportError(f"{_TRITON_SWITCH} is not TRUE")
        self.import_interface(triton=True)
        # Later releases take their kernels from another module, whose LSE has the shapes of the compiled kernels'.
        self._own_lse_shapes = self._library.flash_attn_gpu.__name__.endswith("interface_fa")
        if not self._own_lse_shapes:
            self.dead_lse = (0.0, -math.inf)
        if self.interpreted:  # the custom ops are registered for GPUs only
            for name in ("forward", "backward", "varlen_forward", "varlen_backward"):
                op = getattr(self._library, f"_flash_attn_{name}")
                op.register_kernel("cpu", op._init_fn)

    def attend(self, call: Call) -> Outputs:
        outputs = _Interface.attend(self, call.replace(alibi=batch_slopes(call)))
        if outputs.lse is None or not self._own_lse_shapes:
            return outputs
        if call.kv_lens is not None:  # (B·H, Sq)
            outputs.lse = outputs.lse.unflatten(0, (len(call.lengths), -1))
        elif call.case.packed_queries:  # (T, H)
            outputs.lse = outputs.lse.T
        return outputs


class TritonDecode(Triton):
    """Calls `flash_attn_with_kvcache`, whose kernel rounds Q again after scaling it."""

    features = (*_SCORES, "padded", "indexed", "append", "rope")
    backward_limits = FORWARD_ONLY
    precision = "eager"
    dead_lse = (-math.inf, 0.0)
