"""The adapter that makes a backend of an emulated kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attncheck.attention.problem import GRADIENTS
from attncheck.backends.base import Backend
from attncheck.inputs import Call, Outputs
from attncheck.selftest.kernel import Kernel, Partial


class _Differentiable(torch.autograd.Function):
    """Ties a finished forward to its hand-written backward, for checks that go through autograd."""

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, out: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.kernel = kernel
        return out.clone()

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor | None, ...]:
        ctx.kernel.call = ctx.kernel.call.replace(do=do)
        return None, None, *map(ctx.kernel.backward().get, GRADIENTS)


class Emulated(Backend):
    # Listed in full, so that a new format or option is declined until the emulation has it.
    dtypes = ("fp32", "fp16", "bf16", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "fp64")
    features = (
        *("dense", "packed", "padded", "gappy", "paged", "packed_paged", "gqa", "v_dim", "empty", "causal"),
        *("top_left", "bottom_right", "window", "chunk", "mask", "scale", "bias", "bias_grad", "alibi", "softcap"),
        *("sinks", "int4_cache", "fp8_cache", "descale", "quantize", "dropout", "splits", "shared_kv"),
        *("index_lists", "list_block", "ragged_mask", "ragged_bias", "tree", "score_mod", "append", "rope"),
        *("indexed", "left_padded", "e4m3_cache", "int8_cache", "mxfp8_cache", "nvfp4_cache", "partition"),
        "out_buffer",
    )
    limits = {  # noqa: RUF012
        "cache!=none|int4|int4_g8|fp8|e4m3|int8|mxfp8|nvfp4; quantize!=none|e4m3": "does not know this quantised format"
    }
    deterministic_backward = "flag"
    nan_in_unused_slots = True

    def __init__(self, kernel: type[Kernel]) -> None:
        self.kernel, self.precision = kernel, kernel.precision
        self.batch_invariant = kernel.batch_invariant
        self.lse_limits = {}
        self.check_limits = {"graph": "the emulation is not written for graph capture"}
        if not kernel.traceable:
            self.check_limits |= {"compile": "its backward is opaque to the compiler"}
        self.device = torch.device("cpu")
        self._memory: dict[Any, Any] = {}

    def forward(self, call: Call) -> Outputs:
        kernel = self.kernel(call, self._memory)
        if torch.compiler.is_compiling():
            return kernel.forward()
        with torch.no_grad():
            outputs = kernel.forward()
        if torch.is_grad_enabled() and call.q.requires_grad:
            outputs.out = _Differentiable.apply(kernel, outputs.out, call.q, call.k, call.v, call.bias, call.sinks)
        return outputs.replace(state=kernel)

    def backward(self, call: Call, outputs: Outputs) -> Outputs:
        if outputs.state is None:  # the forward was compiled
            return super().backward(call, outputs)
        with torch.no_grad():  # autograd would round the gradients of fp8 inputs to fp8
            return outputs.replace(**outputs.state.backward())

    @torch.no_grad()
    def backward_from(self, call: Call, out: Tensor, lse: Tensor) -> Outputs:
        if self.kernel.traceable:
            return super().backward_from(call, out, lse)
        kernel = self.kernel(call, self._memory)
        kernel.result = _partial(out, lse)
        return Outputs(out, lse, **kernel.backward())

    @torch.no_grad()
    def merge(self, outs: Sequence[Tensor], lses: Sequence[Tensor]) -> Outputs:
        out, lse = self.kernel.merge([_partial(*part) for part in zip(outs, lses, strict=True)])
        return Outputs(out.transpose(1, 2).to(outs[0].dtype), lse[..., 0])


def _partial(out: Tensor, lse: Tensor) -> Partial:
    return Partial(out.float().transpose(1, 2), lse[..., None])
