"""Gives a narrow backend more cases: each that it declines for its dtype or shape, moved to the nearest that it takes.

The suite's own cases are the same for every backend. A kernel for one dtype, one head size or whole tiles would meet
few of them, and most of the suite's values, masks and layouts would never reach it.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import combinations, product
from typing import Any

from attncheck.cases import Case
from attncheck.cases.axes import AXES, DEFAULTS
from attncheck.cases.checks import checks_for
from attncheck.cases.config import Work
from attncheck.cases.rng import stable_hash
from attncheck.search.engine import Search

_TILE = 128  # lengths that are a multiple of this suit nearly every kernel
_MAX_GROWN_SCORES = 2**21  # a case may grow to this many by being made square
_MAX_ANCHOR_CALLS = 24
_STORAGES = ("dense", "packed", "padded", "paged")

Axes = dict[str, Any]


class _Crashed(Exception):
    """The backend crashed or hung on a plain case, so it gets no more cases."""


class _Survey:
    """Finds what a backend takes, changing one thing at a time from a case that it is known to take."""

    def __init__(self, search: Search, *, learn: bool) -> None:
        self._search, self._learn = search, learn
        self._called: set[Case] = set()
        self.anchor = Case()

    def declared(self, case: Case) -> bool:
        return not self._search.declined([case])[0]

    def takes(self, case: Case | None) -> bool:
        if case is None or not self.declared(case):
            return False
        if not self._learn:
            return True
        self._called.add(case)
        status = self._search.result(case).status
        if status in ("crash", "timeout"):
            raise _Crashed
        return status != "unsupported"  # the others are faults, for the run to find

    def find_anchor(self, dtypes: list[str], dims: list[int], q_len: int) -> bool:
        last_call = len(self._called) + _MAX_ANCHOR_CALLS
        for storage, causal, dim, dtype in product(_STORAGES, ("none", "top_left", "bottom_right"), dims, dtypes):
            case = Case(dtype, 1, q_len, _TILE, dim=dim, causal=causal, storage=storage)
            if self.takes(case):
                self.anchor = case
                return True
            if len(self._called) >= last_call:
                break
        return False

    def takes_change(self, axes: Axes) -> bool:
        return self.takes(_changed(self.anchor, axes))

    def takes_lengths(self, q_len: int, kv_len: int) -> bool:
        """Returns whether it takes these lengths. One small call stands for all with the same remainders and order."""
        if not self.declared(self.anchor.replace(q_len=q_len, kv_len=kv_len)):
            return False
        q_like, kv_like = (_TILE + math.gcd(n, _TILE) % _TILE for n in (q_len, kv_len))
        if q_len != kv_len:
            q_like, kv_like = (q_like + 2 * _TILE, kv_like) if q_len > kv_len else (q_like, kv_like + 2 * _TILE)
        if self.anchor.q_len == 1:
            q_like = 1
        return not self._learn or self.takes_change({"q_len": q_like, "kv_len": kv_like})


def _changed(case: Case, axes: Axes) -> Case | None:
    try:
        return case.replace(**axes)
    except ValueError:
        return None


def _lengths_near(case: Case) -> Iterator[tuple[int, int]]:
    longer, shorter = max(case.q_len, case.kv_len), min(case.q_len, case.kv_len)
    side = longer if case.batch * case.heads * longer**2 <= _MAX_GROWN_SCORES else shorter
    for tile in (1, 16, 64, _TILE):
        for pair in ((case.q_len, case.kv_len), (side, side)):
            yield -(-pair[0] // tile) * tile, -(-pair[1] // tile) * tile


def _neighbours(case: Case, survey: _Survey, dtypes: list[str], dims: list[int]) -> list[Case]:
    """Returns the case moved to what the backend takes, with ever rounder lengths."""
    anchor = survey.anchor
    axes: Axes = {}
    pick = stable_hash("top up", case.replace(seed=0).id)
    if case.dtype not in dtypes and not case.fp8:
        axes["dtype"] = dtypes[pick % len(dtypes)]
    dim = case.dim if case.dim in dims else dims[pick // 7 % len(dims)]
    v_dim = case.v_dim if case.v_dim != case.dim and survey.takes_change({"v_dim": anchor.dim // 2}) else dim
    axes |= {"dim": dim, "v_dim": v_dim}
    if case.group > 1 and not survey.takes_change({"heads": 4, "kv_heads": 2}):
        axes["kv_heads"] = case.heads
    if case.causal == "none":  # for a kernel that is always causal, or that has no dense form
        axes["causal"] = anchor.causal
    elif not case.square and not survey.declared(anchor.replace(causal=case.causal, kv_len=2 * _TILE)):
        axes["causal"] = "top_left" if case.causal == "bottom_right" else "bottom_right"
    if case.storage == "dense":
        axes["storage"] = anchor.storage
    lengths = dict.fromkeys(_lengths_near(case) if anchor.q_len > 1 else [(1, case.kv_len)])
    return [moved for q, kv in lengths if (moved := _changed(case, axes | {"q_len": q, "kv_len": kv}))]


def _pairs(case: Case) -> set[tuple[object, ...]]:
    values = [(axis, getattr(case, axis)) for axis in AXES if getattr(case, axis) != DEFAULTS[axis]]
    return set(combinations(values, 2))


def extra_cases(search: Search, cases: Mapping[Case, Work], *, learn: bool) -> dict[Case, Work]:
    """Returns cases that cover pairs of values which the backend's share of `cases` does not.

    With `learn`, a few calls show what the backend refuses; otherwise its declarations are taken at their word.
    """
    try:
        nearest = _nearest(search, cases, learn=learn)
    except _Crashed:
        return {}
    covered = set().union(*(_pairs(case) for case, moved in nearest.items() if moved == case))
    extra = {}
    for case, moved in nearest.items():
        if moved is not None and moved not in cases and not _pairs(moved) <= covered:
            covered |= _pairs(moved)
            extra[moved] = Work(checks_for(moved, cases[case].checks), cases[case].skip_if_costly)
    return extra


def _nearest(search: Search, cases: Mapping[Case, Work], *, learn: bool) -> dict[Case, Case | None]:
    plain = [case for case in cases if not case.fp8 and not case.empty]
    dtypes = [dtype for dtype, _ in Counter(case.dtype for case in plain).most_common()]
    dims = [dim for dim, _ in Counter(case.dim for case in plain).most_common()]
    survey = _Survey(search, learn=learn)
    if not any(survey.find_anchor(dtypes, dims, q_len) for q_len in (_TILE, 1)):  # 1 for a decode kernel
        return {}
    dtypes = [dtype for dtype in dtypes if survey.takes_change({"dtype": dtype})]
    dims = [dim for dim in dims if survey.takes_change({"dim": dim, "v_dim": dim})]
    neighbours = {case: _neighbours(case, survey, dtypes, dims) for case in cases if not case.empty}
    # Two requests ask for all the declarations that the loop below needs.
    every = [moved for own in neighbours.values() for moved in own]
    search.declined(every)
    search.declined(survey.anchor.replace(q_len=moved.q_len, kv_len=moved.kv_len) for moved in every)
    return {
        case: next((m for m in own if survey.declared(m) and survey.takes_lengths(m.q_len, m.kv_len)), None)
        for case, own in neighbours.items()
    }
