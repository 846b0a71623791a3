"""Index lists: each query names the keys, or the blocks of keys, that it attends to."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attncheck.attention.block import Block
from attncheck.attention.option import Additive, Option, Sequences
from attncheck.attention.random import Draw
from attncheck.cases import Case
from attncheck.cases.lengths import sequence_lengths
from attncheck.errors import UsageError

if TYPE_CHECKING:
    from attncheck.attention.problem import Problem
    from attncheck.inputs import Call

HOLE = -1
# These primes exceed every length, so that steps of one of them visit each candidate once before any comes again.
_PRIMES = tuple(2**31 + offset for offset in (11, 45, 65, 95, 129, 135, 165, 209))
_HOLE_SHARE = 0.3


class ListBlock(Option):
    """The number of keys that one entry of an index list stands for."""

    name, words, rank, off = "list_block", "the block size of the index lists", 1, 1
    off_values, example = ("1", "None"), 16

    def source(self, call: "Call") -> str:
        return ""  # the lists' own statements have it


class IndexLists(Additive):
    """int32 (B, Sq, 1 or Hk, topk): for each query, keys or blocks of keys of its own sequence.

    An entry that is negative or past the sequence's end is a hole. A key that is listed n times counts n times, which
    is the same as adding log n to its score.
    """

    name, words, rank = "index_lists", "the index lists", 22
    kind, example = "tensor", "shared"
    by_query = couples_queries = hides_keys = True

    @classmethod
    def from_case(cls, case: Case, draw: Draw) -> Tensor | None:
        if case.index_lists == "none":
            return None
        rows = case.batch, case.q_len, 1 if case.index_lists == "shared" else case.kv_heads, 1
        lists = _distinct_entries(case, draw, rows)
        entry, valid = torch.arange(case.topk, device=draw.device), lists != HOLE
        if case.list_order == "repeats":
            lists = lists[..., torch.where(entry % 4 == 3, entry // 2, entry)].where(valid, HOLE)
        if case.list_order == "sorted":
            lists = lists.where(valid, case.kv_len).sort().values.where(valid, HOLE)
        return (lists if case.list_holes == "end" else _with_holes(lists, case, draw, rows)).int()

    @classmethod
    def from_user(cls, value: Any, problem: "Problem") -> Tensor:
        if value.is_floating_point() or value.dtype == torch.bool:
            raise UsageError(f"index_lists has dtype {value.dtype}; expected integers, with -1 for a hole")
        return value.long().clamp(HOLE, problem.shape[3]).int()

    def as_axes(self, problem: "Problem") -> dict[str, Any]:
        return {"index_lists": "shared" if self.value.shape[2] == 1 else "kv_head", "topk": self.value.shape[3]}

    def part(self, batch: Sequences, rows: slice, keys: slice) -> Tensor:
        assert not keys.start, "the entries count from the first key"
        return self.value[batch, rows]

    def with_heads(self, order: Tensor) -> Tensor:
        return self.value.index_select(2, order * self.value.shape[2] // len(order))

    def _counts(self, block: Block) -> Tensor:
        """Returns how often each key is listed, as (b, 1 or H, n, m)."""
        size = block.problem.list_block
        first, last = block.keys.start // size, (block.keys.stop - 1) // size
        counts = _tally(self.value[block.batch, block.rows].transpose(1, 2) - first, last + 1 - first)
        counts, lists = counts[..., block.key.flatten() // size - first], self.value.shape[2]
        return counts if lists == 1 else counts.repeat_interleave(block.problem.shape[1] // lists, 1)

    def term(self, block: Block, dtype: torch.dtype) -> Tensor:
        return self._counts(block).to(dtype).log()

    def visible(self, block: Block) -> Tensor:
        return self._counts(block) > 0

    def source(self, call: "Call") -> str:
        block = f" // {call.list_block}" if call.list_block > 1 else ""
        return (
            "entries = queries(index_lists, b).permute(2, 1, 0)[..., None]  # (topk, lists, n, 1)\n"
            f"count = sum(entry == torch.arange(len(K), device=device){block} for entry in entries)\n"
            "count = count.repeat_interleave(len(S) // len(count), 0)  # a key that is listed twice counts twice\n"
            "S = (S + count.double().log()).masked_fill(count == 0, -torch.inf)"
        )


def listed_keys(problem: "Problem") -> Tensor:
    """Returns bool (B, Sk): the keys that a list of their sequence names."""
    lists = problem.index_lists.where(problem.used_queries()[..., None, None], HOLE).flatten(1)
    blocks = torch.arange(problem.shape[3], device=lists.device) // problem.list_block
    return _tally(lists, math.ceil(problem.shape[3] / problem.list_block))[:, blocks] > 0


def _tally(entries: Tensor, bound: int) -> Tensor:
    """Returns how often each number in [0, bound) occurs along the last axis."""
    inside = entries.long().where((entries >= 0) & (entries < bound), bound)
    counts = entries.new_zeros((*entries.shape[:-1], bound + 1))
    return counts.scatter_add_(-1, inside, torch.ones_like(entries))[..., :bound]


def _distinct_entries(case: Case, draw: Draw, rows: tuple[int, ...]) -> Tensor:
    """Returns lists without repeats that are as full as they can be. No tensor here has an axis for the keys."""
    queries, keys = torch.tensor(sequence_lengths(case), device=draw.device).view(-1, 2, 1, 1, 1).unbind(1)
    last_seen = keys - 1
    if case.causal != "none":
        query = torch.arange(case.q_len, device=draw.device).view(1, -1, 1, 1)
        last_seen = (query + (0 if case.causal == "top_left" else keys - queries)).minimum(last_seen).clamp(min=-1)
    own = last_seen // case.list_block
    candidates = ((keys - 1) // case.list_block if case.list_order == "future" else own) + 1

    def below(name: str, bound: Tensor) -> Tensor:
        return draw.integers(name, 2**16, *rows) * bound // 2**16

    # As in models, a list of blocks always names the query's own, which is the one that may be partly visible.
    named = own if case.list_block > 1 or case.list_order == "future" else below("list_start", candidates)
    step = torch.tensor(_PRIMES, device=draw.device)[draw.integers("list_step", len(_PRIMES), *rows)]
    entry = torch.arange(case.topk, device=draw.device)
    lists = (named + step * (entry - below("list_place", candidates.clamp(max=case.topk)))) % candidates.clamp(min=1)
    return lists.where(entry < candidates, HOLE)


def _with_holes(lists: Tensor, case: Case, draw: Draw, rows: tuple[int, ...]) -> Tensor:
    """Scatters holes. In a third of the lists they fill the first half, and another third are rotated."""
    entry, count = torch.arange(case.topk, device=draw.device), (lists != HOLE).sum(-1, keepdim=True)
    kind = draw.integers("list_kind", 3, *rows)
    holes = (draw.uniform("list_holes", *lists.shape) < _HOLE_SHARE) | ((kind == 1) & (entry <= count // 2))
    lists = lists.masked_fill(holes & (entry != count - 1), HOLE)
    lists = lists.gather(-1, (entry + draw.integers("list_turn", case.topk, *rows) * (kind == 2)) % case.topk)
    if case.list_holes == "rows":
        sequence, query = (torch.arange(size, device=draw.device) for size in rows[:2])
        lists[(sequence[:, None] + query) % 3 == 1] = HOLE
    return lists
