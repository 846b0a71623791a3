"""A change of the scores that is given as a function, as FlexAttention's `score_mod` is."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attncheck.attention.block import Block
from attncheck.attention.option import Modifier, Step
from attncheck.attention.random import Draw
from attncheck.attention.units import Units
from attncheck.attention.user_functions import Mapped, on_blocks
from attncheck.cases import Case
from attncheck.loading import load_object

if TYPE_CHECKING:
    from attncheck.attention.problem import Problem
    from attncheck.inputs import Call

# Takes the scaled scores and (batch, head, query, key) index tensors, which all broadcast against each other.
ScoreFunction = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def relative(score: torch.Tensor, b: torch.Tensor, h: torch.Tensor, i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
    return score + ((i - j + b) % 7 - 3) * (h % 3 + 1) / 8


def bent(score: torch.Tensor, b: torch.Tensor, h: torch.Tensor, i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
    return score / (1 + score * score / 64) ** 0.5 * (1 + j % 2 / 2)


# Reproducers hold the source of these, so they use nothing but `torch`.
FUNCTIONS: dict[str, ScoreFunction] = {"relative": relative, "bent": bent}


@dataclass(frozen=True)
class _OnlyHiding:
    """Leaves the scores as they are, except that it hides the keys that a function hides."""

    function: ScoreFunction

    def __call__(self, score: Tensor, *indices: Tensor) -> Tensor:
        return score.where(self.function(torch.zeros_like(score), *indices) != -math.inf, -math.inf)


class ScoreMod(Modifier):
    """A `ScoreFunction` of each score by itself. Autograd gives its slope.

    It may hide a key by returning -inf, if that depends on the positions alone.
    """

    name, words, rank = "score_mod", "the score function", 11
    kind, example, precision_extra = "function", "relative", "fast_tanh"
    bends_scores = hides_keys = True

    @classmethod
    def from_case(cls, case: Case, draw: Draw) -> ScoreFunction | None:
        if case.score_mod == "none" or case.score_mod in FUNCTIONS:
            return FUNCTIONS.get(case.score_mod)
        return on_blocks(load_object(case.score_mod), f"score_mod {case.score_mod}", draw.device, of_scores=True)

    @classmethod
    def from_user(cls, value: Any, problem: "Problem") -> ScoreFunction:
        return on_blocks(value, cls.name, problem.q.device, of_scores=True)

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
        added = step.after - step.before * self.slope(block, step)
        return (2 * units.tanh**2 * (step.after.square() + added.square())).float()

    def slope_variance(self, block: Block, step: Step, units: Units, before: Tensor) -> Tensor:
        """Allows for the score's own error, and for a slope that is a difference of terms near 1, like 1 - tanh²."""
        slope, curvature = (self._derivative(block, step, order).float() for order in (1, 2))
        return curvature.square() * before + 4 * units.tanh**2 * slope.square().clamp(min=1) * (curvature != 0)

    def visible(self, block: Block) -> Tensor:
        return self.value(block.problem.q.new_zeros((1, 1, 1, 1), dtype=torch.float64), *block.indices) != -math.inf

    def neutral(self) -> ScoreFunction | None:
        return None if self.value in FUNCTIONS.values() else _OnlyHiding(self.value)

    def source(self, call: "Call") -> str | None:
        if isinstance(self.value, _OnlyHiding | Mapped):
            return None
        return (
            "at = torch.meshgrid(*(torch.arange(size, device=device) for size in S.shape), indexing='ij')\n"
            "S = score_mod(S, torch.tensor(b, device=device), *at)\n"
            "S = S.masked_fill(S.isneginf(), -torch.inf)  # so that a row without keys sends no NaN into the gradients"
        )


def definition(case: Case) -> str:
    """Returns a reproducer's source that sets `score_mod` to the case's function."""
    if case.score_mod in FUNCTIONS:
        return f"{inspect.getsource(FUNCTIONS[case.score_mod])}score_mod = {case.score_mod}"
    return f"from attncheck.loading import load_object\nscore_mod = load_object({case.score_mod!r})"
