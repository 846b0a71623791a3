"""Gives a narrow built-in backend more cases: each that it declines for its dtype or shape, moved to one it takes.

The suite's own cases are the same for every backend. A kernel for one dtype, one head size or whole tiles would meet
few of them, and most of the suite's values, masks and layouts would never reach it. Only declarations are asked.
"""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from attncheck.cases import Case
from attncheck.cases.checks import checks_for
from attncheck.cases.config import Work
from attncheck.cases.moves import Changes
from attncheck.cases.rng import stable_hash
from attncheck.search.anchor import WHOLE_TILES, most_common
from attncheck.search.depth import pairs_of
from attncheck.search.engine import Search

_MAX_GROWN_SCORES = 2**21  # a case may grow to this many by being made square
_STORAGES = ("dense", "packed", "padded", "paged")
_MODES = ("none", "top_left", "bottom_right")


def extra_cases(search: Search, cases: Mapping[Case, Work]) -> dict[Case, Work]:
    """Returns cases that cover pairs of values which the backend's share of `cases` does not."""
    nearest = _nearest(search, cases)
    covered = set().union(*(pairs_of(case) for case, moved in nearest.items() if moved == case))
    extra = {}
    for case, moved in nearest.items():
        if moved is not None and moved not in cases and not pairs_of(moved) <= covered:
            covered |= pairs_of(moved)
            extra[moved] = Work(checks_for(moved, cases[case].checks), cases[case].skip_if_costly)
    return extra


def _nearest(search: Search, cases: Mapping[Case, Work]) -> dict[Case, Case | None]:
    dtypes, dims = most_common(cases, "dtype"), most_common(cases, "dim")
    anchors = search.declared(
        Case(dtype, 1, q_len, WHOLE_TILES, dim=dim, causal=causal, storage=storage)
        for q_len, storage, causal, dim, dtype in product((WHOLE_TILES, 1), _STORAGES, _MODES, dims, dtypes)
    )
    if not anchors:
        return {}
    anchor = anchors[0]
    dtypes = [dtype for dtype in dtypes if _takes(search, anchor, dtype=dtype)]
    dims = [dim for dim in dims if _takes(search, anchor, dim=dim, v_dim=dim)]
    neighbours = {case: _neighbours(search, anchor, case, dtypes, dims) for case in cases if not case.empty}
    every = search.declared(moved for own in neighbours.values() for moved in own)
    reasons = search.declined(anchor.replace(q_len=moved.q_len, kv_len=moved.kv_len) for moved in every)
    taken = {moved for moved, reason in zip(every, reasons, strict=True) if not reason}
    return {case: next((moved for moved in own if moved in taken), None) for case, own in neighbours.items()}


def _takes(search: Search, anchor: Case, **changes: Any) -> bool:
    return bool(search.declared(filter(None, [anchor.changed(changes)])))


def _lengths_near(case: Case) -> Iterator[tuple[int, int]]:
    longer, shorter = max(case.q_len, case.kv_len), min(case.q_len, case.kv_len)
    side = longer if case.batch * case.heads * longer**2 <= _MAX_GROWN_SCORES else shorter
    for tile in (1, 16, 64, WHOLE_TILES):
        for pair in ((case.q_len, case.kv_len), (side, side)):
            yield -(-pair[0] // tile) * tile, -(-pair[1] // tile) * tile


def _neighbours(search: Search, anchor: Case, case: Case, dtypes: list[Any], dims: list[Any]) -> list[Case]:
    """Returns the case moved to what the backend takes, with ever rounder lengths."""
    axes: Changes = {}
    pick = stable_hash("top up", case.replace(seed=0).id)
    if case.dtype not in dtypes and not case.fp8:
        axes["dtype"] = dtypes[pick % len(dtypes)]
    dim = case.dim if case.dim in dims else dims[pick // 7 % len(dims)]
    v_dim = case.v_dim if case.v_dim != case.dim and _takes(search, anchor, v_dim=anchor.dim // 2) else dim
    axes |= {"dim": dim, "v_dim": v_dim}
    if case.group > 1 and not _takes(search, anchor, heads=4, kv_heads=2):
        axes["kv_heads"] = case.heads
    if case.causal == "none":  # for a kernel that is always causal, or that has no dense form
        axes["causal"] = anchor.causal
    elif not case.square and not _takes(search, anchor, causal=case.causal, kv_len=2 * WHOLE_TILES):
        axes["causal"] = "top_left" if case.causal == "bottom_right" else "bottom_right"
    if case.storage == "dense":
        axes["storage"] = anchor.storage
    lengths = dict.fromkeys(_lengths_near(case) if anchor.q_len > 1 else [(1, case.kv_len)])
    return [moved for q, kv in lengths if (moved := case.changed(axes | {"q_len": q, "kv_len": kv}))]
