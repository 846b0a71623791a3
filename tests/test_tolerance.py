import math

import pytest
import torch
from kit import Simple, outcome, scores_of

from attncheck.budget.precision import EAGER, FUSED
from attncheck.cases import Case
from attncheck.cases.config import load_suite
from attncheck.errors import UsageError
from attncheck.expected import Expected
from attncheck.inputs import Outputs, build_problem
from attncheck.tolerance import RULES, Rule


def expected_for(case_id):
    return Expected(build_problem(Case.parse(case_id)).replace(do=None))


def every_rule():
    return [Rule.parse("allclose,atol=0.02,rtol=0.02" if name == "allclose" else name) for name in RULES]


@pytest.mark.parametrize("rule", every_rule(), ids=RULES)
def test_each_rule_passes_the_rounded_truth_and_fails_an_error_or_nan(rule):
    expected = expected_for("dtype=bf16,dim=64")
    good = expected.truth.out.bfloat16()
    assert rule.passes("out", good, expected)
    for wrong in (1.0, math.nan, math.inf):
        bad = good.clone()
        bad[0, 5, 0, 7] += wrong
        verdict = rule.judge(Outputs(bad), expected)
        assert not verdict.ok
        assert verdict.measurements["out"].worst == (0, 5, 0, 7)


@pytest.mark.parametrize("rule", every_rule(), ids=RULES)
def test_a_gradient_may_overflow_only_where_the_truth_does(rule):
    case = Case.parse("dtype=fp16,q_len=62,kv_len=7,heads=16,kv_heads=1,dim=128,do_layout=broadcast,values=sink")
    expected = Expected(build_problem(case))
    good = expected.truth.dk.half()
    assert good[0, 0, 0, 0] == -math.inf and rule.passes("dk", good, expected)
    for key, wrong in ((0, math.inf), (0, math.nan), (1, -math.inf), (1, math.inf)):
        bad = good.clone()
        bad[0, key, 0, 0] = wrong
        assert not Rule().passes("dk", bad, expected)


def test_a_small_error_in_a_long_row_hides_from_the_largest_error_but_not_from_the_budget():
    expected = expected_for("dtype=bf16,q_len=1024,kv_len=1024,dim=64,causal=top_left")
    bad = expected.truth.out.bfloat16()
    bad[0, -1] += 0.01
    assert Rule.parse("flash-attn").passes("out", bad, expected)
    assert not Rule().passes("out", bad, expected, EAGER)


def test_twice_pytorchs_error_fails_within_the_eager_budget():
    expected = expected_for("dtype=bf16,dim=64,values=normal3")
    bad = expected.truth.out + 4 * expected.budget(EAGER).sigma.out
    assert "the error of plain PyTorch" in Rule().judge(Outputs(bad), expected).reason


def test_a_lucky_baseline_does_not_fail_another_textbook_form():
    """With a few elements, one eager form's error is often over twice another's."""

    def prescaled(q, k, v, call):
        return ((q * call.softmax_scale) @ k.mT).softmax(-1) @ v

    results = [
        outcome(Simple(prescaled), f"dtype=bf16,q_len=1,kv_len=3,dim=24,values=normal3,seed={s}") for s in range(80)
    ]
    unlucky = [m for r in results if (m := r.measurements.get("out")) and (m.max_ratio or 0) > 2 and m.fused_sigmas > 6]
    assert unlucky
    assert not [r.reason for r in results if r.status == "fail"]


def test_the_figures():
    expected = expected_for("dtype=fp32,dim=64")
    m = Rule().judge(Outputs(expected.truth.out * 1.01), expected).measurements["out"]
    assert (m.ok, m.cosine, m.bias) == (False, 1.0, pytest.approx(0.01))
    assert m.max_ratio == pytest.approx(m.max_error / m.pytorch_error, rel=1e-2)


def fp8_cases():
    suites = (load_suite(name).cases for name in ("quick", "standard", "fp8"))
    return sorted({c.id for cases in suites for c in cases if (c.fp8 or c.quantize != "none") and c.scores < 2**15})


def test_zeros_and_nan_fail_every_fp8_case():
    assert len(fp8_cases()) > 20
    for case in fp8_cases():
        expected = expected_for(case)
        for filler in (0.0, math.nan):
            passes = Rule().passes("out", torch.full_like(expected.truth.out, filler), expected, FUSED)
            assert not passes or expected.truth.out.abs().max() < 1e-12, case


def test_the_percentage_rule_alone_passes_zeros_and_nan():
    expected = expected_for("dtype=e4m3,q_len=64,kv_len=2048,dim=64")
    for filler in (0.0, math.nan):
        assert Rule.parse("aiter").passes("out", torch.full_like(expected.truth.out, filler), expected)


def test_the_percentage_settings_hold_as_written_and_the_share_is_reported():
    expected = expected_for("dtype=e4m3,dim=64")
    got = Outputs(expected.truth.out * 1.02)
    assert Rule().judge(got, expected).measurements["out"].share == 0
    strict = Rule.parse("default,fp8_atol=0,fp8_rtol=0.01").judge(got, expected)
    assert "beyond the fp8 tolerance" in strict.reason
    assert strict.measurements["out"].share == 1


def test_a_case_that_zeros_would_pass_proves_nothing():
    exact = Simple(lambda q, k, v, call: (scores_of(q, k, call).softmax(-1) @ v.float()).to(q.dtype))
    result = outcome(exact, "dtype=bf16,q_len=4,kv_len=512", rule="allclose,atol=1,rtol=0")
    assert (result.status, result.reason) == ("skipped", "proves nothing: an all-zero output would pass too")
    assert outcome(exact, "dtype=bf16,q_len=4,kv_len=512,values=equal_keys").status == "pass"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("flashattn", "did you mean 'flash-attn'"),
        ("allclose", "needs both tolerances"),
        ("default,sigma=3", "did you mean 'sigmas'"),
        ("flash-attn,factor=nan", "expected a number"),
    ],
)
def test_bad_rules(text, message):
    with pytest.raises(UsageError, match=message):
        Rule.parse(text)


def test_a_row_without_a_bound_must_still_be_a_mean_of_v():
    expected = Expected(build_problem(Case.parse("dtype=bf16,q_len=6,kv_len=40,values=huge")).replace(do=None))
    unbounded = expected.budget(EAGER).unbounded_rows[0, 0]
    assert unbounded.tolist() == [True, False, True] * 2
    out = expected.truth.out.clone()
    out[0, unbounded] = expected.baseline.out[0, unbounded].double()
    assert Rule().passes("out", out, expected)
    out[0, 0] = 0
    assert not Rule().passes("out", out, expected)
