import itertools
import random
import shlex

import pytest
from msgspec.structs import replace
from report.samples import CASES, report, result, results

from attncheck.cases import Case, Selector
from attncheck.report.failure import describe_failure, group_lines
from attncheck.results.groups import failure_groups
from attncheck.results.model import BackendInfo, RunInfo


def off_tile(case):
    return case.kv_len % 64 != 0


@pytest.mark.parametrize(
    "text",
    [
        "kv_len%64!=0",
        "q_len>kv_len",
        "q_len!=kv_len",
        "group>1",
        "kv_len>128",
        "q_len=1",
        "q_len=64|192",
        "dtype=bf16,group>1",
        "q_len=640,kv_len=128,deterministic=true",
        "q_len%64!=0;kv_len%64!=0",
    ],
)
def test_a_fault_is_one_group_with_its_selector(text):
    (group,) = failure_groups(results(Selector(text).matches, check="backward", tensors=("dq",)))
    assert (group.selector, group.exact) == (text, True)
    assert "no such case passes" in group.extent


def varied_cases(rng, number):
    axes = {
        "dtype": ["fp16", "bf16", "fp32"],
        "q_len": [1, 17, 64, 128, 256, 300],
        "kv_len": [1, 17, 64, 128, 256, 300],
        "heads": [4],
        "kv_heads": [1, 2, 4],
        "v_dim": [32, 48],
        "scale": [None, 0.5, -1e-7],
        "softcap": [0.0, 30.0],
        "window": [(-1, -1), (64, 0), (3, -1)],
        "causal": ["none", "top_left", "bottom_right"],
        "layout": ["contiguous", "strided"],
        "sinks": [False, True],
    }
    return list(dict.fromkeys(Case(**{a: rng.choice(v) for a, v in axes.items()}) for _ in range(number)))


def test_what_is_said_of_a_selector_is_true_of_any_failures():
    rng = random.Random(0)
    cases = varied_cases(rng, 200)
    clauses = "dtype!=fp32 q_len<kv_len kv_len%32!=0 group=4 v_dim!=dim scale!=default softcap>0 window_left>=0"
    clauses = [*clauses.split(), "causal!=none", "layout=strided", "sinks=false", "q_len>=128", "window=64:0"]
    limits = 0
    for trial in range(90):
        truth = Selector(";".join(",".join(rng.sample(clauses, rng.randint(1, 3))) for _ in range(1 + trial % 2)))
        flaky = trial % 3 == 0
        failing = {case for case in cases if truth.matches(case) and not (flaky and rng.random() < 0.3)}
        (group,) = failure_groups(results(failing.__contains__, cases=cases))
        selected = set(filter(Selector(group.selector).matches, cases))
        assert failing <= selected
        assert len(selected - failing) == group.passing
        assert group.exact or flaky or trial % 2, truth
        if group.limit:
            limits += 1
            correct = set(filter(Selector(group.limit.correct).matches, cases))
            assert not correct & failing
            assert len(set(cases) - correct - failing) <= (0 if group.exact else 0.35 * len(failing))
    assert limits > 20


def test_an_inexact_selector_says_so():
    some = random.Random(1)
    (group,) = failure_groups(results(lambda case: case.group > 1 and some.random() < 0.3))
    assert (group.selector, group.exact, group.limit) == ("group>1", False, None)
    assert f"but {group.passing} such cases pass" in group.extent
    assert failure_groups(results(lambda case: True))[0].extent == f"{len(CASES)} cases; no case passes this check"


def test_unsupported_cases_and_other_backends_are_no_evidence():
    listed = [replace(r, status="unsupported") if "fp16" in r.case else r for r in results(off_tile)]
    (group,) = failure_groups(listed + results(backend="other") + results(check="lse"))
    assert (group.selector, group.exact) == ("kv_len%64!=0", True)


def test_undiagnosed_failures_join_the_group_that_they_resemble():
    listed = results(lambda case: case.kv_len == 113 or case.q_len == 640)
    for cause, pair in (("padding", "kv_len=113"), ("long", "q_len=640")):
        for each in [r for r in listed if r.status == "fail" and pair in r.case and "fp16" in r.case][::3]:
            each.cause = each.diagnosis = cause
    groups = {group.first.cause: group for group in failure_groups(listed)}
    assert set(groups) == {"padding", "long"}
    assert all("kv_len=113" in r.case for r in groups["padding"].results)
    assert all("q_len=640" in r.case for r in groups["long"].results)
    assert "confirmed on" in dict(group_lines(groups["long"], report(listed)))["cause"]


def test_a_failure_that_no_cause_fits_is_not_put_under_one():
    listed = results(off_tile, cause="padding", diagnosis="padding", cases=CASES[:-1])
    odd = result(CASES[-1], "fail", diagnosis="no known mistake fits")
    assert [group.results for group in failure_groups([*listed, odd])][1] == [odd]


def test_overlapping_tensors_are_one_fault_and_disjoint_ones_two():
    wrong = [("dq",), ("dk",), ("dq", "dk"), ("dbias",)]
    groups = failure_groups([result(case, "fail", tensors=each) for case, each in zip(CASES, wrong, strict=False)])
    assert [len(group.results) for group in groups] == [3, 1]


def test_exceptions_are_grouped_by_message_without_numbers():
    messages = ["bad shape [1, 64] at 0x7f3a", "bad shape [2, 113, 4] at 0xbeef", "no kernel image"]
    groups = failure_groups([result(case, "error", reason=text) for case, text in zip(CASES, messages, strict=False)])
    assert [len(group.results) for group in groups] == [2, 1]


def test_the_shrunk_result_stands_for_its_group():
    listed = results(off_tile)
    assert "q_len=1,kv_len=1," in failure_groups(listed)[0].first.case
    last = [each for each in listed if each.status == "fail"][-1]
    last.script = "repro/a.py"
    assert failure_groups(listed)[0].first is last


def test_an_unstated_limit_leads_and_is_added_to_what_was_assumed():
    listed = results(lambda case: case.q_len != case.kv_len)
    lines = group_lines(failure_groups(listed)[0], report(listed, assume="dim=64;dim=128"))
    assert lines[0] == ("limit", "correct when q_len==kv_len; silently wrong when q_len!=kv_len")
    assert lines[-1] == ("declare", "--assume 'dim=64,q_len==kv_len;dim=128,q_len==kv_len'")
    assert failure_groups(results(off_tile, "error"))[0].limit is None


def test_the_rerun_line_survives_a_shell():
    failure = result(CASES[9], "fail", check="mask", smallest="dtype=bf16,q_len=1,kv_len=65,dim=64")
    run = RunInfo(rule="allclose,atol=1e-3", args={"note": "it's $HOME"})
    line = describe_failure(failure, BackendInfo("mine", "my dir/k.py:f"), run, device="cpu").splitlines()[-1]
    assert shlex.split(line) == [
        *("rerun", "attncheck", "repro", failure.smallest, "--backend", "my dir/k.py:f", "--check", "mask"),
        *("--arg", "note=it's $HOME", "--rule", "allclose,atol=1e-3", "--device", "cpu"),
    ]


def test_a_selector_holds_for_the_shrunk_case_too():
    cases = [case for case in CASES if case.kv_len in (64, 113, 128, 192)]
    assert failure_groups(results(off_tile, cases=cases))[0].selector == "kv_len=113"
    (group,) = failure_groups(results(off_tile, cases=cases, smallest="dtype=fp16,q_len=1,kv_len=1,dim=64"))
    assert (group.selector, group.limit.correct) == ("kv_len%64!=0", "kv_len%64==0")


def test_scales_that_are_not_positive_are_named_together_beside_another_fault():
    axes = itertools.product((None, 0.3, 1.0, 0.0, -0.125), ("contiguous", "strided", "sliced"), (16, 32, 64))
    cases = [Case(scale=scale, layout=layout, q_len=q_len) for scale, layout, q_len in axes]
    (group,) = failure_groups(results(Selector("scale<=0;layout=strided").matches, cases=cases))
    assert set(group.selector.split(";")) == {"scale=-0.125|0", "layout=strided"}
