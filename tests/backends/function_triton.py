"""A Triton kernel in the manner of the tutorials: whole tiles only, unchecked, behind an autotuner."""

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 64})], key=["length"])
@triton.jit
def tiles(Q, K, V, Out, scale, length, CAUSAL: tl.constexpr, BAD: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr):
    rows, dims = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, DIM)
    head = tl.program_id(1) * length * DIM
    q = tl.load(Q + head + rows[:, None] * DIM + dims[None, :])
    top, total = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    acc = tl.zeros([BLOCK, DIM], tl.float32)
    for start in range(0, length, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        at = head + keys[:, None] * DIM + dims[None, :]
        scores = tl.dot(q, tl.trans(tl.load(K + at)), input_precision="ieee") * scale
        if CAUSAL:
            scores = tl.where(keys[None, :] <= rows[:, None], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        if BLOCK != BAD:
            acc *= shrink[:, None]
        acc += tl.dot(p.to(q.dtype), tl.load(V + at), input_precision="ieee")
        top, total = new_top, total * shrink + tl.sum(p, 1)
    tl.store(Out + head + rows[:, None] * DIM + dims[None, :], (acc / total[:, None]).to(q.dtype))


def launch(q, k, v, causal, scale, bad=0):
    """The config whose tile size is `bad` forgets to rescale its accumulator."""
    q, k, v = (x.contiguous() for x in (q, k, v))
    assert q.shape == k.shape == v.shape
    out, length = torch.empty_like(q), q.shape[2]

    def grid(meta):
        return triton.cdiv(length, meta["BLOCK"]), q.shape[0] * q.shape[1]

    tiles[grid](q, k, v, out, scale, length, causal, bad, q.shape[3])
    return out


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, causal, sm_scale):
        return launch(q, k, v, causal, sm_scale)


def sequence_first(q, k, v):
    """Takes (B, S, H, D), and gives no hint of it."""
    return launch(*(x.transpose(1, 2) for x in (q, k, v)), False, q.shape[-1] ** -0.5).transpose(1, 2)


@triton.jit
def assembly(x):
    tl.store(x, tl.inline_asm_elementwise("neg.f32 $0, $1;", "=r,r", [tl.load(x)], tl.float32, True, 1))


@triton.jit
def instructions(x, out):
    at = tl.arange(0, 4)
    y = tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [tl.load(x + at)], tl.float32, True, 1)
    tl.store(out + at, tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [y], tl.float32, True, 1))


@tl.core._aggregate
class Span:
    start: tl.tensor
    SIZE: tl.constexpr

    @triton.constexpr_function
    def __init__(self, start, SIZE):
        self.start, self.SIZE = start, tl.constexpr(SIZE)

    @staticmethod
    @triton.jit
    def of_this_program(SIZE: tl.constexpr):
        return Span(tl.program_id(0) * SIZE, SIZE)

    @triton.jit
    def offsets(self):
        return (0 * self.SIZE + tl.arange(0, self.SIZE))[None, :] + self.start


@triton.jit
def numbered(out, SIZE: tl.constexpr):
    at = Span.of_this_program(SIZE).offsets()
    tl.store(out + at, at)


@triton.jit
def summed(out, rows):
    tile = tl.make_tensor_descriptor(out, [rows, 16], [16, 1], [8, 16])
    tile.atomic_add([0, 0], tl.full([8, 16], 1.0, tl.float32))


@triton.jit
def misspelt(x):
    return x + missing  # noqa: F821


@triton.jit
def nested(x):
    tl.store(x, misspelt(tl.load(x)))


@triton.jit
def key_by_key(Q, K, V, Out, scale, length, DIM: tl.constexpr):
    dims, head = tl.arange(0, DIM), tl.program_id(1) * length * DIM
    row = head + tl.program_id(0) * DIM + dims
    q, total, acc = tl.load(Q + row), 0.0, tl.zeros([DIM], tl.float32)
    for key in range(length):
        weight = tl.exp(tl.sum(q * tl.load(K + head + key * DIM + dims)) * scale)
        total += weight
        acc += weight * tl.load(V + head + key * DIM + dims)
    tl.store(Out + row, acc / total)


def a_program_for_each_row(q, k, v):
    q, k, v = (x.contiguous() for x in (q, k, v))
    out, (batch, heads, length, dim) = torch.empty_like(q), q.shape
    try:
        key_by_key[length, batch * heads](q, k, v, out, dim**-0.5, length, dim)
    except Exception:  # as a launcher with a fallback has it
        out.zero_()
    return out
