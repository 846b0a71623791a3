"""An `Excerpt` is one head of a failure with every intermediate written out, so that any step can be changed.

A `Hypothesis` can only change the problem. A mistake inside the algorithm, such as a missing term of a gradient, is a
`Prediction` instead: the results that the changed step gives on the excerpt. The symbols are those of `ref`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from attncheck.attention.block import Block
from attncheck.attention.option import Option, Step
from attncheck.tolerance import SIGMAS, Comparison

_MAX_SCORES = {"cpu": 2**19, "cuda": 2**22}
_MAX_ROWS = 160  # where only the output or dQ is wrong; more than one tile of 128
_MIN_CHANNELS = 6  # in fewer, a prediction can match by chance
_ROUNDINGS = 4  # a predicted row may be off by this many steps of the dtype, beyond the budget of the true row
_LEAST_STEP = 2.0**-17  # float32 sums and exponentials lose more than their last bit
_TF32_STEP = 2.0**-10
_REMAINING = 0.15  # the share of the wrong rows' error that a prediction may leave unexplained


@dataclass(eq=False)
class Prediction:
    cause: str
    text: str
    results: Mapping[str, Tensor]  # by target, shaped as in the excerpt


class Intermediates:
    """The steps of attention for G query heads, n queries and m keys, in float64. Matrices are (G, n, m)."""

    q: Tensor  # (G, n, D)
    k: Tensor  # (1, m, D)
    v: Tensor
    do: Tensor

    def __init__(self, block: Block, **given: Any) -> None:
        self.block, self._given, self.scale = block, given, block.problem.softmax_scale
        vars(self).update(given)

    def replace(self, **steps: Any) -> Intermediates:
        """Returns the terms with other values for some inputs or steps. The later steps follow from them."""
        return Intermediates(self.block, **self._given | steps)

    @cached_property
    def raw(self) -> Tensor:
        return self.scale * self.q @ self.k.mT

    @cached_property
    def _modified(self) -> tuple[Tensor, Tensor, Tensor | float]:
        scores = bent = self.raw[None]
        steps = []
        for modifier in self.block.problem.modifiers:
            steps.append((modifier, Step(scores, scores := modifier.apply(self.block, scores))))
            bent = scores if modifier.bends_scores else bent
        slope = math.prod(modifier.slope(self.block, step)[0] for modifier, step in steps if modifier.bends_scores)
        return bent[0], (scores - bent)[0], slope

    @cached_property
    def bent(self) -> Tensor:
        return self._modified[0]

    @cached_property
    def added(self) -> Tensor:
        return self._modified[1]

    @cached_property
    def slope(self) -> Tensor | float:
        return self._modified[2]

    @cached_property
    def visible(self) -> Tensor:
        return self.block.visible[0].expand_as(self.raw)

    @cached_property
    def scores(self) -> Tensor:
        return (self.bent + self.added).masked_fill(~self.visible, -math.inf)

    @cached_property
    def lse(self) -> Tensor:
        """L as (G, n, 1), with 0 in rows that have no keys."""
        lse, sinks = self.scores.logsumexp(-1, keepdim=True), self.block.problem.sinks
        return (lse if sinks is None else lse.logaddexp(sinks.double()[:, None, None])).nan_to_num(neginf=0)

    @cached_property
    def p(self) -> Tensor:
        return (self.scores - self.lse).exp()

    @cached_property
    def z(self) -> Tensor | float:
        z = self.block.dropout(torch.float64)
        return 1.0 if z is None else z[0]

    @cached_property
    def pz(self) -> Tensor:
        return self.p * self.z

    @cached_property
    def out(self) -> Tensor:
        return self.pz @ self.v

    @cached_property
    def dp(self) -> Tensor:
        return self.do @ self.v.mT * self.z

    @cached_property
    def delta(self) -> Tensor:
        return (self.do * self.out).sum(-1, keepdim=True)

    @cached_property
    def ds(self) -> Tensor:
        return self.p * (self.dp - self.delta) * self.slope

    def product(self, name: str) -> tuple[Tensor, Tensor]:
        """Returns the two matrices whose product is this result. For dK and dV the sum runs over all G · n queries."""
        if name in ("out", "dq"):
            return (self.pz, self.v) if name == "out" else (self.scale * self.ds, self.k)
        weights, rows = (self.pz, self.do) if name == "dv" else (self.scale * self.ds, self.q)
        return weights.flatten(0, 1).T[None], rows.flatten(0, 1)[None]

    def result(self, name: str) -> Tensor:
        result = torch.matmul(*self.product(name))
        if name == "dk" and self.block.problem.shared_kv:
            result[..., : self.v.shape[-1]] += self.result("dv")
        return result


class Excerpt:
    """The sequence and the head of a failure's worst element. Results are (G, n, D), or (1, m, D) for dK and dV."""

    def __init__(self, wrong: Mapping[str, Comparison], worst: list[int]) -> None:
        self._wrong, self.names = wrong, list(wrong)
        first = wrong[self.names[0]]
        self.problem = problem = first.expected.problem
        self.sequence, row, head, _ = worst
        queries, keys = problem.lengths[self.sequence]
        self.kv_head = head if first.name in ("dk", "dv") else head // problem.group
        self.keys, self._limit = slice(0, keys), _MAX_SCORES.get(problem.q.device.type, 0)
        if {"dk", "dv"} & set(wrong):
            self.heads = slice(self.kv_head * problem.group, (self.kv_head + 1) * problem.group)
            self.rows = slice(0, queries)
        else:
            count = min(_MAX_ROWS, max(self._limit // max(keys, 1), 1))
            start = max(min(row - count // 2, queries - count), 0)
            self.heads, self.rows = slice(head, head + 1), slice(start, min(start + count, queries))
        step = max(torch.finfo(problem.out_dtype).eps, _TF32_STEP if first.precision.tf32 else _LEAST_STEP)
        self._slack = _ROUNDINGS * step

    @property
    def is_usable(self) -> bool:
        scores = math.prod(part.stop - part.start for part in (self.heads, self.rows, self.keys))
        return 0 < scores <= self._limit and all(
            x.shape[-1] >= _MIN_CHANNELS and x.isfinite().all() for x in self.got.values()
        )

    @property
    def place(self) -> str:
        """Says which head this is, or nothing if there is only one."""
        batch, heads = self.problem.shape[:2]
        is_group = self.heads.stop - self.heads.start > 1
        places = [f"KV head {self.kv_head}" if is_group else f"head {self.heads.start}"] if heads > 1 else []
        places += [f"sequence {self.sequence}"] if batch > 1 else []
        return f" (in {' of '.join(places)})" if places else ""

    def cut(self, name: str, x: Tensor) -> Tensor:
        """Returns the excerpt's part of an input or a result (B, S, H, D)."""
        if name in ("k", "v", "dk", "dv"):
            return x[self.sequence, self.keys, self.kv_head][None].detach().double()
        return x[self.sequence, self.rows, self.heads].transpose(0, 1).detach().double()

    @cached_property
    def got(self) -> dict[str, Tensor]:
        return {name: self.cut(name, comparison.value) for name, comparison in self._wrong.items()}

    @cached_property
    def error(self) -> dict[str, Tensor]:
        return {name: self.got[name] - self.cut(name, c.truth) for name, c in self._wrong.items()}

    @cached_property
    def _limits(self) -> dict[str, Tensor]:
        bounds = {name: c.expected.bound(name, c.precision) for name, c in self._wrong.items()}
        return {name: SIGMAS * self.cut(name, bound).nan_to_num(math.inf, math.inf) for name, bound in bounds.items()}

    @cached_property
    def wrong_rows(self) -> dict[str, Tensor]:
        return {name: (error.abs() > self._limits[name]).any(-1, keepdim=True) for name, error in self.error.items()}

    @cached_property
    def _judged(self) -> dict[str, Tensor]:
        return {name: self.cut(name, c.expected.judged(name)) > 0 for name, c in self._wrong.items()}

    @cached_property
    def terms(self) -> Intermediates:
        """The right terms. Where only gradients are wrong, L and Δ stay those of the right forward."""
        p = self.problem
        order = torch.arange(self.heads.start, self.heads.stop, device=p.q.device)

        def for_heads(option: Option) -> Any:
            if option.by_query:
                return option.value.index_select(2, order * option.value.shape[2] // p.shape[1])
            return option.with_heads(order)

        narrowed = p.replace(
            q=p.q[:, :, self.heads],
            keep=None if p.keep is None else p.keep.expand(p.shape)[:, self.heads],
            **{option.name: for_heads(option) for option in p.options},
        )
        inputs = {name: self.cut(name, x) for name in ("q", "k", "v", "do") if (x := getattr(p, name)) is not None}
        terms = Intermediates(Block(narrowed, slice(self.sequence, self.sequence + 1), self.rows, self.keys), **inputs)
        return terms if self.names == ["out"] else terms.replace(lse=terms.lse, delta=terms.delta)

    def predict(self, cause: str, text: str, **steps: Any) -> Prediction:
        """Returns the prediction that the kernel had these values for some inputs or steps."""
        changed = self.terms.replace(**steps)
        return Prediction(cause, text, {name: changed.result(name) for name in self.names})

    def misfit(self, results: Mapping[str, Tensor]) -> float | None:
        """Returns the share of the error that these results leave unexplained, or None if they do not match."""
        shares = []
        for name, predicted in results.items():
            missed = torch.where(self._judged[name], self.got[name] - predicted, 0)
            size = predicted.abs().amax(-1, keepdim=True)
            limit = self._limits[name].amax(-1, keepdim=True) + self._slack * (size + size.median())
            if not (missed.abs() <= limit).all():
                return None
            if (rows := self.wrong_rows[name]).any():
                shares.append(float((missed * rows).norm() / (self.error[name] * rows).norm()))
        return max(shares) if shares and all(share <= _REMAINING for share in shares) else None


def least_squares(bases: Tensor, target: Tensor) -> Tensor:
    """Returns the weights (..., T) with which the bases (..., T, N) add up nearest to the target (..., N)."""
    return solve_normal(bases @ bases.mT, (bases @ target[..., None])[..., 0])


def solve_normal(gram: Tensor, moments: Tensor) -> Tensor:
    """Solves normal equations. A basis of zeros gets the weight 0."""
    norms = gram.diagonal(dim1=-2, dim2=-1).sqrt().clamp(min=1e-150)
    ridge = 1e-10 * torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    scaled = gram / norms[..., None] / norms[..., None, :] + ridge
    # The systems are small, and loading a GPU's solver takes seconds.
    solution = torch.linalg.solve_ex(scaled.cpu(), (moments / norms)[..., None].cpu())[0]
    return solution[..., 0].to(gram.device) / norms


def row_factors(got: Tensor, predicted: Tensor) -> Tensor:
    """Returns the factor for each row that brings the prediction nearest to the result."""
    return ((got * predicted).sum(-1, keepdim=True) / predicted.square().sum(-1, keepdim=True)).nan_to_num(1, 1, 1)
