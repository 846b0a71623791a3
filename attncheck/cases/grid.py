"""A grid: values for some axes, and a strategy that crosses them into cases."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

from attncheck.cases.axes import AXES, DEFAULTS, WINDOW_SIDES
from attncheck.cases.case import Case, InvalidCase
from attncheck.cases.covering import Row, covering_rows
from attncheck.cases.readers import OPEN
from attncheck.cases.rng import Rng
from attncheck.cases.selector import Selector
from attncheck.errors import UsageError

T = TypeVar("T")
U = TypeVar("U")

STRATEGIES = ("product", "pairwise", "3-wise", "random")
MAX_CASES = 2_000_000  # in one suite
MAX_COMBINATIONS = 200_000  # pairs or triples in one covering array, which keeps planning under a minute
_STRENGTH = {"pairwise": 2, "3-wise": 3}
_DRAWS_PER_CASE = 50  # before a random grid counts as exhausted
_MAX_REJECTED = 500_000  # combinations that a random or covering grid may try in vain: some seconds
_PLAIN = DEFAULTS | dict.fromkeys(WINDOW_SIDES, OPEN)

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
            return sum(map(math.prod, itertools.combinations(sizes, min(_STRENGTH[self.strategy], len(sizes)))))
        return min(self.count, math.prod(sizes)) if self.strategy == "random" else math.prod(sizes)

    def cases(self) -> Iterator[Case]:
        """Yields the cases in a fixed order. One may come twice, where an axis has no effect."""
        limit = MAX_COMBINATIONS if self.strategy in _STRENGTH else MAX_CASES
        if self.bound > limit:
            raise UsageError(f"this {self.strategy} grid has {self.bound:,} combinations; the limit is {limit:,}")
        self._require_effects()
        if self.strategy == "random":
            return self._random()
        if self.strategy == "product":
            return filter(None, map(self._case, _product(self.factors)))
        return self._covering()

    def why_empty(self) -> str:
        try:
            Case.draft(_merged([levels[0] for levels in self.factors])).validated()
        except InvalidCase as reason:
            return str(reason)
        except UsageError:
            pass  # `where` left this case out
        return f"none matches {self.where}"

    def _require_effects(self) -> None:
        """Raises if an axis would be reset in every case, since the grid would not test what it seems to."""
        levels = [level for factor in self.factors for level in factor]
        given = {axis for level in levels for axis, value in level.items() if value != _PLAIN[axis]}
        for axis in sorted(given & AXES.keys()):
            needs = AXES[axis].needs
            if needs and not any(needs[0](Case.unsettled(dict(level))) for level in levels):
                raise UsageError(f"{axis} has no effect without {needs[1]}")

    def _case(self, values: dict[str, Any]) -> Case | None:
        case = Case.draft(values)
        try:
            return case.validated() if self.where.matches(case) else None
        except InvalidCase:
            return None

    def _random(self) -> Iterator[Case]:
        rng, attempt = Rng("random", *map(len, self.factors)), _giving_up(self._case)
        found: dict[Case, None] = {}
        for _ in range(self.bound * _DRAWS_PER_CASE):
            if case := attempt(_merged([rng.choice(levels) for levels in self.factors])):
                found[case] = None
            if len(found) == self.bound:
                break
        return iter(found)

    def _covering(self) -> Iterator[Case]:
        constant = [levels[0] for levels in self.factors if len(levels) == 1]
        varied = [levels for levels in self.factors if len(levels) > 1]

        def case_of(row: Row) -> Case | None:
            return self._case(_merged([*constant, *(levels[i] for levels, i in zip(varied, row, strict=True))]))

        @lru_cache(maxsize=1024)
        def judge(row: Row) -> list[int] | None:
            case = case_of(row)
            return None if case is None else [f for f, i in enumerate(row) if _has_effect(varied[f][i], case)]

        sizes = [len(levels) for levels in varied]
        rows = covering_rows(sizes, _STRENGTH[self.strategy], _giving_up(judge), Rng(self.strategy, *sizes))
        return filter(None, map(case_of, rows))


def _giving_up(attempt: Callable[[T], U | None]) -> Callable[[T], U | None]:
    """Wraps a strategy's random attempts, so that they raise once too many combinations have been rejected."""
    rejected = itertools.count(1)

    def counted(combination: T) -> U | None:
        result = attempt(combination)
        if result is None and next(rejected) > _MAX_REJECTED:
            raise UsageError(
                f"gave up after {_MAX_REJECTED:,} combinations that make no sense or that `where` excludes;"
                ' list the axes that depend on each other together, as in "q_len,kv_len" = [[1, 8], [4, 4]]'
            )
        return result

    return counted


def _merged(levels: Sequence[Level]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for level in levels:
        values |= level
    return values


def _product(factors: Sequence[Sequence[Level]]) -> Iterator[dict[str, Any]]:
    """Yields the merged levels in the order of `itertools.product`. Each head of a combination is merged once."""
    if not factors:
        return iter([{}])
    return ({**head, **level} for head in _product(factors[:-1]) for level in factors[-1])


def _has_effect(level: Level, case: Case) -> bool:
    """Returns False if the case has reset one of the level's values to its default."""
    return all(value == _PLAIN[axis] or getattr(case, axis) != _PLAIN[axis] for axis, value in level.items())
