"""One problem's truth, baseline and budgets, from the fused kernels."""

from functools import cached_property

from attncheck.fused_ref import baseline, budget, truth
from attncheck.fused_ref.tiles import Operands
from attncheck.inputs import Outputs, Problem
from attncheck.noise import Budget
from attncheck.precision import Precision


class Reference:
    """For a problem that `fused_ref.covers`."""

    def __init__(self, problem: Problem) -> None:
        self._operands = Operands.of(problem)

    @cached_property
    def truth(self) -> Outputs:
        return truth.truth(self._operands)

    def baseline(self) -> Outputs:
        return baseline.baseline(self._operands)

    def budget(self, precision: Precision) -> Budget | None:
        """None for a class with terms that only `noise.py` has."""
        if precision.int8_scores or precision.half_splits or precision.fp8:
            return None
        return budget.budget(self._operands, precision, self.truth)
