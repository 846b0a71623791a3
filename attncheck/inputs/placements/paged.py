"""Sequences in the pages of a pool, with a table of each one's pages."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from attncheck.cases import Case
from attncheck.cases.rng import Rng
from attncheck.inputs.placements.base import Placement, Room

_SPARE_PAGES = 2


def shared_pages(case: Case) -> int:
    """Returns how many leading pages all sequences have in common."""
    return -(-(case.kv_len // case.page_size) // 2) if case.paged and case.pages == "shared" else 0


class Paged(Placement):
    token_major = True

    @property
    def marker(self) -> str:
        return "page_table" if self.side == "k" else ""

    def arrange(self, lens: list[int], longest: int, case: Case) -> tuple[Room, dict[str, Any]]:
        needed = [-(-keys // case.page_size) for keys in lens]
        shared = min(shared_pages(case), max(needed))
        total = shared + sum(max(count - shared, 0) for count in needed) + _SPARE_PAGES
        free = iter(range(total) if case.pages == "ordered" else Rng(case.seed, "pages", total).shuffled(range(total)))
        if case.index_lists != "none":  # a hole that is read as slot 0 or as slot -1 then meets a spare page
            free = iter([*(page for page in free if 0 < page < total - 1), 0])
        prefix = [next(free) for _ in range(shared)]
        rows = [prefix[:count] + [next(free) for _ in range(count - shared)] for count in needed]
        spare = next(free)
        table = [row + [spare] * (max(*needed, 1) - len(row)) for row in rows]
        return (total, case.page_size), {"kv_lens": lens, "page_table": table}

    def slots(self, metadata: Mapping[str, Tensor], room: Room, position: Tensor) -> Tensor:
        table, page_size = metadata["page_table"], room[1]
        return table[:, (position // page_size).clamp(max=table.shape[1] - 1)].long() * page_size + position % page_size

    def source(self) -> str:
        return "x[page_table[b].long()].flatten(0, 1)[: kv_lens[b]]"
