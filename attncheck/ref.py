"""The truth in float64, and the plain-PyTorch baseline.

For one head, with c the scale, f the modifiers that bend the scores, and Z the dropout mask divided by 1 - p:

    S  = f(c · Q Kᵀ) + bias, and -inf where a key is hidden
    L  = log(Σ_j exp(S) + exp(sink))            P  = exp(S - L)
    O  = (P ∘ Z) V                              dV = (P ∘ Z)ᵀ dO
    dP = Z ∘ (dO Vᵀ)                            Δ  = Σ_d dO ∘ O
    dbias = P ∘ (dP - Δ)                        dsink = -Σ_i exp(sink - L) Δ
    dS = dbias ∘ f'                             dQ = c · dS K        dK = c · dSᵀ Q

Where V is the leading channels of K, their one gradient is dK + dV.

Both work through blocks of queries, each against the keys that it can see, so memory is linear in the lengths. Inside
this module tensors are (batch, head, sequence, dim); a block has b sequences, n queries and m keys.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attncheck.attention.block import Block
from attncheck.attention.option import Modifier, Step
from attncheck.attention.problem import Outputs, Problem

# Scores in one block. A CPU is fastest while a block stays in cache, a GPU while launches are few.
BLOCK_SCORES = {"cpu": 2**18}
DEFAULT_BLOCK_SCORES = 2**24
_MIN_ROWS = 16  # fewer make the products memory-bound

Operands = tuple[Tensor, Tensor, Tensor, Tensor | None]  # q, k, v and dO


def band(problem: Problem, sequence: int) -> tuple[int, int]:
    """Returns the least and the greatest key - query that the masks' reach allows in one sequence."""
    (queries, keys), offset, (left, right) = problem.lengths[sequence], problem.offsets[sequence], problem.reach
    return int(max(offset - left, -queries)), int(min(offset + right, keys))


def blocks(problem: Problem) -> Iterator[Block]:
    """Yields blocks that cover every visible pair, and every query at most once."""
    batch, heads, q_len, kv_len = problem.shape
    if not math.prod(problem.shape):
        return
    budget = BLOCK_SCORES.get(problem.q.device.type, DEFAULT_BLOCK_SCORES)
    rows = min(q_len, max(budget // (heads * kv_len), _MIN_ROWS))
    sequences = max(budget // (heads * kv_len * rows), 1)
    for first_sequence in range(0, batch, sequences):
        chosen = slice(first_sequence, min(first_sequence + sequences, batch))
        last_query, last_key = map(max, zip(*problem.lengths[chosen], strict=True))
        for first in range(0, last_query, rows):
            wide = Block(problem, chosen, slice(first, min(first + rows, last_query)), slice(0, last_key))
            starts, ends = zip((0, last_key), *(mask.key_range(wide) for mask in problem.masks), strict=True)
            if max(starts) < min(ends):
                yield Block(problem, chosen, wide.rows, slice(int(max(starts)), int(min(ends))))


def visibility(problem: Problem) -> Tensor:
    """Returns the whole mask, bool (B, H, Sq, Sk). It is quadratic in size: for small problems."""
    mask = torch.zeros(problem.shape, dtype=torch.bool, device=problem.q.device)
    for block in blocks(problem):
        block.of(mask).copy_(block.visible)
    return mask


def _run_with_keys(problem: Problem, sequence: int) -> slice:
    """Returns the queries of one sequence that see a key, in a problem that has only bands."""
    (queries, keys), (lowest, highest) = problem.lengths[sequence], band(problem, sequence)
    return slice(max(-highest, 0), max(min(keys - lowest, queries), 0) if keys else 0)


def all_see_keys(problem: Problem) -> bool:
    """Returns whether the lengths and the masks' reach alone show that every query sees a key."""
    runs = ((_run_with_keys(problem, sequence), queries) for sequence, (queries, _) in enumerate(problem.lengths))
    return problem.has_only_bands and all(run == slice(0, queries) for run, queries in runs)


def _may_have_dead_rows(block: Block) -> bool:
    runs = (_run_with_keys(block.problem, sequence) for sequence in range(block.batch.start, block.batch.stop))
    return not block.problem.has_only_bands or any(r.start > block.rows.start or r.stop < block.rows.stop for r in runs)


def rows_with_keys(problem: Problem) -> Tensor:
    """Returns bool (B, H, Sq): the queries that see a key."""
    has_keys = torch.zeros(problem.shape[:3], dtype=torch.bool, device=problem.q.device)
    if problem.has_only_bands:
        uniform = len(set(zip(problem.lengths, problem.offsets, strict=True))) == 1
        for sequence in range(1 if uniform else len(problem.lengths)):
            has_keys[slice(None) if uniform else sequence, :, _run_with_keys(problem, sequence)] = True
        return has_keys
    for block in blocks(problem):
        has_keys[block.at_rows] = block.visible.any(-1)
    return has_keys


def operands(problem: Problem, dtype: torch.dtype) -> Operands:
    """Returns q, k, v and dO as (B, head, S, D), with zeros in rows past a sequence's end, whatever those held."""

    def arranged(x: Tensor, used: Tensor | None) -> Tensor:
        x = x.detach().transpose(1, 2).to(dtype, memory_format=torch.contiguous_format)
        return x if used is None else x.masked_fill(~used[:, None, :, None], 0)

    queries = None if problem.q_lens is None else problem.used_queries()
    keys = None if problem.kv_lens is None else problem.used_keys()
    do = None if problem.do is None else arranged(problem.do, queries)
    return arranged(problem.q, queries), arranged(problem.k, keys), arranged(problem.v, keys), do


def per_kv_head(a: Tensor, x: Tensor) -> Tensor:
    """Returns a (b, H, n, i) @ x (b, Hk, i, j), each query head against its KV head, without copying x."""
    batch, heads, rows, inner = a.shape
    return (a.reshape(batch, x.shape[1], -1, inner) @ x).view(batch, heads, rows, -1)


def add_over_rows(total: Tensor, a: Tensor, y: Tensor) -> None:
    """Adds aᵀ y, for a (b, H, n, m) and y (b, H, n, D), to a total (b, H or Hk, m, D), summing over any group."""
    total = total.view(-1, *total.shape[2:])
    total.baddbmm_(a.reshape(len(total), -1, a.shape[-1]).mT, y.reshape(len(total), -1, y.shape[-1]))


def _exponentials(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns exp(S - top), each row's top score made finite, and its log-sum-exp.

    On a CPU, exp is several times slower where it underflows, as for every hidden key, so those are set to 0 instead.
    """
    top, least = scores.amax(-1, keepdim=True), 4 * torch.finfo(scores.dtype).tiny
    finite_top = top.nan_to_num()
    terms = torch.threshold_((scores - finite_top).clamp_(min=math.log(least)).exp_(), 2 * least, 0)
    return terms, finite_top, terms.sum(-1, keepdim=True).log_() + top


@dataclass
class Exact:
    """The exact intermediates of one block. Matrices are (b, H, n, m), and per-row values (b, H, n, 1)."""

    raw: Tensor  # c · Q Kᵀ
    steps: list[tuple[Modifier, Step]]
    bent: Tensor  # f of that
    scores: Tensor  # S
    lse: Tensor  # L
    p: Tensor
    z: Tensor | None
    pz: Tensor
    out: Tensor  # (b, H, n, Dv)

    def slope(self, block: Block) -> Tensor | float:
        """Returns f'."""
        slope: Tensor | float = 1.0
        for modifier, step in self.steps:
            if modifier.bends_scores:
                slope = slope * modifier.slope(block, step)
        return slope


def exact_forward(block: Block, q: Tensor, k: Tensor, v: Tensor) -> Exact:
    problem = block.problem
    raw = per_kv_head(q[block.at_rows] * problem.softmax_scale, k[block.at_keys].mT)
    scores, bent, steps = raw, raw, []
    for modifier in problem.modifiers:
        steps.append((modifier, Step(scores, scores := modifier.apply(block, scores))))
        bent = scores if modifier.bends_scores else bent
    scores = block.masked(scores)

    terms, top, lse = _exponentials(scores)
    if problem.sinks is not None:
        lse = torch.logaddexp(lse, problem.sinks.to(lse.dtype)[:, None, None])
    # A row with no key has L = -inf, and -inf - L would be NaN. A NaN from the inputs is left to spread.
    p = terms.mul_((top - lse.masked_fill(lse == -math.inf, 0)).exp_())
    z = block.dropout(p.dtype)
    pz = p if z is None else p * z
    return Exact(raw, steps, bent, scores, lse, p, z, pz, per_kv_head(pz, v[block.at_keys]))


@dataclass
class ExactBackward:
    """The exact intermediates of one block's backward, shaped as in `Exact`."""

    dp: Tensor
    delta: Tensor  # Δ
    gap: Tensor  # dP - Δ
    dbias: Tensor
    ds: Tensor
    dq: Tensor  # (b, H, n, D)


def exact_backward(block: Block, exact: Exact, k: Tensor, v: Tensor, do: Tensor) -> ExactBackward:
    dp = per_kv_head(do[block.at_rows], v[block.at_keys].mT)
    if exact.z is not None:
        dp *= exact.z
    delta = (do[block.at_rows] * exact.out).sum(-1, keepdim=True)
    gap = dp - delta
    ds = dbias = gap * exact.p
    if exact.bent is not exact.raw:
        ds = dbias * exact.slope(block)
    return ExactBackward(dp, delta, gap, dbias, ds, per_kv_head(ds, k[block.at_keys]).mul_(block.problem.softmax_scale))


def add_reduced(block: Block, total: Tensor, part: Tensor) -> None:
    """Adds a block's (b, H, n, m) to a tensor that broadcasts to the scores, summing over its broadcast axes."""
    target = block.of(total)
    target += part.sum_to_size(target.shape)


def _blank(problem: Problem, q: Tensor, k: Tensor, v: Tensor, *, gradients: bool) -> Outputs:
    """Returns the answer for rows that see no key."""
    result = Outputs(q.new_zeros((*q.shape[:3], v.shape[-1])), q.new_full(q.shape[:3], -math.inf))
    if problem.sinks is not None:
        result.lse = problem.sinks.detach().to(q.dtype)[:, None].expand(q.shape[:3]).clone()
    if gradients:
        result.dq, result.dk, result.dv = (x.new_zeros(x.shape) for x in (q, k, v))
        if problem.bias is not None and problem.bias_grad:
            result.dbias = q.new_zeros(problem.bias.shape)
        if problem.sinks is not None:
            result.dsinks = q.new_zeros(problem.sinks.shape)
    return result


def sequence_first(result: Outputs) -> Outputs:
    """Transposes from this module's (B, H, S, D) to the problem's (B, S, H, D)."""
    moved = {name: x.transpose(1, 2) for name, x in result.tensors().items() if name in ("out", "dq", "dk", "dv")}
    return result.replace(**moved)


def _with_shared_gradient(result: Outputs, problem: Problem) -> Outputs:
    """Adds dV to dK, in place, if K and V are one tensor."""
    if problem.shared_kv and result.dk is not None and result.dv is not None:
        result.dk[..., : result.dv.shape[-1]] += result.dv
        result.dv = None
    return result


class TruthSum:
    """Gathers the truth from the exact intermediates of each block."""

    def __init__(self, problem: Problem, operands: Operands) -> None:
        self._problem, (self._q, k, v, self._do) = problem, operands
        self._result = _blank(problem, self._q, k, v, gradients=self._do is not None)

    def add(self, block: Block, exact: Exact, back: ExactBackward | None) -> None:
        problem, total, rows, keys = self._problem, self._result.tensors(), block.at_rows, block.at_keys
        total["out"][rows] = exact.out
        total["lse"][rows] = exact.lse[..., 0]
        if back is None or self._do is None:
            return
        total["dq"][rows] = back.dq
        add_over_rows(total["dk"][keys], back.ds, problem.softmax_scale * self._q[rows])
        add_over_rows(total["dv"][keys], exact.pz, self._do[rows])
        if "dbias" in total:
            add_reduced(block, total["dbias"], back.dbias)
        if problem.sinks is not None:
            total["dsinks"] -= ((problem.sinks[:, None, None] - exact.lse).exp() * back.delta).sum((0, 2, 3))

    def finished(self) -> Outputs:
        return sequence_first(_with_shared_gradient(self._result, self._problem))


def walk(problem: Problem, operands: Operands, *readers: Callable[[Block, Exact, ExactBackward | None], None]) -> None:
    """Computes each block's exact intermediates once, and hands them to every reader. No reader may change them."""
    q, k, v, do = operands
    for block in blocks(problem):
        exact = exact_forward(block, q, k, v)
        back = None if do is None else exact_backward(block, exact, k, v, do)
        for read in readers:
            read(block, exact, back)
        del exact, back  # before the next block's are made


@torch.no_grad()
def truth(problem: Problem) -> Outputs:
    """Returns the float64 output and LSE and, if the problem has a dO, gradients."""
    exact_operands = operands(problem, torch.float64)
    total = TruthSum(problem, exact_operands)
    walk(problem, exact_operands, total.add)
    return total.finished()


@contextmanager
def true_float32() -> Iterator[None]:
    """Undoes, for a while, whatever the code under test did to let float32 products run in less precision."""
    backends: Any = torch.backends
    switches = (backends.cuda.matmul, backends.mkldnn.matmul)
    settings = [switch.fp32_precision for switch in switches]
    with ExitStack() as stack:
        if set(settings) - {"ieee", "none"}:
            for switch, setting in zip(switches, settings, strict=True):
                stack.callback(_restore, switch, setting)
            # torch has an older API for the same switches, and raises where it finds the two in disagreement.
            with suppress(RuntimeError):
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for device in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _restore(switch: Any, setting: str) -> None:
    switch.fp32_precision = "none"  # inherits torch.backends.fp32_precision, which may be where the setting came from
    if switch.fp32_precision != setting:
        switch.fp32_precision = setting


def _plain_block(block: Block, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: Tensor | None) -> Outputs:
    """Computes textbook attention in the output dtype. A half-precision product is a float32 one, rounded."""
    problem, dtype = block.problem, block.problem.out_dtype
    scores = per_kv_head(q, k.mT).to(dtype) * problem.softmax_scale
    for modifier in problem.modifiers:  # the bias is autograd's leaf for this block
        scores = (
            scores + bias.to(dtype) if modifier.name == "bias" and bias is not None else modifier.apply(block, scores)
        )
    scores = block.masked(scores)
    if sinks is not None:
        scores = torch.cat((scores, sinks.to(dtype)[:, None, None].expand(*scores.shape[:3], 1)), -1)
        p = scores.softmax(-1)[..., :-1]
    elif _may_have_dead_rows(block):
        has_keys = block.visible.any(-1, keepdim=True)
        p = scores.where(has_keys, 0).softmax(-1) * has_keys
    else:
        p = scores.softmax(-1)
    *_, lse = _exponentials(scores.detach().float())
    if (z := block.dropout(torch.float32)) is not None:
        p = (p * z).to(dtype)
    return Outputs(per_kv_head(p.float(), v).to(dtype), lse[..., 0])


@true_float32()
def baseline(problem: Problem) -> Outputs:
    """Returns, in float32, what plain PyTorch and autograd give in the input dtype (bf16 for fp8)."""
    q, k, v, do = operands(problem, torch.float32)
    if problem.rotary is not None:
        q, k = (x.to(problem.dtype).float() for x in (q, k))
    result = _blank(problem, q, k, v, gradients=do is not None)
    total = result.tensors()
    for block in blocks(problem):
        parts = {"dq": q[block.at_rows], "dk": k[block.at_keys], "dv": v[block.at_keys]}
        if problem.bias is not None:
            parts["dbias"] = block.of(problem.bias).float()
        if problem.sinks is not None:
            parts["dsinks"] = problem.sinks
        parts = {name: x.detach().requires_grad_(name in total) for name, x in parts.items()}
        with torch.enable_grad():
            plain = _plain_block(block, parts["dq"], parts["dk"], parts["dv"], parts.get("dbias"), parts.get("dsinks"))
        for name, x in plain.tensors().items():
            total[name][block.at_rows] = x.detach()
        if do is None:
            continue
        names = [name for name in parts if name in total]
        grads = torch.autograd.grad(plain.out, [parts[n] for n in names], do[block.at_rows].to(plain.out.dtype))
        for name, grad in zip(names, grads, strict=True):
            place = {"dq": block.at_rows, "dk": block.at_keys, "dv": block.at_keys}.get(name, ...)
            (block.of(total[name]) if name == "dbias" else total[name][place]).add_(grad)
    total = _with_shared_gradient(result, problem).tensors()
    for name in total.keys() & {"dq", "dk", "dv", "dbias"}:
        total[name].copy_(total[name].to(problem.out_dtype))
    return sequence_first(result)
