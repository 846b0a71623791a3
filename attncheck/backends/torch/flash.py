"""torch's copy of FlashAttention 2 below SDPA: the raw aten op, and `torch.nn.attention.varlen`."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor

from attncheck.backends.base import Backend
from attncheck.backends.torch.sdpa import deterministic_mode
from attncheck.cases import Case
from attncheck.inputs import Call, Outputs

_DIMS = {"dim>256; dim%8!=0": "dim is a multiple of 8, up to 256"}


class _TorchFlash(Backend):
    devices = ("cuda",)
    dtypes = ("fp16", "bf16")
    precision = "fused"
    limits = _DIMS
    lse_limits: dict[str, str] = {}  # noqa: RUF012
    dead_lse = (math.inf,)
    deterministic_backward = "flag"
    nan_in_unused_slots = True

    def backward(self, call: Call, outputs: Outputs) -> Outputs:
        with deterministic_mode(call.case.deterministic):
            return super().backward(call, outputs)


def _sizes(call: Call) -> tuple[Any, ...]:
    return call.cu_seqlens_q, call.cu_seqlens_k, call.max_q_len, call.max_kv_len, call.dropout, call.is_causal


def _options(call: Call) -> dict[str, Any]:
    left, right = (None if side < 0 else side for side in call.window)
    return {"scale": call.scale, "window_size_left": left, "window_size_right": right}


class FlashOp(_TorchFlash):
    features = ("dense", "packed", "gqa", "causal", "bottom_right", "window", "scale", "dropout")
    promises = ("graph",)

    def forward(self, call: Call) -> Outputs:
        out, lse, *_ = torch.ops.aten._flash_attention_forward(
            call.q, call.k, call.v, *_sizes(call), False, **_options(call)
        )
        return Outputs(out, lse)

    def backward_from(self, call: Call, out: Tensor, lse: Tensor) -> Outputs:
        no_rng = torch.zeros(2, dtype=torch.uint64, device=out.device)  # unread without dropout
        with deterministic_mode(call.case.deterministic), torch.no_grad():
            dq, dk, dv = torch.ops.aten._flash_attention_backward(
                call.do,
                call.q,
                call.k,
                call.v,
                out,
                lse.contiguous(),
                *_sizes(call),
                no_rng,
                no_rng[0],
                **_options(call),
            )
        return Outputs(out, lse, dq, dk, dv)

    def script(self, case: Case, *, lse: bool, gradients: bool) -> str | None:
        left, right = (None if side < 0 else side for side in case.window)
        offsets = "cu_seqlens_q, cu_seqlens_k" if case.storage == "packed" else "None, None"
        return (
            f"torch.use_deterministic_algorithms({case.deterministic})\n"
            "out, lse, *_ = torch.ops.aten._flash_attention_forward(\n"
            f"    q, k, v, {offsets}, {case.q_len}, {case.kv_len}, {case.dropout}, {case.causal != 'none'}, False,\n"
            f"    scale=scale, window_size_left={left}, window_size_right={right},\n)"
        )


def _window(causal: str, window: tuple[int, int]) -> tuple[int, int]:
    """`varlen_attn` has no causal flag: a right side of 0 is what says so."""
    return window if causal == "none" else (window[0], 0)


class Varlen(_TorchFlash):
    features: tuple[str, ...] = ("packed", "causal", "bottom_right", "window", "scale")

    def setup(self) -> None:
        from torch.nn.attention import varlen

        self._varlen = varlen
        self._takes_gqa = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
        if self._takes_gqa:
            self.features = (*self.features, "gqa")

    def forward(self, call: Call) -> Outputs:
        options: dict[str, Any] = {"enable_gqa": call.q.shape[1] != call.k.shape[1]} if self._takes_gqa else {}
        if call.return_lse:
            options["return_aux"] = self._varlen.AuxRequest(lse=True)
        result = self._varlen.varlen_attn(
            call.q,
            call.k,
            call.v,
            *_sizes(call)[:4],
            scale=call.scale,
            window_size=_window(call.causal, call.window),
            **options,
        )
        return Outputs(*result) if isinstance(result, tuple) else Outputs(result)

    def script(self, case: Case, *, lse: bool, gradients: bool) -> str | None:
        return (
            "from torch.nn.attention.varlen import AuxRequest, varlen_attn\n"
            "out, lse = varlen_attn(\n"
            f"    q, k, v, cu_seqlens_q, cu_seqlens_k, {case.q_len}, {case.kv_len}, return_aux=AuxRequest(lse=True),\n"
            f"    scale=scale, window_size={_window(case.causal, case.window)},\n"
            + "    enable_gqa=True,\n" * (case.group > 1)
            + ")"
        )
