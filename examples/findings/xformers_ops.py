"""Faults in xformers' flash and CUTLASS ops, which call torch's kernels."""

import torch
from common import error, main, qkv, reference
from xformers.ops import fmha
from xformers.ops.fmha import attn_bias

FLASH, CUTLASS = ((op.FwOp, op.BwOp) for op in (fmha.flash, fmha.cutlass))
attention = fmha.memory_efficient_attention


def grouped(q, k, v):
    """One KV head, in the 5-D form."""
    return q[:, :, None], *(x[:, :, None].expand(-1, -1, -1, q.shape[2], -1) for x in (k, v))


def flash_negative_scale():
    """A negative scale gives NaN."""
    q, k, v = qkv(1, 40, 40, 1, 64)
    for op in (FLASH, CUTLASS):
        print(op[0].NAME, error(attention(q, k, v, scale=-0.125, op=op), reference(q, k, v, scale=-0.125)))


def flash_right_window():
    """With 90 queries and 20 keys, a right window of 45 is cut to 20."""
    q, k, v = qkv(1, 90, 20, 1, 64)
    for right in (19, 45):
        got = attention(q, k, v, attn_bias.LocalAttentionFromBottomRightMask(8, right), op=FLASH)
        print("right", right, error(got, reference(q, k, v, left=8, right=right)))


def cutlass_lone_query():
    """Grouped heads, causal, no gradient: the 65th query is alone in its tile."""
    for length in (64, 65):
        q, k, v = qkv(1, length, 128, 4, 64, kv_heads=1)
        got = attention(*grouped(q, k, v), attn_bias.LowerTriangularMask(), op=CUTLASS)[:, :, 0]
        print("queries", length, error(got, reference(q, k[:, :length], v[:, :length], causal=True)))


def cutlass_overrun():
    """One query and 71 heads to a group: counts the changed bytes in tensors that the call was not given."""
    for heads in (64, 71):
        q, k, v = qkv(1, 1, 100, heads, 64, kv_heads=1)
        torch.cuda.empty_cache()
        neighbours = [torch.zeros_like(q) for _ in range(16)][1::2]
        attention(*grouped(q, k, v), op=CUTLASS)
        print("heads", heads, "bytes changed:", sum(int(x.view(torch.uint8).count_nonzero()) for x in neighbours))


def cutlass_bottom_right():
    """A bottom-right causal mask with 200 queries and 96 keys, judged only on the rows that have keys."""
    q, k, v = qkv(1, 200, 96, 2, 64)
    for op in (CUTLASS, FLASH):
        got = attention(q, k, v, attn_bias.LowerTriangularFromBottomRightMask(), op=op)
        print(op[0].NAME, error(got[:, 104:], reference(q, k, v, causal=True)[:, 104:]))


def cutlass_packed_dropout():
    """The output is linear in V, so sum(out * dO) must equal sum(V * dV) under one mask."""
    for lengths in ([64, 64], [40, 64]):
        q, k, v = qkv(1, sum(lengths), sum(lengths), 4, 64, dtype=torch.float32, grad=True)
        out = attention(q, k, v, attn_bias.BlockDiagonalMask.from_seqlens(lengths), p=0.5, op=CUTLASS)
        (dv,) = torch.autograd.grad(out, v, out.detach())
        print(f"lengths {lengths}: {out.square().sum():.1f} against {(v * dv).sum():.1f}")


def cutlass_unwritten_dq():
    """A packed sequence without keys. In deterministic mode torch fills fresh memory with NaN."""
    torch.use_deterministic_algorithms(True)
    for keys in ([10, 20], [0, 30]):
        q, k, v = qkv(1, 8, 30, 2, 32, dtype=torch.float32, grad=True)
        out = attention(q, k, v, attn_bias.BlockDiagonalMask.from_seqlens([4, 4], keys), op=CUTLASS)
        print("keys", keys, "NaN in dq:", int(torch.autograd.grad(out, q, torch.ones_like(out))[0].isnan().sum()))
    torch.use_deterministic_algorithms(False)


if __name__ == "__main__":
    main(
        *(flash_negative_scale, flash_right_window),
        *(cutlass_lone_query, cutlass_bottom_right, cutlass_packed_dropout, cutlass_unwritten_dq, cutlass_overrun),
    )
