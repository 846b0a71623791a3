"""A change of the scores that is given as a function, as FlexAttention's `score_mod` is."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attncheck.attention.block import Block
from attncheck.attention.option import Modifier, Step
from attncheck.attention.random import Draw
from attncheck.attention.units import DOT32, Units
from attncheck.cases import Case
from attncheck.errors import UsageError
from attncheck.loading import load_object

if TYPE_CHECKING:
    from attncheck.attention.problem import Problem

# Takes the scaled scores and (batch, head, query, key) index tensors, which all broadcast against each other.
ScoreFunction = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

FUNCTIONS: dict[str, ScoreFunction] = {
    "relative": lambda score, b, h, i, j: score + ((i - j + b) % 7 - 3) * (h % 3 + 1) / 8,
    "bent": lambda score, b, h, i, j: score / (1 + score * score / 64) ** 0.5 * (1 + j % 2 / 2),
}


class ScoreMod(Modifier):
    """A `ScoreFunction` of each score by itself. Autograd gives its slope. Its results must be finite."""

    name, words, rank = "score_mod", "the score function", 11
    kind, example, precision_extra = "function", "relative", "fast_tanh"
    bends_scores = True

    @classmethod
    def from_case(cls, case: Case, draw: Draw) -> ScoreFunction | None:
        if case.score_mod == "none" or case.score_mod in FUNCTIONS:
            return FUNCTIONS.get(case.score_mod)
        return _tried(load_object(case.score_mod), f"score_mod {case.score_mod}", draw.device)

    @classmethod
    def from_user(cls, value: Any, problem: "Problem") -> ScoreFunction:
        return _tried(value, cls.name, problem.q.device)

    def apply(self, block: Block, scores: Tensor) -> Tensor:
        return self.value(scores, *block.indices).to(scores.dtype).expand_as(scores)

    def _derivative(self, block: Block, step: Step, order: int) -> Tensor:
        with torch.enable_grad():
            scores = step.before.detach().requires_grad_()
            result = self.apply(block, scores)
            for _ in range(order):
                if not result.requires_grad:
                    return torch.zeros_like(scores)
                (result,) = torch.autograd.grad(result.sum(), scores, create_graph=True, materialize_grads=True)
        return result.detach()

    def slope(self, block: Block, step: Step) -> Tensor:
        return self._derivative(block, step, 1)

    def variance(self, block: Block, step: Step, units: Units) -> Tensor:
        """Allows a few roundings at the size of the result and of the added part, since the steps are unknown."""
        unit = max(units.score, units.tanh, DOT32)
        added = step.after - step.before * self.slope(block, step)
        return (2 * unit**2 * (step.after.square() + added.square())).float()

    def slope_variance(self, block: Block, step: Step, units: Units, before: Tensor) -> Tensor:
        """Allows for the score's own error, and for a slope that is a difference of terms near 1, like 1 - tanh²."""
        unit = max(units.score, units.tanh, DOT32)
        slope, curvature = (self._derivative(block, step, order).float() for order in (1, 2))
        return curvature.square() * before + 4 * unit**2 * slope.square().clamp(min=1) * (curvature != 0)

    def neutral(self) -> None:
        return None


def _tried(function: ScoreFunction, label: str, device: torch.device) -> ScoreFunction:
    """Returns the function, after checking that it can be called on scores."""
    index = torch.zeros((1, 1, 1, 1), dtype=torch.int64, device=device)
    try:
        changed = function(torch.ones((1, 1, 1, 2), dtype=torch.float64, device=device), index, index, index, index)
        if not changed.is_floating_point():
            raise TypeError(f"it returned {changed.dtype}")
        changed.expand(1, 1, 1, 2)
    except Exception as error:
        raise UsageError(
            f"{label} must turn tensors (score, batch, head, query, key) into new scores: {error}"
        ) from error
    return function
