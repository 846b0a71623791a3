"""Attention as a user would write it, and a way to run the command."""

import math

import torch
import typer
from typer.testing import CliRunner

from attncheck.commands.judge import JudgeCommand, judge

_app = typer.Typer()
_app.command(cls=JudgeCommand)(judge)


def cli(*words):
    """(exit status, what it printed). A UsageError is raised, for main() to turn into exit 2."""
    result = CliRunner().invoke(_app, [*map(str, words), "--device", "cpu"], catch_exceptions=False)
    return result.exit_code, result.output


def normal(*shape, dtype=torch.float16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def qkv(batch=2, q_len=24, kv_len=24, heads=4, kv_heads=4, dim=16, dtype=torch.float16):
    shapes = [(batch, q_len, heads, dim), *[(batch, kv_len, kv_heads, dim)] * 2]
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def scores_of(q, k, causal=None, bias=None, scale=None):
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[-1] ** -0.5)
    if causal:
        offset = k.shape[1] - q.shape[1] if causal == "bottom_right" else 0
        scores = scores.masked_fill(torch.ones(scores.shape[2:], dtype=torch.bool).triu(offset + 1), -math.inf)
    return scores if bias is None else scores + bias


def attend(q, k, v, **options):
    """(batch, sequence, head, dim) in and out, in the inputs' dtype."""
    p = scores_of(q, k, **options).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", p, v.repeat_interleave(q.shape[2] // v.shape[2], 2))


def gradients(q, k, v, do, **options):
    inputs = [x.clone().requires_grad_() for x in (q, k, v)]
    grads = torch.autograd.grad(attend(*inputs, **options), inputs, do)
    return dict(zip(("dq", "dk", "dv"), grads, strict=True), do=do)


def attend_packed(q, k, v, cu_q, cu_k, **options):
    spans = zip(cu_q, cu_q[1:], cu_k, cu_k[1:], strict=False)
    return torch.cat([attend(q[None, a:b], k[None, c:d], v[None, c:d], **options)[0] for a, b, c, d in spans])


def spoiled(x):
    """One element is off by a quarter."""
    x = x.clone(memory_format=torch.contiguous_format)
    x.view(-1)[x.numel() // 2] += 0.25
    return x
