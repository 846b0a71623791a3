"""A function that leaves the scale to its callers, or groups heads round-robin, fails until its author says so."""

import subprocess
import sys

import pytest
import torch
from backends.function_support import assert_statuses, load

import attncheck

GQA = "heads=6,kv_heads=2"
KERNELS = """\
import torch


def attend(q, k, v, bias, repeat):
    k, v = (repeat(x, q.shape[1] // k.shape[1]) for x in (k, v))
    scores = (q.double() @ k.double().mT) + (0 if bias is None else bias)
    return (scores.softmax(-1) @ v.double()).to(q.dtype)


def unscaled(q, k, v, bias=None):
    return attend(q, k, v, bias, lambda x, n: x.repeat_interleave(n, 1))


def round_robin(q, k, v, bias=None):
    return attend(q.double() * q.shape[-1] ** -0.5, k, v, bias, lambda x, n: x.repeat(1, n, 1, 1)).to(q.dtype)
"""


def both(q, k, v, attn_mask=None, bias=None, alibi_slopes=None, sinks=None, scale=1.0):
    k, v = (x.repeat(1, q.shape[1] // k.shape[1], 1, 1) for x in (k, v))
    scores = q @ k.mT * scale + (0 if bias is None else bias)
    if alibi_slopes is not None:
        apart = torch.arange(q.shape[2])[:, None] + k.shape[2] - q.shape[2] - torch.arange(k.shape[2])
        scores = scores - alibi_slopes[..., None, None] * apart.abs()
    scores = scores if attn_mask is None else scores.masked_fill(~attn_mask, -torch.inf)
    lse = scores.logsumexp(-1)
    lse = lse if sinks is None else torch.logaddexp(lse, sinks[:, None])
    return (scores - lse[..., None]).exp() @ v, lse


def gradients(do, q, k, v, scale=1.0):
    with torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(both(*inputs, scale=scale)[0], inputs, do)


def test_every_tensor_with_a_head_follows_the_declared_order():
    options = ["mask=dilated", "bias=1hqk", "alibi=head", "alibi=batch", "sinks=true", "scale=0.4"]
    cases = [f"{check} dtype=fp32,{GQA},{option}" for check in ("forward", "lse", "backward") for option in options]
    declared = load(attncheck.backend(head_groups="round_robin", prescaled_q=True)(both))
    assert_statuses(declared, passes=";".join([*cases, f"backward dtype=fp32,{GQA},bias=bhqk,bias_grad=true"]))
    assert_statuses(load(both), fails=";".join(cases))


def test_a_separate_backward_follows_both_conventions():
    declared = attncheck.backend(head_groups="round_robin", prescaled_q=True, backward=gradients)(both)
    assert_statuses(load(declared), passes=f"backward dtype=fp32,{GQA}; backward dtype=fp32,{GQA},scale=0.4")


@pytest.mark.parametrize("declared", [{"head_groups": "round_robin"}, {"prescaled_q": True}])
def test_a_usual_function_fails_under_either_convention(declared):
    def usual(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    assert_statuses(load(attncheck.backend(**declared)(usual)), fails=GQA)


@pytest.mark.parametrize(("name", "line"), [("unscaled", "prescaled_q = true"), ("round_robin", "head_groups = ")])
def test_the_contract_offers_the_convention(tmp_path, name, line):
    (tmp_path / "mine.py").write_text(KERNELS)
    (tmp_path / "suite.toml").write_text(
        '[[grid]]\ndtype = "bf16"\nheads = 6\nkv_heads = [2, 6]\nq_len = [9, 20]\nkv_len = 20\ndim = 16\n'
    )
    contract = tmp_path / "contract.toml"

    def run(option):
        command = ["run", "-b", f"mine.py:{name}", "--config", "suite.toml", "--workers", "1", option, contract]
        return subprocess.run(
            [sys.executable, "-m", "attncheck", *command], cwd=tmp_path, capture_output=True, text=True
        )

    first = run("--write-contract")
    assert first.returncode == 1 and f"declare @attncheck.backend({line.split()[0]}=" in first.stdout, first.stdout
    text = contract.read_text()
    assert f"\n# {line}" in text and f"\n{line}" not in text
    contract.write_text(text.replace(f"# {line}", line))
    held = run("--contract")
    assert held.returncode == 0, held.stdout + held.stderr
