"""Adapters for xformers' `memory_efficient_attention`, each pinned to one op."""

import functools
import importlib
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attncheck.backends.base import Backend
from attncheck.backends.external.translate import (
    CACHES,
    FORWARD_ONLY,
    HALF,
    lse_from_rows,
    merge_rows,
    pack_lse,
    query_rows,
    stacked,
)
from attncheck.backends.external.triton_library import TritonLibrary
from attncheck.backends.external.xformers_biases import make_bias
from attncheck.backends.torch.sdpa import deterministic_mode
from attncheck.cases import Case
from attncheck.errors import Unsupported
from attncheck.inputs import Call, Outputs

_COMMON = ("dense", "padded", "gqa", "causal", "bottom_right", "window", "scale")
_BACKWARD_LIMITS = {CACHES: "has no backward for a KV cache", "group>1": "has no backward for grouped heads"}
_REFUSED_BECAUSE = "is not supported because:"


def _queries(call: Call) -> Tensor:
    """Returns q as (B, Sq, H, D), or (B, Sq, Hk, H / Hk, D) with grouped heads.

    Unless dense, the batch is one sequence.
    """
    q = call.q if call.case.storage == "dense" else query_rows(call)[None]
    return q if call.q.shape[-2] == call.k.shape[-2] else q.unflatten(2, (call.k.shape[-2], -1))


def _keys(x: Tensor, q: Tensor, call: Call) -> Tensor:
    """Returns K or V with the same axes as `q`. The heads of a group share their memory."""
    if call.case.storage != "dense":
        x = (x if x.ndim == 3 else merge_rows(x))[None]
    return x if q.ndim == 4 else x[:, :, :, None].expand(-1, -1, -1, q.shape[3], -1)


class _Xformers(Backend):
    op_module: str
    devices: tuple[str, ...] = ("cuda",)
    lse_limits: dict[str, str] = {}  # noqa: RUF012
    backward_limits = _BACKWARD_LIMITS
    refusals: tuple[str, ...] = (
        "Unsupported attn_bias type",
        "Expected `num_keys >= num_queries`",
        "No keys are attended",
        "invalid dtype for bias",
        "this build has only",
    )
    precision = "fused"
    packages = ("xformers", "mslk-cuda", "mslk", "flash-attn")

    def load(self) -> None:
        self._fmha = importlib.import_module("xformers.ops.fmha")
        self._ops = getattr(self._fmha, self.op_module)
        if not self._ops.FwOp.is_available():
            raise ImportError(f"this xformers has no {self.op_module} op")
        self._biases: weakref.WeakKeyDictionary[Call, Any] = weakref.WeakKeyDictionary()

    def setup(self) -> None:
        self.load()

    def forward(self, call: Call) -> Outputs:
        with deterministic_mode(call.case.deterministic and self.deterministic_backward == "flag"):
            return self.attend(call)

    def _inputs(self, call: Call) -> tuple[Tensor, Tensor, Tensor, Any]:
        q = _queries(call)
        if call.case.storage == "dense":
            bias = make_bias(self._fmha.attn_bias, call, q)
        elif (bias := self._biases.get(call)) is None:
            # Cached, because making a bias copies lengths to the device, which CUDA graph capture forbids.
            bias = self._biases[call] = make_bias(self._fmha.attn_bias, call, q)
        return q, _keys(call.k, q, call), _keys(call.v, q, call), bias

    def attend(self, call: Call) -> Outputs:
        inputs, out, lse = self._inputs(call), None, None
        if call.return_lse:
            with torch.no_grad():
                out, lse = self._fmha.memory_efficient_attention_forward_requires_grad(
                    *inputs, scale=call.scale, op=self._ops.FwOp
                )
        if out is None or call.do is not None:  # the function that returns the LSE is outside autograd
            ops = self._ops.FwOp, self._ops.BwOp
            out = self._fmha.memory_efficient_attention(*inputs, p=call.dropout, scale=call.scale, op=ops)
        return self._outputs(out, lse, call)

    def _outputs(self, out: Tensor, lse: Tensor | None, call: Call) -> Outputs:
        out = out.reshape(*call.q.shape[:-1], out.shape[-1])
        if lse is None:
            return Outputs(out)
        lse = lse.flatten(1, -2)  # (sequences, H, rows), where CUTLASS pads the rows
        if call.case.storage != "dense" and self._ops.FwOp.VARLEN_LSE_PACKED:
            return Outputs(out, lse_from_rows(lse[0], call))
        return Outputs(out, pack_lse(lse, call) if call.case.packed_queries else lse[..., : call.q.shape[1]])

    def backward(self, call: Call, outputs: Outputs) -> Outputs:
        with deterministic_mode(call.case.deterministic and self.deterministic_backward == "flag"):
            return super().backward(call, outputs)

    @torch.no_grad()
    def backward_from(self, call: Call, out: Tensor, lse: Tensor) -> Outputs:
        if call.case.storage != "dense" or call.case.bias_grad:
            raise Unsupported("its backward takes an LSE for dense input, and gives no bias gradient")
        grads = self._fmha.memory_efficient_attention_backward(
            call.do, out, lse.contiguous(), *self._inputs(call), scale=call.scale, op=self._ops.BwOp
        )
        return Outputs(out, lse, *grads)

    def merge(self, outs: Sequence[Tensor], lses: Sequence[Tensor]) -> Outputs:
        return Outputs(*self._fmha.merge_attentions(stacked(outs), stacked(lses)))

    def refusal(self, error: Exception, case: Case) -> str:
        _, refused, reasons = str(error).partition(_REFUSED_BECAUSE)
        # Keep the first reason, without the strides that it quotes.
        return reasons.strip().splitlines()[0].partition(" (")[0] if refused else super().refusal(error, case)

    def dispatched(self) -> str:
        return str(self._ops.FwOp.NAME)


class XformersFlash(_Xformers):
    """Runs FlashAttention 2 if that is installed, and otherwise torch's copy of it."""

    op_module = "flash"
    dtypes = HALF
    features = (*_COMMON, "packed", "gappy", "paged", "packed_paged", "dropout")
    limits = {"dim>256; dim%8!=0": "dim is a multiple of 8, up to 256"}  # noqa: RUF012
    refusals = (*_Xformers.refusals, "Paged KV cache block size must be divisible")
    dead_lse = (math.inf,)
    nan_in_unused_slots = True


class Cutlass(_Xformers):
    op_module = "cutlass"
    features = (*_COMMON, "packed", "v_dim", "top_left", "bias", "bias_grad", "dropout")
    backward_limits = _BACKWARD_LIMITS | {"bias!=none,causal!=none": "has no backward for a causal mask with a bias"}
    dead_lse = (0.0, -math.inf, math.inf)
    deterministic_backward = "flag"
    nan_in_unused_slots = True


@functools.cache
def _split_k_op(base: Any, splits: int, groups: int, device: str) -> Any:
    """Returns a subclass of the op, which is how the library is told the number of splits and of int4 groups."""
    settings = {"SPLIT_K": splits or None, "NUM_GROUPS": groups, "SUPPORTED_DEVICES": {device}}
    return type(base.__name__, (base,), settings)


def _packed_scale(scale: Tensor) -> Tensor:
    """Returns int32 (..., 1), with the fp16 scale in the low half and a shift of zero in the high half."""
    return torch.stack((scale, torch.zeros_like(scale)), -1).half().view(torch.int32)


class XformersSplitK(TritonLibrary, _Xformers):
    """Runs xformers' Triton kernel for decoding."""

    module = "xformers"
    op_module = "triton_splitk"
    devices = ("cpu", "cuda")
    dtypes: tuple[str, ...] = HALF
    features = (*_COMMON, "gappy", "paged", "packed_paged", "bias", "int4_cache", "fp8_cache", "splits")
    limits = {  # noqa: RUF012
        "dim!=16|32|64|128|256|512": "dim is a power of two from 16 to 512",
        "storage=dense,causal!=none; storage=dense,window!=none": "has causal and local masks only for a KV cache",
        "q_len>16,causal!=none; q_len>16,window!=none": "causal and local masks take up to 16 queries",
        "storage=paged|packed_paged,page_size%64!=0": "a page is a multiple of 64 keys",
        "cache!=none|int4|int4_g8|fp8": "the adapter does not know this cache format",
    }
    backward_limits = FORWARD_ONLY
    compiles_per_shape = True
    packages = (*_Xformers.packages[:-1], "triton")

    def load(self) -> None:
        _Xformers.load(self)
        make_block_ptr = getattr(importlib.import_module("triton.language"), "make_block_ptr", None)
        if make_block_ptr is None or "have been removed" in (make_block_ptr.__doc__ or ""):
            raise Unsupported("needs a Triton that has block pointers: pip install triton==3.6.0")
        if self.interpreted:
            self.dtypes = ("fp16",)  # it refuses bf16 off a GPU

    def attend(self, call: Call) -> Outputs:
        groups = 8 if call.case.cache == "int4_g8" else 1
        op = _split_k_op(self._ops.FwOp, call.case.splits, groups, self.device.type)
        q, k, v, bias = self._inputs(call)
        if call.k_scale is None or call.v_scale is None:
            inputs = self._fmha.Inputs(q, k, v, bias, scale=call.scale)
        else:
            k, v = (_keys(x.view(torch.int32), q, call) for x in (call.k, call.v))  # four codes in a word
            k_scale, v_scale = (_keys(_packed_scale(x), q, call)[..., 0] for x in (call.k_scale, call.v_scale))
            inputs = self._ops.InputsFp8(
                q, k, v, bias, scale=call.scale, k_fp8_scale_shift=k_scale, v_fp8_scale_shift=v_scale
            )
        # The public functions wrap these two, and have no argument for an fp8 cache's scales.
        if not call.return_lse:
            return self._outputs(self._fmha._memory_efficient_attention_forward(inputs, op), None, call)
        out, context = self._fmha._memory_efficient_attention_forward_requires_grad(inputs, op)
        return self._outputs(out, context.lse, call)
