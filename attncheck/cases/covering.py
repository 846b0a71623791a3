"""Covering arrays under constraints: few rows in which every pair (or triple) of values appears."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, product

from attncheck.cases.rng import Rng

Row = tuple[int, ...]  # one level for each factor
Cell = tuple[int, int]  # (factor, level)
# Returns the factors whose level has an effect in a row, or None if the row is forbidden.
ActiveFactors = Callable[[Row], Sequence[int] | None]

_ATTEMPTS = 200  # random rows tried around a combination before it counts as impossible


def covering_rows(levels: Sequence[int], strength: int, active_in: ActiveFactors, rng: Rng) -> Iterator[Row]:
    """Yields allowed rows that cover every possible combination of `strength` levels.

    The search is greedy: a row starts from an uncovered combination, and each other factor is set to cover the most.
    """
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
        row = None if hopeless else _row_around(cells, levels, active_in, rng)
        if row is None:
            uncovered.discard(cells)
            if strength > 2 and not hopeless:  # one bad pair rules out many triples
                impossible.update(p for p in combinations(cells, 2) if _row_around(p, levels, active_in, rng) is None)
            continue
        fixed = {factor for factor, _ in cells}
        for factor in rng.shuffled([f for f in range(len(levels)) if f not in fixed]):
            row = _best_level(row, factor, fixed, levels[factor], strength, uncovered, active_in, rng)
        uncovered.difference_update(combinations([(f, row[f]) for f in active_in(row) or ()], strength))
        yield row


def _row_around(cells: Sequence[Cell], levels: Sequence[int], active_in: ActiveFactors, rng: Rng) -> Row | None:
    """Returns an allowed row in which all the cells have an effect, or None if none is found."""
    fixed = dict(cells)
    for attempt in range(_ATTEMPTS if len(fixed) < len(levels) else 1):
        # Configs list the plainest value first, so every other attempt leans towards it.
        row = tuple(
            fixed[f] if f in fixed else 0 if attempt % 2 and rng.below(2) else rng.below(count)
            for f, count in enumerate(levels)
        )
        effective = active_in(row)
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
    active_in: ActiveFactors,
    rng: Rng,
) -> Row:
    others = [(f, row[f]) for f in active_in(row) or () if f != factor]
    partners = list(combinations(others, strength - 1))

    def gain(level: int) -> int:
        return sum(tuple(sorted((*cells, (factor, level)))) in uncovered for cells in partners)

    for level in sorted(rng.shuffled(range(count)), key=gain, reverse=True):
        candidate = (*row[:factor], level, *row[factor + 1 :])
        effective = active_in(candidate)
        if effective is not None and fixed <= set(effective):
            return candidate
    return row
