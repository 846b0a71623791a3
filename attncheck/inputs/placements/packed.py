"""Sequences end to end, with their offsets."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from torch import Tensor

from attncheck.cases import Case
from attncheck.inputs.placements.base import Placement, Room


class Packed(Placement):
    has_batch_axis, token_major = False, True

    @property
    def marker(self) -> str:
        return f"cu_seqlens_{self.side}"

    def arrange(self, lens: list[int], longest: int, case: Case) -> tuple[Room, dict[str, Any]]:
        return (1, sum(lens)), {self.marker: [0, *accumulate(lens)]}

    def slots(self, metadata: Mapping[str, Tensor], room: Room, position: Tensor) -> Tensor:
        return metadata[self.marker][:-1, None] + position

    def source(self) -> str:
        return f"x[{self.marker}[b] : {self.marker}[b + 1]]"
