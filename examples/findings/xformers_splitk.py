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
    """The causal diagonal is misplaced for keys that do not start at row 0."""
    q, k, v = qkv(1, 5, 80, 2, 64)
    for start in (0, 3):
        bias = fmha.attn_bias.BlockDiagonalCausalWithOffsetGappyKeysMask.from_seqlens([5], [start, 80], [70])
        out = fmha.memory_efficient_attention_forward(q, k, v, bias, op=OneSplit)
        want = reference(q, k[:, start : start + 70], v[:, start : start + 70], causal=True)
        print(f"keys start at row {start}:", error(out, want))


def local_mask_with_shared_heads():
    """Heads that share K and V are folded into the query axis, and a local mask takes them for later queries."""
    q, k, v = qkv(1, 5, 80, 2, 64)
    bias = fmha.attn_bias.BlockDiagonalLocalAttentionPaddedKeysMask.from_seqlens_local([5], 80, [80], 5, 9)
    for kv_heads in (2, 1):
        pair = [x[:, :, :kv_heads].expand_as(x) for x in (k, v)]
        out = fmha.memory_efficient_attention_forward(q, *pair, bias, op=OneSplit)
        print(f"{kv_heads} KV heads:", error(out, reference(q, *pair, left=5, right=9)))


if __name__ == "__main__":
    main(causal_gappy_keys, local_mask_with_shared_heads)
