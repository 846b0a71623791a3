import random

import pytest
from msgspec.structs import replace
from report.samples import CASES, good, report, result, results

from attncheck.report import markdown
from attncheck.results.diff import diff
from attncheck.results.model import BackendInfo
from attncheck.results.summary import exit_status, finish, tallies

A, B = CASES[:2]
TWO = [BackendInfo("mine", "mine"), BackendInfo("narrow", "narrow")]


@pytest.mark.parametrize(
    ("listed", "settings", "status"),
    [
        ([result(A), result(B, "unsupported")], {}, 0),
        ([result(A, "known"), result(B, "fixed")], {}, 0),
        *(([result(A), result(B, fault)], {}, 1) for fault in ("fail", "error", "crash", "timeout")),
        ([result(A, "fail"), result(B, "skipped", harness_fault=True)], {}, 2),
        ([], {}, 2),
        ([result(A, "unsupported"), result(B, "skipped")], {}, 2),
        ([result(A)], {"backends": TWO}, 2),
        ([result(A)], {"backends": TWO, "shard": (1, 2)}, 0),
        ([result(A)], {"backends": [TWO[0], BackendInfo("absent", "absent", "not installed")]}, 0),
        ([result(A)], {"stopped": "interrupted"}, 2),
        ([result(A, "fail")], {"backends": TWO, "stopped": "--max-failures"}, 1),
    ],
)
def test_exit_status(listed, settings, status):
    assert exit_status(report(listed, **settings)) == status


def test_against_a_baseline_only_a_regression_exits_1():
    old, worse = report([result(A), result(B, "fail")]), report([result(A, "unsupported"), result(B)])
    assert exit_status(old, diff(old, old)) == 0
    assert exit_status(worse, diff(old, worse)) == 1
    partial = replace(old, run=replace(old.run, stopped="interrupted"))
    assert exit_status(partial, diff(old, partial)) == 2


def eager_where(condition):
    return [result(case, measurements={"out": good(fused_sigmas=40 if condition(case) else 2)}) for case in CASES]


def test_finish_is_canonical_and_idempotent():
    finished = report(eager_where(lambda case: case.kv_len == 640) + results(check="backward"))
    shuffled = random.Random(0).sample(finished.results, len(finished.results))
    assert finish(replace(finished, results=shuffled)) == finished
    assert finished.summary["pass"] == 2 * len(CASES)


def test_lost_precision_in_some_cases_is_a_warning_with_their_selector():
    listed = eager_where(lambda case: case.kv_len == 640 and case.group > 1)
    (warning,) = report(listed).warnings
    assert "kv_len=640,group>1" in warning
    assert not report(listed, backends=[BackendInfo("mine", "mine", precision="eager")]).warnings
    assert not report(eager_where(lambda case: case.kv_len > 1)).warnings


def test_a_warning_has_no_selector_that_only_fits_the_cases_it_was_made_from():
    picks = [random.Random(seed).sample(CASES, 6) for seed in range(30)]
    assert not any(report(eager_where(chosen.__contains__)).warnings for chosen in picks)


def test_large_scores_alone_are_no_warning():
    cases = [case.replace(values=values) for case in CASES for values in ("normal", "normal3")]

    def warnings(condition):
        sigmas = {case: 40 if case.values == "normal3" and condition(case) else 2 for case in cases}
        return report([result(case, measurements={"out": good(fused_sigmas=n)}) for case, n in sigmas.items()]).warnings

    assert not warnings(lambda case: True) and not warnings(lambda case: case.kv_len > 1)
    assert "group>1" in warnings(lambda case: case.group > 1)[0]


def test_a_low_judged_share_is_a_warning():
    (warning,) = report(results(lambda case: case not in CASES[:12], "unsupported")).warnings
    assert "12 of 392 results (3%)" in warning


@pytest.mark.parametrize(
    ("listed", "grade"),
    [
        (results(), "fused"),
        (eager_where(lambda case: case == A), "eager"),
        ([result(A), result(B, "fail")], "none"),
        ([result(A, measurements={"out": good(sigmas=9, fused_sigmas=50)})], "none"),
        ([result(A, "unsupported")], ""),
    ],
)
def test_the_grade_is_the_tightest_class_met(listed, grade):
    assert tallies(report(listed))[0].grade == grade


@pytest.mark.parametrize(
    ("declared", "fused_sigmas", "grade"),
    [("fused+int8_scores", 2, "fused+int8_scores"), ("eager+tf32", 2, "fused+tf32"), ("eager+tf32", 40, "eager+tf32")],
)
def test_the_grade_shows_declared_extras(declared, fused_sigmas, grade):
    listed = [result(A, measurements={"out": good(fused_sigmas=fused_sigmas)})]
    assert tallies(report(listed, backends=[BackendInfo("mine", "mine", precision=declared)]))[0].grade == grade


def test_the_matrix_tells_support_from_faults():
    listed = results(lambda case: case.group > 1, backend="wrong")
    listed += results(lambda case: case.group > 1, "unsupported", backend="narrow")
    listed += results(lambda case: case == A, "known", backend="listed")
    tables = markdown.matrix(report(listed), full=True).replace("&nbsp;", " ").split("\n\n")[:2]
    lines = map("".join, zip(*map(str.splitlines, tables), strict=True))
    head, _, *rows = ([cell.strip() for cell in line.split("|")] for line in lines)
    wrong, narrow, known = (dict(zip(head, row, strict=True)) for row in rows)
    assert (wrong["gqa"], wrong["forward"], wrong["grade"]) == ("**✗ 0%**", "**✗ 50%**", "none")
    assert (narrow["gqa"], narrow["bf16"], narrow["judged"]) == ("–", "✓", "196")
    assert (known["fp16"], known["bf16"], known["faults"]) == ("99%", "✓", "1 known")


def test_the_short_matrix_counts_a_result_once_in_each_of_its_groups():
    both = "dtype=fp16,q_len=8,kv_len=8,dim=32,causal=top_left,window=3:0"
    causal, plain = both.removesuffix(",window=3:0"), "dtype=fp16,q_len=8,kv_len=8,dim=32"
    listed = [result(both, status="known"), result(causal), replace(result(plain), check="mask")]
    graded = BackendInfo("mine", "mine", precision="fused+tf32+half_sum")
    head, _, row = markdown.matrix(report(listed, backends=[graded])).splitlines()[:3]
    cells = {name.strip(): cell.strip() for name, cell in zip(head.split("|"), row.split("|"), strict=True)}
    assert (cells["grade"], cells["masks"], cells["fwd"], cells["bwd"]) == ("fused+2", "50%", "50%", "")


def test_a_few_cases_beyond_the_fused_class_get_no_selector_that_fits_them_by_chance():
    assert not report(eager_where(lambda c: (c.dtype, c.q_len, c.kv_len, c.group) == ("bf16", 113, 640, 2))).warnings


def domain(listed, selector=""):
    """Returns the last line's domain. With a selector, the only finding is isolated."""
    made = report(listed)
    if selector:
        made = replace(made, findings=[replace(*made.findings, selector=selector, isolated=True)])
    return tallies(made)[0].domain


@pytest.mark.parametrize("selector", ["", "kv_len>=40"])
def test_dropout_that_fails_its_check_is_left_out_of_the_domain(selector):
    passed = [result("kv_len=40"), *(result(f"kv_len={n},dropout=0.1", check="checkpoint") for n in (30, 40, 50))]
    failed = [result(f"kv_len={n},dropout=0.1", "fail", check="dropout") for n in (40, 50)]
    assert "dropout" in domain(passed) and "dropout" not in domain(passed + failed, selector)


@pytest.mark.parametrize("selector", ["", "window_hides=true"])
def test_an_ignored_option_is_left_out_of_the_domain(selector):
    wide, narrow, narrower = (f"kv_len=40,q_len=9,window={left}:-1" for left in (64, 3, 0))
    listed = [result("softcap=4"), result(wide), result(narrow, "fail", cause="ignored_window")]
    assert "window" in domain(listed, selector)
    listed.append(result(narrower, "fail"))
    assert "softcap" in domain(listed, selector) and "window" not in domain(listed, selector)


def test_a_kernel_that_ignores_the_causal_mask_conforms_only_without_it():
    listed = [result("q_len=9,kv_len=9"), result("q_len=1,kv_len=9,causal=bottom_right")]
    listed += [result(f"q_len={n},kv_len=9,causal=bottom_right", "fail", cause="ignored_causal") for n in (2, 9)]
    assert "not causal" in domain(listed, "q_len>1,causal!=none")
