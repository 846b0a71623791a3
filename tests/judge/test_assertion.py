import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from judge.plain import attend, attend_packed, gradients, normal, qkv, scores_of, spoiled

from attncheck import UsageError, assert_attention_close

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def check(out, *inputs, **options):
    """The right output passes and a spoiled one fails."""
    assert_attention_close(out, *inputs, **options)
    with pytest.raises(AssertionError, match="FAIL"):
        assert_attention_close(spoiled(out), *inputs, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_each_dtype(dtype):
    inputs = qkv(kv_heads=2, dtype=dtype)
    check(attend(*inputs, causal="top_left"), *inputs, causal=True)


def test_float64_is_held_tighter_than_half_precision():
    inputs = qkv(dtype=torch.float64)
    with pytest.raises(AssertionError, match="float32's rounding budget"):
        assert_attention_close(attend(*inputs) * (1 + 1e-3), *inputs)


@pytest.mark.parametrize(
    ("layout", "batch", "heads", "arrange"),
    [
        ("bhsd", 2, 4, lambda x: x.transpose(1, 2)),
        ("SBHD", 2, 4, lambda x: x.transpose(0, 1)),
        ("bsd", 2, 1, lambda x: x[:, :, 0]),
        ("hsd", 1, 4, lambda x: x[0].transpose(0, 1)),
        ("nhd", 1, 4, lambda x: x[0]),
        ("sd", 1, 1, lambda x: x[0, :, 0]),
        ("bmghk", 2, 4, lambda x: x.unflatten(2, (2, 2))),
    ],
)
def test_layouts(layout, batch, heads, arrange):
    inputs = qkv(batch=batch, kv_len=40, heads=heads, kv_heads=heads)
    check(*map(arrange, (attend(*inputs), *inputs)), layout=layout)


def test_output_in_its_own_layout_or_with_merged_heads():
    inputs = qkv()
    out, moved = attend(*inputs), [x.transpose(1, 2) for x in inputs]
    check(out, *moved, layout="bhsd", out_layout="bshd")
    check(out.flatten(2), *moved, layout="bhsd")


@pytest.mark.parametrize(("kv_heads", "kv_len", "causal"), [(4, 24, False), (2, 24, True), (4, 40, False)])
def test_a_forgotten_layout_is_named(kv_heads, kv_len, causal):
    inputs = qkv(kv_heads=kv_heads, kv_len=kv_len)
    tensors = [x.transpose(1, 2) for x in (attend(*inputs, causal=causal), *inputs)]
    with pytest.raises((AssertionError, UsageError), match="layout='bhsd'"):
        assert_attention_close(*tensors, causal=causal)


def test_an_output_in_the_other_layout_is_named():
    for length in (4, 24):  # as many as the heads, so that the shapes agree; and not
        inputs = qkv(q_len=length)
        with pytest.raises((AssertionError, UsageError), match="out_layout='bhsd'"):
            assert_attention_close(attend(*inputs).transpose(1, 2), *inputs)


def test_a_real_fault_is_not_put_down_to_the_caller():
    inputs = qkv()
    with pytest.raises(AssertionError) as failure:
        assert_attention_close(spoiled(attend(*inputs)), *inputs)
    assert "conforms with" not in str(failure.value)
    assert re.search(r"out +[\d.,]+x its rounding budget", str(failure.value))
    assert [entry.name for entry in failure.traceback.filter(failure)] == [
        "test_a_real_fault_is_not_put_down_to_the_caller"
    ]


def test_v_read_as_dim_by_keys_is_named():
    q, k, v = qkv(kv_len=16)
    with pytest.raises(AssertionError, match=r"\(dim, keys\)"):
        assert_attention_close(attend(q, k, v.transpose(1, 3)), q, k, v)


def test_numpy_arrays_and_widened_tensors():
    inputs = qkv(dtype=torch.bfloat16)
    arrays = [x.float().numpy().astype(">f4") for x in (attend(*inputs), *inputs)]
    with pytest.raises(AssertionError, match="dtype='bf16'"):
        assert_attention_close(*arrays)
    assert_attention_close(*arrays, dtype=torch.bfloat16)


def test_outputs_in_another_dtype():
    inputs = qkv(dtype=torch.bfloat16)
    check(attend(*inputs).float(), *inputs)
    wide = qkv(dtype=torch.float32)
    with torch.autocast("cpu"):
        check(attend(*wide), *wide)


def test_lse_and_gradients_are_each_judged():
    q, k, v = qkv(kv_heads=2)
    results = gradients(q, k, v, normal(*q.shape, seed=9)) | {"lse": scores_of(q.float(), k.float()).logsumexp(-1)}
    assert_attention_close(attend(q, k, v), q, k, v, **results)
    assert_attention_close(attend(q, k, v), q, k, v, lse=results["lse"].transpose(1, 2)[..., None])
    for name in ("lse", "dq", "dk", "dv"):
        with pytest.raises(AssertionError, match=rf"\n  {name} +[\d.,]+x its"):
            assert_attention_close(attend(q, k, v), q, k, v, **results | {name: spoiled(results[name])})


def test_gradients_are_judged_in_inference_mode():
    q, k, v = qkv(heads=1, kv_heads=1, dtype=torch.float32)
    grads = gradients(q, k, v, normal(*q.shape, dtype=q.dtype, seed=9))
    with torch.inference_mode():
        check(attend(q, k, v), q.clone(), k.clone(), v.clone(), **grads)


def test_score_options():
    q, k, v = qkv(dtype=torch.float32)
    slopes, sinks, distance = torch.tensor([0.5, 0.25, 0.1, 0.05]), torch.arange(4.0), torch.arange(24)
    distance = distance[:, None] - distance
    scores = 3 * torch.tanh(scores_of(q, k, scale=0.5) / 3) - slopes[:, None, None] * distance.abs()
    scores = scores.masked_fill((distance > 5) | (distance < -2), -math.inf)
    p = torch.cat((scores, sinks[:, None, None].expand(2, 4, 24, 1)), -1).softmax(-1)[..., :-1]
    out = torch.einsum("bhqk,bkhd->bqhd", p, v)
    check(out, q, k, v, scale=0.5, softcap=3, window=(5, 2), alibi_slopes=slopes.tolist(), sinks=sinks)


def test_packed_sequences():
    q, k, v = (x[0] for x in qkv(batch=1, q_len=20, kv_len=50, kv_heads=2))
    cu_q, cu_k = [0, 3, 3, 20], [0, 10, 15, 50]
    out = attend_packed(q, k, v, cu_q, cu_k, causal="bottom_right")
    check(out, q, k, v, cu_seqlens_q=cu_q, cu_seqlens_k=np.array(cu_k, np.int32), causal="bottom_right")


def test_padded_and_paged_caches_ignore_unused_slots():
    q, k, v = qkv(q_len=1, kv_len=16, kv_heads=2)
    lens = [16, 6]
    out = torch.cat([attend(q[b, None], k[b, None, :n], v[b, None, :n]) for b, n in enumerate(lens)])
    k[1, 6:] = v[1, 6:] = math.nan
    check(out, q, k, v, kv_lens=lens)
    k, v = (x.reshape(8, 4, 2, 16).flip(0) for x in (k, v))
    table = [[7, 6, 5, 4], [3, 2, -1, 99]]
    check(out, q, k, v, kv_lens=lens, page_table=table)
    check(out[:, 0], q[:, 0], k, v, layout="bhd", kv_lens=lens, page_table=table)
    check(out[:, 0], q[:, 0], k, v, cu_seqlens_q=[0, 1, 2], kv_lens=lens, page_table=table)


def test_fp8_with_descales():
    codes = [x.to(torch.float8_e4m3fn) for x in qkv()]
    descales = (0.5, torch.tensor([1.5]), torch.full((2, 4), 3.0))
    out = attend(*(x.float() * factor for x, factor in zip(codes, (0.5, 1.5, 3), strict=True))).bfloat16()
    assert_attention_close(out, *codes, descales=descales)
    with pytest.raises(AssertionError):
        assert_attention_close(out, *codes)


def left_padded(dtype, value):
    """Causal, with the first 5 tokens of one sequence as padding: their rows are hidden whole."""
    visible = torch.ones(2, 1, 24, 24, dtype=torch.bool).tril()
    visible[1, :, :, :5] = False
    return visible, torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, value)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("value", [None, -1e4])
def test_finite_masks_with_hidden_rows(dtype, value):
    q, k, v = qkv(dtype=dtype)
    _, bias = left_padded(dtype, value or torch.finfo(dtype).min)
    do = normal(*q.shape, dtype=dtype, seed=9)
    out = attend(q, k, v, bias=bias)
    assert_attention_close(out, q, k, v, bias=bias, **gradients(q, k, v, do, bias=bias))
    out[1, 5, 0, 0] += 0.25  # the first row after the padding
    with pytest.raises(AssertionError, match="5 rows in which a finite mask hides every key"):
        assert_attention_close(out, q, k, v, bias=bias)
    moved = [x.transpose(1, 2) for x in (q, k, v)]
    assert_attention_close(F.scaled_dot_product_attention(*moved, bias), *moved, layout="bhsd", mask=bias)


def test_gradients_beside_hidden_rows_are_judged_where_do_is_zero():
    q, k, v = qkv()
    _, bias = left_padded(q.dtype, -1e4)
    do = normal(*q.shape, seed=9)
    do[1, :5] = 0
    grads = gradients(q, k, v, do, bias=bias)
    assert_attention_close(attend(q, k, v, bias=bias), q, k, v, bias=bias, **grads)
    with pytest.raises(AssertionError, match="dv"):
        assert_attention_close(attend(q, k, v, bias=bias), q, k, v, bias=bias, **grads | {"dv": spoiled(grads["dv"])})


def test_rows_without_keys_can_be_ignored():
    inputs = qkv()
    visible, bias = left_padded(torch.float16, -math.inf)
    out = attend(*inputs, bias=bias)
    with pytest.raises(AssertionError, match="ignore_rows"):
        assert_attention_close(out, *inputs, mask=visible)
    assert_attention_close(out, *inputs, mask=visible.int(), ignore_rows=~visible.any(-1)[:, 0])


def test_passes_that_prove_nothing_warn():
    q, k, v = qkv()
    out = attend(q, k, v)
    with pytest.warns(UserWarning, match="all-zero output would pass"):
        assert_attention_close(out, q, k, v, rule="allclose,atol=10,rtol=0")
    with pytest.warns(UserWarning, match="no element"):
        assert_attention_close(out, q, k, v, ignore_rows=torch.ones(24, dtype=torch.bool))
    q[0, 0, 0, 0] = math.nan
    with pytest.warns(UserWarning, match="q holds 1 NaN"):
        assert_attention_close(out, q, k, v)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"causal": True}, "Say bottom_right"),
        ({"causal": "botom_right"}, "did you mean 'bottom_right'"),
        ({"layout": "nchw"}, "unknown layout"),
        ({"layout": "thd"}, "need cu_seqlens_q"),
        ({"scale": "big"}, "scale: expected a number"),
        ({"window": 5}, "both sides"),
        ({"rule": "strict"}, "unknown rule"),
        ({"precision": "fast"}, "unknown precision"),
        ({"mask": torch.ones(2, 40, dtype=torch.bool)}, r"mask\[:, None, None, :\]"),
        ({"mask": torch.ones(24, 40).tril()}, r"mask.bool\(\)"),
        ({"bias": torch.ones(24, 40, dtype=torch.bool)}, "as mask"),
        ({"dq": normal(2, 24, 4, 16)}, "needs do"),
        ({"lse": normal(2, 5)}, "lse has shape"),
        ({"sinks": [1.0]}, "sinks has shape"),
        ({"descales": 2.0}, "descales is"),
        ({"ignore_rows": [0, 1]}, "expected booleans"),
        ({"kv_lens": [40, 41]}, "sequence 1 has 41 keys"),
        ({"kv_lens": [40]}, "number of sequences differs"),
        ({"kv_lens": [1.5, 2.0]}, "expected integers"),
        ({"page_table": [[0], [1]]}, "needs kv_lens"),
        ({"page_table": [[0], [2]], "kv_lens": [3, 3]}, r"page_table\[1, 0\] is 2"),
        ({"page_table": [[0], [1]], "kv_lens": [3, 41]}, "its row of page_table has room for 40"),
        ({"cu_seqlens_q": [0, 24, 48], "cu_seqlens_k": [0, 40, 80]}, "is for packed tensors"),
        ({"out": (normal(2, 24, 4, 16), None)}, "is a tuple"),
        ({"out": None}, "out must be given"),
        ({"q": "q.pt"}, "q must be a tensor"),
        ({"k": normal(2, 40, 3, 16), "v": normal(2, 40, 3, 16)}, "do not divide"),
        ({"v": normal(2, 16, 4, 40)}, r"\(dim, keys\)"),
    ],
)
def test_bad_arguments(change, message):
    q, k, v = qkv(kv_len=40)
    with pytest.raises(UsageError, match=message):
        assert_attention_close(**{"out": q, "q": q, "k": k, "v": v} | change)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 30, 20, 50], "falls from 30 to 20 at index 2"),
        ([0, 10, 20, 49], "ends at 49, but k has 50 tokens"),
        ([10, 15, 25], r"holds lengths.*\[0, 10, 25, 50\]"),
        ([0, 50], "number of sequences differs"),
        ([[0, 10, 20, 50]], "expected a list"),
        (None, "needs cu_seqlens_k"),
    ],
)
def test_malformed_offsets(offsets, message):
    q, k, v = (x[0] for x in qkv(batch=1, q_len=20, kv_len=50))
    with pytest.raises(UsageError, match=message):
        assert_attention_close(q, q, k, v, cu_seqlens_q=[0, 5, 10, 20], cu_seqlens_k=offsets)


@pytest.mark.gpu
def test_tensors_on_a_gpu_with_metadata_on_the_host():
    q, k, v = (x[0] for x in qkv(batch=1))
    out = attend_packed(q, k, v, [0, 7, 24], [0, 7, 24])
    check(*(x.cuda() for x in (out, q, k, v)), cu_seqlens_q=[0, 7, 24], cu_seqlens_k=[0, 7, 24])
