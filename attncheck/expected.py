"""Everything that an output is compared with. Each part is computed when first needed, once for all backends."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attncheck import fused_ref, ref
from attncheck.budget import noise
from attncheck.budget.precision import Precision
from attncheck.inputs import Outputs, Problem

if TYPE_CHECKING:
    from attncheck.fused_ref.reference import Reference

_TOGETHER_ELEMENTS = 2**24  # two budgets at once need more memory, so longer problems take them in turn


@dataclass(eq=False)
class Expected:
    problem: Problem
    worth_fusing: bool = False  # the run has many problems of this dtype and head size

    def __post_init__(self) -> None:
        self._budgets: dict[Precision, noise.Budget] = {}
        self.figures: dict[tuple[str, Precision], dict[str, float]] = {}  # of the latest verdict on each tensor
        self.answers: dict[Hashable, Any] = {}  # kept for `Rule.once`

    @cached_property
    def fused(self) -> "Reference | None":
        return fused_ref.reference_for(self.problem, worth_fusing=self.worth_fusing)

    @cached_property
    def truth(self) -> Outputs:
        return self.fused.truth if self.fused else ref.truth(self.problem)

    @cached_property
    def baseline(self) -> Outputs:
        return self.fused.baseline() if self.fused else ref.baseline(self.problem)

    @cached_property
    def has_keys(self) -> Tensor:
        """bool (B, H, Sq): the queries that see a key."""
        return ref.rows_with_keys(self.problem)

    def budget(self, precision: Precision) -> noise.Budget:
        if (known := self._budgets.get(precision)) is not None:
            return known
        problem = self.problem
        # Extras that cannot matter here are dropped, so that more backends share one budget.
        needed = precision.replace(
            tf32=precision.tf32 and problem.dtype == torch.float32,
            fast_tanh=precision.fast_tanh and problem.has_extra("fast_tanh"),
            half_grads=precision.half_grads and problem.do is not None,
        )
        if needed not in self._budgets:
            self._budgets |= self._computed(needed)
        return self._budgets.setdefault(precision, self._budgets[needed])

    def _computed(self, precision: Precision) -> dict[Precision, noise.Budget]:
        """Returns a class's budget. The same pass gives the truth, and the fused budget that an eager verdict reads."""
        problem, wanted, as_fused = self.problem, [precision], precision.replace(eager=False)
        if self.fused:
            return {precision: self.fused.budget(precision) or noise.budget(problem, precision, self.truth)}
        elements = problem.q.numel() + problem.k.numel() * problem.group
        if precision.eager and as_fused not in self._budgets and elements <= _TOGETHER_ELEMENTS:
            wanted.append(as_fused)
        self.truth, budgets = noise.budgets(problem, wanted, vars(self).get("truth"))
        return dict(zip(wanted, budgets, strict=True))

    def bound(self, name: str, precision: Precision) -> Tensor:
        """Returns σ of one tensor, and infinity wherever an unbounded row reaches it."""
        budget = self.budget(precision)
        sigma, unbounded_rows = getattr(budget.sigma, name), budget.unbounded_rows
        if not budget.any_unbounded:
            return sigma
        if name in ("out", "dq"):
            reached = unbounded_rows.transpose(1, 2)[..., None]
        elif name in ("dk", "dv"):
            reached = unbounded_rows.unflatten(1, (-1, self.problem.group)).flatten(2).any(-1)[:, None, :, None]
        elif name == "dbias":
            reached = unbounded_rows[..., None].sum_to_size((*sigma.shape[:3], 1)) > 0
        else:
            reached = unbounded_rows if name == "lse" else unbounded_rows.any(2).any(0)
        return sigma.masked_fill(reached, torch.inf)

    def judged(self, name: str) -> Tensor:
        """bool: the elements of one tensor that count. Where the truth is not finite there is nothing to be near."""
        finite, rows = self.truth.tensors()[name].isfinite(), self.judged_rows(name)
        return finite if rows is None else finite & rows

    def judged_rows(self, name: str) -> Tensor | None:
        """bool, broadcasts to the tensor: the rows that exist and are not ignored. None if that is all of them."""
        problem = self.problem
        if name not in ("out", "lse", "dq") or (problem.q_lens is None and problem.ignore_rows is None):
            return None
        rows = problem.used_queries()[..., None]  # (B, Sq, 1 or H)
        rows = rows if problem.ignore_rows is None else rows & ~problem.ignore_rows
        return rows.transpose(1, 2) if name == "lse" else rows[..., None]
