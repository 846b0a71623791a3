"""Everything that an output is compared with. Each part is computed when first needed, once for all backends."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from attncheck import noise, ref
from attncheck.inputs import Outputs, Problem
from attncheck.precision import Precision


@dataclass(eq=False)
class Expected:
    problem: Problem

    def __post_init__(self) -> None:
        self._budgets: dict[Precision, noise.Budget] = {}

    @cached_property
    def truth(self) -> Outputs:
        return ref.truth(self.problem)

    @cached_property
    def baseline(self) -> Outputs:
        return ref.baseline(self.problem)

    @cached_property
    def live(self) -> Tensor:
        """bool (B, H, Sq): the queries that see a key."""
        return ref.live_rows(self.problem)

    def budget(self, precision: Precision) -> noise.Budget:
        problem = self.problem
        # Extras that cannot matter here are dropped, so that more backends share one budget.
        wide = problem.dtype == torch.float32
        precision = precision.replace(
            tf32=precision.tf32 and wide,
            fast_tanh=precision.fast_tanh and problem.softcap > 0,
            half_grads=precision.half_grads and problem.do is not None,
        )
        if precision not in self._budgets:
            self._budgets[precision] = noise.budget(problem, precision, self.truth)
        return self._budgets[precision]

    def bound(self, name: str, precision: Precision) -> Tensor:
        """σ of one tensor, and infinity wherever a wild row reaches it."""
        budget = self.budget(precision)
        sigma, wild = budget.sigma.tensors()[name], budget.wild
        if name in ("out", "dq"):
            reached = wild.transpose(1, 2)[..., None]
        elif name in ("dk", "dv"):
            reached = wild.unflatten(1, (-1, self.problem.group)).flatten(2).any(-1)[:, None, :, None]
        elif name == "dbias":
            reached = wild[..., None].sum_to_size((*sigma.shape[:3], 1)) > 0
        else:
            reached = wild if name == "lse" else wild.any(2).any(0)
        return sigma.masked_fill(reached, torch.inf)

    def judged(self, name: str) -> Tensor:
        """bool: the elements of one tensor that count. Where the truth is not finite there is nothing to be near."""
        problem = self.problem
        judged = self.truth.tensors()[name].isfinite()
        if name in ("out", "lse", "dq") and (problem.q_lens is not None or problem.ignore_rows is not None):
            rows = problem.used_queries()[..., None]  # (B, Sq, 1 or H)
            rows = rows if problem.ignore_rows is None else rows & ~problem.ignore_rows
            judged &= rows.transpose(1, 2) if name == "lse" else rows[..., None]
        return judged
