"""Captures of transformers' models. `.ci/optional` installs the library."""

from unittest.mock import patch

import pytest
import torch
from judge.plain import cli

from attncheck import UsageError, capture

transformers = pytest.importorskip("transformers", reason="transformers is not installed; .ci/optional runs this file")

from judge import planted  # noqa: E402
from transformers.integrations.sdpa_attention import sdpa_attention_forward  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
TINY = [(name, each) for name in planted.CONFIGS for each in planted.IMPLEMENTATIONS[name]]


@pytest.fixture
def uncompiled():
    """On a CPU, each variant of FlexAttention is a C++ build."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture
def llama():
    return planted.load("llama", torch.float32), *planted.prompts("llama", 20)


def assert_clean(folder, calls, like=None):
    lines, rest = planted.judged(folder)
    assert [line[:4] for line in lines] == ["PASS"] * calls and "note" not in rest
    assert like is None or planted.compared(like, folder)[0] is None


def check_model(model, ids, mask, implementation, tmp_path):
    layers = len(model.model.layers)
    with planted.using(model, "eager"):
        eager = planted.generate(model, ids, mask, tmp_path / "a"), planted.train(model, ids[:1], tmp_path / "b")
    with planted.using(model, implementation):
        assert_clean(planted.generate(model, ids, mask, tmp_path / "c"), 3 * layers, like=eager[0])
        assert_clean(planted.train(model, ids[:1], tmp_path / "d"), layers, like=eager[1])
        for number, bug in enumerate(planted.bugs_for(implementation)):
            assert planted.missed(model, ids[:1], bug, eager[1], tmp_path / str(number)) == [], bug


@pytest.mark.parametrize(("name", "implementation"), TINY)
def test_no_false_alarm_and_every_bug_at_its_layer(name, implementation, tmp_path, uncompiled):
    check_model(planted.load(name, torch.bfloat16), *planted.prompts(name, 32), implementation, tmp_path)


def test_smollm2(tmp_path):
    try:
        model, (ids, mask) = planted.load("smollm2", torch.bfloat16), planted.prompts("smollm2", 32)
    except OSError as error:
        pytest.skip(f"{planted.SMOLLM2} cannot be fetched: {error}")
    check_model(model, ids, mask, "sdpa", tmp_path)


def test_flex_attention_is_judged_as_it_is_compiled(llama, tmp_path):
    model, ids, _ = llama
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with planted.using(model, "flex_attention"):
        assert_clean(planted.train(model, ids[:1], tmp_path), 4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before


def static_cache(model, ids, mask, folder):
    return planted.generate(model, ids[:1], mask[:1], folder, cache_implementation="static")


def chunked_prefill(model, ids, mask, folder):
    with torch.no_grad(), capture(folder):
        cache = model(ids[:, :9], attention_mask=mask[:, :9]).past_key_values
        model(ids[:, 9:], attention_mask=mask, past_key_values=cache)
    return folder


def packed(model, ids, mask, folder):
    with torch.no_grad(), capture(folder):
        model(ids[:1], position_ids=torch.arange(ids.shape[1])[None] % 14, use_cache=False)
    return folder


@pytest.mark.parametrize("implementation", ["sdpa", "flash_attention_2"])
@pytest.mark.parametrize(("use", "calls"), [(static_cache, 12), (chunked_prefill, 8), (packed, 4)])
def test_other_ways_to_call_a_model_with_a_window(use, calls, implementation, tmp_path):
    torch.manual_seed(0)
    model = transformers.MistralForCausalLM(transformers.MistralConfig(**planted.TINY, sliding_window=10)).eval()
    for each in ("eager", implementation):
        with planted.using(model, each):
            assert_clean(use(model, *planted.prompts("llama", 20), tmp_path / each), calls, like=tmp_path / "eager")


def test_an_encoder_decoder_with_a_learned_bias_and_padding_in_the_loss(tmp_path):
    config = transformers.T5Config(vocab_size=128, d_model=32, d_kv=8, d_ff=32, num_layers=1, decoder_start_token_id=0)
    ids, mask = planted.prompts("llama", 20)
    for implementation in ("eager", "sdpa"):
        torch.manual_seed(0)
        model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation=implementation).eval()
        with capture(tmp_path / implementation, gradients=True):
            model(ids, attention_mask=mask, labels=ids[:, :7].contiguous()).loss.backward()
        assert_clean(tmp_path / implementation, 3, like=tmp_path / "eager")
    assert "\n  dbias " in cli(min((tmp_path / "sdpa").glob("*.safetensors")))[1]


def test_a_loss_on_padding_rows_is_a_note_in_a_diff(llama, tmp_path):
    model, ids, mask = llama
    for implementation in ("eager", "sdpa"):
        with planted.using(model, implementation), capture(tmp_path / implementation, gradients=True):
            model(ids, attention_mask=mask, labels=ids).loss.backward()
    comparison = planted.CaptureDiff(tmp_path / "eager", tmp_path / "sdpa", torch.device("cpu"))
    assert comparison.first_difference() is None and "the loss depends on padding" in " ".join(comparison.notes())


def test_the_gradient_of_sinks_that_the_function_takes_from_its_module(tmp_path):
    model, (ids, _) = planted.load("gpt-oss", torch.float32), planted.prompts("gpt-oss", 20)
    status, text = cli(min(planted.train(model, ids, tmp_path).glob("*.safetensors")))
    assert status == 0 and "\n  dsinks " in text
    assert isinstance(model.model.layers[0].self_attn.sinks, torch.nn.Parameter)


def judged_with(function, model, folder, *inputs, builder=None, listed=()):
    builders = transformers.AttentionMaskInterface._global_mapping
    with (
        patch.dict(transformers.AttentionInterface._global_mapping, mine=function),
        patch.dict(builders, {"mine": builders[builder]} if builder else {}),
        planted.using(model, "mine"),
        torch.no_grad(),
        capture(folder, functions=listed, layout="bhsd", out_layout="bshd"),
    ):
        model(*inputs)
    return cli(folder)


def test_a_registered_function_is_judged_and_not_the_sdpa_call_inside(llama, tmp_path):
    def mine(module, query, key, value, attention_mask, **_):
        k, v = (x.repeat(1, 2, 1, 1) for x in (key, value))
        return torch.nn.functional.scaled_dot_product_attention(query, k, v, attention_mask).transpose(1, 2), None

    status, text = judged_with(mine, llama[0], tmp_path, llama[1], builder="eager", listed=[mine])
    assert status == 1 and "round-robin" in text and "never called" not in text


def test_a_function_that_is_causal_by_its_module(llama, tmp_path):
    def mine(*args, **kwargs):
        return sdpa_attention_forward(*args, **kwargs)

    model, ids, _ = llama
    assert judged_with(mine, model, tmp_path / "a", ids, builder="sdpa", listed=[sdpa_attention_forward])[0] == 0
    q, k = torch.randn(2, 1, 2, 9, 16)
    with capture(tmp_path / "b", functions=[sdpa_attention_forward]):
        sdpa_attention_forward(model.model.layers[0].self_attn, q.repeat(1, 2, 1, 1), k, k, None)
    assert cli(tmp_path / "b")[0] == 0


def test_a_function_that_was_registered_without_its_mask(llama, tmp_path):
    status, text = judged_with(planted.registered, llama[0], tmp_path, llama[1])
    assert status == 1 and "causal='none'" in text and "is not in AttentionMaskInterface" in text


@pytest.mark.parametrize(("fill", "status"), [(-1e4, 0), (-torch.inf, 1)])
def test_padding_rows_may_hold_anything_but_nan(llama, tmp_path, fill, status):
    def mine(module, q, k, v, mask, scaling, **_):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return ((q @ k.mT * scaling).masked_fill(~mask, fill).softmax(-1) @ v).transpose(1, 2), None

    result = judged_with(mine, llama[0], tmp_path, *llama[1:], builder="sdpa")
    assert result[0] == status and ("first bad layer is model.layers.0." in result[1]) == bool(status)


def test_a_function_that_drops_softcap_fails(tmp_path):
    def mine(*args, softcap, **kwargs):
        return sdpa_attention_forward(*args, **kwargs)

    model, (ids, _) = planted.load("gemma2", torch.bfloat16), planted.prompts("gemma2", 20)
    status, text = judged_with(mine, model, tmp_path, ids, builder="sdpa")
    assert status == 1 and "without the softcap" in text


def test_the_registry_is_restored(llama, tmp_path):
    registry = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    with pytest.raises(UsageError, match="saw no attention call"), capture(tmp_path):
        assert registry["sdpa"] is not sdpa_attention_forward
    assert registry["sdpa"] is sdpa_attention_forward and registry.get_interface("eager", print) is print
