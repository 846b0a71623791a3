"""Adapters that call torch's copy of FlashAttention 2 without SDPA: the aten op, and `torch.nn.attention.varlen`."""

import inspect
import math
from contextlib import nullcontext
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from attncheck.backends.base import Backend
from attncheck.backends.inline import inline
from attncheck.backends.refusal import describe
from attncheck.backends.torch.sdpa import deterministic_mode, deterministic_source
from attncheck.cases import Case
from attncheck.errors import Unsupported
from attncheck.inputs import Call, Outputs

_DIMS = {"dim>256; dim%8!=0": "dim is a multiple of 8, up to 256"}

# From torch 2.14 on, `varlen_attn` prefers cuDNN. That release asks a private function, and later ones SDPA's switch.
_PREFERS_CUDNN = Version(torch.__version__).release >= (2, 14)
_PIN_SOURCE = ("varlen._should_use_cudnn = lambda device_index: False", "torch.backends.cuda.enable_cudnn_sdp(False)")


class _TorchFlash(Backend):
    devices = ("cuda",)
    dtypes = ("fp16", "bf16")
    precision = "fused"
    limits = _DIMS
    lse_limits: dict[str, str] = {}  # noqa: RUF012
    dead_lse: tuple[float, ...] = (math.inf,)
    deterministic_backward = "flag"
    nan_in_unused_slots = True

    def setup(self) -> None:
        if torch.version.hip is not None:  # the kernels there are AOTriton's or Composable Kernel's
            self.lse_limits = {"storage!=dense": "on ROCm, the shape of a packed LSE depends on the release"}
            self.dead_lse, self.nan_in_unused_slots = (), False

    def backward(self, call: Call, outputs: Outputs) -> Outputs:
        with deterministic_mode(call.case.deterministic):
            return super().backward(call, outputs)


def _arguments(call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the positional and keyword arguments that the forward and backward ops share."""
    arguments = call.cu_seqlens_q, call.cu_seqlens_k, call.max_q_len, call.max_kv_len, call.dropout, call.is_causal
    left, right = (None if side < 0 else side for side in call.window)
    options = {"scale": call.scale, "window_size_left": left, "window_size_right": right}
    return arguments, options


def _forward_op(call: Call, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    out, lse, *_ = torch.ops.aten._flash_attention_forward(call.q, call.k, call.v, *arguments, False, **options)
    return out, lse


class FlashOp(_TorchFlash):
    features = ("dense", "packed", "gqa", "causal", "bottom_right", "window", "scale", "dropout")
    promises = ("graph",)

    def forward(self, call: Call) -> Outputs:
        return Outputs(*_forward_op(call, *_arguments(call)))

    def backward_from(self, call: Call, out: Tensor, lse: Tensor) -> Outputs:
        no_rng = torch.zeros(2, dtype=torch.uint64, device=out.device)  # unread without dropout
        arguments, options = _arguments(call)
        with deterministic_mode(call.case.deterministic), torch.no_grad():
            dq, dk, dv = torch.ops.aten._flash_attention_backward(
                call.do, call.q, call.k, call.v, out, lse.contiguous(), *arguments, no_rng, no_rng[0], **options
            )
        return Outputs(out, lse, dq, dk, dv)

    def script(self, case: Case, *, lse: bool, gradients: bool) -> str | None:
        lines = [
            *deterministic_source(case),
            inline(_arguments, case, into="arguments, options"),
            inline(_forward_op, case, into="out, lse"),
        ]
        return "\n".join(lines)


def _varlen_attn(call: Call, varlen: Any, takes_gqa: bool) -> tuple[Any, ...]:
    """Returns the output and the LSE or None. `varlen_attn` has no causal flag: a right window of 0 stands for it."""
    sequences = call.cu_seqlens_q, call.cu_seqlens_k, call.max_q_len, call.max_kv_len
    window_size = (call.window[0], 0) if call.is_causal else call.window
    options: dict[str, object] = {"scale": call.scale, "window_size": window_size}
    if takes_gqa:
        options["enable_gqa"] = call.q.shape[-2] != call.k.shape[-2]
    if call.return_lse:
        options["return_aux"] = varlen.AuxRequest(lse=True)
    if call.case.paged:
        options |= {"seqused_k": call.kv_lens, "block_table": call.page_table}
    result = varlen.varlen_attn(call.q, call.k, call.v, *sequences, **options)
    return result if isinstance(result, tuple) else (result, None)


class Varlen(_TorchFlash):
    features: tuple[str, ...] = ("packed", "causal", "bottom_right", "window", "scale")

    def setup(self) -> None:
        from torch.nn.attention import varlen

        super().setup()
        self._varlen = varlen
        if _PREFERS_CUDNN:
            varlen._should_use_cudnn = lambda device_index: False  # type: ignore[assignment]
        self._takes_gqa = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
        if self._takes_gqa:
            self.features = (*self.features, "gqa")

    def forward(self, call: Call) -> Outputs:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if _PREFERS_CUDNN else nullcontext():
            return Outputs(*_varlen_attn(call, self._varlen, self._takes_gqa))

    def refusal(self, error: Exception, case: Case) -> str:
        if isinstance(error, ValueError) and case.scale is not None and case.scale <= 0:  # newer releases check it
            return describe(error)
        return super().refusal(error, case)

    def script(self, case: Case, *, lse: bool, gradients: bool) -> str | None:
        lines = [
            "from torch.nn.attention import varlen",
            *(_PIN_SOURCE if _PREFERS_CUDNN else ()),
            *deterministic_source(case),
            f"takes_gqa = {self._takes_gqa}",
            inline(_varlen_attn, case, into="out, lse"),
        ]
        return "\n".join(lines)


class PagedVarlen(Varlen):
    """Calls `varlen_attn` with a `block_table`."""

    features = ("packed_paged", "causal", "bottom_right", "window", "scale")
    limits = _DIMS | {"page_size%256!=0": "a page is a multiple of 256 keys"}
    backward_limits = {"": "has no backward over pages"}  # noqa: RUF012

    def setup(self) -> None:
        super().setup()
        if "block_table" not in inspect.signature(self._varlen.varlen_attn).parameters:
            raise Unsupported("this release's varlen_attn takes no block_table")

    def forward(self, call: Call) -> Outputs:
        assert call.kv_lens is not None
        # FlashAttention 2 wants offsets of the keys even beside a table.
        offsets = torch.nn.functional.pad(call.kv_lens.cumsum(0, dtype=torch.int32), (1, 0))
        return super().forward(call.replace(cu_seqlens_k=offsets))

    def script(self, case: Case, *, lse: bool, gradients: bool) -> str | None:
        return None
