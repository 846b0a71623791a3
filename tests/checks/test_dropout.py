import random

import numpy as np
import pytest
import torch
from kit import Simple, named, outcome, scores_of
from scipy.stats import binom, binomtest

from attncheck.checks.binomial import at_least, keep_rate

CASE = "dtype=fp16,batch=4,q_len=70,kv_len=70,heads=8,causal=top_left,dropout=0.1"


def with_mask(draw, rescale=True):
    def attention(q, k, v, call):
        p = scores_of(q, k, call).softmax(-1)
        return (p * draw(p.shape, call.dropout) / (1 - call.dropout * rescale) @ v.float()).to(q.dtype)

    return Simple(attention)


def fair(shape, p):
    return torch.rand(shape) >= p


def skewed(shape, p):
    numbers = torch.rand(*shape[:2], shape[2] + shape[3])
    return numbers[..., torch.arange(shape[2])[:, None] + torch.arange(shape[3])] >= p


class Redrawn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, p, v, rate, first_row):
        ctx.save_for_backward(p, v, kept := fair(p.shape, rate))
        ctx.rate, ctx.first_row = rate, first_row
        return p * kept / (1 - rate) @ v

    @staticmethod
    def backward(ctx, do):
        p, v, kept = ctx.saved_tensors
        z = kept.where(torch.arange(p.shape[2])[:, None] < ctx.first_row, fair(p.shape, ctx.rate)) / (1 - ctx.rate)
        return do @ v.mT * z, (p * z).mT @ do, None, None


def redrawn(q, k, v, call, first_row=0):
    return Redrawn.apply(scores_of(q, k, call).softmax(-1), v.float(), call.dropout, first_row).to(q.dtype)


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (with_mask(lambda s, p: torch.rand(s, generator=torch.Generator().manual_seed(1)) >= p), "calls 1 apart"),
        (with_mask(lambda s, p: fair((s[0], 1, *s[2:]), p)), "heads 1 apart"),
        (with_mask(lambda s, p: fair((1, *s[1:]), p)), "sequences 1 apart"),
        (with_mask(lambda s, p: fair((*s[:3], 32), p).repeat(1, 1, 1, 3)[..., : s[3]]), "keys 32 apart"),
        (with_mask(skewed), "repeats the one before"),
        (with_mask(lambda s, p: fair(s, 0.125)), "the drop rate is off"),
        (with_mask(lambda s, p: fair(s, p) | (torch.arange(s[3]) == 3)), "the drop rate"),
        (with_mask(fair, rescale=False), "out errs by"),
        (Simple(redrawn), "the backward draws another mask"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults(backend, message):
    result = outcome(backend, CASE, "dropout")
    assert result.status == "fail"
    assert message in result.reason


def test_a_mask_that_differs_only_in_later_rows_is_named_in_the_report():
    backend = Simple(lambda *inputs: redrawn(*inputs, first_row=32))
    result = outcome(backend, "dtype=bf16,q_len=70,kv_len=70,dim=16,causal=top_left,dropout=0.3", "dropout")
    assert result.context == "the backward draws another mask than the forward"


def test_no_alarm_in_200_seeds():
    case = "dtype=bf16,batch=16,q_len=8,kv_len=12,heads=16,dim=8,causal=top_left,dropout=0.3"
    assert {outcome(with_mask(fair), f"{case},seed={seed}", "dropout").status for seed in range(200)} == {"pass"}


def test_an_eight_bit_threshold_is_accepted_and_reported():
    result = outcome(with_mask(lambda s, p: fair(s, 26 / 256)), CASE.replace("top_left", "none"), "dropout")
    assert result.status == "pass"
    assert result.reason.startswith("keeps 0.898")
    assert result.figures["keep_rate_low"] < 230 / 256 < result.figures["keep_rate_high"]
    assert result.figures["draws_per_position"] >= 1000


def test_a_coarser_rate_passes_if_declared():
    backend = with_mask(lambda s, p: fair(s, 0.125))
    backend.dropout_step = 1 / 32
    assert outcome(backend, CASE, "dropout").status == "pass"


def test_a_kernel_that_ignores_reseeding_is_still_judged():
    source = random.Random(0)

    def private(shape, p):
        return torch.rand(shape, generator=torch.Generator().manual_seed(source.getrandbits(32))) >= p

    right = outcome(with_mask(private), CASE, "dropout")
    assert (right.status, "reseeding does not repeat the mask" in right.reason) == ("pass", True)
    assert outcome(with_mask(private, rescale=False), CASE, "dropout").status == "fail"
    assert outcome(with_mask(private), CASE, "checkpoint").status == "fail"


def test_a_returned_mask_is_used():
    class Returning(Simple):
        returns_keep = True

        def forward(self, call):
            state = torch.get_rng_state()
            outputs = super().forward(call)
            torch.set_rng_state(state)
            return outputs.replace(keep=self.report(fair((4, 8, 70, 70), call.dropout)))

    backend = Returning(with_mask(fair).function)
    backend.report = lambda keep: keep
    assert outcome(backend, CASE, "dropout").status == "pass"
    backend.report = lambda keep: keep.roll(1, -1)
    assert outcome(backend, CASE, "dropout").status == "fail"


LARGE = "dtype=bf16,batch=8,q_len=512,kv_len=512,heads=8,dim=64,dropout=0.1"


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "rate"), [("sdpa-flash", 0.8984), ("sdpa-efficient", 0.9)])
def test_torchs_kernels(name, rate):
    result = outcome(named(name, "cuda"), LARGE, "dropout")
    assert result.status == "pass"
    assert result.figures["keep_rate"] == pytest.approx(rate, abs=2e-4)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.__version__.startswith("2.11."), reason="the fault is known for torch 2.11")
def test_cudnn_keeps_the_right_share_and_repeats_its_mask_between_rows():
    result = outcome(named("sdpa-cudnn", "cuda"), LARGE, "dropout")
    assert (result.status, "rows 2 apart do not draw independently" in result.reason) == ("fail", True)
    assert result.figures["keep_rate"] == pytest.approx(0.9, abs=4e-4)


@pytest.mark.parametrize("p", [0, 0.004, 0.1, 0.9, 1])
def test_the_tails_are_the_binomial_distribution_s(p):
    draws = np.array([0, 1, 1, 50, 50, 50, 10**4, 10**4, 10**8, 10**8])
    hits = np.array([0, 0, 1, 0, 20, 50, 700, 1300, 10**7 + 30_000, 10**7 - 30_000])
    assert at_least(hits, draws, p) == pytest.approx(binom.sf(hits - 1, draws, p), rel=1e-6, abs=1e-300)
    assert at_least(draws - hits, draws, 1 - p) == pytest.approx(binom.cdf(hits, draws, p), rel=1e-6, abs=1e-300)


def test_the_keep_rate_s_interval_is_exact():
    found, exact = keep_rate(130, 1000), binomtest(870, 1000).proportion_ci(0.999)
    assert (found["keep_rate_low"], found["keep_rate_high"]) == pytest.approx(tuple(exact))
