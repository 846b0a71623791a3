"""The rules for which faults are the same bug."""

import pytest
from msgspec.structs import replace
from search.planted import Gradients

from attncheck.cases import Case, Selector
from attncheck.results.model import Measurement, Result
from attncheck.search.bug import Bug
from attncheck.search.conditions import Condition


@pytest.mark.parametrize(("axes", "selector"), [("scale=0.3", "kv_len<60"), ("kv_len=70", "kv_len<60,scale=default")])
def test_a_selector_keeps_no_option_off_that_the_smallest_case_has_on(axes, selector):
    clauses = Selector("kv_len<60,scale=default").alternatives[0].clauses
    case = Case.parse(axes if "kv_len" in axes else f"kv_len=9,{axes}").id
    bug = Bug(Result("b", case, "forward", "fail", smallest=case), [("forward", Condition(clauses))])
    assert bug.finding().selector == selector


@pytest.mark.parametrize(("options", "joins"), [("alibi=head,sinks=true", True), ("alibi=head", False)])
def test_a_fault_just_outside_a_selector_joins_the_bug_whose_options_it_has(options, joins):
    condition = Condition(Selector("q_len>=4,alibi!=none,sinks=true").alternatives[0].clauses)
    bug = Bug(Result("b", "q_len=9,alibi=head,sinks=true", "forward", "fail"), [("forward", condition)])
    assert bug.takes_in(Result("b", f"q_len=2,{options}", "forward", "fail")) == joins


@pytest.mark.parametrize(("dtype", "ratio", "joins"), [("e4m3", 40, True), ("e4m3", 900, False), ("bf16", 40, False)])
def test_a_small_fault_in_fp8_joins_the_loss_of_small_weights(dtype, ratio, joins):
    def bug(case, ratio, cause=""):
        return Bug(Result("b", case, "forward", "fail", "", {"out": Measurement(False, max_ratio=ratio)}, cause=cause))

    named = bug("dtype=e4m3,values=sink", 30, "fp8_weights")
    named.conditions.append(("forward", Condition(Selector("values=sink").alternatives[0].clauses)))
    assert named.is_one_with(bug(f"dtype={dtype},values=peaked", ratio)) == joins


@pytest.mark.parametrize(("extra", "joins"), [("half_acc", True), ("half_lse", False)])
def test_a_half_accumulator_is_one_with_the_precision_that_allows_it(extra, joins):
    text = f'if that is meant, precision="eager+{extra}" makes it conform'
    wider = Result("b", "kv_len=96", "forward", "fail", cause="precision", diagnosis=text)
    long = Result("b", "kv_len=4096", "forward", "fail", cause="half_accumulator")
    assert Bug(wider).is_one_with(Bug(long)) == Bug(wider).explains(Case(kv_len=4096), long) == joins


@pytest.mark.parametrize(("order", "joins"), [("after the bias is added", True), ("before the scale", False)])
def test_a_softcap_after_the_mask_is_one_with_a_softcap_after_the_bias(order, joins):
    bias = Result("b", "softcap=2", "forward", "fail", cause="softcap_order", diagnosis=f"the softcap applied {order}")
    assert Bug(bias).is_one_with(Bug(replace(bias, cause="softcap_after_mask", diagnosis=""))) == joins


@pytest.mark.parametrize(("layout", "joins"), [("sliced", True), ("contiguous", False)])
def test_two_misreadings_are_one_fault_if_both_need_odd_strides(layout, joins):
    wrong = {"out": Measurement(False, 1.0)}
    ignored = Result("b", "heads=2,layout=broadcast", "forward", "fail", "", wrong, cause="ignored_strides")
    assert Bug(ignored).is_one_with(Bug(replace(ignored, case=f"layout={layout}", cause="misread_k"))) == joins


@pytest.mark.parametrize(("line", "joins"), [(7, True), (9, False)])
def test_one_exception_from_one_line_is_one_bug_in_every_check(line, joins):
    def bug(check, line):
        trace = f'  File "/mine.py", line {line}, in seed\n  File "/my-packages/torch/a.py", line {len(check)}, in f\n'
        return Bug(Result("b", "", check, "error", "IndexError", traceback=trace), [(check, Condition(()))])

    assert bug("dropout", 7).is_one_with(bug("checkpoint", line)) == joins


@pytest.mark.parametrize(("kv_len", "joins"), [(64, True), (128, False)])
def test_a_hang_joins_the_crash_whose_selector_holds_it(kv_len, joins):
    condition = Condition(Selector("kv_len%128!=0").alternatives[0].clauses)
    bug = Bug(Result("b", "kv_len=32", "backward", "crash"), [("backward", condition)])
    assert bug.takes_in(Result("b", f"kv_len={kv_len}", "backward", "timeout")) == joins


def test_a_selector_hides_no_fault_of_another_cause_and_tensor():
    selector = Condition(Selector("layout=sbhd|broadcast").alternatives[0].clauses)
    backend = Gradients("dense", {"all": lambda c: True}, named=lambda case: case.layout)
    own, other = (Case("fp16", 2, heads=2, dim=64, layout=layout) for layout in ("sbhd", "broadcast"))
    bug, fault = Bug(backend.result(own), [("forward", selector)]), backend.result(other)
    assert not bug.explains(other, fault) and bug.explains(other, replace(fault, cause=""))


@pytest.mark.parametrize(("remainder", "joins"), [("kv_len%16==0", False), ("kv_len%16==1", True)])
def test_only_an_unusual_remainder_draws_in_faults_on_special_values(remainder, joins):
    condition = Condition(Selector(f"dtype=bf16,{remainder}").alternatives[0].clauses)
    bug = Bug(Result("b", "dtype=bf16", "forward", "fail"), [("forward", condition)])
    case = Case("fp16", kv_len=32 + joins, values="large")
    assert bug.explains(case, Result("b", case.id, "forward", "fail")) == joins


@pytest.mark.parametrize("order_dependent", [False, True])
def test_a_crash_that_does_not_recur_joins_the_bug_whose_selector_holds_it(order_dependent):
    case = Case("fp16", kv_len=300, dim=64).id
    condition = Condition(Selector("kv_len>200").alternatives[0].clauses)
    bug = Bug(Result("b", case, "forward", "fail"), [("forward", condition)])
    assert bug.takes_in(Result("b", case, "forward", "crash", order_dependent=order_dependent)) == order_dependent


@pytest.mark.parametrize(("other", "joins"), [("lse is missing", True), ("out has shape (2,), expected (3,)", False)])
def test_one_missing_result_is_one_bug_in_every_check(other, joins):
    def bug(check, reason):
        return Bug(Result("b", "", check, "fail", reason, code="malformed"), [(check, Condition(()))])

    assert bug("lse", "lse is missing").is_one_with(bug("merge", other)) == joins
