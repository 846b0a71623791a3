"""A capture honours an argument that changes the result, or says that it did not judge the call."""

import shutil
import threading
from pathlib import Path

import pytest
import torch
from judge.plain import attend, cli, normal, qkv
from torch import nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

from attncheck import UsageError, capture
from attncheck.judge.saved import load_call

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
BEHIND = torch.arange(24)[:, None] - torch.arange(24)


def hiding(hidden):
    return torch.zeros(hidden.shape, dtype=torch.float16).masked_fill(hidden, -torch.inf)


def bhsd(**sizes):
    return [x.transpose(1, 2) for x in qkv(dtype=torch.float32, **sizes)]


def blocks():
    return create_block_mask(lambda b, h, i, j: i // 8 == (j + b) // 8, 2, None, 24, 24, device="cpu", BLOCK_SIZE=8)


def ignores_its_functions(query, key, value, score_mod=None, block_mask=None):
    return sdpa(query, key, value)


def test_flex_attention_however_it_is_reached(tmp_path):
    slopes, compiled = normal(4, dtype=torch.float32), torch.compile(flex_attention)
    with capture(tmp_path):
        flex_attention(*bhsd(), block_mask=blocks())
        flex_attention(
            *bhsd(), score_mod=lambda s, b, h, i, j: torch.where(i >= j, s + slopes[h] * (i - j), -torch.inf)
        )
        compiled(*bhsd(kv_heads=2), score_mod=lambda s, b, h, i, j: 2 * torch.tanh(s / 2) - j / 4, enable_gqa=True)
    status, text = cli(tmp_path)
    assert status == 0 and "0 of 3 calls failed." in text and "in 1 call, compiled code was not judged" in text
    capped = load_call(max(tmp_path.glob("*.safetensors"))).arguments
    assert capped["softcap"] == 2 and capped["bias"].shape == (1, 1, 1, 24)


@pytest.mark.parametrize("name", ["block_mask", "score_mod"])
def test_a_function_that_ignores_a_flex_argument_fails(tmp_path, name):
    value = blocks() if name == "block_mask" else lambda s, b, h, i, j: s - (i - j).abs()
    with capture(tmp_path, functions=[ignores_its_functions], layout="bhsd"):
        ignores_its_functions(*bhsd(), **{name: value})
    assert cli(tmp_path)[0] == 1


def test_flex_arguments_that_no_tensor_holds_are_not_judged(tmp_path):
    diagonal = BlockMask.from_kv_blocks(
        torch.ones(1, 1, 3).int(), torch.arange(3).int().expand(1, 1, 3, 3), BLOCK_SIZE=8
    )
    with pytest.warns(UserWarning, match="score_mod is more than a softcap and a bias"), capture(tmp_path):
        flex_attention(*bhsd())
        flex_attention(*bhsd(), score_mod=lambda s, b, h, i, j: s.relu())
        flex_attention(*bhsd(), block_mask=diagonal)
    status, text = cli(tmp_path)
    assert status == 0 and "disagree with its mask_mod" in text and "0 of 3 calls failed; 2 not judged." in text


def windowed(q, k, v, causal=True, sliding_window=None, window_size_left=-1, extra=0):
    size = sliding_window or window_size_left + 1
    return attend(q, k, v, causal=causal, bias=hiding(size + extra <= BEHIND))


@pytest.mark.parametrize("options", [{"sliding_window": 6}, {"window_size_left": 5}])
def test_a_window_of_one_number(tmp_path, options):
    with capture(tmp_path, functions=[windowed]):
        windowed(*qkv(), **options)
    assert cli(tmp_path)[0] == 0


@pytest.mark.parametrize(("extra", "status", "told"), [(1, 0, "read as 6:6 keys"), (99, 1, "without the window")])
def test_a_window_may_leave_out_its_own_key_but_may_not_be_ignored(tmp_path, extra, status, told):
    with capture(tmp_path, functions=[windowed]):
        windowed(*qkv(), sliding_window=6, extra=extra)
    result = cli(tmp_path, "--ignore", "extra")
    assert result[0] == status and told in result[1]


def tempered(q, k, v, *, block_m=64, num_warps=4, **options):
    return attend(q, k, v, scale=0.25 / options.get("temperature", 1) * (2 if block_m == 128 else 1))


def test_an_unknown_argument_is_never_blamed_on_the_kernel(tmp_path):
    with capture(tmp_path / "a", functions=[tempered]):
        tempered(*qkv(), temperature=1.0)
        tempered(*qkv(), temperature=2.0)
    with pytest.raises(UsageError, match=r"1 call could not be judged.*--ignore NAME"):
        cli(tmp_path / "a")
    assert cli(tmp_path / "a", "--ignore", "temperature")[0] == 1
    status, text = cli(min((tmp_path / "a").glob("*.safetensors")))
    assert status == 0 and "arguments that were not read: temperature" in text


def test_a_tile_size_excuses_nothing(tmp_path):
    with capture(tmp_path, functions=[tempered]):
        tempered(*qkv(), block_m=128)
    assert cli(tmp_path)[0] == 1


def loses_causal(graph, inputs):
    for node in graph.graph.nodes:
        node.kwargs = {}
    graph.recompile()
    return graph


def causal_sdpa(q, k, v, causal=True):
    return sdpa(q, k, v, is_causal=causal)


miscompiled = torch.compile(causal_sdpa, backend=loses_causal)


def test_compiled_code_is_judged_if_it_is_listed_and_else_said_not_to_be(tmp_path):
    with capture(tmp_path / "a"):
        miscompiled(*bhsd())
    status, text = cli(tmp_path / "a")
    assert status == 0 and "compiled code was not judged" in text
    with capture(tmp_path / "b", functions=[miscompiled], layout="bhsd"):
        miscompiled(*bhsd())
    status, text = cli(tmp_path / "b")
    assert status == 1 and "compiled code" not in text
    assert not torch.allclose(miscompiled(*bhsd()), causal_sdpa(*bhsd()))  # compilation is on again


def test_a_listed_function_that_is_held_elsewhere(tmp_path):
    table = {"mine": causal_sdpa}
    with pytest.warns(UserWarning, match="causal_sdpa is listed"), capture(tmp_path, functions=[causal_sdpa]):
        table["mine"](*bhsd())
    assert "causal_sdpa is listed in functions= and was not judged" in cli(tmp_path)[1]


class HandwrittenAttention(nn.Module):
    def forward(self, q, k, v):
        return attend(q, k, v)


def test_an_attention_module_without_a_known_call_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="HandwrittenAttention called no attention function"), capture(tmp_path):
        sdpa(*HandwrittenAttention()(*qkv())[None].expand(3, -1, -1, -1, -1))
    assert "0 of 2 calls failed; 1 not judged." in cli(tmp_path)[1]


def test_a_listed_function_is_seen_on_other_threads(tmp_path):
    with capture(tmp_path, functions=[tempered]):
        threads = [threading.Thread(target=lambda: tempered(*qkv())) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert "0 of 4 calls failed." in cli(tmp_path)[1]


def test_a_capture_by_the_first_release_opens(tmp_path):
    """It holds SDPA with a mask, and a listed function with a tensor that was not read and a wrong second call."""
    status, text = cli(shutil.copytree(Path(__file__).parent / "data" / "released", tmp_path / "calls"))
    assert status == 1 and "1 of 4 calls failed; 1 not judged." in text and "dropout is on" in text
    assert "The first bad layer is 2," in text and "arguments that were not captured: extra" in text
