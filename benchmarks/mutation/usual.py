"""Tests a kernel as FlashAttention 2 tests its own: on that grid, with normal inputs, against PyTorch's error.

The output may err by twice as much as plain PyTorch in the same dtype does, and each gradient by three times. The grid
is that of `test_flash_attn_output` for `dense`, and of `test_flash_attn_varlen_output` for `packed`, less the head
sizes and options that these kernels lack.
"""

import itertools
import random
import runpy
from functools import partial
from types import SimpleNamespace

import torch
from torch.nn.functional import pad

LENGTHS = [(113, 203), (128, 217), (113, 211), (108, 256), (256, 512), (512, 256)]
LENGTHS += [(1024, 1024), (1023, 1024), (1024, 1023), (2048, 2048)]
BOTH = (False, True)
SHARED = {"dtype": (torch.float16, torch.bfloat16), "kv_heads": (0, 1, 2), "causal": BOTH, "local": BOTH, "fused": BOTH}
GRIDS = {
    "dense": SHARED | {"lengths": LENGTHS, "dim": (32, 40, 59, 64), "alibi": (False,), "softcap": (0, 50)},
    "packed": SHARED | {"lengths": [(1, 147), *LENGTHS], "dim": (32, 59, 64), "alibi": BOTH, "softcap": (0,)},
}
BATCH, MOST_PADDING = 4, 20
FACTORS = {"out": 2, "dq": 3, "dk": 3, "dv": 3}
FLOOR = 3e-5  # as in the `flash-attn` rule. Without it a right kernel fails where PyTorch happens to be exact


def cases_of(kernel):
    """Returns the grid in a fixed random order, so that most faults show in its first few cases."""
    grid = GRIDS[kernel]
    cases = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    random.Random(0).shuffle(cases)
    return cases


def drawn(kernel, case, seed, device):
    """Returns a case with its inputs, which are padded to (batch, sequence, head, dim)."""
    x, rng, heads = SimpleNamespace(**case), random.Random(seed), 4 if case["softcap"] else 6
    torch.manual_seed(seed)
    x.q, x.do = torch.randn(2, BATCH, x.lengths[0], heads, x.dim, dtype=x.dtype, device=device)
    x.q = x.q * (x.softcap or 1)
    x.kv = torch.randn(BATCH, x.lengths[1], 2, x.kv_heads or heads, x.dim, dtype=x.dtype, device=device)
    x.slopes = 0.3 * torch.rand(BATCH, heads, device=device) if x.alibi else None
    left, right = (rng.randrange(x.lengths[1]) if x.local else -1 for _ in "lr")
    x.window = left, right if kernel == "dense" else -1
    padding = MOST_PADDING * (kernel == "packed")
    sizes = [[rng.randint(max(most - padding, 1), most) for _ in range(BATCH)] for most in x.lengths]
    sizes = torch.tensor(sizes)
    used = [torch.arange(most) < n[:, None] for most, n in zip(x.lengths, sizes, strict=True)]
    x.sizes, x.starts = (each.to(device, non_blocking=True) for each in (sizes, pad(sizes.cumsum(1), (1, 0)).int()))
    x.used = [each.to(device, non_blocking=True) for each in used]
    x.rows = [each.flatten().nonzero()[:, 0].to(device, non_blocking=True) for each in used]
    return x


def textbook(x, q, kv):
    k, v = kv.repeat_interleave(q.shape[2] // kv.shape[3], 3).unbind(2)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k * x.dim**-0.5)
    scores = (scores / x.softcap).tanh() * x.softcap if x.softcap else scores
    rows, keys = (torch.arange(length, device=q.device) for length in x.lengths)
    ahead = keys - rows[:, None] - (x.sizes[1] - x.sizes[0]).view(-1, 1, 1, 1)
    if x.alibi:
        scores = scores - x.slopes[..., None, None] * ahead.abs()
    left, right = (sum(x.lengths) if side < 0 else side for side in x.window)
    seen = (ahead >= -left) & (ahead <= (0 if x.causal else right))
    seen &= x.used[0][:, None, :, None] & x.used[1][:, None, None]
    weights = scores.masked_fill(~seen & seen.any(-1, keepdim=True), -torch.inf).softmax(-1).to(v.dtype)
    return torch.einsum("bhqk,bkhd->bqhd", weights * seen, v)


def called(attention, kernel, x, q, kv):
    """Returns the kernel's output. K and V are slices of one tensor if the case says `fused`."""
    k, v = (kv if kernel == "dense" else kv.flatten(0, 1).index_select(0, x.rows[1])).unbind(-3)
    k, v = (k, v) if x.fused else (k.contiguous(), v.contiguous())
    if kernel == "dense":
        inputs = (each.transpose(1, 2) for each in (q, k, v))
        return attention(*inputs, x.causal, x.window, softcap=x.softcap)[0].transpose(1, 2)
    packed = q.flatten(0, 1).index_select(0, x.rows[0])
    out, _ = attention(packed, k, v, *x.starts, *x.lengths, x.causal, alibi=x.slopes, window_left=x.window[0])
    return torch.zeros_like(q).flatten(0, 1).index_copy(0, x.rows[0], out).view_as(q)


def results(function, x, dtype):
    leaves = [each.to(dtype).detach().requires_grad_() for each in (x.q, x.kv)]
    out = function(x, *leaves)
    dq, dkv = torch.autograd.grad(out, leaves, x.do.to(dtype))
    return out, dq, *dkv.unbind(2)


def largest_errors(got, truth):
    return torch.stack([(each.detach() - true).abs().max() for each, true in zip(got, truth, strict=True)]).tolist()


def failure(errors, baseline):
    """Returns which result is beyond its limit, in words, or ""."""
    for (name, factor), error, pytorchs in zip(FACTORS.items(), errors, baseline, strict=True):
        if not error <= factor * pytorchs + FLOOR:
            return f"{name} errs by {error:.3g}, and PyTorch by {pytorchs:.3g}"
    return ""


def test(kernel, folders, device, cases=None):
    """Tests the kernel.py of each folder on the first `cases` of the grid, and writes its first failure to usual.txt.

    The kernels share each reference. While one runs, its file says that it has crashed.
    """
    device = ("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else device
    passing = {folder / "usual.txt": runpy.run_path(str(folder / "kernel.py"))["attention"] for folder in folders}
    for seed, case in enumerate(cases_of(kernel)[:cases]):
        x = drawn(kernel, case, seed, device)
        truth = results(textbook, x, torch.float32)
        baseline = largest_errors(results(textbook, x, x.dtype), truth)
        for file, attention in list(passing.items()):
            file.write_text("crashed")
            reason = failure(largest_errors(results(partial(called, attention, kernel), x, x.dtype), truth), baseline)
            file.write_text(reason and f"case {seed}, {case}: {reason}")
            if reason:
                del passing[file]
        if not passing:
            return
