"""Each sequence in some row of a cache that has spare rows, as FlashAttention's `cache_batch_idx` has it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from attncheck.cases import Case
from attncheck.cases.rng import Rng
from attncheck.inputs.placements.base import Placement, Room

_SPARE_ROWS = 2


class Indexed(Placement):
    def arrange(self, lens: list[int], longest: int, case: Case) -> tuple[Room, dict[str, Any]]:
        total = len(lens) + _SPARE_ROWS
        rows = Rng(case.seed, "rows", total).shuffled(range(1, total))  # the first sequence is never in its own row
        return (total, longest), {"kv_lens": lens, "kv_rows": rows[: len(lens)]}

    def slots(self, metadata: Mapping[str, Tensor], room: Room, position: Tensor) -> Tensor:
        return metadata["kv_rows"][:, None].long() * room[1] + position

    def source(self) -> str:
        return "x[kv_rows[b], : kv_lens[b]]"
