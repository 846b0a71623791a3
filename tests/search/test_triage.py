"""Triage of planted faults. The backend is made up, so that hundreds of experiments cost no time."""

import random
from itertools import combinations, count

import pytest
from msgspec.structs import replace
from search.planted import BUGS, GRID, LIMITS, QUICK, Gradients, Planted, drawn, found, mistakes, run

from attncheck.cases import Case, Selector
from attncheck.cases.config import Work
from attncheck.cases.selector import Clause, Term
from attncheck.results.model import Measurement
from attncheck.run.exploration import triage_seconds
from attncheck.search.causes import diagnosed
from attncheck.search.conditions import Condition, propose
from attncheck.search.engine import Observation, Search
from attncheck.search.isolation import Isolation, _is_where_nothing_shows


@pytest.mark.parametrize("seed", [1, 11, 55])
def test_three_limits_and_a_bug_are_four_findings_that_hold_on_fresh_cases(seed):
    backend = drawn(seed)
    report = run(backend)
    assert [kind for kind, _ in found(report)] == ["bug", "limit", "limit", "limit"]
    assert not any(mistakes(backend, report).values())
    backend.contract = [selector for _, selector in found(report)[1:]]
    assert [kind for kind, _ in found(run(backend))] == ["bug"]


@pytest.mark.parametrize(
    ("kind", "name", "selector"),
    [
        ("dense", "difference", "(kv_len-q_len)%64==1"),
        ("paged", "difference", "(keys-queries)%64==1"),
        ("dense", "decode window", "q_len==1,window_left>0"),
        ("dense", "band", "kv_len>=100,kv_len<120"),
        ("dense", "large values", "values=large|negative"),
        ("dense", "group of 3", "group==3"),
    ],
)
def test_a_bug_gets_its_condition(kind, name, selector):
    assert found(run(Planted(kind, {name: BUGS[name]}))) == [("bug", selector)]


def test_sizes_that_coincide_are_a_condition():
    grid = {
        Case("fp16", 2, 9, kv_len, heads, dim=64): Work(("forward",)) for kv_len in (2, 4, 40) for heads in (1, 2, 4)
    }
    backend = Planted("dense", {"guessed layout": lambda c: c.kv_len == c.kv_heads})
    assert found(run(backend, grid, deep=False)) == [("bug", "kv_len==kv_heads")]


def test_a_threshold_at_which_a_fault_only_fades_is_left_out():
    faults = {"sinks": lambda c: c.softcap > 0 and c.kv_len < 150}
    assert found(run(Planted("dense", faults))) == [("bug", "kv_len<150,softcap!=0")]
    assert found(run(Planted("dense", faults, sigmas=lambda c: 900 / c.kv_len))) == [("bug", "softcap!=0")]


def test_a_clause_that_fits_the_runs_passes_by_chance_is_refuted_by_its_neighbours():
    grid = {
        Case("fp16", 2, 1, kv_len, 2, dim=64, softcap=cap): Work(("forward",))
        for kv_len in (5, 33, 70, *range(512, 1024, 64))
        for cap in (0, 4)
    }
    fades = Planted("dense", {"faint": lambda c: c.softcap > 0 and c.kv_len < 500})
    ((_, selector),) = found(run(fades, grid, deep=False))
    assert "%" not in selector and "softcap!=0" in selector


def test_a_fault_that_fades_below_a_tile_gets_no_clause_on_that_tile():
    faults = {"sinks": lambda c: c.softcap > 0 and (c.kv_len < 240 or c.kv_len % 256)}
    backend = Planted("dense", faults, sigmas=lambda c: max(1500 / c.kv_len, 7))
    assert found(run(backend)) == [("bug", "softcap!=0")]


def test_an_ignored_mask_is_one_bug_whatever_its_layout_and_length():
    backend = Planted("masked", {"ignored": lambda c: c.mask != "none" and c.kv_len > 4})
    changes = ({}, {"mask": "random"}, {"mask": "random", "layout": "sliced", "layout_of": "mask"})
    grid = {case.replace(**change): work for case, work in GRID.items() for change in changes}
    assert found(run(backend, grid, deep=False)) == [("bug", "mask!=none")]


WINDOWS = [{"window": window} for window in ((-1, -1), (3, -1), (-1, 0), (-1, 45), (70, 9), (200, 0))]


def test_an_ignored_window_is_one_clause_whichever_side_hides_a_key():
    backend = Planted("dense", {"ignored": Selector("window_hides=true").matches})
    changes = [window | {"causal": causal} for window in WINDOWS for causal in ("none", "bottom_right")]
    grid = {case.replace(**change): work for case, work in GRID.items() for change in changes}
    assert found(run(backend, grid, deep=False)) == [("bug", "window_hides=true")]


def test_no_clause_leaves_out_a_single_window():
    cases = [Case(q_len=q_len, kv_len=200, **window) for window in WINDOWS for q_len in range(60, 70)]
    passed = {case: 1.0 for case in cases if case.window in ((-1, -1), (70, 9))}
    assert "70:9" not in str(propose([case for case in cases if case not in passed], passed, ()))


def test_options_that_are_ignored_side_by_side_are_each_isolated():
    faults = {
        "ignored_mask": lambda c: c.mask != "none",
        "ignored_softcap": lambda c: c.softcap > 0,
        "ignored_scale": lambda c: c.scale is not None,
    }
    backend = Planted("masked", faults, named=lambda c: next(name for name, holds in faults.items() if holds(c)))
    options = ({"mask": "random"}, {"softcap": 4}, {"scale": 0.3})
    changes = [{}, *options, *(first | second for first, second in combinations(options, 2))]
    grid = {case.replace(**change): work for case, work in GRID.items() for change in changes}
    assert {selector for _, selector in found(run(backend, grid, deep=False))} == {
        "mask!=none",
        "softcap!=0",
        "scale!=default",
    }


def test_a_descale_gets_no_clause_unless_the_fault_needs_a_dtype_or_a_cache():
    usual, sinks, fp8 = (Selector(t).alternatives[0].clauses[0] for t in ("descale=tensor", "sinks=true", "dtype=e4m3"))
    assert _is_where_nothing_shows(Condition((sinks, usual)), usual)
    assert not _is_where_nothing_shows(Condition((fp8, usual)), usual)


def test_heads_that_are_all_the_same_get_no_clause():
    backend = Planted("dense", {"heads": lambda c: c.group == 3 and c.layout != "broadcast"})
    changes = [
        {"heads": heads, "kv_heads": 2, "layout": layout} for heads in (4, 6) for layout in ("bshd", "broadcast")
    ]
    grid = {case.replace(**change): work for case, work in GRID.items() for change in changes}
    assert found(run(backend, grid, deep=False)) == [("bug", "group==3")]


def test_slow_experiments_get_fewer_fresh_cases(monkeypatch):
    def experiments(seconds):
        backend = Planted("dense", {"softcap": lambda c: c.softcap > 0})
        monkeypatch.setattr("time.monotonic", lambda: seconds * backend.calls.total())
        grid = GRID | {case.replace(softcap=4): work for case, work in GRID.items()}
        assert found(run(backend, grid, deep=False, seconds=150)) == [("bug", "softcap!=0")]
        return backend.calls.total()

    assert experiments(2.0) < experiments(0.01)


@pytest.mark.parametrize(
    ("names", "seconds"),
    [(("softcap in fp16",), 300), (("difference", "batch"), 300), (("long", "group of 3"), 400)],
)
def test_bugs_are_isolated_though_every_experiment_compiles(names, seconds, monkeypatch):
    backend = Planted("dense", {name: BUGS[name] for name in names})
    monkeypatch.setattr("time.monotonic", lambda: 5.0 * backend.calls.total())
    report = run(backend, seconds=seconds)
    assert len(found(report)) == len(names) and not any(mistakes(backend, report, 100).values())


def test_a_bug_that_there_is_no_time_to_isolate_does_not_vanish_into_another(monkeypatch):
    backend = Planted("dense", {name: BUGS[name] for name in ("long", "group of 3")})
    monkeypatch.setattr("time.monotonic", lambda: 5.0 * backend.calls.total())
    report = run(backend, seconds=300)
    assert found(report) == [("bug", "kv_len>200"), ("bug", "")]
    assert all((r.finding == 1) == (Case.parse(r.case).kv_len > 200) for r in report.results if r.status == "fail")


@pytest.mark.parametrize("hiding", [{"values": "alternating"}, {"layout": "sliced", "layout_of": "k"}])
def test_inputs_that_only_hide_a_fault_get_no_clause(hiding):
    axis, value = list(hiding.items())[-1]
    backend = Planted("dense", {"softcap": lambda c: c.softcap > 0 and getattr(c, axis) != value})
    changes = ({}, {"softcap": 4}, {"softcap": 4} | hiding)
    grid = {case.replace(**change): work for case, work in GRID.items() for change in changes}
    assert found(run(backend, grid, deep=False)) == [("bug", "softcap!=0")]


def test_a_fault_of_large_groups_is_not_blamed_on_the_number_of_heads():
    backend = Planted("dense", {"groups": lambda c: c.group > 16 and c.group % 16 and c.kv_heads > 1})
    heads = [(4, 2), (6, 2), (8, 1), (40, 2)]
    grid = GRID | {Case("fp16", heads=h, kv_heads=kv, dim=64): Work(("forward",)) for h, kv in heads}
    ((_, selector),) = found(run(backend, grid, deep=False))
    assert set(selector.split(",")) == {"kv_heads>1", "group>16", "group%16!=0"}


def test_two_bugs_stay_apart():
    backend = Planted("dense", {name: BUGS[name] for name in ("softcap in fp16", "difference")})
    report = run(backend)
    assert len(found(report)) == 2 and not any(mistakes(backend, report, 100).values())


def test_crashes_are_isolated_with_few_of_them():
    faults = {"grouped": LIMITS["groups"]["grouped"], "long": BUGS["long"]}
    backend = Planted("dense", faults, dict.fromkeys(faults, "crash"))
    report = run(
        backend, GRID | {Case("fp16", kv_len=300, heads=2, kv_heads=n): Work(("forward",)) for n in (1, 2)}, deep=False
    )
    assert found(report) == [("bug", "kv_len>200"), ("limit", "group>1")]
    assert backend.calls["crash"] < 30


def test_a_fault_that_follows_no_rule_gets_no_selector():
    report = run(
        Planted("dense", {"chance": lambda c: random.Random(c.logical.id).random() < 0.2 and c.dim != 64}), QUICK
    )
    assert set(found(report)) == {("bug", "")} and len(report.findings) == 1 and not report.findings[0].isolated


def test_without_time_the_limits_are_kept_and_the_rest_is_not_isolated():
    report = run(Planted("dense", {"grouped": LIMITS["groups"]["grouped"], "long": BUGS["long"]}), seconds=0)
    assert found(report) == [("bug", ""), ("limit", "group>1")] and not report.findings[0].isolated


def test_faults_that_there_is_no_time_to_isolate_still_get_their_causes(monkeypatch):
    names = ("softcap in fp16", "long", "group of 3", "few keys", "wide window")
    backend, seen = Planted("dense", {name: BUGS[name] for name in names}), set()

    def observe(experiments, deadline, avoided):
        found = {}
        for each in (each for each in experiments if 10.0 * len(seen) < deadline):
            seen.update({each.case} - QUICK.keys())  # only a new case compiles
            result = backend.result(each.case, each.check)
            if result.status == "fail" and each.detail == "diagnosis":
                result.cause = next(name for name in names if BUGS[name](each.case))
            found[each] = Observation(result)
        return found

    monkeypatch.setattr(backend, "observe", observe)
    monkeypatch.setattr("time.monotonic", lambda: 10.0 * len(seen))
    findings = run(backend, deep=False, seconds=200).findings
    assert sorted(finding.cause for finding in findings) == sorted(names)
    assert not all(finding.isolated for finding in findings)


@pytest.mark.parametrize(("named", "cause"), [("aa--", "a"), ("a---", ""), ("aab-", ""), ("baa-", "a")])
def test_a_cause_needs_two_cases_and_no_other_cause_on_a_roomy_one(named, cause):
    cases = [Case("fp16", q_len=8, kv_len=20 + number, dim=64) for number in range(len(named))]
    backend = Planted("dense", {"all": lambda c: True}, named=lambda c: named[c.kv_len - 20].strip("-"))
    assert diagnosed(Search(backend), backend.result(cases[0]), cases[1:]).cause == cause


def test_the_form_of_a_cause_is_the_one_that_most_cases_show():
    class Scaled(Planted):
        def result(self, case, check="forward"):
            return replace(super().result(case), diagnosis="from the heads" if case.heads > 1 else "missing")

    cases = [Case("fp16", dim=64, seed=seed) for seed in range(30)]
    cases += [Case("fp16", heads=heads, dim=64, seed=100) for heads in (2, 3, 4)]
    backend = Scaled("dense", {"all": lambda c: True}, named=lambda c: "scale")
    assert diagnosed(Search(backend), backend.result(cases[0]), cases[1:]).diagnosis == "from the heads"


def test_a_fault_that_is_isolated_only_at_the_second_try_is_one_finding(monkeypatch):
    condition, tries = Isolation.condition, count()
    monkeypatch.setattr(Isolation, "condition", lambda self: condition(self) if next(tries) else None)
    assert found(run(Planted("dense", {"long": BUGS["long"]}))) == [("bug", "kv_len>200")]


def grid_with(*changes):
    return GRID | {case.replace(**change): work for case, work in GRID.items() for change in changes}


def test_a_fault_that_is_not_isolated_borrows_no_cause_from_one_of_other_tensors(monkeypatch):
    monkeypatch.setattr(Isolation, "condition", lambda self: None)
    faults = {"strides": lambda c: c.layout == "sliced", "long": BUGS["long"]}
    backend = Gradients("dense", faults, named=lambda case: "delta" if case.kv_len <= 200 else "")
    findings = run(backend, grid_with({"layout": "sliced"}, {"kv_len": 300}), deep=False).findings
    assert [(finding.cause, finding.results) for finding in findings] == [("delta", 9), ("", 3)]


def test_a_fault_that_is_not_isolated_borrows_no_cause_from_one_with_odd_strides(monkeypatch):
    monkeypatch.setattr(Isolation, "condition", lambda self: None)
    faults = {"strides": lambda c: c.layout == "broadcast", "long": BUGS["long"]}
    backend = Gradients("dense", faults, named=lambda case: "misplaced_result" if case.kv_len <= 200 else "")
    findings = run(backend, grid_with({"layout": "broadcast"}, {"kv_len": 300}), deep=False).findings
    assert [(finding.cause, finding.results) for finding in findings] == [("misplaced_result", 9), ("", 3)]


def test_a_cause_that_needs_special_values_hides_no_fault_on_ordinary_ones(monkeypatch):
    monkeypatch.setattr(Isolation, "condition", lambda self: None)
    faults = {"small": lambda c: c.values == "peaked", "long": BUGS["long"]}
    backend = Planted("dense", faults, named=lambda case: "fp8_weights" if case.values == "peaked" else "")
    findings = run(backend, grid_with({"values": "peaked"}, {"kv_len": 300}), deep=False).findings
    assert [(finding.cause, finding.results) for finding in findings] == [("fp8_weights", 9), ("", 3)]


def test_a_cause_that_only_makes_nan_hides_no_finite_error(monkeypatch):
    class NanInWindows(Planted):
        def result(self, case, check="forward"):
            found = super().result(case, check)
            return replace(found, measurements={"out": Measurement(False)}) if found.cause else found

    monkeypatch.setattr(Isolation, "condition", lambda self: None)
    faults = {"window": lambda c: c.window_left == 3, "long": BUGS["long"]}
    backend = NanInWindows("dense", faults, named=lambda case: "hidden_first_block" if case.window_left == 3 else "")
    findings = run(backend, grid_with({"window": (3, 0)}, {"kv_len": 300}), deep=False).findings
    assert [(finding.cause, finding.results) for finding in findings] == [("hidden_first_block", 9), ("", 3)]


def test_a_crash_under_the_only_layout_that_ran_is_not_blamed_on_the_others():
    class CrashesForTheLse(Planted):
        def result(self, case, check="forward"):
            found = super().result(case, check)
            return replace(found, status="crash") if (check, case.layout) == ("lse", "qkv") else found

    grid = dict.fromkeys(grid_with({"layout": "qkv"}), Work(("forward", "lse")))
    assert found(run(CrashesForTheLse("dense", {}), grid, deep=False)) == [("bug", "layout=qkv")]


def test_a_cause_is_confirmed_on_cases_without_further_options():
    cases = [Case("fp16", q_len=8, kv_len=20 + number, dim=64) for number in range(4)]
    cases += [case.replace(softcap=cap) for case in cases for cap in range(1, 9)]
    backend = Planted("dense", {"all": lambda c: True}, named=lambda c: "softcap" if c.softcap else "scale")
    assert diagnosed(Search(backend), backend.result(cases[0]), cases[1:]).cause == "scale"


@pytest.mark.parametrize(("axes", "cause"), [({"softcap": 2}, ""), ({"causal": "bottom_right"}, "named")])
def test_a_cause_that_only_cases_with_another_option_show_is_not_the_smallest_cases(axes, cause):
    smallest = Case("fp16", q_len=2, kv_len=1, dim=64)
    others = [smallest.replace(q_len=8, kv_len=20 + number, **axes) for number in range(4)]
    backend = Planted("dense", {"all": lambda c: True}, named=lambda c: "" if c == smallest else "named")
    assert diagnosed(Search(backend), backend.result(smallest), others).cause == cause


def test_faults_that_are_not_isolated_are_parted_by_whether_they_need_odd_strides(monkeypatch):
    def cause(case):
        return "delta" if case.layout == "sliced" else ""

    monkeypatch.setattr(Isolation, "condition", lambda self: None)
    faults = {"strides": lambda c: c.layout in ("sbhd", "sliced") and c.batch > 1, "long": BUGS["long"]}
    grid = grid_with({"layout": "sbhd"}, {"layout": "sliced"}, {"kv_len": 300})
    findings = run(Gradients("dense", faults, named=cause), grid, deep=False).findings
    assert [(finding.cause, finding.results) for finding in findings] == [("delta", 18), ("", 3)]


def test_a_long_list_of_words_is_written_as_those_that_it_leaves_out():
    layouts = ("contiguous", "bhsd", "bshd", "sbhd", "sliced", "broadcast")
    failed, passed = (
        [Case("fp16", 2, n, 40, 4, dim=16, layout=layout) for layout in some_of for n in (5, 9, 30)]
        for some_of in (layouts[:-1], layouts[-1:])
    )
    refuted = {Clause(Term("layout"), "!=", ("broadcast",))}  # so that only the list can say it
    assert str(propose(failed, dict.fromkeys(passed, 1.0), refuted)) == "layout!=broadcast"


def test_triage_gets_as_long_as_the_run_took_within_bounds():
    assert [triage_seconds(30, run) for run in (5, 200, 4000)] == [90, 200, 300]
