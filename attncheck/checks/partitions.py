"""How context parallelism deals a sequence to its ranks, and the plain calls into which attention then falls."""

from collections.abc import Iterator
from typing import NamedTuple

from attncheck.cases import Case


class Piece(NamedTuple):
    """One call: a rank's queries against a rank's keys, without those that the causal mask hides from each other."""

    rows: list[int]
    keys: list[int]
    is_causal: bool  # it then has as many queries as keys


def shares(length: int, partition: str, ranks: int) -> list[list[int]]:
    """Returns the positions that each rank holds."""
    if partition == "strided":
        return [list(range(rank, length, ranks)) for rank in range(ranks)]
    count = ranks if partition == "ring" else 2 * ranks
    chunks = [list(range(length * i // count, length * (i + 1) // count)) for i in range(count)]
    return chunks if partition == "ring" else [chunks[rank] + chunks[-1 - rank] for rank in range(ranks)]


def pieces(case: Case, keys: list[int]) -> Iterator[Piece]:
    """Yields the calls on one rank's keys. No query is in two of them."""
    offset = case.kv_len if case.causal == "none" else case.kv_len - case.q_len  # query i sees the keys up to i + this
    for share in shares(case.q_len, case.partition, case.ranks):
        if rows := [row for row in share if row + offset >= keys[0]]:
            seen = [key for key in keys if key <= rows[-1] + offset]
            yield Piece(rows, seen, is_causal=seen[-1] > rows[0] + offset)
