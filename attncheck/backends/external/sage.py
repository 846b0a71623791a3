"""The adapter for SageAttention, which quantises Q and K to int8. `smooth_k` stays at its default."""

import importlib
from typing import Any

from torch import Tensor

from attncheck.backends.external.translate import FORWARD_ONLY
from attncheck.backends.external.triton_library import TritonLibrary
from attncheck.backends.inline import inline
from attncheck.cases import Case
from attncheck.inputs import Call, Outputs


def _sageattn(call: Call, sageattention: Any) -> Tensor:
    options = {"is_causal": call.is_causal, "sm_scale": call.scale}
    if call.case.packed_queries:
        sequences = call.cu_seqlens_q, call.cu_seqlens_k, call.max_q_len, call.max_kv_len
        return sageattention.sageattn_varlen(call.q, call.k, call.v, *sequences, **options)
    query, key, value = (x.transpose(1, 2) for x in (call.q, call.k, call.v))
    return sageattention.sageattn(query, key, value, **options).transpose(1, 2)


class Sage(TritonLibrary):
    module = "sageattention"
    features = ("dense", "packed", "gqa", "causal", "scale")
    limits = {"dim!=64|96|128; storage=packed,dim=96": "dim is 64 or 128, or 96 if dense"}  # noqa: RUF012
    backward_limits = FORWARD_ONLY
    layout = "bhsd"
    # P, V and each tile's product are fp16 whatever the input dtype: for float32 input, that is tf32's precision.
    precision = "fused+int8_scores+half_splits+tf32"
    packages = ("sageattention", "triton")

    def load(self) -> None:
        self._library = importlib.import_module("sageattention")

    def attend(self, call: Call) -> Outputs:
        return Outputs(_sageattn(call, self._library))

    def script(self, case: Case, *, lse: bool, gradients: bool) -> str | None:
        if self.interpreted or case.packed_queries:
            return None
        return "\n".join(["import sageattention", inline(_sageattn, case, into="out")])
