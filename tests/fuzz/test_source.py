"""What the source of cases draws, on a made-up backend that needs no tensors."""

import dataclasses
from collections import Counter
from functools import cache

import pytest
from search.planted import KINDS, LIMITS, QUICK, Planted, some

from attncheck.cases import Case, Selector
from attncheck.cases.axes import AXES, DEFAULTS
from attncheck.fuzz.costs import COMPILED, ON_A_CPU
from attncheck.fuzz.draws import options_of, variant_of
from attncheck.fuzz.source import CaseSource, FuzzScope
from attncheck.results.known_file import KnownFault
from attncheck.results.model import FAULTS
from attncheck.search.depth import deeper_cases
from attncheck.search.engine import Search
from attncheck.search.limits import Domain


def fuzzed(backend, number, seed=0, costs=ON_A_CPU, select="", known=(), *, examines=False):
    """Returns each case that ran, in order, with the result of its first check."""
    domain = Domain(Search(backend), Case.parse(KINDS[backend.kind][1]), QUICK)
    domain.examine(QUICK if examines else ())
    scope = FuzzScope(QUICK, Selector(select), Selector(select).matches, known=known)
    source, ran = CaseSource(backend, domain, domain.anchor, costs, scope, seed), {}
    while len(ran) < number and (cases := source.next_round()):
        results = {case: [backend.result(case, check) for check in work.checks] for case, work in cases.items()}
        source.learn(results)
        ran |= {case: own[0] for case, own in results.items()}
    return dict(list(ran.items())[:number])


def failures(ran):
    return [case for case, result in ran.items() if result.status in FAULTS]


# Each needs sizes to coincide, or a size that no grid lists.
RARE = {
    "window of a whole tile": lambda c: c.window_left % 32 == 31 and 0 < c.window_left < c.kv_len - 1,
    "diagonal mid tile": lambda c: c.causal != "none" and (c.kv_len - c.q_len) % 64 in (46, 47) and c.q_len > 1,
    "odd head size": lambda c: 128 < c.dim < 256,
    "many sequences": lambda c: c.batch > 8,
}


@cache
def with_rare_faults():
    return fuzzed(Planted("varlen", RARE), 700)


def test_faults_that_quick_misses_are_all_found():
    backend = Planted("varlen", RARE)
    deeper = deeper_cases(Domain(Search(backend), Case.parse(KINDS["varlen"][1]), QUICK), QUICK)
    assert [case.id for case in (*QUICK, *deeper) if backend.result(case).status == "fail"] == []
    assert [name for name, holds in RARE.items() if not any(map(holds, failures(with_rare_faults())))] == []


def test_cases_are_ordinary_ids_inside_the_declarations_with_few_options():
    ran = with_rare_faults()
    assert all(Case.parse(case.id) == case for case in ran)
    assert {result.status for result in ran.values()} == {"pass", "fail"}
    assert max(len(options_of(case)) for case in ran) <= 3
    assert len({(case.kv_len - case.q_len) % 64 for case in ran}) == 64
    assert sum(case.kv_len % 16 in (15, 0, 1) for case in ran) > 0.3 * len(ran)  # chance gives 3 in 16


def test_every_axis_is_drawn(monkeypatch):
    monkeypatch.setitem(KINDS, "general", ("", KINDS["dense"][1]))
    backend = Planted("general", {})
    backend.declined = lambda cases, check: [""] * len(cases)
    ran = fuzzed(backend, 600)
    assert [axis for axis in AXES if all(getattr(case, axis) == DEFAULTS[axis] for case in ran)] == []


def test_a_seed_repeats_whatever_the_number_of_workers():
    first = list(with_rare_faults())[:60]
    assert list(fuzzed(Planted("varlen", RARE, width=7), 60)) == first
    assert not set(fuzzed(Planted("varlen", RARE), 16, seed=1)) & set(first)


@pytest.mark.parametrize(("status", "most"), [("fail", 30), ("crash", 15)])
def test_a_common_fault_is_not_found_again_and_again(status, most):
    faults = {"common": lambda c: c.dtype == "bf16" and c.causal != "none", "rare": RARE["many sequences"]}
    ran = fuzzed(Planted("dense", faults, {"common": status}), 400)
    assert 3 <= sum(map(faults["common"], ran)) <= most  # a sixth of the domain, or about 65 cases
    assert any(faults["rare"](case) and not faults["common"](case) for case in failures(ran))
    assert sum(case.dtype == "bf16" for case in list(ran)[200:]) > 20


def test_it_spends_more_where_the_error_is_larger():
    def neighbours_with_groups_of_three(excess):
        backend = Planted("dense", {}, sigmas=lambda case: case.seed / 1000 + (excess if case.group == 3 else 0))
        kin = Counter((variant_of(case), case.seed) for case in fuzzed(backend, 240) if case.group == 3)
        return kin.total() - len(kin)

    assert neighbours_with_groups_of_three(excess=3) >= 5 + neighbours_with_groups_of_three(excess=0)


def test_limits_and_refusals_are_kept_out_of():
    tiles = {"tiles": LIMITS["tiles"]["key tiles of 64"], "unequal": some(lambda c, q, k: q != k)}
    ran = fuzzed(Planted("dense", tiles, refuses="dim!=64|128"), 150, examines=True)
    counts = Counter(result.status for result in ran.values())
    assert counts["fail"] == 0 and counts["pass"] > 100


def test_a_kernel_that_compiles_gets_few_variants():
    ran = fuzzed(Planted("paged", {}), 300, costs=COMPILED)
    assert len(ran) == 300 and 6 <= len(set(map(variant_of, ran))) <= 20
    assert len({case.kv_len for case in ran}) > 100


def test_a_selection_that_chance_would_never_meet_is_drawn():
    select = "dim=184,kv_len=777,group=5,q_len<=3"
    ran = fuzzed(Planted("dense", {}), 20, select=select)
    assert len(ran) == 20 and all(map(Selector(select).matches, ran))
    assert fuzzed(Planted("dense", {}), 20, select="storage=paged") == {}


def test_known_faults_are_not_drawn():
    known = KnownFault("listed", selectors=(Selector("causal=none"),))
    assert {case.causal for case in fuzzed(Planted("dense", {}), 40, known=[known])} == {"bottom_right"}
    of_the_lse = dataclasses.replace(known, checks=("lse",))
    assert "none" in {case.causal for case in fuzzed(Planted("dense", {}), 40, known=[of_the_lse])}
