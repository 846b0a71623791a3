"""FlashAttention-2 on (batch, head, sequence, dim) tensors, with grouped heads, a window and a softcap.

The diagnosis was tuned on this kernel's mutants. Options and sizes are run-time arguments, so that each kernel compiles
once for each dtype.
"""

import inspect

import torch
import triton
import triton.language as tl

import attncheck

# The queries, keys and channels in a tile.
BLOCK = tl.constexpr(64)


def kernel(function):
    return triton.jit(function, do_not_specialize=list(inspect.signature(function).parameters))


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


# fmt: off
@kernel
def forward(
    Q, K, V, Out, Lse, q_sb, q_sh, q_ss, k_sb, k_sh, k_ss, v_sb, v_sh, v_ss,
    heads, group, q_len, kv_len, dim, left, right, scale, cap,
):
    first = tl.program_id(0) * BLOCK
    head = tl.program_id(1).to(tl.int64)
    batch = tl.program_id(2).to(tl.int64)
    kv_head = head // group
    rows = first + tl.arange(0, BLOCK).to(tl.int64)
    chans = tl.arange(0, BLOCK)
    q_ok = (rows[:, None] < q_len) & (chans[None, :] < dim)
    q = tl.load(Q + batch * q_sb + head * q_sh + rows[:, None] * q_ss + chans[None, :], mask=q_ok, other=0.0)
    shift = kv_len - q_len
    low = tl.maximum(first + shift - left, 0) // BLOCK * BLOCK
    high = tl.minimum(first + BLOCK + shift + right, kv_len)
    top = tl.full([BLOCK], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    acc = tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in range(low, high, BLOCK):
        cols = start + tl.arange(0, BLOCK).to(tl.int64)
        k_ok = (cols[:, None] < kv_len) & (chans[None, :] < dim)
        k = tl.load(K + batch * k_sb + kv_head * k_sh + cols[:, None] * k_ss + chans[None, :], mask=k_ok, other=0.0)
        v = tl.load(V + batch * v_sb + kv_head * v_sh + cols[:, None] * v_ss + chans[None, :], mask=k_ok, other=0.0)
        s = tl.dot(q, tl.trans(k)) * scale
        if cap > 0:
            s = tanh(s / cap) * cap
        ahead = cols[None, :] - rows[:, None] - shift
        s = tl.where((ahead >= -left) & (ahead <= right) & (cols[None, :] < kv_len), s, float("-inf"))
        new_top = tl.maximum(tl.max(s, 1), top)
        base = tl.where(new_top > float("-inf"), new_top, 0.0)
        p = tl.exp(s - base[:, None])
        alpha = tl.exp(top - base)
        total = tl.sum(p, 1) + total * alpha
        acc = tl.dot(p.to(v.dtype), v) + acc * alpha[:, None]
        top = new_top
    total = tl.where(total > 0, total, 1.0)
    at = (batch * heads + head) * q_len + rows
    tl.store(Out + at[:, None] * dim + chans[None, :], acc / total[:, None], mask=q_ok)
    tl.store(Lse + at, top + tl.log(total), mask=rows < q_len)


@kernel
def backward_q(
    Q, K, V, Out, Do, Lse, Delta, Dq, q_sb, q_sh, q_ss, k_sb, k_sh, k_ss, v_sb, v_sh, v_ss,
    heads, group, q_len, kv_len, dim, left, right, scale, cap,
):
    first = tl.program_id(0) * BLOCK
    head = tl.program_id(1).to(tl.int64)
    batch = tl.program_id(2).to(tl.int64)
    kv_head = head // group
    rows = first + tl.arange(0, BLOCK).to(tl.int64)
    chans = tl.arange(0, BLOCK)
    q_ok = (rows[:, None] < q_len) & (chans[None, :] < dim)
    at = (batch * heads + head) * q_len + rows
    tile = at[:, None] * dim + chans[None, :]
    q = tl.load(Q + batch * q_sb + head * q_sh + rows[:, None] * q_ss + chans[None, :], mask=q_ok, other=0.0)
    do = tl.load(Do + tile, mask=q_ok, other=0.0)
    delta = tl.sum(tl.load(Out + tile, mask=q_ok, other=0.0).to(tl.float32) * do, 1)
    tl.store(Delta + at, delta, mask=rows < q_len)
    lse = tl.load(Lse + at, mask=rows < q_len, other=0.0)
    shift = kv_len - q_len
    dq = tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in range(0, tl.minimum(first + BLOCK + shift + right, kv_len), BLOCK):
        cols = start + tl.arange(0, BLOCK).to(tl.int64)
        k_ok = (cols[:, None] < kv_len) & (chans[None, :] < dim)
        k = tl.load(K + batch * k_sb + kv_head * k_sh + cols[:, None] * k_ss + chans[None, :], mask=k_ok, other=0.0)
        v = tl.load(V + batch * v_sb + kv_head * v_sh + cols[:, None] * v_ss + chans[None, :], mask=k_ok, other=0.0)
        s = tl.dot(q, tl.trans(k)) * scale
        ds = tl.dot(do, tl.trans(v)) - delta[:, None]
        if cap > 0:
            t = tanh(s / cap)
            s = t * cap
            ds = ds * (1 - t * t)
        ahead = cols[None, :] - rows[:, None] - shift
        p = tl.where((ahead >= -left) & (ahead <= right) & (cols[None, :] < kv_len), tl.exp(s - lse[:, None]), 0.0)
        dq += tl.dot((ds * p).to(k.dtype), k)
    tl.store(Dq + tile, dq * scale, mask=q_ok)


@kernel
def backward_kv(
    Q, K, V, Do, Lse, Delta, Dk, Dv, q_sb, q_sh, q_ss, k_sb, k_sh, k_ss, v_sb, v_sh, v_ss,
    heads, group, q_len, kv_len, dim, left, right, scale, cap,
):
    first = tl.program_id(0) * BLOCK
    kv_head = tl.program_id(1).to(tl.int64)
    batch = tl.program_id(2).to(tl.int64)
    cols = first + tl.arange(0, BLOCK).to(tl.int64)
    chans = tl.arange(0, BLOCK)
    k_ok = (cols[:, None] < kv_len) & (chans[None, :] < dim)
    k = tl.load(K + batch * k_sb + kv_head * k_sh + cols[:, None] * k_ss + chans[None, :], mask=k_ok, other=0.0)
    v = tl.load(V + batch * v_sb + kv_head * v_sh + cols[:, None] * v_ss + chans[None, :], mask=k_ok, other=0.0)
    shift = kv_len - q_len
    low = tl.maximum(first - shift - right, 0) // BLOCK * BLOCK
    high = tl.minimum(first + BLOCK - shift + left, q_len)
    dk = tl.zeros([BLOCK, BLOCK], tl.float32)
    dv = tl.zeros([BLOCK, BLOCK], tl.float32)
    for member in range(group):
        head = kv_head * group + member
        for start in range(low, high, BLOCK):
            rows = start + tl.arange(0, BLOCK).to(tl.int64)
            q_ok = (rows[:, None] < q_len) & (chans[None, :] < dim)
            at = (batch * heads + head) * q_len + rows
            q = tl.load(Q + batch * q_sb + head * q_sh + rows[:, None] * q_ss + chans[None, :], mask=q_ok, other=0.0)
            do = tl.load(Do + at[:, None] * dim + chans[None, :], mask=q_ok, other=0.0)
            lse = tl.load(Lse + at, mask=rows < q_len, other=0.0)
            delta = tl.load(Delta + at, mask=rows < q_len, other=0.0)
            s = tl.dot(k, tl.trans(q)) * scale
            ds = tl.dot(v, tl.trans(do)) - delta[None, :]
            if cap > 0:
                t = tanh(s / cap)
                s = t * cap
                ds = ds * (1 - t * t)
            ahead = cols[:, None] - rows[None, :] - shift
            p = tl.where((ahead >= -left) & (ahead <= right), tl.exp(s - lse[None, :]), 0.0)
            dv += tl.dot(p.to(do.dtype), do)
            dk += tl.dot((ds * p).to(q.dtype), q)
    tile = ((batch * tl.num_programs(1) + kv_head) * kv_len + cols)[:, None] * dim + chans[None, :]
    tl.store(Dk + tile, dk * scale, mask=k_ok)
    tl.store(Dv + tile, dv, mask=k_ok)
# fmt: on


def grid(x):
    return triton.cdiv(x.shape[2], BLOCK.value), x.shape[1], x.shape[0]


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, options):
        _, heads, q_len, dim = q.shape
        strides = [stride for x in (q, k, v) for stride in x.stride()[:3]]
        ctx.numbers = *strides, heads, heads // k.shape[1], q_len, k.shape[2], dim, *options
        out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)
        forward[grid(q)](q, k, v, out, lse, *ctx.numbers, num_stages=1)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx, do, _):
        (q, k, v, out, lse), do = ctx.saved_tensors, do.contiguous()
        delta, (dq, dk, dv) = torch.empty_like(lse), (x.new_empty(x.shape) for x in (q, k, v))
        backward_q[grid(q)](q, k, v, out, do, lse, delta, dq, *ctx.numbers, num_stages=1)
        backward_kv[grid(k)](q, k, v, do, lse, delta, dk, dv, *ctx.numbers, num_stages=1)
        return dq, dk, dv, None


@attncheck.backend(
    layout="bhsd", dtypes=["fp16", "bf16"], causal="bottom_right", window="pair", lse="bhs", lse_base="e"
)
def attention(q, k, v, causal=False, window=(-1, -1), scale=None, softcap=0.0):
    if q.shape[3] > BLOCK.value or v.shape[3] != q.shape[3] or any(x.stride(3) != 1 for x in (q, k, v)):
        raise ValueError("needs one head size of at most 64, with a stride of 1")
    left, right = (q.shape[2] + k.shape[2] if side < 0 else side for side in window)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    return Attention.apply(q, k, v, (left, 0 if causal else right, float(scale), float(softcap)))
