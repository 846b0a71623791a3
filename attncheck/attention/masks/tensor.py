"""A mask that is given as a tensor."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attncheck.attention.block import Block
from attncheck.attention.option import Mask
from attncheck.attention.random import Draw
from attncheck.cases import Case

if TYPE_CHECKING:
    from attncheck.inputs import Call


class TensorMask(Mask):
    """A 4-D bool tensor that broadcasts to (B, H, Sq, Sk), True where a key is visible."""

    name, words, rank = "mask", "the mask", 53
    kind, axes, example = "tensor", "bhqk", "random"

    @classmethod
    def from_case(cls, case: Case, draw: Draw) -> Tensor | None:
        batch, heads, q_len, kv_len = case.batch, case.heads, case.q_len, case.kv_len
        if case.mask == "none":
            return None
        key = torch.arange(kv_len, device=draw.device)
        match case.mask:
            case "random":  # the first key stays, so that rows without keys are left to `rows`
                return (draw.uniform("mask", batch, heads, q_len, kv_len) < 0.7) | (key == 0)
            case "scattered":  # the same, shared by the heads
                return (draw.uniform("mask", batch, 1, q_len, kv_len) < 0.7) | (key == 0)
            case "padding":
                return key <= draw.integers("mask", kv_len, batch, 1, 1, 1)
            case "leading":  # at least half of the keys, so that a row's first tiles are hidden whole
                return key >= kv_len // 2 + draw.integers("mask", kv_len - kv_len // 2, 1, 1, q_len, 1)
            case "rows":
                row = torch.arange(q_len, device=draw.device)[:, None]
                return (row % 3 != draw.integers("mask", 3, batch, 1, 1, 1)).repeat(1, 1, 1, kv_len)
        return None  # the axis's other values are predicates

    def visible(self, block: Block) -> Tensor:
        return block.of(self.value)

    def source(self, call: "Call") -> str:
        return f"S = S.masked_fill(~{self._of_sequence('mask', call)}, -torch.inf)"
