"""The adapter for attncheck's own Triton kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attncheck.backends.base import Backend
from attncheck.backends.interpreted import mark_interpreted
from attncheck.cases import Case
from attncheck.inputs import Call, Outputs

_CHEAP_PROGRAMS = 4  # the interpreter runs one program, for one head, at a time
# Options that the kernel and `Call` have under the same name.
_SAME_NAME = (
    *("window", "chunk", "mask", "scale", "bias", "softcap", "sinks", "dropout", "cu_seqlens_q", "cu_seqlens_k"),
    *("kv_lens", "kv_starts", "q_descale", "k_descale", "v_descale", "k_scale", "v_scale"),
    *("kv_leftpad", "shared_kv", "index_lists", "list_block", "tree"),
)
_APPEND = ("k_new", "v_new", "rotary_cos", "rotary_sin", "rotary_interleaved")  # the same, but for the forward alone
_DECODE_ONLY = ("shared_kv=true", "index_lists!=none", "tree!=none")  # what the decode kernel alone computes
_NOT_IN_DECODE = ("dtype=e4m3|e5m2", "cache!=none", "quantize!=none", "dropout>0")


def _options(call: Call) -> dict[str, Any]:
    case = call.case
    return {
        **{name: getattr(call, name) for name in _SAME_NAME},
        "causal": call.causal if call.is_causal else None,
        "page_table": call.page_table if call.kv_rows is None else call.kv_rows[:, None],  # a row is one large page
        "alibi_slopes": call.alibi,
        "max_seqlen_q": call.max_q_len if case.packed_queries else None,
        "max_seqlen_k": call.max_kv_len if case.storage in ("packed", "gappy") else None,
        "quantize": None if case.quantize == "none" else case.quantize,
        "splits": case.splits,
    }


class OwnKernel(Backend):
    # Listed in full, so that a new format or option is declined until the kernel has it.
    dtypes = ("fp32", "fp16", "bf16", "e4m3", "e5m2")
    features = (
        *("dense", "packed", "padded", "gappy", "paged", "packed_paged", "gqa", "v_dim", "empty", "causal"),
        *("top_left", "bottom_right", "window", "chunk", "mask", "scale", "bias", "bias_grad", "alibi", "softcap"),
        *("sinks", "int4_cache", "fp8_cache", "descale", "quantize", "dropout", "splits"),
        *("indexed", "left_padded", "shared_kv", "index_lists", "list_block", "tree", "append", "rope"),
    )
    limits = {  # noqa: RUF012
        "dim>576; v_dim>512": "dim is at most 576, and v_dim 512",
        "cache!=none|int4|int4_g8|fp8; quantize!=none|e4m3": "does not know this quantised format",
        "; ".join(f"{option},{other}" for option in _DECODE_ONLY for other in _NOT_IN_DECODE): (
            "shared K and V, index lists and trees go with neither quantised inputs nor dropout"
        ),
    }
    backward_limits = {"; ".join(_DECODE_ONLY): "shared K and V, index lists and trees are forward only"}  # noqa: RUF012
    lse_limits: dict[str, str] = {}  # noqa: RUF012
    promises = ("graph", "compile")
    precision = "fused"
    deterministic_backward = "always"
    nan_in_unused_slots = True
    differentiable_lse = True
    packages = ("triton",)

    def setup(self) -> None:
        if self.device.type == "cpu":
            mark_interpreted(self)
        from attncheck.kernels import attention, attention_backward, merge

        self._attention, self._backward, self._merge = attention, attention_backward, merge

    def costly(self, case: Case) -> str:
        programs = case.batch * case.heads
        if case.index_lists != "none":  # each query has programs of its own
            programs *= case.q_len
        slow = self.device.type == "cpu" and programs > _CHEAP_PROGRAMS
        return "Triton's interpreter is slow" if slow else ""

    def forward(self, call: Call) -> Outputs:
        q, k, v = call.q, call.k, call.v
        options = _options(call) | {name: getattr(call, name) for name in _APPEND}
        if call.case.fp8 and call.do is not None:  # autograd would round the gradients to fp8, so they are explicit
            seed = int(torch.randint(2**31, ())) if call.dropout else None
            with torch.no_grad():
                out, lse = self._attention(q, k, v, **options, seed=seed, return_lse=True)
            return Outputs(out, lse, state=seed)
        result = self._attention(q, k, v, **options, return_lse=call.return_lse)
        return Outputs(*result) if call.return_lse else Outputs(result)

    def backward(self, call: Call, outputs: Outputs) -> Outputs:
        if not call.case.fp8:
            return super().backward(call, outputs)
        assert outputs.lse is not None
        return self.backward_from(call, outputs.out, outputs.lse, outputs.state)

    @torch.no_grad()
    def backward_from(self, call: Call, out: Tensor, lse: Tensor, seed: int | None = None) -> Outputs:
        assert call.do is not None
        return Outputs(
            out, lse, *self._backward(call.do, call.q, call.k, call.v, out, lse, **_options(call), seed=seed)
        )

    def merge(self, outs: Sequence[Tensor], lses: Sequence[Tensor]) -> Outputs:
        return Outputs(*self._merge(outs, lses))

    def notes(self) -> list[str]:
        return ["runs under Triton's interpreter, on the smaller cases"] if self.device.type == "cpu" else []
