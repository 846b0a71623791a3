import itertools
import math
import random

import pytest

from attncheck.cases import Case, Selector, grid
from attncheck.cases.covering import covering_rows
from attncheck.cases.grid import Grid
from attncheck.cases.rng import Rng, stable_hash
from attncheck.errors import UsageError


def combinations_in(rows, strength):
    return {cells for row in rows for cells in itertools.combinations(enumerate(row), strength)}


def make_grid(strategy="product", where="", count=100, **axes):
    factors = [[{axis: value} for value in values] for axis, values in axes.items()]
    return Grid(factors, strategy, count, Selector(where))


@pytest.mark.parametrize("strength", [2, 3])
@pytest.mark.parametrize("forbidden_pairs", [0, 3, 8])
def test_every_possible_combination_is_covered(strength, forbidden_pairs):
    for seed in range(12):
        rng = random.Random(seed)
        levels = [rng.randint(2, 4) for _ in range(rng.randint(3, 6))]
        everything = list(itertools.product(*map(range, levels)))
        forbidden = set(rng.sample(sorted(combinations_in(everything, 2)), forbidden_pairs))
        allowed = {row: range(len(row)) for row in everything if forbidden.isdisjoint(combinations_in([row], 2))}
        rows = list(covering_rows(levels, strength, allowed.get, Rng(seed)))
        assert set(rows) <= allowed.keys()
        assert combinations_in(rows, strength) == combinations_in(allowed, strength)


@pytest.mark.parametrize(
    ("levels", "strength", "excess"), [([4] * 10, 2, 2.3), ([13, 4, 4, 3], 2, 1.1), ([3] * 6, 3, 2.1)]
)
def test_covering_arrays_stay_near_their_lower_bound(levels, strength, excess):
    rows = list(covering_rows(levels, strength, lambda row: range(len(row)), Rng(0)))
    assert len(rows) <= excess * math.prod(levels[:strength])


@pytest.mark.parametrize(("strategy", "strength"), [("pairwise", 2), ("3-wise", 3)])
def test_grids_cover_what_the_product_covers(strategy, strength):
    axes = {
        "dtype": ["fp32", "bf16", "e4m3"],
        "batch": [1, 3],
        "q_len": [1, 64, 200],
        "storage": ["dense", "packed", "paged"],
        "page_size": [16, 1, 256],
        "cache": ["none", "int4"],
        "bias": ["none", "bhqk"],
        "layout": ["contiguous", "5d"],
    }

    def covered(strategy):
        cases = make_grid(strategy, "q_len<=kv_len;dtype=fp32", **axes).cases()
        rows = [[getattr(case, axis) for axis in axes] for case in cases]
        return combinations_in(rows, strength), len(rows)

    (wanted, all_rows), (got, rows) = covered("product"), covered(strategy)
    assert got == wanted
    assert rows < all_rows / 2


@pytest.mark.parametrize("strategy", grid.STRATEGIES)
def test_grids_with_one_axis_or_none_that_varies(strategy):
    assert list(make_grid(strategy, dim=[64]).cases()) == [Case(dim=64)]
    assert set(make_grid(strategy, dim=[8, 64], heads=[2]).cases()) == {Case(dim=d, heads=2) for d in (8, 64)}


def test_a_product_leaves_out_what_makes_no_sense():
    cases = make_grid(heads=[2, 3], kv_heads=[1, 2, 3]).cases()
    assert [(case.heads, case.kv_heads) for case in cases] == [(2, 1), (2, 2), (3, 1), (3, 3)]


def test_a_random_grid_gives_its_count_of_distinct_cases():
    cases = list(make_grid("random", "q_len<kv_len", 50, q_len=range(1, 40), kv_len=range(1, 40)).cases())
    assert len(set(cases)) == len(cases) == 50
    assert all(case.q_len < case.kv_len for case in cases)


def test_where_can_exclude_what_would_be_refused():
    square = make_grid(where="q_len==kv_len", q_len=[1, 8], kv_len=[1, 8], causal=["true"])
    assert [case.causal for case in square.cases()] == ["top_left"] * 2
    assert len(list(make_grid(where="scores<1e6", q_len=[1, 2**30], kv_len=[1, 2**30]).cases())) == 1


@pytest.mark.parametrize("strategy", ["random", "pairwise"])
def test_a_search_for_cases_that_do_not_exist_gives_up(monkeypatch, strategy):
    monkeypatch.setattr(grid, "_MAX_REJECTED", 1000)
    with pytest.raises(UsageError, match="gave up after 1,000"):
        list(make_grid(strategy, "dim=1", 10**6, q_len=range(9), kv_len=range(9), heads=[1, 2]).cases())


def test_the_generator_is_pinned():
    rng = Rng("pinned", 1)
    assert (stable_hash("a", 1), [rng.below(1000) for _ in range(3)], rng.shuffled(range(5))) == (
        13841258190003339186,
        [240, 399, 499],
        [4, 0, 3, 1, 2],
    )
