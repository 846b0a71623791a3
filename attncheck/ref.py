"""The truth in float64, and the plain-PyTorch baseline.

For one head, with c the scale and Z the dropout mask divided by 1 - p:

    S  = softcap · tanh(c · Q Kᵀ / softcap) + bias, and -inf where a key is hidden
    L  = log(Σ_j exp(S) + exp(sink))            P  = exp(S - L)
    O  = (P ∘ Z) V                              dV = (P ∘ Z)ᵀ dO
    dP = Z ∘ (dO Vᵀ)                            Δ  = Σ_d dO ∘ O
    dbias = P ∘ (dP - Δ)                        dsink = -Σ_i exp(sink - L) Δ
    dS = dbias ∘ (1 - tanh²)                    dQ = c · dS K        dK = c · dSᵀ Q

Both work through blocks of queries, each against the keys that it can see, so memory is linear in the lengths. Inside
this module tensors are (batch, head, sequence, dim); a block has b sequences, n queries and m keys.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from attncheck.cases.readers import OPEN
from attncheck.inputs import Outputs, Problem

# Scores in one block. A CPU is fastest while a block stays in cache, a GPU while launches are few.
BLOCK_SCORES = {"cpu": 2**18}
DEFAULT_BLOCK_SCORES = 2**24
_MIN_ROWS = 16  # fewer make the products memory-bound


@dataclass(frozen=True)
class Block:
    """Some queries of some sequences, and the range of keys outside which they see nothing."""

    problem: Problem
    batch: slice
    rows: slice
    keys: slice

    @property
    def at_rows(self) -> tuple[slice, slice, slice]:
        return self.batch, slice(None), self.rows

    @property
    def at_keys(self) -> tuple[slice, slice, slice]:
        return self.batch, slice(None), self.keys

    def of(self, x: Tensor) -> Tensor:
        """This block's part of a tensor that broadcasts to (B, H, Sq, Sk)."""
        wanted = (self.batch, slice(None), self.rows, self.keys)
        return x[tuple(part if size > 1 else slice(None) for part, size in zip(wanted, x.shape, strict=True))]

    @cached_property
    def _indices(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each query's diagonal (b or 1, 1, n, 1), the keys (m,), and which pairs exist if lengths vary."""
        problem, device = self.problem, self.problem.q.device
        query = torch.arange(self.rows.start, self.rows.stop, device=device).view(1, 1, -1, 1)
        key = torch.arange(self.keys.start, self.keys.stop, device=device)
        if problem.q_lens is None and problem.kv_lens is None:
            return query + _offset(problem, *problem.shape[2:]), key, None
        table = [(queries, keys, _offset(problem, queries, keys)) for queries, keys in problem.lengths[self.batch]]
        q_len, kv_len, offset = torch.tensor(table, device=device).T[..., None, None, None]
        return query + offset, key, (query < q_len) & (key < kv_len)

    @cached_property
    def visible(self) -> Tensor:
        """bool, broadcasts to (b, H, n, m)."""
        problem = self.problem
        diagonal, key, exists = self._indices
        left, right = _reach(problem)
        visible = torch.ones((1, 1, 1, len(key)), dtype=torch.bool, device=key.device) if exists is None else exists
        if left != OPEN:
            visible = visible & (key >= diagonal - left)
        if right != OPEN:
            visible = visible & (key <= diagonal + right)
        if problem.chunk:
            visible = visible & (key // problem.chunk == diagonal // problem.chunk)
        if problem.mask is not None:
            visible = visible & self.of(problem.mask)
        if problem.bias is not None:
            visible = visible & (self.of(problem.bias) != -math.inf)
        return visible

    def alibi(self, dtype: torch.dtype) -> Tensor | None:
        if self.problem.alibi is None:
            return None
        diagonal, key, _ = self._indices
        slopes = torch.atleast_2d(self.problem.alibi)[..., None, None].to(dtype)
        return -self.of(slopes) * (diagonal - key).abs()

    def dropout(self, dtype: torch.dtype) -> Tensor | None:
        """Z."""
        keep = self.problem.keep
        return None if keep is None else self.of(keep).to(dtype) / (1 - self.problem.dropout)


def _offset(problem: Problem, queries: int, keys: int) -> int:
    return 0 if problem.causal == "top_left" else keys - queries


def _reach(problem: Problem) -> tuple[int, int]:
    """How far left and right of its diagonal a query sees."""
    return problem.window[0], problem.window[1] if problem.causal == "none" else 0


def band(problem: Problem, queries: int, keys: int) -> tuple[int, int]:
    """In a sequence of these lengths, the least and the greatest key - query that causality and the window allow."""
    offset, (left, right) = _offset(problem, queries, keys), _reach(problem)
    lowest = -queries if left == OPEN else max(offset - left, -queries)
    return lowest, keys if right == OPEN else min(offset + right, keys)


def blocks(problem: Problem) -> Iterator[Block]:
    """Blocks that cover every visible pair, and every query at most once."""
    batch, heads, q_len, kv_len = problem.shape
    if not math.prod(problem.shape):
        return
    budget = BLOCK_SCORES.get(problem.q.device.type, DEFAULT_BLOCK_SCORES)
    rows = min(q_len, max(budget // (heads * kv_len), _MIN_ROWS))
    sequences = max(budget // (heads * kv_len * rows), 1)
    left, right = _reach(problem)
    all_lengths = problem.lengths
    for first_sequence in range(0, batch, sequences):
        chosen = slice(first_sequence, min(first_sequence + sequences, batch))
        lengths = all_lengths[chosen]
        offsets = [_offset(problem, queries, keys) for queries, keys in lengths]
        last_query, last_key = map(max, zip(*lengths, strict=True))
        for first in range(0, last_query, rows):
            stop = min(first + rows, last_query)
            lowest, highest = first + min(offsets), stop - 1 + max(offsets)  # diagonals in this block
            start = 0 if left == OPEN else max(lowest - left, 0)
            end = last_key if right == OPEN else min(highest + right + 1, last_key)
            if problem.chunk:
                start = max(start, lowest // problem.chunk * problem.chunk)
                end = min(end, (highest // problem.chunk + 1) * problem.chunk)
            if start < end:
                yield Block(problem, chosen, slice(first, stop), slice(start, end))


def visibility(problem: Problem) -> Tensor:
    """The whole mask, bool (B, H, Sq, Sk). It is quadratic in size: for small problems."""
    mask = torch.zeros(problem.shape, dtype=torch.bool, device=problem.q.device)
    for block in blocks(problem):
        block.of(mask).copy_(block.visible)
    return mask


def rows_with_keys(problem: Problem) -> Tensor:
    """bool (B, H, Sq): the queries that see a key."""
    has_keys = torch.zeros(problem.shape[:3], dtype=torch.bool, device=problem.q.device)
    if problem.mask is None and problem.bias is None and not problem.chunk:  # the live rows are one run
        lengths = problem.lengths
        for sequence, (queries, keys) in enumerate(lengths) if len(set(lengths)) != 1 else [(slice(None), lengths[0])]:
            lowest, highest = band(problem, queries, keys)
            has_keys[sequence, :, max(-highest, 0) : max(min(keys - lowest, queries), 0) if keys else 0] = True
        return has_keys
    for block in blocks(problem):
        has_keys[block.at_rows] = block.visible.any(-1)
    return has_keys


def operands(problem: Problem, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """q, k, v and dO as (B, head, S, D), with zeros in rows past a sequence's end, whatever those held."""

    def arranged(x: Tensor, used: Tensor | None) -> Tensor:
        x = x.detach().transpose(1, 2).to(dtype, memory_format=torch.contiguous_format)
        return x if used is None else x.masked_fill(~used[:, None, :, None], 0)

    queries = None if problem.q_lens is None else problem.used_queries()
    keys = None if problem.kv_lens is None else problem.used_keys()
    do = None if problem.do is None else arranged(problem.do, queries)
    return arranged(problem.q, queries), arranged(problem.k, keys), arranged(problem.v, keys), do


def per_kv_head(a: Tensor, x: Tensor) -> Tensor:
    """a (b, H, n, i) @ x (b, Hk, i, j), each query head against its KV head, without copying x."""
    batch, heads, rows, inner = a.shape
    return (a.reshape(batch, x.shape[1], -1, inner) @ x).view(batch, heads, rows, -1)


def _over_group(a: Tensor, y: Tensor, kv_heads: int) -> Tensor:
    """aᵀ y for a (b, H, n, m) and y (b, H, n, D), summed over the query heads of each KV head."""
    batch = a.shape[0]
    return a.reshape(batch, kv_heads, -1, a.shape[-1]).mT @ y.reshape(batch, kv_heads, -1, y.shape[-1])


@dataclass
class Exact:
    """The exact intermediates of one block. Matrices are (b, H, n, m), and per-row values (b, H, n, 1)."""

    raw: Tensor  # c · Q Kᵀ
    capped: Tensor  # after softcap
    scores: Tensor  # S
    lse: Tensor  # L
    p: Tensor
    z: Tensor | None
    pz: Tensor
    out: Tensor  # (b, H, n, Dv)


def exact_forward(block: Block, q: Tensor, k: Tensor, v: Tensor) -> Exact:
    problem = block.problem
    raw = per_kv_head(q[block.at_rows] * problem.softmax_scale, k[block.at_keys].mT)
    scores = capped = problem.softcap * torch.tanh(raw / problem.softcap) if problem.softcap else raw
    if problem.bias is not None:
        scores = scores + block.of(problem.bias)
    if (alibi := block.alibi(scores.dtype)) is not None:
        scores = scores + alibi
    scores = scores.masked_fill(~block.visible, -math.inf)

    lse = scores.logsumexp(-1, keepdim=True)
    if problem.sinks is not None:
        lse = torch.logaddexp(lse, problem.sinks.to(lse.dtype)[:, None, None])
    # A row with no key has L = -inf, and -inf - L would be NaN. A NaN from the inputs is left to spread.
    p = (scores - lse.masked_fill(lse == -math.inf, 0)).exp_()
    z = block.dropout(p.dtype)
    pz = p if z is None else p * z
    return Exact(raw, capped, scores, lse, p, z, pz, per_kv_head(pz, v[block.at_keys]))


def exact_dp(block: Block, exact: Exact, v: Tensor, do: Tensor) -> tuple[Tensor, Tensor]:
    """dP and Δ."""
    dp = per_kv_head(do[block.at_rows], v[block.at_keys].mT)
    delta = (do[block.at_rows] * exact.out).sum(-1, keepdim=True)
    return dp if exact.z is None else dp * exact.z, delta


def add_reduced(block: Block, total: Tensor, part: Tensor) -> None:
    """Adds a block's (b, H, n, m) to a tensor that broadcasts to the scores, summing over its broadcast axes."""
    target = block.of(total)
    target += part.sum_to_size(target.shape)


def _blank(problem: Problem, q: Tensor, k: Tensor, v: Tensor, *, gradients: bool) -> Outputs:
    """The answer for rows that see no key."""
    result = Outputs(q.new_zeros((*q.shape[:3], v.shape[-1])), q.new_full(q.shape[:3], -math.inf))
    if problem.sinks is not None:
        result.lse = problem.sinks.detach().to(q.dtype)[:, None].expand(q.shape[:3]).clone()
    if gradients:
        result.dq, result.dk, result.dv = map(torch.zeros_like, (q, k, v))
        if problem.bias is not None and problem.bias_grad:
            result.dbias = q.new_zeros(problem.bias.shape)
        if problem.sinks is not None:
            result.dsinks = q.new_zeros(problem.sinks.shape)
    return result


def sequence_first(result: Outputs) -> Outputs:
    """From this module's (B, H, S, D) to the problem's (B, S, H, D)."""
    moved = {name: x.transpose(1, 2) for name, x in result.tensors().items() if name in ("out", "dq", "dk", "dv")}
    return result.replace(**moved)


@torch.no_grad()
def truth(problem: Problem) -> Outputs:
    """float64 output and LSE and, if the problem has a dO, gradients."""
    q, k, v, do = operands(problem, torch.float64)
    result = _blank(problem, q, k, v, gradients=do is not None)
    total = result.tensors()
    for block in blocks(problem):
        exact = exact_forward(block, q, k, v)
        total["out"][block.at_rows] = exact.out
        total["lse"][block.at_rows] = exact.lse[..., 0]
        if do is None:
            continue
        dp, delta = exact_dp(block, exact, v, do)
        ds = dbias = (dp - delta).mul_(exact.p)
        if problem.softcap:
            ds = dbias * (1 - (exact.capped / problem.softcap) ** 2)
        total["dq"][block.at_rows] = problem.softmax_scale * per_kv_head(ds, k[block.at_keys])
        total["dk"][block.at_keys] += problem.softmax_scale * _over_group(ds, q[block.at_rows], k.shape[1])
        total["dv"][block.at_keys] += _over_group(exact.pz, do[block.at_rows], k.shape[1])
        if "dbias" in total:
            add_reduced(block, total["dbias"], dbias)
        if problem.sinks is not None:
            total["dsinks"] -= ((problem.sinks[:, None, None] - exact.lse).exp() * delta).sum((0, 2, 3))
    return sequence_first(result)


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
    """Textbook attention in the output dtype. A float32 product, rounded, is the arithmetic of a half-precision one."""
    problem, dtype = block.problem, block.problem.out_dtype
    scores = per_kv_head(q, k.mT).to(dtype) * problem.softmax_scale
    if problem.softcap:
        scores = problem.softcap * torch.tanh(scores / problem.softcap)
    for term in (bias, block.alibi(torch.float32)):
        scores = scores if term is None else scores + term.to(dtype)
    has_keys = block.visible.any(-1, keepdim=True)
    scores = scores.masked_fill(~block.visible, -math.inf)
    if sinks is None:
        lse = scores.detach().float().logsumexp(-1)
        p = scores.masked_fill(~has_keys, 0).softmax(-1) * has_keys
    else:
        scores = torch.cat((scores, sinks.to(dtype)[:, None, None].expand(*scores.shape[:3], 1)), -1)
        lse = scores.detach().float().logsumexp(-1)
        p = scores.softmax(-1)[..., :-1]
    if (z := block.dropout(torch.float32)) is not None:
        p = (p * z).to(dtype)
    return Outputs(per_kv_head(p.float(), v).to(dtype), lse)


@true_float32()
def baseline(problem: Problem) -> Outputs:
    """What plain PyTorch gives in the input dtype (bf16 for fp8), with gradients from autograd. Held in float32."""
    q, k, v, do = operands(problem, torch.float32)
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
    for name in total.keys() & {"dq", "dk", "dv", "dbias"}:
        total[name].copy_(total[name].to(problem.out_dtype))
    return sequence_first(result)
