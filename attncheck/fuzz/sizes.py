"""Draws numbers over whole ranges, leaning on the edges of tiles and on sizes that coincide."""

from collections.abc import Sequence

from attncheck.cases.rng import Rng

_TILES = (8, 16, 16, 32, 32, 64, 64, 64, 128, 128, 256)
_OFF_BY = (-2, -1, -1, 0, 0, 0, 1, 1, 2)


def percent(rng: Rng, share: int) -> bool:
    """Returns True this many times in a hundred."""
    return rng.below(100) < share


def spread(rng: Rng, most: int) -> int:
    """Returns a number from 1 to `most`. Each range from a power of two to the next is as likely as any other."""
    low = 1 << rng.below(max(most, 1).bit_length())
    return low + rng.below(max(min(low, most - low + 1), 1))


def near(rng: Rng, number: int) -> int:
    return number + rng.choice(_OFF_BY)


def size(rng: Rng, most: int, others: Sequence[int] = ()) -> int:
    """Returns a size from 1 to `most`: at the edge of a tile, at a multiple of one of the other sizes, or any."""
    way, usable = rng.below(100), [other for other in others if 1 < other <= most]
    if way < 55:
        unit = rng.choice(usable if usable and way < 25 else [tile for tile in _TILES if tile <= max(most, 8)])
        drawn = near(rng, unit * spread(rng, most // unit))
    else:
        drawn = spread(rng, most) if way < 70 else 1 + rng.below(most)
    return min(max(drawn, 1), most)


def lengths(rng: Rng, most: int, others: Sequence[int] = ()) -> tuple[int, int]:
    """Returns the numbers of queries and keys: equal, of a decode step, a chosen distance apart, or unrelated."""
    way, keys = rng.below(100), size(rng, most, others)
    if way < 18:
        return keys, keys
    if way < 30:
        return 1, keys
    if way < 42:
        return 1 + spread(rng, 31), keys
    if way < 70:
        longer = keys + size(rng, most, others)
        return (keys, longer) if way < 63 else (longer, keys)
    return size(rng, rng.choice((most, min(most, 300))), [keys, *others]), keys


def head_size(rng: Rng) -> int:
    """Returns a head size. Most kernels take only multiples of 8, up to 128 or 256."""
    way = rng.below(100)
    if way < 30:
        return rng.choice((16, 32, 64, 64, 128, 128, 256))
    if way < 75:
        return 8 * (1 + rng.below(rng.choice((8, 16, 32))))
    return size(rng, rng.choice((64, 64, 130, 260, 580)))


def count(rng: Rng, most: int) -> int:
    """Returns a number of sequences or heads. It is nearly always small, since the cost of a case grows with it."""
    way = rng.below(100)
    if way < 82:
        return min(rng.choice((1, 1, 1, 2, 2, 3, 4)), most)
    return size(rng, min(most, 17) if way < 94 else most)
