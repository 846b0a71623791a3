"""Adapters for FlexAttention. They express geometric masks and storage as one range of keys for each query."""

import os
import shutil
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attncheck.backends.base import Backend
from attncheck.errors import Unsupported
from attncheck.inputs import Call, Outputs

_MAX_VARIANTS = 4096  # dynamo's recompile limit; past it, flex would silently run the unfused fallback


def _key_ranges(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each query's diagonal, first key and last key as indices into k: (B, Sq), or (1, T) if packed."""
    packed, (left, right) = call.case.storage == "packed", call.window
    rows, start = [], 0
    for queries, keys in call.lengths:
        diagonal = torch.arange(queries) + (0 if call.causal == "top_left" else keys - queries)
        first, last = torch.zeros_like(diagonal), torch.full_like(diagonal, keys - 1)
        if left >= 0:
            first = first.maximum(diagonal - left)
        if right >= 0 or call.is_causal:
            last = last.minimum(diagonal + (0 if call.is_causal else right))
        if call.chunk:
            chunk_start = diagonal - diagonal % call.chunk
            first, last = first.maximum(chunk_start), last.minimum(chunk_start + call.chunk - 1)
        rows.append(torch.stack((diagonal, first, last)) + start)
        if packed:
            start += keys
    table = torch.cat(rows, -1)[:, None] if packed else torch.stack(rows, 1)
    diagonal, first, last = (x.to(call.q.device, copy=True) for x in table)
    return diagonal, first, last


def _mask_mod(call: Call, first: Tensor, last: Tensor, shape: tuple[int, ...]) -> Callable[..., Tensor] | None:
    def in_range(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j >= first[b, i]) & (j <= last[b, i])

    if call.predicate is not None:
        predicate = call.predicate
        return lambda b, h, i, j: in_range(b, h, i, j) & predicate(b, h, i, j)
    if call.mask is not None:
        mask = call.mask.expand(shape)
        return lambda b, h, i, j: in_range(b, h, i, j) & mask[b, h, i, j]
    return in_range if call.case.has_diagonal or call.case.storage != "dense" else None


def _score_mod(call: Call, diagonal: Tensor, shape: tuple[int, ...]) -> Callable[..., Tensor] | None:
    if not call.softcap and call.score_mod is None and call.bias is None and call.alibi is None:
        return None
    cap = torch.tensor(call.softcap, device=call.q.device) if call.softcap else None
    bias = None if call.bias is None else call.bias.expand(shape)
    slopes = None if call.alibi is None else call.alibi.expand(shape[:2])
    function = call.score_mod

    def changed(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if cap is not None:
            score = cap * torch.tanh(score / cap)
        if function is not None:
            score = function(score, b, h, i, j)
        if bias is not None:
            score = score + bias[b, h, i, j]
        if slopes is not None:
            score = score - slopes[b, h] * (diagonal[b, i] - j).abs()
        return score

    return changed


class EagerFlex(Backend):
    """Runs FlexAttention without `torch.compile`: the unfused fallback, which keeps every score in memory."""

    layout = "bhsd"
    precision = "eager"
    features = (
        *("dense", "padded", "packed", "gqa", "v_dim", "causal", "top_left", "bottom_right", "window", "chunk"),
        *("mask", "scale", "bias", "bias_grad", "alibi", "softcap", "score_mod", "shared_kv"),
    )
    limits = {  # noqa: RUF012
        "storage=packed,alibi=batch; storage=packed,score_mod!=none": "packed sequences share one batch index"
    }
    lse_limits: dict[str, str] = {}  # noqa: RUF012
    check_limits = dict.fromkeys(("graph", "compile"), "the block mask is built on the host for each call")
    compiles_per_shape = True  # even without `torch.compile`, it traces the mask and score functions

    def setup(self) -> None:
        from torch.nn.attention import flex_attention

        self._flex = flex_attention
        self._attend: Callable[..., Any] = flex_attention.flex_attention
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = _MAX_VARIANTS
        self.differentiable_lse = self.device.type != "cpu"
        if self.device.type == "cpu":
            self.backward_limits = {"": "has no backward on a CPU"}

    def forward(self, call: Call) -> Outputs:
        packed = call.case.storage == "packed"
        q, k, v = ((x[None] if packed else x).transpose(1, 2) for x in (call.q, call.k, call.v))
        shape = (q.shape[0], q.shape[1], q.shape[2], k.shape[2])
        diagonal, first, last = _key_ranges(call)
        mask_mod = _mask_mod(call, first, last, shape)
        # Where the LSE can be had it is always asked for, which saves a compilation for each case.
        with_lse = "" not in self.lse_limits
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            out, aux = self._attend(
                q,
                k,
                v,
                score_mod=_score_mod(call, diagonal, shape),
                block_mask=mask_mod and self._flex.create_block_mask(mask_mod, *shape, q.device),
                scale=call.scale,
                enable_gqa=q.shape[1] != k.shape[1],
                return_aux=self._flex.AuxRequest(lse=with_lse),
            )
        out = out.transpose(1, 2)
        return Outputs(out[0], aux.lse[0] if with_lse else None) if packed else Outputs(out, aux.lse)


class Flex(EagerFlex):
    """Runs FlexAttention under `torch.compile`, as it is meant to be used."""

    precision = "fused"
    compile_seconds = 180.0
    refusals = ("NYI: embedding dimension", "is not supported on CPU", "not supported yet")

    def setup(self) -> None:
        compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")  # as Inductor chooses
        if self.device.type == "cpu" and not shutil.which(compiler):
            raise Unsupported(f"needs a C++ compiler on a CPU, and {compiler} was not found; flex-eager needs none")
        super().setup()
        self._attend = torch.compile(self._flex.flex_attention, dynamic=False, fullgraph=True)
        if self.device.type == "cpu":
            self.lse_limits = {"": "returns no LSE when compiled for a CPU"}
        else:
            self.limits = self.limits | {"dim<16; v_dim<16; dim>256; v_dim>256": "dim is from 16 to 256"}
