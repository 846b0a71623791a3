"""The kernel of buggy_kernel.py, with the one line that mends it. See docs/tutorial.md."""

import torch
import triton
import triton.language as tl

BLOCK = 64


@triton.jit
def attention_kernel(Q, K, V, Out, q_len, kv_len, scale, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """One program for each block of queries of each head."""
    head = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    channels = tl.arange(0, DIM)
    at_rows = (head * q_len + rows[:, None]) * DIM + channels
    q = tl.load(Q + at_rows, mask=rows[:, None] < q_len, other=0.0)

    maximum = tl.full([BLOCK], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    out = tl.zeros([BLOCK, DIM], tl.float32)
    for first in range(0, kv_len, BLOCK):
        keys = first + tl.arange(0, BLOCK)
        at_keys = (head * kv_len + keys[:, None]) * DIM + channels
        k = tl.load(K + at_keys, mask=keys[:, None] < kv_len, other=0.0)
        v = tl.load(V + at_keys, mask=keys[:, None] < kv_len, other=0.0)
        scores = tl.dot(q, tl.trans(k)) * scale
        scores = tl.where(keys < kv_len, scores, float("-inf"))

        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        p = tl.exp(scores - new_maximum[:, None])
        correction = tl.exp(maximum - new_maximum)
        total = total * correction + tl.sum(p, 1)
        out = out * correction[:, None] + tl.dot(p.to(v.dtype), v)
        maximum = new_maximum

    tl.store(Out + at_rows, (out / total[:, None]).to(Out.dtype.element_ty), mask=rows[:, None] < q_len)


def attention(q, k, v):
    """q is (batch, heads, q_len, dim); k and v are (batch, heads, kv_len, dim)."""
    batch, heads, q_len, dim = q.shape
    kv_len = k.shape[2]
    assert q.dtype in (torch.float16, torch.bfloat16) and q.dtype == k.dtype == v.dtype, "fp16 or bf16 only"
    assert dim in (16, 32, 64, 128), "dim must be 16, 32, 64 or 128"
    assert k.shape == v.shape == (batch, heads, kv_len, dim), "k and v must have q's batch, heads and dim"
    assert q.numel() and kv_len, "no empty tensors"
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    out = torch.empty_like(q)
    attention_kernel[triton.cdiv(q_len, BLOCK), batch * heads](q, k, v, out, q_len, kv_len, dim**-0.5, dim, BLOCK)
    return out
