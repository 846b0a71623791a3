"""Sequences in one run of slots, with unused ones before, between and after them."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from torch import Tensor

from attncheck.cases import Case
from attncheck.inputs.placements.base import Placement, Room


class Gappy(Placement):
    has_batch_axis, token_major = False, True

    @property
    def marker(self) -> str:
        return "kv_starts" if self.side == "k" else ""

    def arrange(self, lens: list[int], longest: int, case: Case) -> tuple[Room, dict[str, Any]]:
        starts = list(accumulate((keys + 1 + (5 * b + 2) % 11 for b, keys in enumerate(lens)), initial=3))
        return (1, starts[-1]), {"kv_lens": lens, "kv_starts": starts[:-1]}

    def slots(self, metadata: Mapping[str, Tensor], room: Room, position: Tensor) -> Tensor:
        return metadata["kv_starts"][:, None] + position

    def source(self) -> str:
        return "x[kv_starts[b] : kv_starts[b] + kv_lens[b]]"
