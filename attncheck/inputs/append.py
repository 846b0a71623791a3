"""New keys that the kernel writes into the cache. Each sequence has one for each of its queries: its last keys."""

import torch
from torch import Tensor

from attncheck.attention.problem import Problem
from attncheck.attention.rotary import NOT_ROTATED, Rotary


def _cached_counts(problem: Problem) -> Tensor:
    """Returns how many keys each sequence has before its new ones, as (B, 1)."""
    return torch.tensor([[keys - queries] for queries, keys in problem.lengths], device=problem.q.device)


def new_keys(problem: Problem) -> Tensor:
    """Returns bool (B, Sk): the keys that are new."""
    return problem.used_keys() & (torch.arange(problem.shape[3], device=problem.q.device) >= _cached_counts(problem))


def new_rows(problem: Problem, x: Tensor) -> Tensor:
    """Returns the new rows of K or V (B, Sk, ...), each beside its query: (B, Sq, ...)."""
    rows = x.new_zeros((*problem.q.shape[:2], *x.shape[2:]))
    rows[problem.used_queries()] = x[new_keys(problem)]
    return rows


def with_new_rows(problem: Problem, k_new: Tensor, v_new: Tensor) -> Problem:
    """Returns the problem with these rows (B, Sq, ...) as its last keys and values. It inverts `new_rows`."""
    k, v = problem.k.clone(), problem.v.clone()
    for x, rows in ((k, k_new), (v, v_new)):
        x[new_keys(problem)] = rows[problem.used_queries()].to(x.dtype)
    return problem.replace(k=k, v=v)


def with_rope(problem: Problem, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Problem:
    """Returns the problem with its queries and new keys rotated, at the positions that `Call` describes."""
    cached = _cached_counts(problem)
    query, key = (torch.arange(size, device=cached.device) for size in problem.shape[2:])
    in_order = any(mask.name in ("causal", "window", "chunk") for mask in problem.masks)
    q_positions = (cached + (query if in_order else 0)).where(problem.used_queries(), NOT_ROTATED)
    first = problem.k.shape[-1] - 2 * cos.shape[1] if problem.shared_kv else 0
    rotary = Rotary(cos, sin, interleaved, first, q_positions, key.where(new_keys(problem), NOT_ROTATED))
    return problem.replace(q=rotary.rotate("q", problem.q), k=rotary.rotate("k", problem.k), rotary=rotary)


def before_rope(problem: Problem, name: str) -> Tensor:
    """Returns "q" or "k" as the kernel is handed it."""
    x, rotary = getattr(problem, name), problem.rotary
    return x if rotary is None else rotary.rotate(name, x, back=True).to(problem.dtype)
