"""The fields of a selector that follow from a case's axes and from the lengths of its sequences."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from attncheck.cases.case import Case
from attncheck.cases.lengths import sequence_lengths
from attncheck.cases.readers import OPEN

Lengths = tuple[int, int]  # the queries and keys of one sequence

# Each field, with an axis whose values are of the same kind.
DERIVED = {
    "group": "seed",
    "scores": "seed",
    "window_left": "chunk",
    "window_right": "chunk",
    "square": "sinks",
    "ragged": "sinks",
    "empty_rows": "sinks",
    "window_hides": "sinks",
    "queries": "seed",
    "keys": "seed",
}
OF_A_SEQUENCE = ("queries", "keys")
_KEEP_FIRST_KEY = ("none", "random", "scattered", "padding", "prefix")  # masks that never hide it
_MAX_DILATION = 4


@lru_cache(maxsize=2**12)
def distinct_lengths(case: Case) -> tuple[Lengths, ...]:
    if case.storage == "dense" or case.lengths == "full":
        return ((case.q_len, case.kv_len),) if case.batch else ()
    return tuple(dict.fromkeys(sequence_lengths(case)))


def may_have_empty_rows(case: Case) -> bool:
    """Returns whether some query sees no key. It errs to yes where that depends on a drawn tensor."""
    return any(_may_have_empty_row(case, *lengths) for lengths in distinct_lengths(case) if lengths[0])


def _offset(case: Case, queries: int, keys: int) -> int:
    return 0 if case.causal == "top_left" else keys - queries


def _may_have_empty_row(case: Case, queries: int, keys: int) -> bool:
    offset = _offset(case, queries, keys)
    # A draft of a tree sees its own key and none after it.
    left, right = case.window_left, case.window_right if case.causal == "none" == case.tree else 0

    def visible(query: int) -> range:
        diagonal = query + offset
        first = 0 if left == OPEN else max(diagonal - left, 0)
        stop = keys if right == OPEN else min(diagonal + right + 1, keys)
        if case.chunk:
            start = diagonal // case.chunk * case.chunk
            first, stop = max(first, start), min(stop, start + case.chunk)
        return range(first, stop)

    # Both ends of the range only move right, so the first and the last query see least.
    top, bottom = visible(0), visible(queries - 1)
    if not (top and bottom):
        return True
    if case.index_lists != "none":  # a list is drawn from the keys that causality allows
        is_narrowed = case.windowed or case.chunk or case.tree != "none" or case.mask != "none" or case.bias_inf
        return bool(is_narrowed) or case.list_holes != "end" or case.list_order == "future"
    if case.mask in _KEEP_FIRST_KEY and not case.bias_inf:
        return case.mask != "none" and (bottom.start > 0 or (case.tree != "none" and keys <= queries))
    sees_every_key = len(top) == len(bottom) == case.kv_len and case.tree == "none"
    if case.bias_inf:  # it spares the last key alone
        return not (sees_every_key and case.mask == "none")
    fits = {"leading": True, "documents": queries <= keys, "dilated": keys >= _MAX_DILATION}
    return not (sees_every_key and fits.get(case.mask, False))


def _window_hides(case: Case) -> bool:
    """Returns whether the window hides a key that the causal mask alone would show."""

    def hides(queries: int, keys: int) -> bool:
        offset = _offset(case, queries, keys)
        hides_first = case.window_left != OPEN and offset + queries - 1 > case.window_left
        hides_last = case.window_right != OPEN and offset + case.window_right < keys - 1
        return hides_first or (hides_last and case.causal == "none" == case.tree)

    return case.windowed and any(hides(*lengths) for lengths in distinct_lengths(case) if all(lengths))


_COMPUTED: dict[str, Callable[[Case], bool]] = {
    "ragged": lambda case: len(distinct_lengths(case)) > 1,
    "empty_rows": may_have_empty_rows,
    "window_hides": _window_hides,
}


def field_value(case: Case, field: str, lengths: Lengths) -> Any:
    """Returns an axis or a derived field. `queries` and `keys` are those of the sequence with these lengths."""
    if field in OF_A_SEQUENCE:
        return lengths[OF_A_SEQUENCE.index(field)]
    return _COMPUTED[field](case) if field in _COMPUTED else getattr(case, field)
