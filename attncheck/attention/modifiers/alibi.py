"""ALiBi: a penalty that grows with the distance from the diagonal."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attncheck.attention.block import Block
from attncheck.attention.option import NEVER_OFF, Additive, Step
from attncheck.attention.random import Draw
from attncheck.attention.tensors import uploaded
from attncheck.attention.units import U32, Units
from attncheck.cases import Case

if TYPE_CHECKING:
    from attncheck.attention.problem import Problem
    from attncheck.inputs import Call


class Alibi(Additive):
    """float32 slopes, (H,) or (B, H). Adds -slope · |diagonal - key|."""

    name, words, rank = "alibi", "ALiBi", 21
    kind, axes, keyword = "tensor", "bh", "alibi_slopes"
    off_values, example = ("None", NEVER_OFF), "head"

    @classmethod
    def from_case(cls, case: Case, draw: Draw) -> Tensor | None:
        """Returns slopes between 2^-8 and 1/2, the range that models use."""
        if case.alibi == "none":
            return None
        shape = (case.heads,) if case.alibi == "head" else (case.batch, case.heads)
        octaves = uploaded([2.0**-n for n in range(2, 9)], draw.device, torch.float32)
        return octaves[draw.integers("alibi_octave", len(octaves), *shape)] * (1 + draw.uniform("alibi", *shape))

    def as_axes(self, problem: "Problem") -> dict[str, Any]:
        return {"alibi": "head" if self.value.ndim == 1 else "batch"}

    def _slopes(self, block: Block) -> Tensor:
        return block.of(torch.atleast_2d(self.value)[..., None, None])

    def term(self, block: Block, dtype: torch.dtype) -> Tensor:
        return -self._slopes(block).to(dtype) * (block.diagonal - block.key).abs()

    def variance(self, block: Block, step: Step, units: Units) -> Tensor:
        """Allows for kernels that add slope · key, which gives the same softmax but rounds larger numbers."""
        slopes = self._slopes(block)
        return (2 * U32 * max(block.problem.shape[2:]) * slopes).square()

    def neutral(self) -> Tensor:
        return torch.zeros_like(self.value)

    def source(self, call: "Call") -> str:
        slopes = "alibi[b]" if self.value.ndim == 2 else "alibi"
        return f"S = S - {slopes}.double()[:, None, None] * (i - j).abs()"
