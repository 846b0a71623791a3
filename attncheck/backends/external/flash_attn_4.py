"""The adapter for FlashAttention 4, which is written in the CuTe DSL."""

import functools
import importlib
import importlib.metadata
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attncheck.backends.base import Backend
from attncheck.backends.external.translate import HALF, descales, stacked
from attncheck.backends.inline import inline
from attncheck.cases import Case
from attncheck.errors import Unsupported
from attncheck.inputs import Call, Outputs

_BLACKWELL = 10  # the compute capability that has the fp8 kernels


def _options(call: Call) -> dict[str, Any]:
    return {
        "softmax_scale": call.scale,
        "causal": call.is_causal,
        "window_size": tuple(None if side < 0 else side for side in call.window),
        "learnable_sink": call.sinks,
        "softcap": call.softcap,
        "num_splits": call.case.splits or 1,
        "deterministic": call.case.deterministic,
        "return_lse": call.return_lse,
    }


def _dense(call: Call, interface: Any, options: dict[str, Any]) -> tuple[Any, ...]:
    return interface.flash_attn_func(call.q, call.k, call.v, **options)


def _sequences(call: Call) -> dict[str, Any]:
    found = {"cu_seqlens_q": call.cu_seqlens_q, "cu_seqlens_k": call.cu_seqlens_k, "seqused_k": call.kv_lens}
    if call.kv_starts is not None:  # gappy keys are packed ones, of which each sequence uses only the first
        found["cu_seqlens_k"] = torch.nn.functional.pad(call.kv_starts, (0, 1), value=call.k.shape[0])
    return found | {"max_seqlen_q": call.max_q_len, "max_seqlen_k": call.max_kv_len, "page_table": call.page_table}


@functools.cache
def _mods() -> dict[str, Any]:
    """Returns the keywords that add a mask or a bias.

    Their functions find the mask first in `aux_tensors`, the bias last.
    """
    import cutlass
    from cutlass import cute
    from flash_attn.cute.utils import scalar_to_ssa

    @cute.jit
    def mask_mod(batch: Any, head: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
        return scalar_to_ssa(aux_tensors[0][batch[0], head[0], q_idx[0], kv_idx[0]] != 0, cutlass.Boolean)

    @cute.jit
    def score_mod(
        score: Any, batch: Any, head: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
    ) -> Any:
        bias = cutlass.Float32(aux_tensors[-1][batch[0], head[0], q_idx[0], kv_idx[0]])
        return score + scalar_to_ssa(bias, cutlass.Float32)

    @cute.jit
    def score_mod_bwd(
        grad: Any, score: Any, batch: Any, head: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
    ) -> Any:
        return grad

    return {"mask": {"mask_mod": mask_mod}, "bias": {"score_mod": score_mod, "score_mod_bwd": score_mod_bwd}}


class FlashAttention4(Backend):
    devices = ("cuda",)
    dtypes: tuple[str, ...] = HALF
    features = (
        *("dense", "packed", "padded", "gappy", "paged", "packed_paged", "gqa", "v_dim", "empty", "causal"),
        *("bottom_right", "window", "mask", "bias", "scale", "softcap", "sinks", "descale", "splits"),
    )
    limits = {  # noqa: RUF012
        "dim>256; v_dim>256; dim%8!=0; v_dim%8!=0": "dim is a multiple of 8, up to 256",
        "mask!=none,causal!=none; mask!=none,window!=none": "a mask_mod replaces the causal mask and the window",
        "bias!=none,softcap>0": "softcap takes the place of a score_mod",
        "mask!=none,storage!=dense; bias!=none,storage!=dense": "the adapter indexes a mask or bias only if dense",
        "splits>256": "takes up to 256 splits",
    }
    lse_limits: dict[str, str] = {}  # noqa: RUF012
    backward_limits = {"dtype=e4m3|e5m2": "has no backward for fp8"}  # noqa: RUF012
    # What each GPU generation lacks, such as splits on Hopper, is left to the library's own messages.
    refusals = (
        "not supported",
        "only support",
        "does not support",
        "Unsupported compute capability",
        r"SM\d+ .*(requires|need)",
    )
    precision = "fused+fast_tanh"
    deterministic_backward = "flag"
    differentiable_lse = True
    compile_seconds = 120
    packages = ("flash-attn-4", "nvidia-cutlass-dsl")

    def setup(self) -> None:
        # FlashAttention 2 ships an early draft of `flash_attn.cute`, so the import alone proves nothing.
        importlib.metadata.version("flash-attn-4")
        self._library = importlib.import_module("flash_attn.cute.interface")
        if "return_lse" not in inspect.signature(self._library.flash_attn_func).parameters:
            raise ImportError("the installed flash_attn.cute is not FlashAttention 4")
        if torch.cuda.get_device_capability(self.device)[0] == _BLACKWELL:
            self.dtypes = (*HALF, "e4m3", "e5m2")

    def forward(self, call: Call) -> Outputs:
        options = _options(call)
        if call.q_descale is not None:
            options["scales"] = self._library.TensorwiseScales(*descales(call))
        mask = None if call.mask is None else call.mask.view(torch.uint8)
        for name, matrix in (("mask", mask), ("bias", call.bias)):
            if matrix is not None:
                options |= _mods()[name]
                whole = matrix.expand(call.q.shape[0], call.q.shape[2], call.q.shape[1], call.k.shape[1])
                if whole.stride(3) == 1:  # the library cannot find the contiguous axis if others have size 1
                    whole.__leading_dim__ = 3  # type: ignore[attr-defined]
                options.setdefault("aux_tensors", []).append(whole)
        if call.case.storage == "dense":
            return Outputs(*_dense(call, self._library, options))
        return Outputs(*self._library.flash_attn_varlen_func(call.q, call.k, call.v, **_sequences(call), **options))

    @torch.no_grad()
    def backward_from(self, call: Call, out: Tensor, lse: Tensor) -> Outputs:
        if call.case.storage != "dense" or any(x is not None for x in (call.sinks, call.mask, call.bias)):
            raise Unsupported("its backward takes an LSE for dense input without sinks, mask or bias")
        left, right = _options(call)["window_size"]
        options = {"window_size_left": left, "window_size_right": right, "deterministic": call.case.deterministic}
        tensors = call.q, call.k, call.v, out, call.do, lse.contiguous()
        grads = self._library._flash_attn_bwd(*tensors, call.softmax_scale, call.is_causal, call.softcap, **options)
        return Outputs(out, lse, *grads)

    def merge(self, outs: Sequence[Tensor], lses: Sequence[Tensor]) -> Outputs | None:
        if any(out.requires_grad for out in outs):  # the library's function has no backward
            return None
        # Its kernels leave float32 parts, and LSEs indexed (part, B, Sq, H) that are contiguous along Sq.
        out, lse = self._library.flash_attn_combine(stacked(outs).float(), stacked(lses).mT, out_dtype=outs[0].dtype)
        return Outputs(out, lse.mT)

    def script(self, case: Case, *, lse: bool, gradients: bool) -> str | None:
        if case.storage != "dense" or case.fp8 or case.mask != "none" or case.bias != "none":
            return None
        lines = [
            "from flash_attn.cute import interface",
            inline(_options, case, into="options"),
            inline(_dense, case, into="out, lse"),
        ]
        return "\n".join(lines)
