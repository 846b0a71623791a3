import shutil

import pytest
import torch
from judge.plain import normal
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from typer.testing import CliRunner

from attncheck import UsageError, capture
from attncheck.cli import app

BEHIND = torch.arange(24)[:, None] - torch.arange(24)
STATE = {"fault": ""}  # of the kernel, which its arguments do not show


def kernel(q, k, v, mask=None, causal=True, window=None, scale=None, softcap=None, bias=None):
    k = k / 2 + k.detach() / 2 if STATE["fault"] == "backward" else k
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (scale or 0.25) * (1.5 if STATE["fault"] == "forward" else 1)
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + (0 if bias is None else bias)
    hidden = (BEHIND < 0) | ((window[0] if window else 24) < BEHIND)
    return scores.masked_fill(hidden if mask is None else hidden | ~mask, -torch.inf).softmax(-1) @ v


class Layer(nn.Module):
    def __init__(self, seed, how, fault="", k_gain=1, do_gain=1, **options):
        super().__init__()
        self.weight = nn.Parameter(normal(16, 48, dtype=torch.bfloat16, seed=seed) / 4)
        self.how, self.fault, self.gains, self.options = how, fault, (k_gain, do_gain), options

    def forward(self, x):
        q, k, v = (x @ self.weight).chunk(3, -1)
        k, v, STATE["fault"] = k[:, :2] * self.gains[0], v[:, :2], self.fault
        if self.how == "sdpa":
            out = sdpa(q, k, v, is_causal=True, enable_gqa=True)
        elif self.how == "static cache":  # with repeated heads, unused slots and a finite mask
            k, v = (torch.cat([y, 9 * y], 2).repeat_interleave(2, 1) for y in (k, v))
            out = sdpa(q, k, v, torch.ones(24, 48).triu(1).bfloat16() * torch.finfo(torch.bfloat16).min)
        else:
            out = kernel(q, k, v, **self.options)
        if out.requires_grad:
            out.register_hook(lambda do: do * self.gains[1])
        return x + out


def run(folder, how="kernel", layers=3, steps=1, everywhere=None, max_bytes=2**30, **in_layer_1):
    model = nn.Sequential(
        *(Layer(n, how, **(everywhere or {}) | (in_layer_1 if n == 1 else {})) for n in range(layers))
    )
    with capture(
        folder, functions=[kernel] if how == "kernel" else [], layout="bhsd", gradients=True, max_bytes=max_bytes
    ):
        for _ in range(steps):
            model(normal(1, 4, 24, 16, dtype=torch.bfloat16, seed=7)).float().square().sum().backward()
    return folder


def diff(a, b):
    result = CliRunner().invoke(app, ["diff", str(a), str(b)], catch_exceptions=False)
    return result.exit_code, result.output


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return run(tmp_path_factory.mktemp("clean"), "sdpa")


@pytest.mark.parametrize("how", ["kernel", "static cache"])
def test_other_implementations_differ_only_by_rounding(clean, tmp_path, how):
    status, text = diff(clean, run(tmp_path, how))
    assert status == 0 and "No difference beyond rounding in 3 calls" in text


@pytest.mark.parametrize(
    ("change", "where", "reason"),
    [
        ({"scale": 0.251}, "1", "an argument: scale is 0.25 in A and 0.251 in B"),
        ({"softcap": 50.0}, "1", "an argument: softcap is off in A and 50 in B"),
        (
            {"window": (22, 0)},
            "1",
            "an argument: window is off in A and 22:0 in B, so query 23 of sequence 0 sees key 0",
        ),
        ({"mask": BEHIND != 20}, "1", "an argument: the mask differs: query 20 of sequence 0 sees key 0 only in A"),
        ({"bias": BEHIND.bfloat16() / 8}, "1", "an argument: bias differs"),
        ({"k_gain": 1.25}, "1", "an input: k differs by 0.2 of its norm"),
        ({"k_gain": torch.nan}, "1", "an input: k is not finite in one of them"),
        ({"fault": "forward"}, "1", "the kernel: out is wrong in B"),
        ({"fault": "backward"}, "the backward of 1", "the kernel: dk is wrong in B"),
        ({"do_gain": 2}, "the backward of 1", "an input: do differs"),
        ({"layers": 2}, "2", "the model: only A makes this call"),
    ],
)
def test_the_first_difference_and_its_reason(clean, tmp_path, change, where, reason):
    status, text = diff(clean, run(tmp_path, **change))
    assert status == 1 and f"beyond rounding is in {where}.\nThe reason is {reason}" in text


class Dense(nn.Module):
    def __init__(self, tokens):
        super().__init__()
        self.tokens = tokens

    def forward(self, x):
        return x * (1 + 3 * (torch.arange(24)[:, None] < self.tokens)).to(x.dtype)


class SparseMoe(Dense):
    pass


@pytest.mark.parametrize(("between", "tokens", "status"), [(Dense, 2, 1), (SparseMoe, 2, 0), (SparseMoe, 12, 1)])
def test_a_few_tokens_may_differ_only_after_a_mixture_of_experts(tmp_path, between, tokens, status):
    for name, changed in (("a", 0), ("b", tokens)):
        with torch.no_grad(), capture(tmp_path / name):
            model = nn.Sequential(Layer(0, "sdpa"), between(changed), Layer(1, "sdpa"))
            model(normal(1, 4, 24, 16, dtype=torch.bfloat16))
    result = diff(tmp_path / "a", tmp_path / "b")
    assert result[0] == status and ("other experts" in result[1]) == (status == 0)


def test_the_wrong_kernel_is_named_with_its_cause_on_either_side(clean, tmp_path):
    status, text = diff(run(tmp_path, fault="forward"), clean)
    assert status == 1 and "out is wrong in A" in text and "cause" in text and "scale" in text


def test_a_fault_that_both_share_is_a_note(tmp_path):
    status, text = diff(*(run(tmp_path / name, fault="forward") for name in "ab"))
    assert status == 0 and "both captures depart from the reference alike" in text


def test_a_backward_comes_after_its_forward_and_runs_from_the_last_layer(tmp_path):
    a, b = run(tmp_path / "a", steps=2), run(tmp_path / "b", steps=2, everywhere={"fault": "backward"})
    assert "is in the backward of 2 (its call 1)." in diff(a, b)[1]


def test_a_capture_that_hit_its_limit_is_compared_as_far_as_it_goes(clean, tmp_path):
    with pytest.warns(UserWarning, match="past the limit"):
        run(tmp_path, max_bytes=40_000)
    status, text = diff(clean, tmp_path)
    assert status == 0 and "1 call not compared" in text


def test_what_is_no_capture_is_refused(clean, tmp_path):
    with pytest.raises(UsageError, match="is not a capture"):
        diff(clean, tmp_path)
    damaged = shutil.copytree(clean, tmp_path / "damaged")
    min(damaged.glob("*.safetensors")).write_bytes(b"")
    with pytest.raises(UsageError, match="is damaged"):
        diff(clean, damaged)
