"""Finds ordinary cases that a backend gets right. Other searches change one thing at a time from these."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import product
from typing import Any

from attncheck.cases import Case
from attncheck.cases.axes import words_of
from attncheck.cases.moves import Changes
from attncheck.results.model import FAULTS, LOSSES
from attncheck.search.engine import Search

WHOLE_TILES = 128  # a length that suits nearly every kernel
STORAGES = words_of("storage")
MODES = ("none", "bottom_right", "top_left")
_DTYPES = ("fp16", "bf16", "fp32")
_DIMS = (64, 128, 32)
_SCALE = 0.125  # for a kernel whose default scale is wrong
_MAX_REFUSALS = 120  # each costs next to nothing
_MAX_LOSSES = 2
_OWN_CASES = 12  # of the suite, which are the last resort


def most_common(cases: Collection[Case], axis: str) -> list[Any]:
    """Returns the values that an axis has in the cases that are neither fp8 nor empty, the most common first."""
    counts = Counter(getattr(case, axis) for case in cases if not case.fp8 and not case.empty)
    return [value for value, _ in counts.most_common()]


def find_anchor(search: Search, probe: Case | None, cases: Collection[Case]) -> Case | None:
    """Returns a case that the backend passes, or failing that one that it accepts. `probe` is known to suit it."""
    # The probe itself may be too much work for Triton's interpreter.
    probes = [probe, probe.changed({"batch": 1}), probe.changed({"batch": 1, "q_len": 1})] if probe else []
    candidates = search.declared(dict.fromkeys([*filter(None, probes), *_candidates(cases)]))
    judged = (case for case in candidates[:_MAX_REFUSALS] if search.result(case).status in ("pass", *FAULTS))
    accepted = next(judged, None)
    if accepted is None:
        return None
    losses = 0
    for case in search.declared([accepted, *filter(None, map(accepted.changed, _alternatives(accepted)))]):
        status = search.result(case).status
        if status == "pass":
            return case
        losses += status in LOSSES
        if losses == _MAX_LOSSES or status == "timeout":
            return None
    return accepted


def _candidates(cases: Collection[Case]) -> Iterator[Case]:
    dtypes = dict.fromkeys([*most_common(cases, "dtype")[:3], *_DTYPES])
    dims = dict.fromkeys([*most_common(cases, "dim")[:3], *_DIMS])
    plain = [
        Case(dtype, 2, q_len, WHOLE_TILES, 2, dim=dim, causal=causal, storage=storage, lengths="full", page_size=page)
        for storage, causal, page, q_len, dim, dtype in product(
            STORAGES, MODES, (16, 64, 256), (WHOLE_TILES, 1), dims, dtypes
        )
    ]
    # Every storage and mode gets its turn before a second page size does.
    yield from sorted(dict.fromkeys(plain), key=lambda case: case.page_size)[: _MAX_REFUSALS * len(STORAGES)]
    ordinary = (case for case in cases if case.values == "normal" and not case.empty and not case.dropout)
    yield from sorted(ordinary, key=lambda case: (len(case.id), case.scores))[:_OWN_CASES]


def _sized(case: Case, length: int) -> Changes:
    return {"q_len": length if case.q_len == case.kv_len else min(case.q_len, length), "kv_len": length}


def _alternatives(case: Case) -> Iterator[Changes]:
    """Yields ways round a fault that happens to lie on this case."""
    yield from ({"dtype": dtype} for dtype in _DTYPES)
    yield from ({"causal": mode} for mode in MODES)
    yield {"scale": _SCALE}
    yield from (_sized(case, length) for length in (64, 16))
    one_head = {"batch": 1, "heads": 1, "kv_heads": 1}
    yield from (one_head, {"q_len": 1}, *({"dim": dim, "v_dim": dim} for dim in _DIMS))
    yield from ({"storage": storage, "lengths": "full"} for storage in STORAGES)
    yield one_head | _sized(case, 16) | {"dim": 16, "v_dim": 16}


def far_from(anchor: Case) -> list[list[Changes]]:
    """Returns two sets of changes, which between them take every size, the dtype and the storage off the anchor's."""
    dtypes = [{"dtype": dtype} for dtype in _DTYPES if dtype != anchor.dtype]
    dims = [{"dim": dim, "v_dim": dim} for dim in (32, 64, 128) if dim != anchor.dim]
    storages = [{"storage": storage, "lengths": "full"} for storage in ("packed", "paged") if storage != anchor.storage]
    heads = {"heads": 4 * anchor.group, "kv_heads": 4}
    return [
        [*dtypes[:1], *dims[:1], _sized(anchor, 32), {"batch": 1}, heads],
        [*dtypes[1:], *dims[1:], *storages, {"batch": 1}, _sized(anchor, 256)],
    ]
