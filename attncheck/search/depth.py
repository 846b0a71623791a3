"""Gives a user's backend as deep a test inside its domain as a general one gets from the suite."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations, islice, pairwise

from attncheck.cases import Case
from attncheck.cases.axes import AXES, DEFAULTS
from attncheck.cases.checks import DEFAULT_CHECKS, checks_for
from attncheck.cases.config import Work
from attncheck.cases.covering import covering_rows
from attncheck.cases.moves import Changes
from attncheck.cases.rng import Rng, stable_hash
from attncheck.search.anchor import MODES, most_common
from attncheck.search.engine import Search
from attncheck.search.limits import Domain
from attncheck.search.projection import LONG, OPTIONS, Projection, room_for

_CROSSING_SHARE = 1 / 3  # of the suite's size
_MAX_CROSSING = 600
_MAX_PROJECTED = 3000  # cases of a larger suite are chosen by a hash
_GROUP_SIZES = 4
_DRAWS = 8  # from which the row that covers most is chosen
_STRATA = 3  # short, medium and long keys: every variant of the kernel meets each
_NOT_CROSSED = ("values", "seed", "dropout", "layout", "do_layout", "deterministic", "quantize", "partition")
_COUNTS = ("batch", "q_len", "kv_len", "heads", "kv_heads", "v_dim", "lengths")
_SEQUENCES = ("ragged", "extend", "uneven", "extend", "full", "ragged")
_BATCHES = (1, 2, 3, 3, 5)


def pairs_of(case: Case, axes: Iterable[str] = AXES) -> set[tuple[object, ...]]:
    """Returns each pair of values, other than defaults, that the case has on these axes."""
    values = [(axis, getattr(case, axis)) for axis in axes if getattr(case, axis) != DEFAULTS[axis]]
    return set(combinations(values, 2))


def _coverage(case: Case) -> set[tuple[object, ...]]:
    """Returns what a case covers: its lengths, its group, its strides, and pairs of its other values."""
    others = pairs_of(case, (axis for axis in AXES if axis not in _COUNTS))
    if case.layout != DEFAULTS["layout"] and case.batch == 1:  # only then do joined axes keep their strides
        others.add((case.layout, case.kv_len))
    return others | {(case.q_len, case.kv_len, case.causal, case.values != "normal"), (case.group, case.q_len == 1)}


def deeper_cases(domain: Domain, cases: Mapping[Case, Work]) -> dict[Case, Work]:
    """Returns the suite's cases moved into the domain, where that covers something new, and a fresh crossing."""
    chosen = sorted((case for case in cases if not case.empty), key=lambda case: stable_hash(case.id))[:_MAX_PROJECTED]
    if not chosen or domain.anchor is None:
        return {}
    own = sorted(chosen, key=lambda case: case.scores)
    projection = Projection(domain, domain.anchor, own)
    projected = dict(zip(own, projection.project(own), strict=True))
    covered = set().union(*(_coverage(case) for case in own if projected[case] == case))
    extra: dict[Case, Work] = {}
    for case in own:
        moved = projected[case]
        if moved not in cases and not _coverage(moved) <= covered:
            covered |= _coverage(moved)
            extra[moved] = cases[case]

    asked = {check for work in cases.values() for check in work.checks}
    work = Work(tuple(check for check in DEFAULT_CHECKS if check in asked), skip_if_costly=True)
    if work.checks:
        size = min(math.ceil(_CROSSING_SHARE * len(cases)), _MAX_CROSSING)
        crossed = projection.project(list(_crossing(projection, own, size)))
        extra |= {case: work for case in crossed if case not in cases and case not in extra}
    return _with_declared_checks(domain.search, extra)


def _with_declared_checks(search: Search, cases: dict[Case, Work]) -> dict[Case, Work]:
    wanted = {case: checks_for(case, work.checks) for case, work in cases.items()}
    checks = dict.fromkeys(check for own in wanted.values() for check in own)
    declared = {
        check: set(search.declared((case for case in cases if check in wanted[case]), check)) for check in checks
    }
    kept = {case: tuple(check for check in own if case in declared[check]) for case, own in wanted.items()}
    return {case: Work(own, cases[case].skip_if_costly) for case, own in kept.items() if own}


def _variant_factors(projection: Projection, cases: Sequence[Case]) -> list[list[Changes]]:
    """Returns the levels of each factor for which a kernel may compile a variant, as far as the backend takes them."""
    dtypes, dims = projection.dtypes, projection.dims
    kinds = [(dtype, dims[0]) for dtype in dtypes] + [(dtypes[0], dim) for dim in dims[1:3]]
    groups = most_common(cases, "group")[:_GROUP_SIZES]
    heads: list[Changes] = [{"heads": 2 * group, "kv_heads": 2} for group in groups]
    paged = [storage for storage in projection.storages if "paged" in storage]
    factors: list[list[Changes]] = [
        [{"dtype": dtype, "dim": dim, "v_dim": dim} for dtype, dim in kinds],
        [level for level in heads if projection.takes(level)],
        [{"causal": mode} for mode in MODES if projection.takes({"causal": mode, "q_len": 1, "kv_len": 2})],
        [{"storage": storage} for storage in projection.storages],
        [{"page_size": size} for size in (projection.page_sizes(paged[0]) if paged else ())],
    ]
    if not factors[2]:  # it takes only equal lengths
        factors[2] = [{"causal": mode} for mode in MODES[:2] if projection.takes({"causal": mode})]
    for axis in ("window", *(axis for axis in OPTIONS if axis not in _NOT_CROSSED and not AXES[axis].needs)):
        used = [value for value in most_common(cases, axis) if value != DEFAULTS[axis]]
        # Every kernel with a window takes one that reaches left.
        used.sort(key=lambda value: axis == "window" and value[0] < 1)
        if taken := list(islice(({axis: value} for value in used if projection.takes({axis: value})), 2)):
            factors.append([{}, {}, {}, *taken])
    return [levels for levels in factors if levels]


def _crossing(projection: Projection, cases: Sequence[Case], size: int) -> Iterator[Case]:
    """Yields about `size` cases. Few variants cover the pairs of what costs a compilation. Each gets many shapes."""
    rng, factors = Rng("crossing"), _variant_factors(projection, cases)
    rows = covering_rows([len(levels) for levels in factors], 2, lambda row: range(len(row)), rng)
    variants = [[factors[f][level] for f, level in enumerate(row)] for row in rows][:size]
    pairs = {(case.kv_len, case.q_len) for case in cases}
    lengths = sorted(pair for pair in pairs if room_for(*pair) >= 2) or [min(pairs)]
    edges = [len(lengths) * i // _STRATA for i in range(_STRATA + 1)]
    strata = [lengths[start:stop] or lengths for start, stop in pairwise(edges)]
    values = most_common(cases, "values") or ["normal"]
    covered: set[tuple[object, ...]] = set()
    for turn in range(math.ceil(size / len(variants))):
        for variant in variants:
            drawn = (rng.choice(strata[-1 - turn % _STRATA]) for _ in range(_DRAWS))
            kv_len, q_len = max(drawn, key=lambda pair: len(_meetings(variant, *pair) - covered))
            covered |= _meetings(variant, kv_len, q_len)
            axes = {axis: value for level in variant for axis, value in level.items()}
            room, heads = room_for(kv_len, q_len), axes.get("heads", projection.anchor.heads)
            if "heads" in axes and (heads > room or kv_len > LONG):
                axes |= {"heads": heads // axes["kv_heads"], "kv_heads": 1}
            batch = min(rng.choice(_BATCHES), 2 if kv_len > LONG else room, room // axes.get("heads", heads)) or 1
            is_special = kv_len <= LONG and rng.below(3) == 0
            axes |= {"q_len": q_len, "kv_len": kv_len, "batch": batch, "lengths": rng.choice(_SEQUENCES)}
            yield _valid(projection.anchor, axes | {"values": rng.choice(values) if is_special else values[0]})


def _meetings(variant: list[Changes], kv_len: int, q_len: int) -> set[tuple[object, ...]]:
    """Returns the pairs of a variant's level and a range of lengths that a case covers."""
    ranges = [("keys", (kv_len - 1).bit_length() // 2), ("queries", min((q_len + 2).bit_length() // 3, 2), q_len == 1)]
    return {(tuple(level.items()), each) for level in variant for each in ranges}


def _valid(case: Case, axes: Changes) -> Case:
    """Returns the case with these axes, less those that contradict earlier ones."""
    sizes = {axis: value for axis, value in axes.items() if AXES[axis].is_size}
    case = case.changed(sizes) or case
    for axis, value in axes.items():
        case = case.changed({axis: value}) or case
    return case
