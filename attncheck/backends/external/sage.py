"""The adapter for SageAttention, which quantises Q and K to int8. `smooth_k` stays at its default."""

import importlib
from typing import Any

from torch import Tensor

from attncheck.backends.external.translate import FORWARD_ONLY, HALF
from attncheck.backends.external.triton_library import TritonLibrary
from attncheck.backends.inline import inline
from attncheck.cases import Case
from attncheck.inputs import Call, Outputs

# SageAttention 2's `sageattn` picks a kernel by the GPU, on most one with P and V in fp8. This is release 1's kernel.
_TRITON_KERNEL = "sageattn_qk_int8_pv_fp16_triton"


def _sageattn(call: Call, sageattention: Any, dense_function: str) -> Tensor:
    options = {"is_causal": call.is_causal, "sm_scale": call.scale}
    if call.case.packed_queries:
        sequences = call.cu_seqlens_q, call.cu_seqlens_k, call.max_q_len, call.max_kv_len
        return sageattention.sageattn_varlen(call.q, call.k, call.v, *sequences, **options)
    query, key, value = (x.transpose(1, 2) for x in (call.q, call.k, call.v))
    return getattr(sageattention, dense_function)(query, key, value, **options).transpose(1, 2)


class Sage(TritonLibrary):
    module = "sageattention"
    features = ("dense", "packed", "gqa", "causal", "scale")
    limits = {"dim!=64|96|128; storage=packed,dim=96": "dim is 64 or 128, or 96 if dense"}  # noqa: RUF012
    backward_limits = FORWARD_ONLY
    layout = "bhsd"
    # P, V and each tile's product are fp16 whatever the input dtype: for float32 input, that is tf32's precision.
    precision = "fused+int8_scores+half_splits+tf32"
    packages = ("sageattention", "triton")
    _dense_function = "sageattn"

    def load(self) -> None:
        self._library = importlib.import_module("sageattention")
        if hasattr(self._library, _TRITON_KERNEL):
            self._dense_function = _TRITON_KERNEL
            self.dtypes, self.limits = HALF, {"dim>128": "dim is at most 128"}

    def attend(self, call: Call) -> Outputs:
        return Outputs(_sageattn(call, self._library, self._dense_function))

    def script(self, case: Case, *, lse: bool, gradients: bool) -> str | None:
        if self.interpreted or case.packed_queries:
            return None
        return "\n".join(
            ["import sageattention", f"dense_function = {self._dense_function!r}", inline(_sageattn, case, into="out")]
        )
