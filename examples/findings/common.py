"""Gives the scripts in this folder their inputs, a float64 reference and a runner. None of them uses attncheck."""

import os
import subprocess
import sys
from pathlib import Path

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
# A script may have the name of the library that it imports.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]


def qkv(batch, q_len, kv_len, heads, dim, kv_heads=None, dtype=torch.float16, grad=False):
    """Normal Q, K and V, each (B, S, H, D)."""
    shapes = (q_len, heads), (kv_len, kv_heads or heads), (kv_len, kv_heads or heads)
    return [torch.randn(batch, *shape, dim).to(DEVICE, dtype).requires_grad_(grad) for shape in shapes]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def reference(q, k, v, causal=False, left=-1, right=-1, softcap=0.0, scale=None, keep=None):
    """Attention in float64 on (B, S, H, D), aligned bottom-right. `keep` multiplies the probabilities."""
    q, k, v = (x.double() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    queries, keys = (torch.arange(x.shape[1], device=q.device) for x in (q, k))
    ahead = keys - queries[:, None] - (len(keys) - len(queries))
    right = 0 if causal else right
    hidden = ((ahead > right) & (right >= 0)) | ((-ahead > left) & (left >= 0))
    p = scores.masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0)  # a row without keys gives 0
    return torch.einsum("bhqk,bkhd->bqhd", p if keep is None else p * keep, v)


def error(got, want):
    """The largest absolute difference, as text."""
    return f"{(got.double() - want.double()).abs().max().item():.3g}"


def grad_errors(out, want, inputs, do=None):
    """The errors of dQ, dK and dV, as text."""
    do = torch.randn_like(out) if do is None else do
    ours, theirs = (torch.autograd.grad(x, inputs, do.to(x.dtype)) for x in (out, want))
    return " ".join(f"{name} {error(a, b)}" for name, a, b in zip(("dq", "dk", "dv"), ours, theirs, strict=True))


def main(*findings, fatal=()):
    """Runs the findings named on the command line, or all. Each `fatal` one may end its process, so it gets its own."""
    by_name = {finding.__name__: finding for finding in (*findings, *fatal)}
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f"no finding named {', '.join(sorted(unknown))}; there are {', '.join(by_name)}")
    for name in sys.argv[1:] or by_name:
        finding = by_name[name]
        if finding in fatal and sys.argv[1:] != [name]:
            if status := subprocess.run([sys.executable, sys.argv[0], name], check=False).returncode:
                print(f"the process ended with status {status}", flush=True)
            continue
        print(f"\n{name}: {finding.__doc__}", flush=True)
        torch.manual_seed(0)
        try:
            finding()
        except Exception as raised:
            print(f"raised {type(raised).__name__}: {str(raised).strip()[:200]}")
        sys.stdout.flush()
