"""Each value family and mask does what it says."""

import math
import sys

import pytest
import torch
from safetensors.torch import save_file

from attncheck import ref
from attncheck.cases import Case
from attncheck.cases.axes import AXES
from attncheck.errors import UsageError
from attncheck.inputs import DTYPES, build_problem
from attncheck.inputs.values import FAMILIES

BASE = Case(batch=2, q_len=64, kv_len=256, heads=4, kv_heads=2, dim=64)


def build(**axes):
    return build_problem(BASE.replace(**axes))


def logits(**axes):
    p = build(**axes)
    return torch.einsum("bihd,bjhd->bhij", p.q.double(), p.k.double().repeat_interleave(2, 2)) * p.softmax_scale


def test_every_word_has_a_family():
    assert tuple(FAMILIES) == AXES["values"].read.words


@pytest.mark.parametrize("values", FAMILIES)
def test_every_family_is_finite_in_every_dtype_and_shape(values):
    for axes in (*({"dtype": d} for d in DTYPES), {"dim": 1}, {"scale": 0.0}, {"scale": -0.01}, {"kv_len": 1}):
        problem = build(**{"values": values, "dtype": "fp16", "q_len": 5, "kv_len": 9} | axes)
        assert all(x.isfinite().all() for x in ref.baseline(problem).tensors().values()), axes
    for empty in ("batch", "q_len", "kv_len"):
        assert 0 in build(values=values, dtype="e4m3", descale="amax", **{empty: 0}).shape


def test_normal_uniform_and_outliers():
    normal, uniform, outliers = build(), build(values="uniform"), build(values="outliers")
    assert logits().std() == pytest.approx(1, abs=0.05)
    assert torch.equal(build(values="normal3").k, normal.k * 3)
    assert all(x.min() >= 0 and x.max() < 1 and abs(x.mean() - 0.5) < 0.01 for x in (uniform.v, uniform.do))
    assert (outliers.v.std((0, 1, 2)) > 10).nonzero().flatten().tolist() == [0, 16, 32, 48]


def test_peaked_rows_favour_one_key():
    assert logits(values="peaked").softmax(-1).amax(-1).median() > 0.7


@pytest.mark.parametrize("axes", [{}, {"dtype": "bf16"}, {"dtype": "fp16"}, {"scale": -0.1}, {"dim": 80}])
def test_shifted_logits_land_where_they_aim(axes):
    """To within the three significant bits of the factor that shifts them."""
    assert logits(values="low", **axes).mean() == pytest.approx(-16, rel=0.125)
    assert logits(values="negative", **axes).max() < -104  # where exp underflows in float32
    large = logits(values="large", **axes).mean((0, 1, 3))[:4].tolist()
    assert large[:3] == pytest.approx([96, -1024, 1024], rel=0.125)
    assert large[3] < (-3000 if axes.get("dtype") == "fp16" else -10_000)
    rising = logits(values="rising", **axes).unflatten(-1, (8, 32)).mean((0, 1, 2, 4))
    assert rising.diff().tolist() == pytest.approx([3] * 7, rel=0.15)


@pytest.mark.parametrize("kv_len", [64, 4099])
def test_the_sink_takes_half_or_more_of_a_row(kv_len):
    assert 0.45 < logits(values="sink", q_len=4, kv_len=kv_len).softmax(-1)[..., 0].mean() < 0.9


def test_equal_and_repeated_keys():
    assert logits(values="equal_keys").std(-1).max() < 1e-12
    repeated = build(values="repeated")
    assert [len(x[0, :, 0].unique(dim=0)) for x in (repeated.q, repeated.k, repeated.v, repeated.do)] == [6] * 4


def test_one_hot_counts_keys_and_alternating_cancels():
    assert (ref.truth(build(values="one_hot")).out * 256 - 4).abs().max() < 1e-12
    alternating = build(values="alternating")
    assert ref.truth(alternating).out.abs().max() < 1e-15
    assert ref.truth(alternating.part(keys=slice(255))).out.abs().max() == pytest.approx(1 / 255)


def test_values_from_a_file_are_cropped_and_repeated(tmp_path):
    stored = {name: torch.arange(60.0).view(1, 3, 4, 5) + n for n, name in enumerate("qkv")}
    save_file(stored, tmp_path / "layer.safetensors")
    problem = build(values=str(tmp_path / "layer.safetensors"), q_len=2, kv_len=6, dim=4, v_dim=4)
    assert torch.equal(problem.q, stored["q"][:, :2, :, :4].repeat(2, 1, 1, 1))
    assert torch.equal(problem.v, stored["v"][:, :, :2, :4].repeat(2, 2, 1, 1))
    save_file({"q": stored["q"]}, tmp_path / "partial.safetensors")
    with pytest.raises(UsageError, match="needs a tensor 'k'"):
        build(values=str(tmp_path / "partial.safetensors"))


def test_cases_that_share_a_reference_share_their_values():
    case = BASE.replace(layout="sliced", do_layout="strided", bias="1hqk", bias_layout="permuted", splits=3)
    assert case.logical == BASE.replace(bias="1hqk")
    ours, plain = build_problem(case), build_problem(case.logical)
    assert all(torch.equal(getattr(ours, name), getattr(plain, name)) for name in ("q", "k", "v", "do", "bias"))
    assert BASE.replace(layout="broadcast").logical != BASE != BASE.replace(do_layout="broadcast").logical


@pytest.mark.parametrize("bias", AXES["bias"].read.words[1:])
def test_bias_shapes_and_hidden_keys(bias):
    problem = build(dtype="bf16", bias=bias, bias_inf=True)
    sizes = {"b": 2, "h": 4, "q": 64, "k": 256, "1": 1}
    assert problem.bias.shape == tuple(sizes[letter] for letter in bias)
    assert (problem.bias.dtype, build(dtype="bf16", bias=bias, bias_dtype="fp32").bias.dtype) == (
        torch.bfloat16,
        torch.float32,
    )
    assert (problem.bias[:, :, 0, :128] == -math.inf).all()
    assert ref.rows_with_keys(problem).all()


def test_alibi_slopes():
    assert build(alibi="head").alibi.shape == (4,)
    slopes = build(alibi="batch").alibi
    assert slopes.shape == (2, 4)
    assert 2**-8 <= slopes.min() < slopes.max() < 0.5


def test_built_in_masks():
    masks = {name: ref.visibility(build(mask=name)) for name in AXES["mask"].read.words}
    assert masks["none"].all()
    assert masks["random"].float().mean() == pytest.approx(0.7, abs=0.02)
    assert (masks["padding"].int().diff() <= 0).all()
    assert not masks["padding"].all()
    assert (masks["leading"].int().diff() >= 0).all()
    assert not masks["leading"][..., :128].any()
    assert torch.equal(masks["rows"].any(-1), masks["rows"].all(-1))
    assert masks["rows"].float().mean() == pytest.approx(2 / 3, abs=0.02)
    assert masks["prefix"][0, 0].sum(-1).tolist() == [max(19, i + 1) for i in range(64)]
    assert masks["documents"][1, 0, 40].nonzero().flatten().tolist() == list(range(40, 85))
    assert masks["dilated"][0, :, 0].sum(-1).tolist() == [128, 86, 64, 128]
    assert [name for name, mask in masks.items() if not mask.any(-1).all()] == ["rows"]


@pytest.mark.parametrize("mask", AXES["mask"].read.words[1:])
@pytest.mark.parametrize("empty", ["batch", "q_len", "kv_len"])
def test_masks_of_empty_cases(mask, empty):
    problem = build(mask=mask, **{empty: 0})
    assert problem.mask.expand(problem.shape).numel() == 0


@pytest.fixture
def predicates(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    path = tmp_path / "my masks.py"
    path.write_text(
        "def even(b, h, i, j): return j % 2 == 0\n"
        "def distance(b, h, i, j): return i - j\n"
        "def scalar(b, h, i, j): return True if j <= i else False\n"
        "def two(i, j): return j <= i\n"
    )
    return path


def test_a_user_s_predicate(predicates):
    problem = build_problem(Case.parse(f"q_len=2,kv_len=3,mask={predicates}:even"))
    assert problem.mask.tolist() == [[[[True, False, True]] * 2]]
    assert problem.predicate.__name__ == "even"


@pytest.mark.parametrize(
    ("name", "message"),
    [("distance", "returned torch.int64"), ("scalar", "index tensors"), ("two", "batch, head"), ("evn", "'even'")],
)
def test_a_bad_predicate_is_named(predicates, name, message):
    with pytest.raises(UsageError, match=message):
        build(mask=f"{predicates}:{name}")
