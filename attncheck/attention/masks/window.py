"""The sliding window."""

import math
from typing import TYPE_CHECKING

from torch import Tensor

from attncheck.attention.block import Block
from attncheck.attention.option import Mask
from attncheck.cases.readers import OPEN

if TYPE_CHECKING:
    from attncheck.inputs import Call


class Window(Mask):
    """Leaves (left, right) keys visible beside a query's diagonal, and the one on it. A side of -1 is open."""

    name, words, rank, off = "window", "the window", 51, (OPEN, OPEN)
    is_band = True

    @property
    def reach(self) -> tuple[float, float]:
        left, right = (math.inf if side == OPEN else side for side in self.value)
        return left, right

    def visible(self, block: Block) -> Tensor:
        left, right = self.value
        if right == OPEN:
            return block.key >= block.diagonal - left
        below = block.key <= block.diagonal + right
        return below if left == OPEN else below & (block.key >= block.diagonal - left)

    def source(self, call: "Call") -> str:
        left, right = self.value
        sides = [term for term, side in ((f"(j < i - {left})", left), (f"(j > i + {right})", right)) if side != OPEN]
        return f"S = S.masked_fill({' | '.join(sides)}, -torch.inf)"
