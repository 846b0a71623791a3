"""Attention sinks."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attncheck.attention.option import NEVER_OFF, Modifier
from attncheck.attention.random import Draw
from attncheck.cases import Case

if TYPE_CHECKING:
    from attncheck.inputs import Call


class Sinks(Modifier):
    """float32 (H,): one more logit in each softmax's denominator, with no value. `ref.py` has it in the softmax."""

    name, words, rank = "sinks", "the sink", 90
    kind, axes, learned = "tensor", "h", True
    off_values = ("None", NEVER_OFF)

    @classmethod
    def from_case(cls, case: Case, draw: Draw) -> Tensor | None:
        return draw.normal("sinks", case.heads) * 2 + 1 if case.sinks else None

    def neutral(self) -> Tensor:
        return torch.zeros_like(self.value)

    def source(self, call: "Call") -> str:
        return "S = torch.cat((S, sinks64[:, None, None].expand(-1, len(Q), 1)), -1)"
