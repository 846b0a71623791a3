"""Attention over packed sequences, with grouped heads, ALiBi and a sliding window. It is held out from tuning.

It works in base 2, advances its pointers, sums Δ in a kernel of its own, and adds dQ up with atomics.
"""

import inspect

import torch
import triton
import triton.language as tl

import attncheck

M, N, D = tl.constexpr(32), tl.constexpr(128), tl.constexpr(64)  # queries, keys and channels in a tile
LOG2E = tl.constexpr(1.4426950408889634)


def kernel(function):
    return triton.jit(function, do_not_specialize=list(inspect.signature(function).parameters))


# fmt: off
@kernel
def attend(
    Q, K, V, Out, Lse, Cuq, Cuk, Slopes, q_st, q_sh, k_st, k_sh, v_st, v_sh,
    tokens, heads, group, dim, scale, causal, window,
):
    seq, h = tl.program_id(2), tl.program_id(1).to(tl.int64)
    q0, k0 = tl.load(Cuq + seq).to(tl.int64), tl.load(Cuk + seq).to(tl.int64)
    n, m = tl.load(Cuq + seq + 1) - q0, tl.load(Cuk + seq + 1) - k0
    i = tl.program_id(0) * M + tl.arange(0, M)
    d = tl.arange(0, D)[None, :]
    inside = (i < n)[:, None] & (d < dim)
    q = tl.load(Q + (q0 + i)[:, None] * q_st + h * q_sh + d, mask=inside, other=0.0)
    slope = tl.load(Slopes + seq * heads + h)
    at = i + m - n
    j = tl.arange(0, N)
    Ks = K + (k0 + j)[:, None] * k_st + h // group * k_sh + d
    Vs = V + (k0 + j)[:, None] * v_st + h // group * v_sh + d
    end = m
    if causal != 0:
        end = tl.minimum(tl.max(at) + 1, m)
    peak = tl.full([M], -1e30, tl.float32)
    mass = tl.zeros([M], tl.float32)
    o = tl.zeros([M, D], tl.float32)
    for _ in range(0, end, N):
        k = tl.load(Ks, mask=(j < m)[:, None] & (d < dim), other=0.0)
        back = at[:, None] - j[None, :]
        x = (tl.dot(q, tl.trans(k)) * scale - slope * tl.abs(back)) * LOG2E
        seen = (j < m)[None, :] & (back < window)
        if causal != 0:
            seen = seen & (back >= 0)
        x = tl.where(seen, x, float("-inf"))
        higher = tl.maximum(peak, tl.max(x, 1))
        shrink = tl.exp2(peak - higher)
        w = tl.exp2(x - higher[:, None])
        mass = mass * shrink + tl.sum(w, 1)
        v = tl.load(Vs, mask=(j < m)[:, None] & (d < dim), other=0.0)
        o = tl.dot(w.to(v.dtype), v, o * shrink[:, None])
        peak = higher
        j = j + N
        Ks = Ks + N * k_st.to(tl.int64)
        Vs = Vs + N * v_st.to(tl.int64)
    o = tl.where(mass[:, None] > 0, o / mass[:, None], 0.0)
    tl.store(Out + ((q0 + i) * heads + h)[:, None] * dim + d, o, mask=inside)
    tl.store(Lse + h * tokens + q0 + i, (peak + tl.log2(mass)) / LOG2E, mask=i < n)


@kernel
def sum_deltas(Out, Do, Delta, tokens, heads, dim):
    t, h = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(1)
    d = tl.arange(0, D)[None, :]
    cells = (t * heads + h)[:, None] * dim + d
    o = tl.load(Out + cells, mask=(t < tokens)[:, None] & (d < dim), other=0.0).to(tl.float32)
    do = tl.load(Do + cells, mask=(t < tokens)[:, None] & (d < dim), other=0.0)
    tl.store(Delta + h * tokens + t, tl.sum(o * do, 1), mask=t < tokens)


@kernel
def differentiate(
    Q, K, V, Do, Lse, Delta, Dq, Dk, Dv, Cuq, Cuk, Slopes, q_st, q_sh, k_st, k_sh, v_st, v_sh,
    tokens, heads, group, dim, scale, causal, window,
):
    seq, g = tl.program_id(2), tl.program_id(1).to(tl.int64)
    q0, k0 = tl.load(Cuq + seq).to(tl.int64), tl.load(Cuk + seq).to(tl.int64)
    n, m = tl.load(Cuq + seq + 1) - q0, tl.load(Cuk + seq + 1) - k0
    j = tl.program_id(0) * N + tl.arange(0, N)
    d = tl.arange(0, D)[None, :]
    held = (j < m)[:, None] & (d < dim)
    k = tl.load(K + (k0 + j)[:, None] * k_st + g * k_sh + d, mask=held, other=0.0)
    v = tl.load(V + (k0 + j)[:, None] * v_st + g * v_sh + d, mask=held, other=0.0)
    begin = tl.zeros_like(n)
    if causal != 0:
        begin = tl.maximum(tl.min(j) + n - m, 0)
    dk, dv = tl.zeros([N, D], tl.float32), tl.zeros([N, D], tl.float32)
    for member in range(0, group, 1):
        h = g * group + member
        slope = tl.load(Slopes + seq * heads + h)
        for i0 in range(begin, n, M):
            i = i0 + tl.arange(0, M)
            inside = (i < n)[:, None] & (d < dim)
            cells = ((q0 + i) * heads + h)[:, None] * dim + d
            q = tl.load(Q + (q0 + i)[:, None] * q_st + h * q_sh + d, mask=inside, other=0.0)
            do = tl.load(Do + cells, mask=inside, other=0.0)
            row = h * tokens + q0 + i
            back = (i + m - n)[:, None] - j[None, :]
            x = tl.dot(q, tl.trans(k)) * scale - slope * tl.abs(back)
            w = tl.exp2((x - tl.load(Lse + row, mask=i < n, other=0.0)[:, None]) * LOG2E)
            seen = (i < n)[:, None] & (j < m)[None, :] & (back < window)
            if causal != 0:
                seen = seen & (back >= 0)
            w = tl.where(seen, w, 0.0)
            dv += tl.dot(tl.trans(w.to(do.dtype)), do)
            dw = tl.dot(do, tl.trans(v)) - tl.load(Delta + row, mask=i < n, other=0.0)[:, None]
            dx = (dw * w).to(q.dtype)
            dk += tl.dot(tl.trans(dx), q)
            tl.atomic_add(Dq + cells, tl.dot(dx, k) * scale, mask=inside)
    own = ((k0 + j) * tl.num_programs(1) + g)[:, None] * dim + d
    tl.store(Dk + own, dk * scale, mask=held)
    tl.store(Dv + own, dv, mask=held)
# fmt: on


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, tables, longest, options):
        tokens, heads, dim = q.shape
        strides = [stride for x in (q, k, v) for stride in x.stride()[:2]]
        ctx.shared = *tables, *strides, tokens, heads, heads // k.shape[1], dim, *options
        out, lse = q.new_empty(q.shape), q.new_empty((heads, tokens), dtype=torch.float32)
        sequences = len(tables[0]) - 1
        attend[triton.cdiv(longest[0], M.value), heads, sequences](q, k, v, out, lse, *ctx.shared, num_stages=1)
        ctx.grid = triton.cdiv(longest[1], N.value), k.shape[1], sequences
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx, do, _):
        (q, k, v, out, lse), do = ctx.saved_tensors, do.contiguous()
        delta, dq = torch.empty_like(lse), q.new_zeros(q.shape, dtype=torch.float32)
        dk, dv = k.new_empty(k.shape), v.new_empty(v.shape)
        sum_deltas[triton.cdiv(len(q), M.value), q.shape[1]](out, do, delta, *q.shape)
        differentiate[ctx.grid](q, k, v, do, lse, delta, dq, dk, dv, *ctx.shared, num_stages=1, num_warps=8)
        return dq.to(q.dtype), dk, dv, None, None, None


@attncheck.backend(layout="thd", dtypes=["fp16", "bf16"], causal="bottom_right", lse="ht", lse_base="e")
def attention(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_q_len, max_kv_len, causal=False, scale=None, alibi=None, window_left=-1
):
    if q.shape[2] > D.value or v.shape[2] != q.shape[2] or any(x.stride(2) != 1 for x in (q, k, v)):
        raise ValueError("needs one head size of at most 64, with a stride of 1")
    slopes = q.new_zeros((len(cu_seqlens_q) - 1, q.shape[1]), dtype=torch.float32) + (0 if alibi is None else alibi)
    scale = q.shape[2] ** -0.5 if scale is None else scale
    options = float(scale), int(causal), max_kv_len if window_left < 0 else window_left + 1
    return Attention.apply(q, k, v, (cu_seqlens_q, cu_seqlens_k, slopes), (max_q_len, max_kv_len), options)
