"""A user's function of the scores reaches the reference, the budget, bare functions and the assertion."""

import pytest
import torch
from backends.function_support import assert_statuses, load

import attncheck
from attncheck.attention.modifiers.score_mod import FUNCTIONS
from attncheck.selftest.catalogue import CORRECT


def modified(q, k, score_mod):
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    indices = [torch.arange(n).view([-1 if i == axis else 1 for i in range(4)]) for axis, n in enumerate(scores.shape)]
    return scores if score_mod is None else score_mod(scores, *indices)


def right(q, k, v, score_mod=None):
    return (modified(q, k, score_mod).softmax(-1) @ v.float()).to(q.dtype)


def swaps_positions(q, k, v, score_mod=None):
    return right(q, k, v, score_mod and (lambda score, b, h, i, j: score_mod(score, b, h, j, i)))


def forgets_the_slope(q, k, v, score_mod=None):
    plain = modified(q, k, None)
    return ((plain + (modified(q, k, score_mod) - plain).detach()).softmax(-1) @ v.float()).to(q.dtype)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_right_kernel_passes_and_a_wrong_one_fails(name, dtype):
    case = f"score_mod={name},dtype={dtype},values=normal3"
    checks = ("forward", "backward", "invariance", "mask")
    assert_statuses(load(right), passes=";".join(f"{check} {case}" for check in checks))
    assert_statuses(load(swaps_positions), fails=case)


def test_a_backward_without_the_slope_fails():
    assert_statuses(load(forgets_the_slope), passes="score_mod=bent", fails="backward score_mod=bent")


def test_a_function_from_a_file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "mods.py"
    path.write_text("def capped(s, b, h, i, j): return 5 * (s / 5).tanh() - 0.1 * (i - 2 * j).abs()\ndef two(s, b): 0")
    assert_statuses(load(right), passes=f"backward score_mod={path}:capped")
    assert_statuses(load(swaps_positions), fails=f"score_mod={path}:capped")
    with pytest.raises(attncheck.UsageError, match="must turn tensors"):
        attncheck.inputs.build_problem(attncheck.Case.parse(f"score_mod={path}:two"))


def test_a_function_may_hide_keys(tmp_path):
    path = tmp_path / "hiding.py"
    path.write_text(
        "import torch\ndef band(s, b, h, i, j): return torch.where((j < i) & (j > i - 4), 2 * s, -torch.inf)"
    )
    checks = ";".join(f"{check} score_mod={path}:band" for check in ("forward", "lse", "backward", "mask"))
    assert_statuses(CORRECT["flash-fused"](), passes=checks)
    assert_statuses(load(swaps_positions), fails=f"mask score_mod={path}:band")


@pytest.mark.parametrize("product", [torch.dot, lambda a, b: (a * b).sum()], ids=["raises on blocks", "sums a block"])
def test_a_function_that_takes_only_single_numbers(product):
    q, k, v, rows = torch.randn(4, 1, 1, 12, 16, generator=torch.manual_seed(0))
    out = right(q, k, v, lambda score, b, h, i, j: score + rows @ rows.mT / 8)
    attncheck.assert_attention_close(
        out,
        q,
        k,
        v,
        layout="bhsd",
        score_mod=lambda score, b, h, i, j: score + product(rows[b, h, i], rows[b, h, j]) / 8,
    )


def test_the_assertion_takes_it():
    q, k, v = torch.randn(3, 2, 2, 40, 16, generator=torch.manual_seed(0))
    out = right(q, k, v, FUNCTIONS["bent"])
    attncheck.assert_attention_close(out, q, k, v, layout="bhsd", score_mod=FUNCTIONS["bent"])
    with pytest.raises(AssertionError):
        attncheck.assert_attention_close(out, q, k, v, layout="bhsd", score_mod=FUNCTIONS["relative"])
