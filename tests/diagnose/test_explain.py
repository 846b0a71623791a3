import re
from pathlib import Path

import pytest
import torch
from diagnose.mistaken import LISTED, UNLISTED, Mistaken, failure, with_axes
from kit import Simple, scores_of

from attncheck import ref
from attncheck.attention.options import OPTIONS
from attncheck.budget.precision import EAGER, FUSED
from attncheck.cases import Case
from attncheck.cases.axes import AXES
from attncheck.checks import Outcome, Trial, run_check
from attncheck.diagnose import diagnose, explain
from attncheck.diagnose.evidence import Evidence
from attncheck.diagnose.excerpt import Excerpt
from attncheck.diagnose.explanation import fitting_mistakes
from attncheck.diagnose.follow_up import causes
from attncheck.expected import Expected
from attncheck.inputs import Outputs, build_problem
from attncheck.inputs.layouts import FILLER
from attncheck.tolerance import Comparison, Rule

BASE = "dtype=fp16,q_len=40,kv_len=53,heads=2,dim=16"


def first_check(bug):
    if bug.startswith(("backward:", "dk_", "dq_", "first_of_group")):
        return "backward"
    return "lse" if bug.startswith("lse") else "dropout" if bug == "no_rescale" else "forward"


def diagnosed(bug, axes="", check=None, **options):
    return diagnose(*failure(bug, with_axes(BASE, axes), check or first_check(bug)), **options)


def explained(problem, out, rule="default", precision=EAGER, **options):
    return explain(Outputs(out.to(problem.dtype)), Expected(problem), Rule.parse(rule), precision, **options)


def problem_of(axes=""):
    return build_problem(Case.parse(with_axes(BASE, axes))).replace(do=None)


@pytest.mark.parametrize("bug", LISTED)
def test_each_listed_mistake_is_named(bug):
    cause, axes = LISTED[bug]
    found = diagnosed(bug, axes)
    assert found.cause == cause, found
    assert found.text and found.location


@pytest.mark.parametrize(("values", "why"), [("normal", "-inf - -inf is NaN"), ("negative", "maximum to 0")])
def test_a_hidden_first_block_on_low_scores_may_have_had_its_guard(values, why):
    found = diagnosed("nan_first_block", f"window=9:4,causal=top_left,dtype=fp32,values={values}")
    assert found.cause == "hidden_first_block" and why in found.text


def test_values_from_between_the_pages_are_not_blamed_on_the_page_table():
    case = Case.parse("dtype=fp32,q_len=1,kv_len=1,dim=32,storage=paged,layout=sliced")
    problem = build_problem(case).replace(do=None)
    evidence = Evidence(Outputs(torch.full_like(problem.q, FILLER)), Expected(problem), Rule(), EAGER, case)
    assert not fitting_mistakes(evidence, among=["ignored_page_table", "ignored_strides"])


def test_a_first_key_that_its_neighbour_overwrites_is_no_wrong_mask():
    assert not diagnosed("dk_first_key_overwritten", "batch=2").cause


def test_a_term_is_not_called_missing_if_another_head_has_it():
    assert diagnosed("dk_reads_zeros_for_v").cause != "gradient_term"


@pytest.mark.parametrize(("second", "cause"), [(-0.03, "precision"), (0, "")])
def test_rounded_scores_are_the_cause_only_if_most_elements_show_them(second, cause):
    case = Case.parse("dtype=bf16,q_len=1,kv_len=67,heads=2,dim=7,causal=bottom_right,seed=113")
    expected = Expected(build_problem(case).replace(do=None))
    lse = expected.truth.lse.float() + torch.tensor([[0.0715], [second]])
    assert explain(Outputs(expected.truth.out.bfloat16(), lse), expected, Rule(), EAGER).cause == cause


def test_a_sink_that_overflows_the_lse_is_not_taken_for_a_maximum_that_starts_at_0():
    assert "leaves the sink out" in diagnosed("lse_sink_overflow", LISTED["lse_sink_overflow"][1]).text


@pytest.mark.parametrize("bug", UNLISTED)
def test_a_fault_that_no_hypothesis_describes_gets_no_name(bug):
    found = diagnosed(bug, UNLISTED[bug])
    assert not found.cause
    assert not found.text or "never computed" in found.text
    assert found.location


@pytest.mark.parametrize("bug", ["padding", "other_corner", "round_robin", "odd_scale", "no_softcap"])
def test_one_mistake_has_one_cause_in_every_check(bug):
    cause, axes = LISTED[bug]
    assert {diagnosed(bug, axes, check).cause for check in ("forward", "lse", "backward")} == {cause}


@pytest.mark.parametrize("shape", ["kv_len=16", "kv_len=53", "kv_len=5,dim=64,batch=2"])
@pytest.mark.parametrize(
    "misread",
    [
        lambda v: v.transpose(1, 2).reshape(len(v), v.shape[2], v.shape[3], -1).permute(0, 3, 1, 2),
        lambda v: v.permute(0, 2, 3, 1).reshape(v.transpose(1, 2).shape).transpose(1, 2),
        lambda v: v.reshape(len(v), v.shape[3], v.shape[2], -1).transpose(1, 3),
        lambda v: v.permute(0, 2, 3, 1).reshape(v.shape),
    ],
)
def test_v_as_dim_by_keys_is_told_so(shape, misread):
    problem = problem_of(shape)
    found = explained(problem, ref.truth(problem.replace(v=misread(problem.v))).out)
    assert all(words in found.text for words in ("V", "(dim, keys)", "transposed"))


def test_attention_across_heads_is_told_as_swapped_axes():
    problem = problem_of("q_len=24,kv_len=24,heads=4")
    assert (
        explained(problem, torch.nn.functional.scaled_dot_product_attention(problem.q, problem.k, problem.v)).cause
        == "axes_swapped"
    )


def test_the_text_gives_what_was_fitted():
    assert "without key 17" in diagnosed("key_17").text
    assert "1.13" in diagnosed("odd_scale").text
    assert "11 extra keys" in diagnosed("padding").text
    assert 'precision="fused+tf32"' in diagnosed("tf32", "dtype=fp32").text
    assert diagnosed("backward:no_window", "window=9:4").text.startswith("the forward is right")


def test_mistakes_that_agree_are_listed_and_not_named_unless_something_parts_them():
    decode = "q_len=1,causal=top_left"
    problem = problem_of(decode)
    out = ref.truth(problem.replace(causal="none")).out
    found = explained(problem, out)
    assert not found.cause and "bottom-right" in found.text and "ignored" in found.text
    assert explained(problem, out, hint="causal_alignment").cause == "causal_alignment"
    assert diagnosed("other_corner", decode).cause == "causal_alignment"
    assert diagnosed("no_causal", decode).cause == "ignored_causal"


@pytest.mark.parametrize("axes", ["batch=2", "q_len=40,kv_len=12,causal=top_left"])
def test_padding_is_named_in_a_kernel_that_centres_k(axes):
    problem = problem_of(axes)
    k, v = problem.k - problem.k.mean(1, keepdim=True), problem.v
    k, v = (torch.nn.functional.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % 64)) for x in (k, v))
    found = explained(problem, ref.truth(problem.replace(k=k, v=v)).out, precision=FUSED.replace(int8_scores=True))
    assert found.cause == "padding_keys"


def test_a_causal_loop_that_runs_many_tiles_past_the_keys_is_named_as_padding():
    problem = problem_of("q_len=300,kv_len=20,causal=top_left")
    k, v = (torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 364)) for x in (problem.k, problem.v))
    found = explained(problem, ref.truth(problem.replace(k=k, v=v)).out)
    assert found.cause == "padding_keys" and "past the last key" in found.text


def test_a_hint_that_does_not_fit_is_not_believed():
    assert diagnosed("padding", hint="scale").cause == "padding_keys"
    assert diagnosed("noisy_k", hint="v_transposed").cause == ""
    assert diagnosed("all_nan", "values=negative", hint="maximum").cause == ""


def test_a_budget_that_accepts_anything_names_nothing():
    problem = problem_of("dtype=bf16,values=negative,scale=0.004")
    garbage = problem.v[:, :40].flip(1)
    assert explained(problem, garbage).cause == ""
    assert explained(problem_of(), garbage, "allclose,atol=3,rtol=0").cause == ""


def test_a_right_output_has_no_diagnosis():
    problem = problem_of()
    found = explained(problem, ref.truth(problem).out, precision=FUSED)
    assert (found.location, found.cause, found.pictures) == ("", "", [])


@pytest.mark.parametrize(
    ("bug", "axes", "words"),
    [
        ("last_rows", "", "are zero, in rows 32-39 (the last partial tile of 32)"),
        ("nan_rows", "mask=rows", "rows with no keys"),
        ("second_head", "heads=4,kv_heads=2", "heads 1, 3 (head 1 of each group), cosine by head 1.0000 0."),
        ("key_17", "causal=top_left", "rows 17-39"),
    ],
)
def test_the_location_gives_the_pattern(bug, axes, words):
    assert words in diagnosed(bug, axes).location


def test_pictures_show_the_wrong_rows_and_stay_small():
    by_head, by_channel = diagnosed("last_rows", "q_len=144").pictures[:2]
    assert (by_head.shape, by_channel.shape, len(by_head.cells)) == ((144, 2), (144, 16), 64)
    assert set("".join(by_head.cells[:56])) == {"0"} and "0" not in by_head.cells[-1]
    assert not diagnosed("last_rows", pictures=False).pictures


@pytest.mark.parametrize("check", ["forward", "mask"])
def test_the_keys_that_the_kernel_saw_stand_beside_those_asked_for(check):
    found = diagnosed("short_left", "kv_len=40,window=9:4", check)
    assert found.cause == "window_off_by_one"
    assert "query 39 saw keys 31-39 instead of 30-39" in found.location
    assert found.pictures[-1].cells[39] == "0" * 30 + "-" + "1" * 9


def test_of_scattered_keys_only_the_difference_is_named():
    location = diagnosed("short_left", "kv_len=40,window=9:4,mask=random", "forward").location
    assert "missed key " in location and "instead of" not in location


def test_a_backend_that_raises_during_the_diagnosis_is_contained():
    trial, check, outcome = failure("short_left", with_axes(BASE, "window=9:4"))
    trial.backend.bug = "raises"
    assert diagnose(trial, check, outcome).cause == "window_off_by_one"
    assert diagnose(trial, "mask", Outcome("fail")).location == ""


def test_a_failure_without_tensors_has_an_empty_diagnosis():
    assert diagnose(Trial(Mistaken(), Case()), "determinism", Outcome("fail", "out changed")).cause == ""


@pytest.mark.parametrize(
    "axes", ["dtype=fp32,q_len=113,heads=1,dim=64,seed=210", "dtype=bf16,q_len=64,dim=32,seed=750"]
)
def test_a_key_of_the_wrong_weight_is_not_taken_for_quantisation(axes):
    assert diagnosed("key_twice", f"batch=2,kv_len=130,values=sink,{axes}").cause == ""


@pytest.mark.parametrize(
    ("bug", "check", "case"),
    [
        ("clamped", "forward", "dtype=fp16,q_len=7,kv_len=19,dim=16,softcap=2,values=uniform,seed=356"),
        ("clamped", "lse", "dtype=bf16,q_len=1,kv_len=130,dim=16,causal=top_left,softcap=2,seed=549"),
        ("lse_rolled", "lse", "dtype=bf16,q_len=64,kv_len=130,heads=4,kv_heads=2,dim=32,values=sink,seed=735"),
    ],
)
def test_a_cause_that_the_inputs_fake_is_withdrawn(bug, check, case):
    failed = failure(bug, case, check)
    assert causes(*failed) == ["ignored_softcap" if bug == "clamped" else "precision"]
    assert diagnose(*failed).cause == ""


@pytest.mark.parametrize(("bug", "axes"), [("fp8", "q_len=7,dim=64"), ("backward:no_softcap", "softcap=2,dim=64")])
def test_a_true_cause_survives_its_confirmation(bug, axes):
    assert diagnosed(bug, axes).cause == LISTED[bug][0]


def test_a_cause_that_one_key_fakes_gives_way_to_the_true_one():
    failed = failure("first_kv_head", "dtype=fp16,q_len=3,kv_len=1,heads=6,kv_heads=3,dim=16")
    assert "misread_v" in causes(*failed)
    assert diagnose(*failed).cause == "misread_kv"


def test_the_text_says_where_the_data_came_from():
    assert "K read from sequence 0 instead of 1" in diagnosed("k_of_sequence_0", "batch=2").text
    assert "leaves out queries 16-39" in diagnosed("backward:short_loop").text
    assert "query 39 meets keys 33-39 instead of 30-39" in diagnosed("left_by_3", "kv_len=40,window=9:4").text


def test_a_mask_that_loses_its_padding_or_its_pattern_is_told_apart():
    causal = torch.ones(1, 1, 40, 40, dtype=torch.bool).tril()
    used = torch.arange(40) >= torch.tensor([0, 7]).view(2, 1, 1, 1)
    problem = problem_of("batch=2,kv_len=40").replace(mask=causal & used)
    for kept, cause in ((causal, "ignored_padding"), (used, "ignored_mask")):
        assert explained(problem, ref.truth(problem.replace(mask=kept)).out).cause == cause


def test_nan_in_some_channels_is_not_blamed_on_the_running_maximum():
    problem = problem_of("q_len=4,kv_len=200,window=0:0")
    assert explained(problem, ref.truth(problem).out.index_fill(-1, torch.tensor([5]), torch.nan)).cause == ""


@pytest.mark.parametrize("option", OPTIONS.values(), ids=list(OPTIONS))
def test_an_excerpt_gives_the_truth_under_every_option(option):
    needs = {"list_block": {"index_lists": "kv_head"}, "predicate": {"mask": "documents"}}
    axes = {option.name: option.example} if option.name in AXES else {}
    axes |= {"causal": {"causal": "top_left"}, "window": {"window": "9:4"}, "chunk": {"chunk": 16}}.get(option.name, {})
    case = Case.parse(with_axes(BASE, "batch=2,heads=4,kv_heads=2")).replace(**axes | needs.get(option.name, {}))
    expected = Expected(build_problem(case))
    assert option.name in [each.name for each in expected.problem.options]
    for names in (["out"], [name for name in ("dq", "dk", "dv") if name in expected.truth.tensors()]):
        wrong = {name: Comparison(name, getattr(expected.truth, name), expected, EAGER) for name in names}
        excerpt = Excerpt(wrong, [1, 3, 3, 0])
        for name in names:
            torch.testing.assert_close(excerpt.terms.result(name), excerpt.got[name])


def test_the_manual_lists_every_cause():
    page = (Path(__file__).parents[2] / "docs/diagnosis.md").read_text(encoding="utf-8")
    listed = {f"ignored{word}" if word[0] == "_" else word for word in re.findall(r"`(\w+)`", page)}
    assert {cause for cause, _ in LISTED.values()} <= listed
    assert f"| {len(LISTED)} mistakes from the table |" in page and f"| {len(UNLISTED)} faults that are not" in page


def test_scattered_nan_is_not_taken_for_keys_that_were_seen():
    def kernel(q, k, v, call):
        return (scores_of(q, k, call).softmax(-1) @ v.float()).to(q.dtype).index_fill(-1, torch.tensor([5]), torch.nan)

    trial = Trial(Simple(kernel), Case.parse(f"{BASE},causal=top_left"))
    outcome = run_check(trial, "mask")
    assert (outcome.status, outcome.reason) == ("fail", "gives values that are not finite while its mask is read back")
    assert "saw keys" not in diagnose(trial, "mask", outcome).location


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("factor", "is_cast"), [(1.0, True), (1.05, False)])
def test_a_cast_to_half_precision_is_not_called_tf32(dtype, factor, is_cast):
    problem = build_problem(Case.parse("dtype=fp32,q_len=20,kv_len=30,heads=2,dim=32"), torch.device("cpu"))
    q, k, v = (x.to(dtype).transpose(1, 2) for x in (problem.q, problem.k, problem.v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v * torch.linspace(1 / factor, factor, 32).to(dtype))
    found = explain(Outputs(out.transpose(1, 2).float()), Expected(problem.replace(do=None)), Rule(), EAGER)
    assert (found.cause == "half_cast") == is_cast and "TF32" not in found.text
    assert not is_cast or f"in {str(dtype).removeprefix('torch.')}:" in found.text
