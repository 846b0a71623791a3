"""Counts what the judged cases have covered, to prefer cases that add to it and to report it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations

from attncheck.cases import Case
from attncheck.fuzz.draws import options_of, variant_of
from attncheck.text import count

_TILE = 64
_NEW_REMAINDER = 0.1  # what it adds to the novelty


def _edge(number: int, tile: int) -> int:
    """Returns the distance from the nearest edge of a tile, or 2 for any that is further than 1."""
    return min((number + 1) % tile - 1, 2)


def _traits(case: Case) -> list[object]:
    """Returns what is likely to decide which paths of a kernel a case takes."""
    return [
        *(("dtype", case.dtype), ("causal", case.causal), ("storage", case.storage, case.page_size.bit_length())),
        ("dim", (case.dim - 1).bit_length(), case.dim == case.v_dim),
        ("group", (case.group - 1).bit_length()),
        ("q_len", case.q_len.bit_length() // 2, _edge(case.q_len, _TILE // 2)),
        ("kv_len", case.kv_len.bit_length() // 2, _edge(case.kv_len, _TILE // 2)),
        ("diagonal", case.kv_len < case.q_len, _edge(case.kv_len - case.q_len, _TILE // 2)),
        *((axis, value if isinstance(value := getattr(case, axis), str) else True) for axis in options_of(case)),
    ]


def _remainders(case: Case) -> dict[str, int]:
    lengths = {"q_len": case.q_len, "kv_len": case.kv_len, "kv_len-q_len": case.kv_len - case.q_len}
    return {name: length % _TILE for name, length in lengths.items()}


def _sizes(case: Case) -> Iterator[tuple[str, int]]:
    yield from ((axis, getattr(case, axis)) for axis in ("q_len", "kv_len", "dim", "batch", "heads", "group"))
    yield from [("page_size", case.page_size)] if case.paged else []
    yield from (("window", side) for side in case.window if side >= 0)


class Coverage:
    def __init__(self) -> None:
        self.variants: dict[tuple[object, ...], list[Case]] = defaultdict(list)  # with the cases judged in each
        self._pairs: Counter[tuple[object, object]] = Counter()
        self._sizes: dict[str, set[int]] = defaultdict(set)
        self._remainders: dict[str, set[int]] = defaultdict(set)

    def add(self, case: Case) -> None:
        self.variants[variant_of(case)].append(case)
        self._pairs.update(combinations(_traits(case), 2))
        for name, size in _sizes(case):
            self._sizes[name].add(size)
        for name, remainder in _remainders(case).items():
            self._remainders[name].add(remainder)

    def novelty(self, case: Case) -> float:
        """Returns more the less often the pairs of a case's traits have been judged, and more for a new remainder."""
        pairs = list(combinations(_traits(case), 2))
        new = sum(remainder not in self._remainders[name] for name, remainder in _remainders(case).items())
        return sum(1 / (1 + self._pairs[pair]) for pair in pairs) / len(pairs) + _NEW_REMAINDER * new

    def __str__(self) -> str:
        ranges = (
            f"{name} {min(found):,}" + (f" to {max(found):,} ({len(found):,} values)" if len(found) > 1 else "")
            for name, found in self._sizes.items()
        )
        remainders = ", ".join(f"{len(found)} of {name}" for name, found in self._remainders.items())
        return f"{count(len(self.variants), 'variant')}; {', '.join(ranges)}; remainders modulo {_TILE}: {remainders}"
