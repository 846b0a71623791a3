"""Each term of the budget is needed by a correct kernel, and none is granted unless it is declared."""

import math

import pytest
import torch
from kit import Simple, named, outcome, scores_of

from attncheck import ref
from attncheck.budget.precision import EAGER, FUSED, Precision
from attncheck.cases import Case
from attncheck.checks import Trial, run_check
from attncheck.diagnose import diagnose
from attncheck.expected import Expected
from attncheck.inputs import build_problem
from attncheck.inputs.values import FAMILIES
from attncheck.selftest.catalogue import CORRECT
from attncheck.tolerance import Rule


def fused(q, k, v, call, scores=None):
    scores = scores_of(q, k, call) if scores is None else scores
    p = (scores - scores.amax(-1, keepdim=True)).exp()
    return (p.to(q.dtype).float() @ v.float() / p.sum(-1, keepdim=True)).to(q.dtype), scores.logsumexp(-1)


def eager(q, k, v, call):
    return (q @ k.mT * call.softmax_scale).softmax(-1) @ v


def tf32(q, k, v, call):
    def cut(x):
        return (x.view(torch.int32) & ~(2**13 - 1)).view(torch.float32)

    return cut(scores_of(cut(q), cut(k), call).softmax(-1)) @ cut(v)


def quantised(x, top, to):
    scale = x.float().abs().amax((2, 3), keepdim=True) / top
    return to(x.float() / scale).float() * scale


def fp8_inside(q, k, v, call):
    q8, k8, v8 = (quantised(x, 448, lambda y: y.to(torch.float8_e4m3fn)) for x in (q, k, v))
    return (scores_of(q8, k8, call).softmax(-1) @ v8).to(q.dtype)


def int8_scores(q, k, v, call):
    return fused(q, k, v, call, scores_of(*(quantised(x, 127, torch.round) for x in (q, k)), call))


def fast_tanh(q, k, v, call):
    return fused(q, k, v, call, torch.tanh(scores_of(q, k, call) / call.softcap).half().float() * call.softcap)


def half_sum(q, k, v, call):
    scores = scores_of(q, k, call)
    top = scores.amax(-1, keepdim=True)
    return fused(q, k, v, call)[0], top[..., 0] + (scores - top).exp().to(q.dtype).float().sum(-1).log()


def half_lse(q, k, v, call):
    out, lse = fused(q, k, v, call)
    return out, lse.to(q.dtype)


def half_dots(q, k, v, call):
    sums = sum((q[..., None, :] * k[..., None, :, :]).unbind(-1))
    return fused(q, k, v, call, sums.float() * call.softmax_scale)


class RoundEachTile(torch.autograd.Function):
    """dV is accumulated in the input dtype, 32 queries at a time."""

    @staticmethod
    def forward(ctx, p, v):
        ctx.save_for_backward(p, v)
        return (p @ v.float()).to(v.dtype)

    @staticmethod
    def backward(ctx, do):
        p, v = ctx.saved_tensors
        dv = torch.zeros_like(v)
        for rows, grad in zip(p.split(32, -2), do.split(32, -2), strict=True):
            dv = (dv + rows.mT @ grad.float()).to(v.dtype)
        return do.float() @ v.float().mT, dv


def half_grads(q, k, v, call):
    return RoundEachTile.apply(scores_of(q, k, call).softmax(-1), v)


@pytest.mark.parametrize(
    ("kernel", "declared", "case", "check"),
    [
        (eager, "eager", "dtype=bf16,dim=64,values=normal3", "forward"),
        (tf32, "fused+tf32", "dtype=fp32,dim=64", "forward"),
        (fp8_inside, "fused+fp8", "dtype=fp16,dim=64", "forward"),
        (int8_scores, "fused+int8_scores", "dtype=fp16,dim=64", "forward"),
        (fast_tanh, "fused+fast_tanh", "dtype=fp16,dim=64,softcap=50,values=normal3", "forward"),
        (half_sum, "fused+half_sum", "dtype=bf16,dim=64", "lse"),
        (half_lse, "fused+half_lse", "dtype=bf16,dim=64", "lse"),
        (half_grads, "fused+half_grads", "dtype=bf16,q_len=8192,kv_len=8,values=uniform", "backward"),
    ],
    ids=lambda value: value.__name__ if callable(value) else "",
)
def test_a_rounding_passes_only_where_it_is_declared(kernel, declared, case, check):
    assert outcome(Simple(kernel, declared), case, check).status == "pass"
    assert outcome(Simple(kernel, "fused"), case, check).status == "fail"


class RoundedWeights(torch.autograd.Function):
    """dV comes from P rounded to the input dtype, and is rescaled for dropout afterwards."""

    @staticmethod
    def forward(ctx, p, v, rescale):
        ctx.saved = p, v, rescale
        return (p @ v.float() * rescale).to(v.dtype)

    @staticmethod
    def backward(ctx, do):
        p, v, rescale = ctx.saved
        return do.float() @ v.float().mT * rescale, (p.to(v.dtype).float().mT @ do.float() * rescale).to(v.dtype), None


def rounded_weights(q, k, v, call):
    p, v = scores_of(q, k, call).softmax(-1), v.expand(-1, q.shape[1], -1, -1)
    return RoundedWeights.apply(p * (torch.rand(p.shape) >= call.dropout), v, 1 / (1 - call.dropout))


@pytest.mark.parametrize(
    ("axes", "check"),
    [
        ("q_len=9,kv_len=17,heads=256,kv_heads=1,do_layout=broadcast,values=rising", "backward"),
        ("q_len=64,kv_len=64,dropout=0.95,values=rising", "dropout"),
    ],
    ids=["in every head of a group", "before the rescaling of dropout"],
)
def test_small_weights_may_underflow(axes, check):
    backend = Simple(rounded_weights, "fused")
    backend.features += ("gqa",)
    assert outcome(backend, f"dtype=fp16,dim=48,{axes}", check).status == "pass"


def test_a_kernel_that_quantises_v_may_lose_its_smallest_elements():
    case = "dtype=fp16,batch=16,q_len=1,kv_len=1,heads=64,dim=256,scale=0.001,values=outliers"
    assert outcome(Simple(fp8_inside, "fused+fp8"), case, "forward").status == "pass"


def test_dots_in_half_precision_need_more_than_eager_and_are_told_so():
    case = "dtype=bf16,batch=3,q_len=1,kv_len=70,heads=2,dim=64,scale=0.3,values=outliers,seed={}"
    trials = [Trial(Simple(half_dots, "eager"), Case.parse(case.format(seed))) for seed in range(20)]
    failures = [(trial, found) for trial in trials if (found := run_check(trial, "lse")).status == "fail"]
    assert any('precision="eager+half_dots"' in diagnose(trial, "lse", found).text for trial, found in failures)
    assert {outcome(Simple(half_dots, "eager+half_dots"), each.case.id, "lse").status for each in trials} == {"pass"}


def test_half_precision_gradients_are_rounded_once_for_each_head_of_a_group():
    case = "dtype=bf16,q_len=1,kv_len=40,heads=128,kv_heads=1,dim=64,values=uniform"
    backend = named("sdpa-flash")
    assert outcome(backend, case, "backward").status == "pass"
    backend.precision = "fused"
    assert outcome(backend, case, "backward").status == "fail"


def test_half_precision_splits_need_their_term():
    """Two halves that cancel: each is rounded at its own size, far above that of their sum."""
    problem = build_problem(Case.parse("dtype=bf16,q_len=8,kv_len=16384,dim=64")).replace(do=None)
    sign = torch.where(torch.arange(16384) < 8192, 8.0, -8.0)[:, None, None]
    problem = problem.replace(v=(problem.v + sign).bfloat16())
    halves = [ref.truth(problem.part(keys=keys)) for keys in (slice(8192), slice(8192, None))]
    weights = torch.stack([half.lse for half in halves]).softmax(0).transpose(2, 3)[..., None]
    joined = (weights * torch.stack([half.out.bfloat16() for half in halves])).sum(0)
    assert Rule().passes("out", joined, Expected(problem), Precision.parse("fused+half_splits"))
    assert not Rule().passes("out", joined, Expected(problem), FUSED)


def test_repeated_rows_need_the_twin_terms():
    problem = build_problem(Case.parse("dtype=bf16,q_len=64,kv_len=8192,dim=64,values=repeated")).replace(do=None)
    q, k, v = (x.transpose(1, 2) for x in (problem.q, problem.k, problem.v))
    out = fused(q, k, v, None, q.float() @ k.float().mT / 8)[0].transpose(1, 2)
    assert Rule().passes("out", out, Expected(problem), FUSED)
    assert not Rule().passes("out", out, Expected(problem.replace(independent_rows=True)), FUSED)


def test_fp16_underflow_has_its_term():
    """Each of these probabilities is below fp16's smallest normal number, so its rounding error is absolute."""
    case = "dtype=fp16,q_len=4,kv_len=65537,dim=16,values=sink"
    assert outcome(Simple(eager), case, "backward").status == "pass"


@pytest.mark.parametrize("values", FAMILIES)
def test_correct_kernels_pass_every_family_with_every_option(values):
    options = "batch=2,q_len=37,kv_len=70,heads=4,kv_heads=2,causal=bottom_right"
    extras = ["", ",bias=1hqk,bias_grad=true,sinks=true", ",softcap=5,alibi=head"]
    for index, (name, make) in enumerate(CORRECT.items()):
        case = f"dtype={('bf16', 'fp16', 'fp32')[index % 3]},{options},values={values}{extras[index // 3 % 3]}"
        result = outcome(make(), case, "backward")
        assert result.status in ("pass", "skipped", "unsupported"), (name, case, result.reason)


def test_the_budget_does_not_depend_on_the_blocks(monkeypatch):
    problem = build_problem(Case.parse("dtype=fp16,batch=3,q_len=50,kv_len=90,heads=2,window=20:3,values=repeated"))
    whole = Expected(problem).budget(EAGER).sigma.tensors()
    monkeypatch.setitem(ref.BLOCK_SCORES, "cpu", 1)
    for name, sigma in Expected(problem).budget(EAGER).sigma.tensors().items():
        torch.testing.assert_close(sigma, whole[name], rtol=1e-4, atol=1e-9)


def test_one_key_has_a_closed_form():
    """P = 1 and O = V: one rounding of P and one of the result."""
    problem = build_problem(Case.parse("dtype=bf16,q_len=3,kv_len=1,dim=64"))
    sigma = Expected(problem).budget(FUSED).sigma.out
    torch.testing.assert_close(
        sigma, math.sqrt(2) * 2**-8 * problem.v.float().abs().expand_as(sigma), rtol=1e-3, atol=0
    )


def test_the_eager_class_abstains_where_scores_are_uncertain_by_more_than_one():
    expected = Expected(build_problem(Case.parse("dtype=bf16,q_len=4,kv_len=32,values=large")))
    assert expected.bound("out", EAGER)[0, :, 0, 0].isinf().tolist() == [False, True, True, True]
    assert expected.bound("out", FUSED).isfinite().all()
