"""A decode kernel has too few rows for a pattern, so its rounding is told from a fault by the other dtype."""

from functools import partial

import pytest
import torch
from kit import Simple, scores_of

from attncheck.cases import Case
from attncheck.checks import Trial, run_check
from attncheck.diagnose import diagnose


def all_in_half(q, k, v, call, tile=16):
    """Joins tiles of keys by their LSE, which it keeps in the input dtype like the output."""
    out, lse = torch.zeros_like(q), torch.full_like(q[..., :1], -torch.inf)
    for scores, values in zip(scores_of(q, k, call).split(tile, -1), v.split(tile, -2), strict=True):
        own = scores.logsumexp(-1, keepdim=True)
        total = torch.logaddexp(lse.float(), own).to(q.dtype)
        part = scores.softmax(-1) @ values.float()
        out, lse = (out * (lse.float() - total).exp() + part * (own - total).exp()).to(q.dtype), total
    return out


def with_uneven_weights(size):
    def kernel(q, k, v, call):
        scores = scores_of(q, k, call)
        return ((scores + size * torch.arange(k.shape[2]).square().sin()).softmax(-1) @ v.float()).to(q.dtype)

    return kernel


def diagnosis_of(kernel, dtype, precision="fused"):
    trial = Trial(Simple(kernel, precision), Case.parse(f"dtype={dtype},q_len=1,kv_len=200,heads=2,dim=64"))
    outcome = run_check(trial, "forward")
    return diagnose(trial, "forward", outcome) if outcome.status == "fail" else outcome.status


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_rounding_is_named_with_a_class_that_accepts_it(dtype):
    found = diagnosis_of(all_in_half, dtype)
    assert found.cause == "precision"
    assert diagnosis_of(all_in_half, dtype, found.text.split('"')[1]) == "pass"


def test_rounding_that_no_usual_class_accepts_is_named_too():
    assert "no usual class allows" in diagnosis_of(partial(all_in_half, tile=5), "bf16").text


@pytest.mark.parametrize(("dtype", "size"), [("fp16", 0.003), ("bf16", 0.024)])
def test_a_fault_that_a_wider_class_would_accept_is_not_called_rounding(dtype, size):
    kernel = with_uneven_weights(size)
    assert diagnosis_of(kernel, dtype, "eager+half_acc+half_splits") == "pass"
    assert diagnosis_of(kernel, dtype).cause == ""


def test_garbage_that_happens_to_follow_the_dtype_is_not_called_rounding():
    def garbage(q, k, v, call):
        noise = torch.arange(q.numel()).view(q.shape).square().sin()
        return (scores_of(q, k, call).softmax(-1) @ v.float() + 100 * torch.finfo(q.dtype).eps * noise).to(q.dtype)

    assert diagnosis_of(garbage, "fp16").cause == ""


def divides_last(q, k, v, call):
    """Sums each chunk's weights and weighted values in the input dtype, and divides at the end."""
    scores = (q * call.softmax_scale) @ k.mT
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    chunks = list(zip(weights.split(1024, -1), v.split(1024, -2), strict=True))
    return sum(part @ values for part, values in chunks) / sum(part.sum(-1, keepdim=True) for part, _ in chunks)


def test_gradients_are_offered_a_class_for_the_forwards_rounding():
    def trial(precision):
        return Trial(Simple(divides_last, precision), Case.parse("dtype=fp16,batch=2,q_len=3,kv_len=4096,dim=64"))

    plain = trial("eager")
    text = diagnose(plain, "backward", run_check(plain, "backward")).text
    assert "makes it conform" in text
    assert run_check(trial(text.split('"')[1]), "backward").status == "pass"
