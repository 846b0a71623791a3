"""An additive bias."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attncheck.attention.block import Block
from attncheck.attention.formats import FORMATS
from attncheck.attention.option import Additive
from attncheck.attention.random import Draw
from attncheck.cases import Case

if TYPE_CHECKING:
    from attncheck.attention.problem import Problem
    from attncheck.inputs import Call


class Bias(Additive):
    """A 4-D tensor that broadcasts to (B, H, Sq, Sk). Where it is -inf, the key is hidden."""

    name, words, rank = "bias", "the bias", 20
    kind, axes, learned = "tensor", "bhqk", True
    hides_keys = True

    @classmethod
    def from_case(cls, case: Case, draw: Draw) -> Tensor | None:
        if case.bias == "none":
            return None
        sizes = case.batch, case.heads, case.q_len, case.kv_len
        shape = [1 if letter == "1" else size for letter, size in zip(case.bias, sizes, strict=True)]
        bias = draw.normal("bias", *shape) * 2
        if case.bias_inf:  # scattered keys, and the leading half of every third row
            row, key = (torch.arange(size, device=draw.device) for size in shape[2:])
            leading = (row[:, None] % 3 == 0) & (key < case.kv_len // 2)
            scattered = (draw.uniform("bias_inf", *shape) < 0.2) & (key < case.kv_len - 1)
            bias.masked_fill_(leading | scattered, -math.inf)
        return bias if case.bias_dtype == "fp32" else bias.to(FORMATS[case.dtype].out_dtype)

    def as_axes(self, problem: "Problem") -> dict[str, Any]:
        per_head, per_row = self.value.shape[1] > 1, self.value.shape[2] > 1
        return {
            "bias": ("bhqk" if per_head else "b1qk") if per_row else ("1h1k" if per_head else "b11k"),
            "bias_dtype": "input" if self.value.dtype == problem.out_dtype else "fp32",
            "bias_grad": problem.bias_grad,
        }

    def term(self, block: Block, dtype: torch.dtype) -> Tensor:
        return block.of(self.value).to(dtype)

    def visible(self, block: Block) -> Tensor:
        return block.of(self.value) != -math.inf

    def neutral(self) -> Tensor:
        return self.value.masked_fill(self.value != -math.inf, 0)

    def source(self, call: "Call") -> str:
        # Filled in, so that a row without keys sends no NaN into the gradients.
        hiding = "\nS = S.masked_fill(S.isneginf(), -torch.inf)" if self.value.isneginf().any() else ""
        return f"S = S + {self._of_sequence('bias64', call)}{hiding}"
