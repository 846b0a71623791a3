"""Faults in the Triton split-K operator of xformers 0.0.36 with MSLK 1.1.0, on Triton 3.6. Each control comes first."""

import importlib
import os

import triton_shims
from common import DEVICE, error, main, qkv, reference

os.environ |= {"XFORMERS_ENABLE_TRITON": "1", "MSLK_PYTHON_ONLY": "1"}
fmha = importlib.import_module("xformers.ops").fmha
triton_shims.allow_cpu()


class OneSplit(fmha.triton_splitk.FwOp):
    SPLIT_K = 1
    SUPPORTED_DEVICES = frozenset({DEVICE})


def causal_gappy_keys():
    """The causal mask subtracts a sequence's first row from key positions that are already relative to it."""
    q, k, v = qkv(1, 5, 80, 2, 64)
    for start in (0, 3):
        bias = fmha.attn_bias.BlockDiagonalCausalWithOffsetGappyKeysMask.from_seqlens([5], [start, 80], [70])
        out = fmha.memory_efficient_attention_forward(q, k, v, bias, op=OneSplit)
        want = reference(q, k[:, start : start + 70], v[:, start : start + 70], causal=True)
        print(f"keys start at row {start}:", error(out, want))


def local_mask_positions():
    """Without a causal mask, a window misplaces the queries of a batch, and those of heads that share K and V."""
    for batch, kv_heads in ((1, 2), (2, 2), (1, 1)):
        q, k, v = qkv(batch, 5, 80, 2, 64)
        k, v = (x[:, :, :kv_heads].expand_as(x) for x in (k, v))
        mask = fmha.attn_bias.BlockDiagonalLocalAttentionPaddedKeysMask
        bias = mask.from_seqlens_local([5] * batch, 80, [80] * batch, 5, 9)
        out = fmha.memory_efficient_attention_forward(*(x.flatten(0, 1)[None] for x in (q, k, v)), bias, op=OneSplit)
        print(f"batch {batch}, {kv_heads} KV heads:", error(out.view_as(q), reference(q, k, v, left=5, right=9)))


if __name__ == "__main__":
    main(causal_gappy_keys, local_mask_positions)
