"""A grid: values for some axes, and a strategy that crosses them into cases."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import combinations, product
from typing import Any

from attncheck.cases.case import DEFAULTS, Case, Nonsense
from attncheck.cases.covering import Row, covering_rows
from attncheck.cases.rng import Rng
from attncheck.cases.selector import Selector
from attncheck.errors import UsageError

STRATEGIES = ("product", "pairwise", "3-wise", "random")
MAX_CASES = 2_000_000  # in one suite
MAX_COMBINATIONS = 200_000  # pairs or triples in one covering array, which keeps planning under a minute
_STRENGTH = {"pairwise": 2, "3-wise": 3}
_DRAWS_PER_CASE = 50  # before a random grid counts as exhausted

Level = Mapping[str, Any]  # values for one axis, or for several that move together


@dataclass(frozen=True)
class Grid:
    factors: Sequence[Sequence[Level]]
    strategy: str = "product"
    count: int = 100  # cases of a random grid
    where: Selector = field(default_factory=Selector)

    @property
    def bound(self) -> int:
        """An upper bound on the number of cases, known without making any."""
        sizes = [len(levels) for levels in self.factors]
        if self.strategy in _STRENGTH:
            return sum(map(math.prod, combinations(sizes, min(_STRENGTH[self.strategy], len(sizes)))))
        return min(self.count, math.prod(sizes)) if self.strategy == "random" else math.prod(sizes)

    def cases(self) -> Iterator[Case]:
        """Cases in a fixed order. One may come twice, where an axis has no effect."""
        limit = MAX_COMBINATIONS if self.strategy in _STRENGTH else MAX_CASES
        if self.bound > limit:
            raise UsageError(f"this {self.strategy} grid has {self.bound:,} combinations; the limit is {limit:,}")
        if self.strategy == "random":
            return self._random()
        if self.strategy == "product":
            return filter(None, map(self._case, product(*self.factors)))
        return self._covering()

    def why_empty(self) -> str:
        try:
            Case(**_merged([levels[0] for levels in self.factors]))
        except Nonsense as reason:
            return str(reason)
        return f"none matches {self.where}"

    def _case(self, levels: Sequence[Level]) -> Case | None:
        try:
            case = Case(**_merged(levels))
        except Nonsense:
            return None
        return case if self.where.matches(case) else None

    def _random(self) -> Iterator[Case]:
        rng = Rng("random", *map(len, self.factors))
        found: dict[Case, None] = {}
        for _ in range(self.bound * _DRAWS_PER_CASE):
            if case := self._case([rng.choice(levels) for levels in self.factors]):
                found[case] = None
            if len(found) == self.count:
                break
        return iter(found)

    def _covering(self) -> Iterator[Case]:
        constant = [levels[0] for levels in self.factors if len(levels) == 1]
        varied = [levels for levels in self.factors if len(levels) > 1]

        def case_of(row: Row) -> Case | None:
            return self._case([*constant, *(levels[i] for levels, i in zip(varied, row, strict=True))])

        @lru_cache(maxsize=1024)
        def judge(row: Row) -> list[int] | None:
            case = case_of(row)
            return case and [f for f, i in enumerate(row) if _has_effect(varied[f][i], case)]

        sizes = [len(levels) for levels in varied]
        rows = covering_rows(sizes, _STRENGTH[self.strategy], judge, Rng(self.strategy, *sizes))
        return filter(None, map(case_of, rows))


def _merged(levels: Sequence[Level]) -> dict[str, Any]:
    return {axis: value for level in levels for axis, value in level.items()}


def _has_effect(level: Level, case: Case) -> bool:
    """False where the case reset a value to its default."""
    return all(value == DEFAULTS[axis] or getattr(case, axis) != DEFAULTS[axis] for axis, value in level.items())
