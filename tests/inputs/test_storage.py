"""Stored tensors, read the way `Call` documents them, hold the problem; outputs come back to its shapes."""

import math
import random

import numpy as np
import pytest
import torch

from attncheck.cases import Case
from attncheck.cases.axes import AXES
from attncheck.cases.case import InvalidCase
from attncheck.inputs import Outputs, build_problem, gather, store
from attncheck.inputs.layouts import FILLER
from attncheck.inputs.storage import Malformed

SMALL_LAYOUTS = [layout for layout in AXES["layout"].read.words if not layout.startswith("huge")]
E4M3 = torch.tensor(
    [(-1) ** (b >> 7) * ((8 + b % 8) * 2.0 ** ((b >> 3) % 16 - 10) if b % 128 > 7 else b % 8 / 512) for b in range(256)]
)
E2M1 = torch.tensor([sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
SCALE_TYPES = {"mxfp8": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}


def random_cases(count, **fixed):
    rng = random.Random(repr(fixed))
    choices = {axis: AXES[axis].read.words for axis in ("dtype", "lengths", "pages", "descale", "do_layout", "values")}
    choices |= {"batch": [1, 2, 5], "q_len": [1, 4, 9], "kv_len": [1, 9, 16, 23], "heads": [2, 4], "kv_heads": [1, 2]}
    choices |= {"dim": [8, 64], "v_dim": [0, 0, 5], "page_size": [1, 4, 16, 32], "layout": SMALL_LAYOUTS}
    choices |= {"seed": range(100)}
    while count:
        try:
            yield Case(**{axis: rng.choice(values) for axis, values in choices.items()} | fixed)
            count -= 1
        except InvalidCase:
            pass


def query_rows(call, x, b):
    return x[b] if call.cu_seqlens_q is None else x[call.cu_seqlens_q[b] : call.cu_seqlens_q[b + 1]]


def key_rows(call, x, b):
    if call.cu_seqlens_k is not None:
        return x[call.cu_seqlens_k[b] : call.cu_seqlens_k[b + 1]]
    if call.kv_lens is None:
        return x[b]
    if call.page_table is not None:
        x = torch.cat([x[page] for page in call.page_table[b].tolist()])
    elif call.kv_rows is not None:
        x = x[call.kv_rows[b]]
    elif call.kv_leftpad is not None:
        x = x[b, call.kv_leftpad[b] :]
    else:
        x = x[b] if call.kv_starts is None else x[call.kv_starts[b] :]
    return x[: call.kv_lens[b]]


def from_int4(words, groups):
    data = words.contiguous().numpy().view(np.uint8)
    constants = data[..., : 4 * groups].copy().view("<f2").astype(np.float32)
    codes = np.stack((data[..., 4 * groups :] % 16, data[..., 4 * groups :] // 16), -1)
    values = codes.reshape(*data.shape[:-1], groups, -1) * constants[..., 0::2, None] + constants[..., 1::2, None]
    return torch.from_numpy(values).flatten(-2)


def decoded(call, name, b):
    x, cache = getattr(call, name).detach(), "none" if name == "q" else call.case.cache
    if cache.startswith("int4"):
        x = from_int4(x, 8 if cache == "int4_g8" else 1)
    elif cache == "nvfp4":
        x = E2M1[torch.stack((x % 16, x // 16), -1).flatten(-2).long()]
    elif cache in ("e4m3", "fp8", "mxfp8"):
        x = E4M3[x.view(torch.uint8).long()]
    if (scale := getattr(call, f"{name}_scale", None)) is not None:
        if cache in SCALE_TYPES:
            scale = scale.to(SCALE_TYPES[cache]).float()
        x = x * (
            scale.repeat_interleave(x.shape[-1] // scale.shape[-1], -1) if cache in SCALE_TYPES else scale[..., None]
        )
    x = (query_rows if name == "q" else key_rows)(call, x.float(), b)
    descale = getattr(call, f"{name}_descale")
    if descale is not None and descale.ndim == 2:
        descale = descale[b].repeat_interleave(x.shape[1] // descale.shape[1])[:, None]
    return x if descale is None else x * descale


def assert_holds(call, problem):
    for b, (queries, keys) in enumerate(problem.lengths):
        for name, length in (("q", queries), ("k", keys), ("v", keys)):
            assert torch.equal(decoded(call, name, b), getattr(problem, name)[b, :length].float()), call.case.id
        if call.do is not None:
            assert torch.equal(query_rows(call, call.do, b), problem.do[b, :queries]), call.case.id


@pytest.mark.parametrize("cache", AXES["cache"].read.words)
@pytest.mark.parametrize("storage", AXES["storage"].read.words)
def test_stored_tensors_hold_the_problem(storage, cache):
    if storage == "packed" and cache != "none":
        with pytest.raises(InvalidCase):
            Case("fp16", storage=storage, cache=cache)
        return
    for n, case in enumerate(random_cases(50 if cache == "none" else 14, storage=storage, cache=cache)):
        problem = build_problem(case)
        options = {"guarded": True, "unused": math.nan} if n % 3 == 0 else {}
        call = store(problem, case, ("bshd", "bhsd")[n % 2], gradients=problem.do is not None, **options)
        assert_holds(call, problem)
        assert (call.max_q_len, call.max_kv_len) == (case.q_len, case.kv_len)


@pytest.mark.parametrize("storage", AXES["storage"].read.words)
def test_gather_inverts_store(storage):
    for case in random_cases(25, storage=storage, dtype="bf16", v_dim=0):
        problem = build_problem(case)
        call = store(problem, case, gradients=problem.do is not None, return_lse=True)
        lse = call.q[..., 0].movedim(-1, -2)
        got = gather(Outputs(call.q, lse, dq=call.do, dk=call.k, dv=call.v), call, problem).tensors()
        queries, keys = problem.used_queries()[..., None, None], problem.used_keys()[..., None, None]
        expected = {"out": problem.q * queries, "lse": (problem.q * queries)[..., 0].mT}
        if problem.do is not None:
            expected |= {"dq": problem.do * queries, "dk": problem.k * keys, "dv": problem.v * keys}
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("axes", ["cache=int4", "cache=fp8", *(f"layout={layout}" for layout in SMALL_LAYOUTS)])
@pytest.mark.parametrize("empty", ["batch", "q_len", "kv_len"])
def test_empty_tensors_can_be_stored(axes, empty):
    case = Case.parse(f"dtype=fp16,heads=2,dim=8,do_layout=broadcast,{empty}=0,{axes}")
    problem = build_problem(case)
    call = store(problem, case, gradients=problem.do is not None, guarded=True)
    assert (call.q.shape, call.k.shape[:3]) == (problem.q.shape, problem.k.shape[:3])


def stored(order="bshd", guarded=False, **axes):
    case = Case("fp16", batch=3, q_len=5, kv_len=7, heads=2, dim=8).replace(**axes)
    problem = build_problem(case)
    call = store(problem, case, order, gradients=problem.do is not None, guarded=guarded)
    assert_holds(call, problem)
    return call


@pytest.mark.parametrize(
    ("layout", "order", "name", "strides"),
    [
        ("contiguous", "bshd", "k", (112, 16, 8, 1)),
        ("contiguous", "bhsd", "k", (112, 8, 56, 1)),
        ("bshd", "bhsd", "k", (112, 16, 8, 1)),
        ("5d", "bhsd", "k", (112, 16, 8, 1)),
        ("bhsd", "bshd", "k", (112, 8, 56, 1)),
        ("3d", "bshd", "k", (112, 8, 56, 1)),
        ("sbhd", "bshd", "k", (16, 48, 8, 1)),
        ("qkv", "bhsd", "v", (224, 32, 8, 1)),
        ("broadcast", "bshd", "k", (56, 8, 0, 1)),
        ("broadcast", "bshd", "q", (80, 16, 8, 1)),
        ("v_transposed", "bshd", "v", (112, 1, 56, 7)),
        ("v_transposed", "bshd", "k", (112, 16, 8, 1)),
        ("strided", "bshd", "k", (224, 32, 16, 2)),
    ],
)
def test_layouts_have_the_strides_that_they_claim(layout, order, name, strides):
    assert getattr(stored(order, layout=layout), name).stride() == strides


@pytest.mark.parametrize("guarded", [False, True])
def test_fused_sliced_and_unaligned_layouts(guarded):
    fused = stored(guarded=guarded, layout="qkv", q_len=7)
    assert [x.data_ptr() - fused.q.data_ptr() for x in (fused.k, fused.v)] == [32, 64]
    sliced = stored(guarded=guarded, layout="sliced", q_len=7)
    assert len({x.stride() for x in (sliced.q, sliced.k, sliced.v)}) == 3
    for layout, remainder in (("unaligned", 2), ("contiguous", 0), ("sliced", 0)):
        call = stored(guarded=guarded, layout=layout)
        assert [x.data_ptr() % 16 for x in (call.q, call.k, call.v)] == [remainder] * 3


def test_layouts_of_do_and_bias():
    strides = {layout: stored(do_layout=layout).do.stride() for layout in AXES["do_layout"].read.words}
    assert list(strides.values()) == [(80, 16, 8, 1), (80, 8, 40, 1), (160, 32, 16, 2), (0, 0, 0, 0)]
    assert stored(bias="bhqk").bias.stride() == (70, 35, 7, 1)
    assert stored(bias="bhqk", bias_layout="permuted").bias.stride() == (35, 105, 7, 1)


@pytest.mark.parametrize(("layout", "axis"), [("huge_batch", 0), ("huge_seq", 1), ("huge_head", 2)])
def test_huge_layouts_overflow_an_offset_but_no_stride(layout, axis):
    call = stored(layout=layout, heads=3, kv_heads=3, dtype="e4m3")  # 2 GiB of address space, a few pages of memory
    for x in (call.q, call.k, call.v):
        assert x.stride(axis) < 2**31 <= x.stride(axis) * (x.shape[axis] - 1)


@pytest.mark.parametrize("layout", SMALL_LAYOUTS)
def test_guards_surround_and_fill_the_gaps_of_every_tensor(layout):
    call = stored(guarded=True, layout=layout, bias="1hqk", do_layout="strided")
    assert all(buffer[:4096].isnan().all() and buffer[-4096:].isnan().all() for buffer in call.buffers)
    for x in call.tensors().values():
        x.detach()[tuple(slice(None if stride else 1) for stride in x.stride())].fill_(math.nan)
    assert all(buffer.isnan().all() for buffer in call.buffers)


def test_a_tile_that_overhangs_an_input_meets_the_filler():
    call = stored()
    for x in (call.q, call.k, call.v):
        overhang = x.detach().as_strided((64 * x.stride(1),), (1,), x.numel())
        assert (overhang == FILLER).all()


def test_each_call_gets_fresh_copies():
    case = Case("e4m3", q_len=3, kv_len=3, mask="random", bias="bhqk", alibi="head", sinks=True)
    problem = build_problem(case)
    for x in store(problem, case, gradients=True).tensors().values():
        x.detach().zero_()
    assert all(x.float().any() for x in store(problem, case, gradients=True).tensors().values())


@pytest.mark.parametrize("storage", ["padded", "gappy", "paged"])
def test_unused_slots_hold_the_filler(storage):
    call = stored(storage=storage, page_size=4)
    slots = call.k.numel() // 16
    assert (call.k == FILLER).all(-1).all(-1).sum() == slots - call.kv_lens.sum() > 0


def test_page_tables():
    ordered, shuffled, shared = (
        stored(storage="paged", lengths="full", kv_len=16, page_size=4, pages=pages).page_table
        for pages in ("ordered", "shuffled", "shared")
    )
    assert ordered.flatten().tolist() == list(range(12)) != shuffled.flatten().tolist()
    assert len(shuffled.unique()) == 12
    assert [len(column.unique()) for column in shared.T] == [1, 1, 3, 3]


def test_kinds_of_lengths():
    def lengths(kind):
        return stored(storage="packed", batch=6, q_len=30, kv_len=30, lengths=kind).lengths

    assert set(lengths("full")) == {(30, 30)}
    assert all(queries == keys > 0 for queries, keys in lengths("ragged"))
    assert len(set(lengths("ragged"))) > 2
    assert any(queries != keys for queries, keys in lengths("uneven"))
    assert len({(queries > 0, keys > 0) for queries, keys in lengths("empty")}) == 4


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda q: None, "out is missing"),
        (lambda q: (q, q), "out is a tuple"),
        (lambda q: q.transpose(1, 2), r"shape \(1, 1, 128, 32\), expected \(1, 128, 1, 32\)"),
        (lambda q: q.float(), "dtype torch.float32, expected torch.float16"),
        (lambda q: q.to("meta"), "is on meta"),
    ],
)
def test_malformed_outputs_are_named(wrong, message):
    case = Case("fp16")
    problem = build_problem(case)
    call = store(problem, case)
    with pytest.raises(Malformed, match=message):
        gather(Outputs(wrong(call.q)), call, problem)
