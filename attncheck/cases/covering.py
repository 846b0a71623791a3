"""Covering arrays under constraints: few rows in which every pair (or triple) of values appears."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, product

from attncheck.cases.rng import Rng

Row = tuple[int, ...]  # one level for each factor
Cell = tuple[int, int]  # (factor, level)
# For a row, None if it is forbidden, else the factors whose level has an effect in it.
Judge = Callable[[Row], Sequence[int] | None]

_ATTEMPTS = 200  # random rows tried around a combination before it counts as impossible


def covering_rows(levels: Sequence[int], strength: int, judge: Judge, rng: Rng) -> Iterator[Row]:
    """Greedy: start each row from an uncovered combination, then set one factor at a time to cover the most."""
    strength = min(strength, len(levels))
    wanted = [
        tuple(zip(factors, picked, strict=True))
        for factors in combinations(range(len(levels)), strength)
        for picked in product(*(range(levels[f]) for f in factors))
    ]
    uncovered = set(wanted)
    impossible: set[tuple[Cell, ...]] = set()

    for cells in rng.shuffled(wanted):
        if cells not in uncovered:
            continue
        hopeless = any(pair in impossible for pair in combinations(cells, 2))
        row = None if hopeless else _row_around(cells, levels, judge, rng)
        if row is None:
            uncovered.discard(cells)
            if strength > 2 and not hopeless:  # one bad pair rules out many triples
                impossible.update(p for p in combinations(cells, 2) if _row_around(p, levels, judge, rng) is None)
            continue
        fixed = {factor for factor, _ in cells}
        for factor in rng.shuffled([f for f in range(len(levels)) if f not in fixed]):
            row = _best_level(row, factor, fixed, levels[factor], strength, uncovered, judge, rng)
        uncovered.difference_update(combinations([(f, row[f]) for f in judge(row) or ()], strength))
        yield row


def _row_around(cells: Sequence[Cell], levels: Sequence[int], judge: Judge, rng: Rng) -> Row | None:
    """An allowed row in which all the cells have an effect."""
    fixed = dict(cells)
    for attempt in range(_ATTEMPTS if len(fixed) < len(levels) else 1):
        # Configs list the plainest value first, so every other attempt leans towards it.
        row = tuple(
            fixed[f] if f in fixed else 0 if attempt % 2 and rng.below(2) else rng.below(count)
            for f, count in enumerate(levels)
        )
        effective = judge(row)
        if effective is not None and fixed.keys() <= set(effective):
            return row
    return None


def _best_level(
    row: Row,
    factor: int,
    fixed: set[int],
    count: int,
    strength: int,
    uncovered: set[tuple[Cell, ...]],
    judge: Judge,
    rng: Rng,
) -> Row:
    others = [(f, row[f]) for f in judge(row) or () if f != factor]
    partners = list(combinations(others, strength - 1))

    def gain(level: int) -> int:
        return sum(tuple(sorted((*cells, (factor, level)))) in uncovered for cells in partners)

    for level in sorted(rng.shuffled(range(count)), key=gain, reverse=True):
        candidate = (*row[:factor], level, *row[factor + 1 :])
        effective = judge(candidate)
        if effective is not None and fixed <= set(effective):
            return candidate
    return row
