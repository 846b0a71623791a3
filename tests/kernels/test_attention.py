"""Every feature against the naive float64 version: on the GPU if there is one, else under the interpreter."""

import random

import pytest
import torch

from .naive import E4M3, E5M2, Case, check

F32, BF16 = torch.float32, torch.bfloat16
RAGGED = {"q_lens": (20, 0, 45, 3), "kv_lens": (33, 7, 70, 0)}
DECODE = {"q_lens": (1, 1, 1), "kv_lens": (150, 0, 17), "heads": 4}
LONG = {"q_lens": (200,), "kv_lens": (333,)}
DROPOUT = {"dropout": 0.3, "seed": 7}

CASES = {
    "fp16": Case(),
    "bf16": Case(BF16, heads=4, kv_heads=2, options={"causal": "top_left"}),
    "fp32": Case(F32, dim=20, v_dim=7, options={"causal": "bottom_right"}),
    "dim 1": Case(dim=1),
    "rows without keys": Case(q_lens=(90,), kv_lens=(20,), options={"causal": "bottom_right"}),
    "no keys": Case(kv_lens=(0, 0), sinks=True),
    "no queries": Case(q_lens=(0, 0), sinks=True, bias="k"),
    "window": Case(F32, options={"window": (9, 3)}),
    "chunk with more queries than keys": Case(F32, q_lens=(70,), kv_lens=(45,), options={"chunk": 16}),
    "zero scale": Case(options={"scale": 0.0, "causal": "top_left"}),
    "negative scale": Case(options={"scale": -0.3}),
    "softcap": Case(F32, options={"softcap": 1.5}),
    "loose softcap": Case(F32, options={"softcap": 1e4}),
    "alibi and sinks": Case(F32, alibi=True, sinks=True, through_lse=True),
    "mask": Case(mask="bqk", layout="bhsd"),
    "mask of whole rows": Case(mask="hq", through_lse=True),
    "bias": Case(bias="bhqk", options={"softcap": 5.0}),
    "shared bias": Case(F32, bias="qk"),
    "bias by key": Case(bias="hk", float_bias=True, keys="padded", kv_lens=(70, 9)),
    "bias by query": Case(F32, bias="bq", sinks=True, through_lse=True),
    "bias by query without a sink": Case(F32, bias="q", through_lse=True),
    "scalar bias": Case(F32, bias="", sinks=True),
    "transposed": Case(layout="transposed"),
    "strided": Case(BF16, layout="strided"),
    "unaligned": Case(layout="unaligned"),
    "packed": Case(**RAGGED, keys="packed", sinks=True, options={"causal": "bottom_right"}),
    "gappy": Case(F32, **RAGGED, keys="gappy", options={"window": (12, -1), "splits": 2}),
    "paged decode": Case(**DECODE, keys="paged", options={"splits": 5}, sinks=True),
    "paged prefill": Case(**RAGGED, keys="paged", page=3, dim=48, v_dim=32, alibi=True),
    "dropout": Case(F32, options={"causal": "bottom_right", **DROPOUT}),
    "e4m3": Case(E4M3),
    "e5m2": Case(E5M2, dim=40, heads=4, kv_heads=2, bias="k", options=DROPOUT),
    "quantize packed": Case(**RAGGED, keys="packed", options={"quantize": "e4m3"}),
    "quantize padded": Case(BF16, keys="padded", kv_lens=(70, 9), options={"quantize": "e4m3"}),
    "int4": Case(**DECODE, keys="padded", cache="int4"),
    "int4 in groups": Case(BF16, **DECODE, keys="paged", page=1, dim=40, cache="int4x8", options={"splits": 2}),
    "fp8 cache": Case(BF16, **DECODE, keys="gappy", kv_heads=2, cache="fp8"),
}

TILED_CASES = {
    "dense": Case(**LONG, options={"causal": "bottom_right"}),
    "dense window": Case(BF16, **LONG, dim=128, options={"window": (230, 40), "splits": 2}),
    "ragged chunks": Case(q_lens=(260, 3), kv_lens=(300, 70), heads=1, keys="packed", options={"chunk": 256}),
    "fp8": Case(E4M3, **LONG, heads=1, options={"causal": "bottom_right"}),
    "decode": Case(**DECODE, dim=128, keys="paged", page=48, options={"splits": 40}),
    "general": Case(q_lens=(70,), kv_lens=(70,), heads=1, bias="k", mask="qk", options=DROPOUT),
    "wide": Case(BF16, q_lens=(9,), kv_lens=(40,), dim=192, v_dim=136, bias="qk", options={"splits": 2}),
    "widest cache": Case(q_lens=(1,), kv_lens=(20,), dim=576, v_dim=512, cache="fp8"),
}


@pytest.mark.parametrize("name", CASES)
def test_feature(name, device):
    check(CASES[name], device)


@pytest.mark.parametrize("name", TILED_CASES)
def test_across_tiles(name, device, gpu_tiles):
    check(TILED_CASES[name], device)


def random_case(seed, longest):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float16, BF16, BF16, F32, E4M3, E5M2])
    half, plain = dtype in (torch.float16, BF16), rng.random() < 0.4
    keys = rng.choice(["dense", "dense", "padded", "packed", "gappy", "paged"])
    batch, kv_heads = rng.randint(1, 3), rng.randint(1, 2)

    def lengths(ragged, limit):
        return tuple(rng.randint(0, limit) for _ in range(batch)) if ragged else (rng.randint(1, limit),) * batch

    def sometimes(value, otherwise=None):
        return value if not plain and rng.random() < 0.3 else otherwise

    q_lens = lengths(keys != "dense" and rng.random() < 0.5, rng.choice([4, longest, longest]))
    kv_lens = lengths(keys != "dense", longest)
    sizes = [(64, 64), (128, 128), (256, 256)] + [(8, 8), (33, 5), (80, 80), (192, 128), (576, 512)] * (not plain)
    dim, v_dim = rng.choice(sizes)
    cache = sometimes(rng.choice(["int4", "int4x8", "fp8"])) if half and dim == v_dim else None
    tables = keys in ("dense", "padded") and len(set(q_lens)) == 1
    options = {
        "causal": rng.choice([None, "top_left", "bottom_right"]),
        "window": rng.choice([(-1, -1), (-1, -1), (rng.randint(-1, longest), rng.randint(-1, longest))]),
        "chunk": rng.choice([0, 0, 0, rng.randint(1, longest)]),
        "splits": rng.choice([0, 0, 1, 3]),
        "softcap": sometimes(3.0, 0.0),
        **(sometimes(DROPOUT, {}) if max(q_lens) and max(kv_lens) else {}),
    }
    if half and not cache and keys in ("dense", "padded", "packed") and rng.random() < 0.1:
        options["quantize"] = "e4m3"
    return Case(
        dtype, q_lens, kv_lens, kv_heads * rng.choice([1, 3, 4]), kv_heads, dim, v_dim, keys,
        page=rng.choice([1, 16, 48, 512]),
        cache=cache,
        layout=sometimes(rng.choice(["transposed", "strided", "unaligned"]), rng.choice(["contiguous", "bhsd"])),
        bias=sometimes(rng.choice(["bhqk", "qk", "hk", "bq"])) if tables else None,
        float_bias=rng.random() < 0.5,
        mask=sometimes(rng.choice(["bhqk", "bk", "q"])) if tables else None,
        alibi=sometimes(True, False),
        sinks=rng.random() < 0.3,
        through_lse=dtype not in (E4M3, E5M2) and rng.random() < 0.3,
        options=options,
    )  # fmt: skip


@pytest.mark.parametrize("seed", range(12))
def test_random_crossing(seed, device):
    check(random_case(seed, longest=40), device)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100, 300))
def test_random_crossing_at_length(seed, device):
    check(random_case(seed, longest=500), device)
