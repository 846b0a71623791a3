"""Chunked attention."""

from typing import TYPE_CHECKING

from torch import Tensor

from attncheck.attention.block import Block
from attncheck.attention.option import Mask

if TYPE_CHECKING:
    from attncheck.inputs import Call


class Chunk(Mask):
    """Leaves visible the keys in the same run of this many as a query's diagonal."""

    name, words, rank, off = "chunk", "the chunk mask", 52, 0
    off_values, example = ("0", "None"), 48

    def key_range(self, block: Block) -> tuple[float, float]:
        lowest, highest = block.diagonal_range
        return lowest // self.value * self.value, (highest // self.value + 1) * self.value

    def visible(self, block: Block) -> Tensor:
        return block.key // self.value == block.diagonal // self.value

    def source(self, call: "Call") -> str:
        return f"S = S.masked_fill(j // {self.value} != i // {self.value}, -torch.inf)"
