"""`assert_attention_close` on the serving features, against attention that is written out here."""

import pytest
import torch

from attncheck import UsageError, assert_attention_close


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.manual_seed(sum(shape))).to(dtype)


def attend(q, k, v, seen=None):
    """Takes (S, H, D) tensors with one KV head."""
    scores = torch.einsum("ihd,jd->hij", q.float(), k[:, 0].float()) * q.shape[-1] ** -0.5
    scores = scores if seen is None else scores.masked_fill(~seen, -torch.inf)
    return torch.einsum("hij,jd->ihd", scores.softmax(-1), v[:, 0].float()).to(q.dtype)


def test_shared_k_and_v_have_one_gradient():
    q, k, do = randn(7, 4, 24).requires_grad_(), randn(30, 1, 24).requires_grad_(), randn(7, 4, 16)
    out = attend(q, k, k[..., :16])
    dq, dk = torch.autograd.grad(out, (q, k), do)
    inputs, given = (out, q, k, k[..., :16]), {"layout": "shd", "do": do, "dq": dq, "dk": dk}
    assert_attention_close(*inputs, **given, shared_kv=True)
    with pytest.raises(AssertionError, match="dk"):
        assert_attention_close(*inputs, **given)
    with pytest.raises(UsageError, match="no dv"):
        assert_attention_close(*inputs, **given, dv=dk[..., :16], shared_kv=True)
    with pytest.raises(UsageError, match="values differ"):
        assert_attention_close(out, q, k, k[..., 8:], layout="shd", shared_kv=True)


@pytest.mark.parametrize("block", [1, 4])
def test_index_lists_of_packed_queries(block):
    q, k, v = randn(3, 2, 16), randn(40, 1, 16), randn(40, 1, 8)
    lists, starts = torch.tensor([[3, -1, 0, 3], [99, 1, 2, -7], [4, 0, -1, -1]]), [0, 0, 20]
    rows = [
        [start + entry * block + i for entry in entries if 0 <= entry < 20 for i in range(block)]
        for start, entries in zip(starts, lists.tolist(), strict=True)
    ]
    out = torch.cat([attend(query[None], k[at], v[at]) for query, at in zip(q, rows, strict=True)])
    given = {"cu_seqlens_q": [0, 2, 3], "cu_seqlens_k": [0, 20, 40], "list_block": block}
    assert_attention_close(out, q, k, v, **given, index_lists=lists)
    with pytest.raises(AssertionError):
        assert_attention_close(out, q, k, v, **given, index_lists=lists[:, :3])
    with pytest.raises(UsageError, match="index_lists has shape"):
        assert_attention_close(out, q, k, v, **given, index_lists=lists[:2])
    with pytest.raises(UsageError, match="expected integers"):
        assert_attention_close(out, q, k, v, **given, index_lists=lists.float())


def test_a_tree_over_pages():
    q, pool, table = randn(1, 3, 2, 16), randn(4, 4, 1, 16), torch.tensor([[2, 0, 3]])
    tree = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]]).bool()
    keys = pool[table[0]].flatten(0, 1)[:10]
    out = attend(q[0], keys, keys, torch.cat((torch.ones(3, 7).bool(), tree), 1))[None]
    assert_attention_close(out, q, pool, pool, page_table=table, kv_lens=[10], tree=tree)
    with pytest.raises(AssertionError):
        assert_attention_close(out, q, pool, pool, page_table=table, kv_lens=[10], causal="bottom_right")
    with pytest.raises(UsageError, match="expected booleans"):
        assert_attention_close(out, q, pool, pool, page_table=table, kv_lens=[10], tree=tree.float().log())


@pytest.fixture
def appended():
    """The arguments of a right call that appends 3 keys to 9, with RoPE on neighbouring channels."""
    q, k, v = randn(1, 3, 2, 16).bfloat16(), *randn(2, 1, 20, 1, 16).bfloat16()
    k_new, v_new = randn(2, 1, 3, 1, 16).bfloat16()
    cos, sin = randn(20, 8).cos().bfloat16(), randn(20, 8).sin().bfloat16()

    def rotated(x):
        turn = torch.complex(cos.float(), sin.float())[9:12, None]
        return torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (8, 2))) * turn).flatten(-2).bfloat16()

    k_after, v_after = k.clone(), v.clone()
    k_after[:, 9:12], v_after[:, 9:12] = rotated(k_new), v_new
    out = attend(rotated(q)[0], k_after[0, :12], v_after[0, :12], torch.ones(3, 12).bool().tril(9))[None]
    tensors = {"out": out, "q": q, "k": k, "v": v, "k_new": k_new, "v_new": v_new, "k_after": k_after}
    rope = {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": True}
    return tensors | rope | {"v_after": v_after, "kv_lens": [12], "causal": "bottom_right", "precision": "fused"}


def test_an_append_and_its_written_cache(appended):
    assert_attention_close(**appended)
    with pytest.raises(AssertionError, match="3 of 3 new rows are wrong"):
        assert_attention_close(**appended | {"rotary_interleaved": False})
    with pytest.raises(AssertionError, match="in the V cache, 3 of 3 new rows were not written"):
        assert_attention_close(**appended | {"v_after": appended["v"]})
    appended["k_after"][0, 4, 0, 0] += 1
    with pytest.raises(AssertionError, match=r"1 other slot changed \(first: key 4 of sequence 0\)"):
        assert_attention_close(**appended)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v_new": None}, "needs v_new"),
        ({"rotary_interleaved": None}, "needs rotary_interleaved"),
        ({"kv_lens": [2]}, "kv_lens counts the new keys too"),
        ({"rotary_cos": torch.ones(20, 16)}, "a column for each of up to 8 pairs"),
        ({"k_new": torch.ones(1, 2, 1, 16)}, "one row for each query"),
        ({"k_after": torch.ones(1, 20, 1, 16)}, "the shape and dtype of k"),
    ],
)
def test_a_malformed_append_is_refused(appended, changes, message):
    with pytest.raises(UsageError, match=message):
        assert_attention_close(**appended | changes)


@pytest.mark.parametrize(
    ("codes", "blocks", "scale_type"),
    [
        (torch.int8, 0, torch.float32),
        (torch.float8_e4m3fn, 2, torch.float8_e8m0fnu),
        (torch.uint8, 4, torch.float8_e4m3fn),
    ],
)
def test_a_cache_of_codes_and_scales(codes, blocks, scale_type):
    q, scale = randn(3, 2, 64).bfloat16(), (randn(30, 1, blocks or 1).exp() / 4).to(scale_type)
    stored = (randn(30, 1, 64) * 4).to(codes)
    values = stored.float()
    if codes == torch.uint8:
        stored = torch.randint(256, (30, 1, 32), generator=torch.manual_seed(0), dtype=codes)
        e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
        values = e2m1[torch.stack((stored % 16, stored // 16), -1).flatten(-2).long()]
    values = (values.unflatten(-1, (blocks or 1, -1)) * scale.float()[..., None]).flatten(-2)
    inputs, scale = (attend(q, values, values), q, stored, stored), scale if blocks else scale[..., 0]
    assert_attention_close(*inputs, layout="shd", k_scale=scale, v_scale=scale)
    with pytest.raises(AssertionError):
        assert_attention_close(*inputs, layout="shd", k_scale=scale, v_scale=scale.float().roll(1, 0))
    with pytest.raises(UsageError, match="k_scale has shape"):
        assert_attention_close(*inputs, layout="shd", k_scale=scale[:7], v_scale=scale)
