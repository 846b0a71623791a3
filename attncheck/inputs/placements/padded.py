"""Each sequence in its own row of the batch, with unused slots after its end."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attncheck.cases import Case
from attncheck.inputs.placements.base import Placement, Room


class Padded(Placement):
    @property
    def marker(self) -> str:
        return self.lens_name

    def arrange(self, lens: list[int], longest: int, case: Case) -> tuple[Room, dict[str, Any]]:
        return (len(lens), longest), {self.lens_name: lens}

    def slots(self, metadata: Mapping[str, Tensor], room: Room, position: Tensor) -> Tensor:
        sequence = torch.arange(len(metadata[self.lens_name]), device=position.device)
        return (sequence % room[0] * room[1])[:, None] + position  # a batch of one serves all sequences

    def source(self) -> str:
        return f"x[b, : {self.lens_name}[b]]"
