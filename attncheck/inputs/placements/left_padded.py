"""Each sequence in its own row of the batch, with unused slots before and after it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attncheck.cases import Case
from attncheck.cases.rng import Rng
from attncheck.inputs.placements.base import Placement, Room

_MAX_PADDING = 80  # slots: more than a usual tile


class LeftPadded(Placement):
    def arrange(self, lens: list[int], longest: int, case: Case) -> tuple[Room, dict[str, Any]]:
        rng = Rng(case.seed, "padding", len(lens))
        padding = [1 + rng.below(_MAX_PADDING) for _ in lens]
        return (len(lens), longest + _MAX_PADDING), {"kv_lens": lens, "kv_leftpad": padding}

    def slots(self, metadata: Mapping[str, Tensor], room: Room, position: Tensor) -> Tensor:
        return (torch.arange(room[0], device=position.device) * room[1] + metadata["kv_leftpad"])[:, None] + position

    def source(self) -> str:
        return "x[b, kv_leftpad[b] : kv_leftpad[b] + kv_lens[b]]"
