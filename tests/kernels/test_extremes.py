"""Values, sizes and offsets at which attention kernels tend to break."""

import math

import pytest
import torch

from attncheck.kernels import attention

from .naive import E4M3, TOLERANCE, assert_close, naive


def inputs(device, dtype=torch.float16, q_len=20, kv_len=150, dim=64):
    torch.manual_seed(0)
    return [torch.randn(1, n, 1, dim, device=device).to(dtype) for n in (q_len, kv_len, kv_len)]


def with_gradients(function, q, k, v, dout):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, dout)


@pytest.mark.parametrize("dim", [64, 40], ids=["plain", "general"])
@pytest.mark.parametrize("logit", [-128, -4096, 4096, "rising"])
def test_extreme_logits(logit, dim, device, gpu_tiles):
    q, k, v = inputs(device, dim=dim)
    q[..., 0] = 8
    k[0, :, 0, 0] = torch.arange(150) if logit == "rising" else logit
    dout = torch.randn_like(q)
    out, dq, dk, dv = with_gradients(lambda *x: attention(*x, scale=0.125), q, k, v, dout)
    wanted = with_gradients(lambda *x: naive(*x, scale=0.125)[0], *(x[0].double() for x in (q, k, v, dout)))
    assert dq.isfinite().all()
    assert_close("out", out[0], wanted[0], 4e-3)
    assert_close("dq", dq[0, ..., 1:], wanted[1][..., 1:], 8e-3)  # channel 0 multiplies dS's rounding by the logit
    assert_close("dk", dk[0], wanted[2], 8e-3)
    assert_close("dv", dv[0], wanted[3], 8e-3)


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float32).min])
def test_leading_tiles_hidden_by_a_bias(hidden, device, gpu_tiles):
    q, k, v = inputs(device)
    bias = torch.zeros(150, device=device)
    bias[:130] = hidden
    wanted = naive(q[0].double(), k[0, 130:].double(), v[0, 130:].double())[0]
    assert_close("out", attention(q, k, v, bias=bias)[0], wanted, TOLERANCE[q.dtype])


@pytest.mark.parametrize("logit", [1e-4, 0.1, 0.63, 0.64, -1.0, 5.0, 30.0, -1e4])
def test_softcap_is_accurate_in_relative_terms(logit, device):
    q = torch.full((1, 1, 1, 1), logit, device=device, requires_grad=True)
    one = torch.ones_like(q)
    lse = attention(q, one, one, softcap=1.0, return_lse=True)[1]
    (slope,) = torch.autograd.grad(lse, q)
    assert lse.item() == pytest.approx(math.tanh(q.item()), rel=4e-7, abs=0)
    assert slope.item() == pytest.approx(math.cosh(min(abs(q.item()), 300)) ** -2, rel=1e-5, abs=1e-38)


def test_small_probabilities_survive_fp8(device):
    q, k, v = (torch.zeros(1, n, 1, 64, device=device) for n in (70, 512, 512))
    q[..., 0], k[0, 0, 0, 0], v[0, 1:] = 8, 8, 1  # each later key has weight e^-8, under half of e4m3's least value
    out = attention(q.to(E4M3), k.to(E4M3), v.to(E4M3))
    assert out.float().mean().item() == pytest.approx(511 / (511 + math.exp(8)), rel=0.07)


@pytest.mark.parametrize("axis", range(4))
def test_offsets_past_32_bits(axis, device):
    """Only the pages that are written take memory on a CPU."""
    torch.manual_seed(0)
    shape = (3, 3, 3, 3 if axis == 3 else 64)
    small = [torch.randn(shape, device=device).half() for _ in range(4)]
    strides = list(small[0].stride())
    strides[axis] = 2**30 + 64
    buffer = torch.empty(2**31 + 2**14, dtype=torch.float16, device=device)
    views = [buffer.as_strided(shape, strides, 2048 * n).copy_(x) for n, x in enumerate(small)]
    for actual, wanted in zip(with_gradients(attention, *views), with_gradients(attention, *small), strict=True):
        assert torch.equal(actual, wanted)
    table = torch.tensor([[2], [1], [0]], dtype=torch.int32, device=device)
    paged = {"page_table": table, "kv_lens": torch.full_like(table[:, 0], 3)}
    assert torch.equal(attention(*views[:3], **paged), attention(*small[:3], **paged))


def test_empty_batch(device):
    q, k, v = (x[:0] for x in inputs(device))
    assert [x.shape for x in with_gradients(attention, q, k, v, q)] == [q.shape, q.shape, k.shape, v.shape]


def test_broadcast_heads_and_gradient(device):
    q, k, v = (x.expand(2, -1, 3, -1) for x in inputs(device, q_len=70, kv_len=30))
    views = (q, k, v, q.new_ones(()).expand_as(q))
    copies = with_gradients(attention, *(x.contiguous() for x in views))
    for actual, wanted in zip(with_gradients(attention, *views), copies, strict=True):
        assert_close("broadcast", actual, wanted.double(), TOLERANCE[q.dtype])


def test_dropout_is_fair_independent_and_seeded(device):
    q, k = torch.zeros(2, 64, 2, 1, device=device), torch.zeros(2, 64, 1, 1, device=device)
    v = torch.eye(64, device=device)[None, :, None].expand(2, -1, -1, -1)

    def keep(**options):
        return attention(q, k, v, dropout=0.25, **options) != 0

    torch.manual_seed(3)
    first, second = keep(), keep()
    torch.manual_seed(3)
    assert torch.equal(keep(splits=2), first)
    assert first.float().mean().item() == pytest.approx(0.75, abs=0.02)
    for other in (second, keep(seed=2**64 - 1), *(first.roll(1, axis) for axis in range(4))):
        assert (first & other).float().mean().item() == pytest.approx(0.75**2, abs=0.03)


@pytest.mark.gpu
def test_more_sequences_than_a_grid_axis_holds(device):
    q, k, v = torch.randn(3, 700, 2, 100, 64, device=device).half()
    wanted = with_gradients(attention, q[-1:], k[-1:], v[-1:], q[-1:])
    for actual, alone in zip(with_gradients(attention, q, k, v, q), wanted, strict=True):
        assert torch.equal(actual[-1:], alone)


@pytest.mark.gpu
def test_a_million_keys(device):
    q, k, v = inputs(device, torch.bfloat16, q_len=2, kv_len=2**20 + 1)
    wanted = naive(q[0].double(), k[0].double(), v[0].double())[0]
    assert_close("out", attention(q, k, v)[0], wanted, TOLERANCE[q.dtype], floor=0)
