"""What is malformed about a call's shapes, offsets, lengths and page table. Each function yields every fault it finds.

Tensors are (B, S, H, D) here: packed ones have a batch of 1, and a paged cache is (pages, page size, H, D).
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise

from torch import Tensor

from attncheck.inputs import Problem
from attncheck.judge.arguments import Arguments

_SHOWN = 8  # numbers of a list in a message
_SIDES = {"q": "queries", "k": "keys"}


def faults(given: Arguments, q: Tensor, k: Tensor, v: Tensor) -> list[str]:
    found = list(_shapes(q, k, v))
    if malformed := list(_ranks(given)):
        return found + malformed
    for side, x in (("q", q), ("k", k)):
        found += _offsets(given, side, x, k)
    found += _counts(given, q, k)
    found += _lengths(given, q, k)
    return found + list(_longest(given, q))


def append_faults(given: Arguments, problem: Problem) -> Iterator[str]:
    """Yields what is wrong with the new keys' lengths and with the tables of RoPE."""
    for sequence, (queries, keys) in enumerate(problem.lengths):
        if keys < queries:
            yield f"sequence {sequence} has {queries} new keys but {keys} in all; kv_lens counts the new keys too"
            break
    if "rotary_cos" not in given:
        return
    cos, sin, keys = given["rotary_cos"], given["rotary_sin"], max(keys for _, keys in problem.lengths)
    channels = problem.k.shape[3] - (problem.v.shape[3] if problem.shared_kv else 0)
    if cos.shape != sin.shape or cos.ndim != 2 or len(cos) < keys or not 0 < 2 * cos.shape[1] <= channels:
        yield (
            f"rotary_cos and rotary_sin have shapes {tuple(cos.shape)} and {tuple(sin.shape)}; each needs a row for"
            f" each of {keys} positions, and a column for each of up to {channels // 2} pairs of channels"
        )


def lengths(given: Arguments, side: str) -> list[int] | None:
    """Each sequence's used queries ("q") or keys ("k"), if the call says."""
    used, offsets = given.get("q_lens" if side == "q" else "kv_lens"), given.get(f"cu_seqlens_{side}")
    if used is not None:
        return used.tolist()
    return None if offsets is None else offsets.diff().tolist()


def _listed(numbers: list[int]) -> str:
    return str(numbers) if len(numbers) <= _SHOWN else f"{str(numbers[: _SHOWN - 1])[:-1]}, ..., {numbers[-1]}]"


def _shapes(q: Tensor, k: Tensor, v: Tensor) -> Iterator[str]:
    if q.shape[3] != k.shape[3]:
        yield f"q has dim {q.shape[3]} and k has dim {k.shape[3]}"
    if k.shape[:3] != v.shape[:3]:
        transposed = (k.shape[0], *k.shape[1:3]) == (v.shape[0], v.shape[3], v.shape[2])
        hint = ": v seems to be stored as (dim, keys)" if transposed else ""
        yield f"k has (batch, keys, heads) = {tuple(k.shape[:3])} and v has {tuple(v.shape[:3])}{hint}"
    if not (q.shape[2] and k.shape[2] and q.shape[3] and v.shape[3]):
        yield "q, k and v need at least one head and one channel"
    elif q.shape[2] % k.shape[2]:
        yield f"k's {k.shape[2]} heads do not divide q's {q.shape[2]}"


def _ranks(given: Arguments) -> Iterator[str]:
    for name in ("cu_seqlens_q", "cu_seqlens_k", "q_lens", "kv_lens"):
        if name in given and (given[name].ndim != 1 or not len(given[name])):
            yield f"{name} has shape {tuple(given[name].shape)}; expected a list of numbers"
    if "page_table" in given:
        if given["page_table"].ndim != 2:
            yield f"page_table has shape {tuple(given['page_table'].shape)}; expected (sequence, page)"
        if "kv_lens" not in given and "cu_seqlens_k" not in given:
            yield "page_table needs kv_lens, the number of keys in each sequence"


def _keys_offsets_for_queries(given: Arguments, q: Tensor) -> bool:
    ours, theirs = (given.get(f"cu_seqlens_{side}") for side in "qk")
    if ours is None or theirs is None or ours.tolist() != theirs.tolist():
        return False
    return q.shape[1] not in (int(ours[-1]), int(ours.sum()))


def _offsets(given: Arguments, side: str, x: Tensor, k: Tensor) -> Iterator[str]:
    name = f"cu_seqlens_{side}"
    if name not in given:
        return
    offsets, tokens = given[name].tolist(), x.shape[1]
    paged = side == "k" and "page_table" in given
    if x.shape[0] != 1 and not paged:
        yield f"{name} is for packed tensors (token, head, dim), but {side} has a batch of {x.shape[0]}"
        return
    if side == "q" and tokens != k.shape[1] and _keys_offsets_for_queries(given, x):
        single = tokens == len(offsets) - 1
        yield (
            f"cu_seqlens_q holds the keys' offsets: it equals cu_seqlens_k and ends at {offsets[-1]}, but q has"
            f" {tokens} tokens"
            + (f"; for one query a sequence it is {_listed([*range(tokens + 1)])}" if single else "")
        )
        return
    if offsets[0] and sum(offsets) == tokens:
        yield f"{name} holds lengths, not offsets from 0; it should be {_listed([0, *accumulate(offsets)])}"
        return
    if offsets[0]:
        mended = [0, *offsets[: -1 if offsets[-2:] == [tokens, tokens] else None]]
        hint = f"; did you mean {_listed(mended)}?" if offsets[-1] == tokens and mended == sorted(mended) else ""
        yield f"{name} does not start at 0 but at {offsets[0]}{hint}"
    for index, (before, after) in enumerate(pairwise(offsets), 1):
        if after < before:
            yield f"{name} falls from {before} to {after} at index {index}; offsets are running totals"
            break
    if offsets[-1] != tokens and not paged:
        yield f"{name} ends at {offsets[-1]}, but {side} has {tokens} tokens"


def _counts(given: Arguments, q: Tensor, k: Tensor) -> Iterator[str]:
    if "cu_seqlens_q" in given and not ({"cu_seqlens_k", "page_table", "kv_lens"} & set(given)) and k.shape[0] == 1:
        yield "cu_seqlens_q needs cu_seqlens_k; where queries and keys are the same tokens, pass it for both"
        return
    counts: dict[str, int] = {name: len(given[name]) - 1 for name in ("cu_seqlens_q", "cu_seqlens_k") if name in given}
    counts |= {name: len(given[name]) for name in ("q_lens", "kv_lens", "page_table") if name in given}
    if "cu_seqlens_q" not in given:
        counts["q"] = q.shape[0]
    if not {"cu_seqlens_k", "page_table"} & set(given) and k.shape[0] != 1:  # one sequence of keys serves all
        counts["k"] = k.shape[0]
    if len(set(counts.values())) > 1:
        yield "the number of sequences differs: " + ", ".join(f"{name} has {n}" for name, n in counts.items())


def _lengths(given: Arguments, q: Tensor, k: Tensor) -> Iterator[str]:
    table = given.get("page_table")
    for name, side, x in (("q_lens", "q", q), ("kv_lens", "k", k)):
        paged = side == "k" and table is not None
        if name not in given and not paged:
            continue
        used = lengths(given, side) or []
        room = [x.shape[1] * (given["page_table"].shape[1] if paged else 1)] * len(used)
        if f"cu_seqlens_{side}" in given and not paged:
            room = given[f"cu_seqlens_{side}"].diff().tolist()
        for index, (count, most) in enumerate(zip(used, room, strict=False)):
            if not 0 <= count <= most:
                holder = "its row of page_table" if paged else side
                yield f"sequence {index} has {count} {_SIDES[side]} by {name}, but {holder} has room for {most}"
                break
    if table is not None and k.shape[1]:
        yield from _pages(table.tolist(), lengths(given, "k") or [], *k.shape[:2])


def _pages(table: list[list[int]], keys: list[int], pages: int, page_size: int) -> Iterator[str]:
    """Entries past a sequence's last page may hold anything."""
    for sequence, (row, count) in enumerate(zip(table, keys, strict=False)):
        for index, page in enumerate(row[: max(-(-count // page_size), 0)]):
            if not 0 <= page < pages:
                yield f"page_table[{sequence}, {index}] is {page}, but the cache has pages 0 to {pages - 1}"
                return


def _longest(given: Arguments, q: Tensor) -> Iterator[str]:
    for side, noun in _SIDES.items():
        name, each = f"max_seqlen_{side}", lengths(given, side)
        if name not in given or not each or (side == "q" and max(each) > q.shape[1]):  # the offsets are at fault
            continue
        if given[name] < max(each):
            hint = "; it is a length, not the number of sequences" if given[name] == len(each) else ""
            yield f"{name} is {given[name]}, below the longest sequence, which has {max(each)} {noun}{hint}"
