import pytest
import torch
from judge.plain import cli, normal, qkv, scores_of
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

from attncheck import capture
from attncheck.judge.saved import load_call


def leaves(**sizes):
    return [x.transpose(1, 2).requires_grad_() for x in qkv(dtype=torch.float32, **sizes)]


def weighted(x):
    return (x * normal(*x.shape, dtype=x.dtype, seed=9)).sum()


def first(folder):
    return load_call(min(folder.glob("*.safetensors"))).arguments


def attention(q, k, v, fault=""):
    k = {"halved": k / 2 + k.detach() / 2, "detached": k.detach()}.get(fault, k)
    return sdpa(q, k, v)


def test_the_gradients_are_the_calls_own_and_the_models_are_unchanged(tmp_path):
    def step():
        x, bias = leaves()[0], normal(4, 24, 24, dtype=torch.float32).requires_grad_()
        return torch.autograd.grad(weighted(sdpa(x, x, x, bias).add(x).mul_(2)), (x, bias))

    with capture(tmp_path, gradients=True):
        captured = step()
    assert all(map(torch.allclose, captured, step(), (1e-5,) * 2, (1e-5,) * 2))
    assert first(tmp_path).keys() >= {"do", "dq", "dk", "dv", "dbias"}
    status, text = cli(tmp_path)
    assert status == 0 and "note" not in text


@pytest.mark.parametrize("fault", ["halved", "detached"])
def test_a_fault_in_the_backward_is_found_or_said_to_be_unjudged(tmp_path, fault):
    for gradients, status, told in ((True, 1, "dk errs"), (False, 0, "gradients were not judged")):
        with capture(tmp_path / told, functions=[attention], layout="bhsd", gradients=gradients):
            weighted(attention(*leaves(), fault)).backward()
        result = cli(tmp_path / told, "--ignore", "fault")
        assert result[0] == status and told in result[1]


def test_a_backward_after_the_block_and_for_some_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    q, k, v = leaves()
    with capture("calls", gradients=True):
        loss = weighted(sdpa(q, k, v.detach()))
    assert "no backward reached the call" in cli("calls")[1]
    monkeypatch.chdir(tmp_path.parent)
    torch.autograd.grad(loss, q)
    assert cli(tmp_path / "calls")[0] == 0
    assert first(tmp_path / "calls").keys() & {"dq", "dk", "dv"} == {"dq", "dk"}


def with_lse(q, k, v):
    scores = scores_of(q.transpose(1, 2), k.transpose(1, 2))
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


@pytest.mark.parametrize("is_used", [False, True])
def test_a_gradient_through_the_lse_is_no_false_alarm(tmp_path, is_used):
    with capture(tmp_path, functions=[with_lse], layout="bhsd", gradients=True):
        out, lse = with_lse(*leaves())
        (weighted(out) + (weighted(lse) if is_used else 0)).backward()
    status, text = cli(tmp_path)
    assert status == 0 and ("such as the LSE" in text) == is_used and ("dq" in first(tmp_path)) != is_used


def test_autocast_and_keys_that_the_batch_shares(tmp_path):
    q, k, v = leaves()
    with capture(tmp_path, gradients=True), torch.autocast("cpu"):
        (weighted(sdpa(q, k, v)) + weighted(sdpa(q, k[:1], v[:1]))).backward()
    status, text = cli(tmp_path)
    assert status == 0 and "0 of 2 calls failed." in text and "in 1 call, the gradient of k and v was not" in text


class Layer(nn.Module):
    def forward(self, q, k, v):
        return attention(q, k, v, "halved")


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.layer, self.reentrant = Layer(), reentrant

    def forward(self, *inputs):
        return checkpoint(self.layer, *inputs, use_reentrant=self.reentrant)


@pytest.mark.parametrize(("reentrant", "calls"), [(False, 1), (True, 2)])
def test_checkpointing(tmp_path, reentrant, calls):
    with capture(tmp_path, functions=[attention], layout="bhsd", gradients=True):
        weighted(Checkpointed(reentrant)(*leaves())).backward()
    status, text = cli(tmp_path, "--ignore", "fault")
    assert status == 1 and f"1 of {calls} call" in text and "The first bad layer is layer," in text
