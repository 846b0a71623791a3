"""Soft capping of the scores."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attncheck.attention.block import Block
from attncheck.attention.option import NEVER_OFF, Modifier, Step
from attncheck.attention.units import DOT32, Units

if TYPE_CHECKING:
    from attncheck.inputs import Call


class Softcap(Modifier):
    """Turns a score s into c · tanh(s / c)."""

    name, words, rank, off = "softcap", "the softcap", 10, 0.0
    off_values, example, precision_extra = ("0.0", "None", NEVER_OFF), 30.0, "fast_tanh"
    bends_scores, tight = True, 1.0

    def apply(self, block: Block, scores: Tensor) -> Tensor:
        return self.value * torch.tanh(scores / self.value)

    def slope(self, block: Block, step: Step) -> Tensor:
        return 1 - (step.after / self.value).square()

    def _tanh_variance(self, step: Step, units: Units) -> tuple[Tensor, Tensor]:
        """Returns tanh² and the variance of tanh, which errs relatively; computed through exp, absolutely too."""
        tanh_squared = (step.after / self.value).square().float()
        return tanh_squared, units.tanh**2 * tanh_squared + DOT32**2

    def variance(self, block: Block, step: Step, units: Units) -> Tensor:
        return self.value**2 * self._tanh_variance(step, units)[1]

    def slope_variance(self, block: Block, step: Step, units: Units, before: Tensor) -> Tensor:
        carried = before * self.slope(block, step).float().square()
        tanh_squared, var_tanh = self._tanh_variance(step, units)
        return 4 * tanh_squared * (carried / self.value**2 + var_tanh) + units.score**2

    def source(self, call: "Call") -> str:
        return f"S = {self.value!r} * torch.tanh(S / {self.value!r})"
