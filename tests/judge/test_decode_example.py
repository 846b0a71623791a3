"""Three sequences decode one query each, and the user makes four mistakes. They are mended one after another."""

import pytest
import torch
import torch.nn.functional as F
from judge.plain import attend_packed, cli, normal

from attncheck import UsageError, assert_attention_close

KEYS, QUERIES = [0, 16, 48, 112], [0, 1, 2, 3]
AS_TYPED = {"cu_seqlens_q": [16, 48, 112, 112], "cu_seqlens_k": [16, 48, 112, 112], "max_seqlen_k": 3, "causal": True}
# What the user is told, and what they then change.
MISTAKES = [
    ("cu_seqlens_k does not start at 0", {"cu_seqlens_q": KEYS, "cu_seqlens_k": KEYS}),
    ("cu_seqlens_q holds the keys' offsets", {"cu_seqlens_q": QUERIES}),
    ("max_seqlen_k is 3, below the longest sequence, which has 64 keys", {"max_seqlen_k": 64}),
]
FIRST_KEY = "sees only the first key"


@pytest.fixture(scope="module")
def tensors():
    q, k, v = normal(3, 32, 128), normal(112, 32, 128, seed=1), normal(112, 32, 128, seed=2)
    parts = [(q[b, None], k[KEYS[b] : KEYS[b + 1]], v[KEYS[b] : KEYS[b + 1]]) for b in range(3)]
    sdpa = [F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in part), is_causal=True) for part in parts]
    out = attend_packed(q, k, v, QUERIES, KEYS, causal="bottom_right")
    return {"q": q, "k": k, "v": v, "out": out, "out_sdpa": torch.cat(sdpa, 1).transpose(0, 1)}


def mend_metadata(attempt):
    options = AS_TYPED | {"max_seqlen_q": 1}
    for step, (_, change) in enumerate(MISTAKES):
        with pytest.raises(UsageError) as error:
            attempt(options)
        assert [told in str(error.value) for told, _ in MISTAKES] == [n >= step for n in range(len(MISTAKES))]
        assert "max_seqlen_q" not in str(error.value)
        options |= change
    with pytest.raises(UsageError, match=f"{FIRST_KEY}, as with SDPA's is_causal=True"):
        attempt(options)
    return options


def test_through_the_function(tensors):
    def attempt(options, out="out_sdpa"):
        assert_attention_close(tensors[out], *(tensors[name] for name in "qkv"), **options)

    options = mend_metadata(attempt) | {"causal": "bottom_right"}
    with pytest.raises(AssertionError, match=f"top-left causal mask, as SDPA's is_causal=True has.*{FIRST_KEY}"):
        attempt(options)
    with pytest.warns(UserWarning, match=FIRST_KEY):
        attempt(options | {"causal": "top_left"})
    attempt(options, "out")


def test_through_the_command(tensors, tmp_path):
    torch.save(tensors, path := tmp_path / "decode.pt")

    def attempt(options, *more):
        return cli(path, *(f"--{name.replace('_', '-')}={value}" for name, value in options.items()), *more)

    options = mend_metadata(attempt) | {"causal": "bottom_right"}
    status, text = attempt(options)
    assert status == 1
    assert "PASS  out\n" in text and "FAIL  out_sdpa\n" in text
    assert "differ by convention" in text and FIRST_KEY in text
    assert attempt(options, "--output", "out")[0] == 0
