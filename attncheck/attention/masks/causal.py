"""The causal mask."""

import math
from typing import TYPE_CHECKING

from torch import Tensor

from attncheck.attention.block import Block
from attncheck.attention.option import Mask

if TYPE_CHECKING:
    from attncheck.inputs import Call


class Causal(Mask):
    """Hides the keys after a query's diagonal. The value, "top_left" or "bottom_right", also places that diagonal."""

    name, words, rank, off = "causal", "the causal mask", 50, "none"
    is_band = True

    @property
    def reach(self) -> tuple[float, float]:
        return math.inf, 0

    def visible(self, block: Block) -> Tensor:
        return block.key <= block.diagonal

    def source(self, call: "Call") -> str:
        return "S = S.masked_fill(j > i, -torch.inf)"
