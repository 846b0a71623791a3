import sys
import types

import pytest
import torch
from judge.plain import attend, cli, normal, qkv
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as imported_early

from attncheck import UsageError, capture
from attncheck.cases import Case
from attncheck.inputs import build_problem
from attncheck.judge.saved import load_call


class Block(nn.Module):
    def forward(self, x):
        q, k, v = x.transpose(1, 2).chunk(3, -1)
        return x + imported_early(q, k, v, is_causal=True).transpose(1, 2).repeat(1, 1, 1, 3)


def model(layers=3):
    return nn.Sequential(nn.Sequential(*(Block() for _ in range(layers))))


def calls(folder):
    return [load_call(path) for path in sorted(folder.glob("*.safetensors"))]


@pytest.fixture
def x():
    return normal(2, 12, 2, 48, dtype=torch.bfloat16)


def test_layers_strides_and_values(x, tmp_path):
    with capture(tmp_path):
        result = model()(x)
    assert torch.equal(result, model()(x))
    first, *_ = saved = calls(tmp_path)
    assert [call.header.layer for call in saved] == ["0.0", "0.1", "0.2"]
    assert torch.equal(first.arguments["k"], x[..., 16:32]) and first.header.strides["k"] == list(x.stride())
    assert cli(tmp_path)[0] == 0
    path = min(tmp_path.glob("*.safetensors"))
    case = Case("bf16", batch=2, q_len=12, kv_len=12, heads=2, dim=16, values=str(path))
    assert torch.equal(build_problem(case).q, x[..., :16])


def test_the_forms_of_sdpa(tmp_path):
    from torch.nn.attention.bias import causal_lower_right

    q, k, v = (x.transpose(1, 2) for x in qkv(q_len=8, kv_heads=2))
    mask = normal(2, 1, 1, 24) > 0
    with capture(tmp_path):
        imported_early(q, k, v, mask.expand(2, 4, 8, 24), scale=0.4, enable_gqa=True)
        imported_early(q, k, v, causal_lower_right(8, 24), enable_gqa=True)
        imported_early(query=q[0], key=k[0, :1], value=v[0, :1], is_causal=True)
        imported_early(q.unflatten(1, (2, 2)), k[:, :, None], v[:, :, None], normal(2, 1, 8, 24))
        imported_early(q[:, :2], k[:1], v[:1])
        with torch.autocast("cpu"):
            imported_early(q.float(), k.float(), v.float(), enable_gqa=True)
    saved = calls(tmp_path)
    assert saved[0].arguments["mask"].shape == mask.shape and saved[-1].arguments["q"].dtype == torch.bfloat16
    status, text = cli(tmp_path)
    assert status == 0 and "0 of 6 calls failed." in text


def test_multihead_attention(tmp_path):
    layer, x = nn.TransformerEncoderLayer(32, 4, 16, batch_first=True).eval(), normal(2, 10, 32, dtype=torch.float32)
    with torch.no_grad(), capture(tmp_path / "a"):
        layer(x, src_key_padding_mask=torch.arange(10) > torch.tensor([[9], [5]]))
    assert [call.header.layer for call in calls(tmp_path / "a")] == ["self_attn"]
    assert cli(tmp_path / "a")[0] == 0
    assert nn.functional.scaled_dot_product_attention is imported_early
    with pytest.raises(UsageError, match="need_weights=False"), capture(tmp_path / "b"):
        layer.self_attn(x, x, x)


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_compiled_model(x, tmp_path):
    compiled = torch.compile(model(2), backend="eager", fullgraph=True)
    with capture(tmp_path):
        compiled(x)
    assert len(calls(tmp_path)) == 2


def overwrites_q(query, key, value, sm_scale=0.5, lose_last=False):
    kept = key.shape[1] - lose_last
    return query.copy_(attend(query, key[:, :kept], value[:, :kept], scale=sm_scale))


def test_a_named_function_and_its_first_bad_call(tmp_path):
    original = overwrites_q
    with capture(tmp_path, functions=[overwrites_q]):
        for fault in (False, True, True):
            overwrites_q(*qkv(), lose_last=fault)
    assert overwrites_q is original
    status, text = cli(tmp_path)
    assert status == 1 and "2 of 3 calls failed" in text and "first bad layer is 00001-overwrites_q" in text
    with pytest.raises(UsageError, match="cannot reach"), capture(tmp_path / "b", functions=[lambda q, k, v: q]):
        pass


def test_a_loaded_flash_attn(tmp_path, monkeypatch):
    def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
        return attend(q, k, v, causal=causal and "bottom_right")

    monkeypatch.setitem(sys.modules, "flash_attn", stand_in := types.ModuleType("flash_attn"))
    stand_in.flash_attn_func = flash_attn_func
    with capture(tmp_path):
        stand_in.flash_attn_func(*qkv(q_len=5), causal=True)
    assert calls(tmp_path)[0].arguments["causal"] == "bottom_right" and cli(tmp_path)[0] == 0


def test_the_size_limit(x, tmp_path):
    with pytest.warns(UserWarning, match=r"max_bytes=13,000 \(1\)"), capture(tmp_path / "a", max_bytes=13_000):
        model()(x)
    assert len(calls(tmp_path / "a")) == 2 and "1 call not captured" in cli(tmp_path / "a")[1]
    with pytest.raises(UsageError, match="saved no call: past the limit"), capture(tmp_path / "b", max_bytes=10):
        model()(x)


def test_an_earlier_capture_is_kept(x, tmp_path):
    with capture(tmp_path):
        model()(x)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(UsageError, match="already holds a capture"), capture(tmp_path):
        model()(x)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_no_call_is_an_error_and_frees_the_folder(x, tmp_path):
    with pytest.raises(UsageError, match="saw no attention call"), capture(tmp_path):
        x.sum()
    with pytest.raises(UsageError, match="dropout is on"), capture(tmp_path):
        imported_early(x, x, x, dropout_p=0.5)
    assert not list(tmp_path.iterdir())


def test_a_model_that_raises_keeps_its_calls(x, tmp_path):
    with pytest.raises(ZeroDivisionError), capture(tmp_path):
        model()(x).sum().item() / 0
    assert len(calls(tmp_path)) == 3 and "cut short" in cli(tmp_path)[1]
    assert not nn.modules.module._global_forward_hooks
