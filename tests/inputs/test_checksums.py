"""An id determines its inputs, bit for bit, on any machine and device."""

import hashlib

import numpy as np
import pytest
import scipy.special
import torch

from attncheck.attention.random import LEVELS, Draw, normal_quantiles
from attncheck.attention.tensors import bits
from attncheck.cases import Case
from attncheck.cases.rng import stable_hash
from attncheck.inputs import build_problem, store
from attncheck.inputs.values import FAMILIES

SHAPE = "batch=3,q_len=21,kv_len=37,heads=4,kv_heads=2,dim=64"
# Old reports and known-fault files rest on these. A change here changes the meaning of ids.
PINNED = {
    "dtype=fp32": "075dd463619ffcc2",
    "dtype=bf16,seed=7,v_dim=24,values=normal3,mask=random": "7aa7006809425da5",
    "dtype=fp16,values=uniform,bias=bhqk,bias_inf=true,alibi=batch,sinks=true": "230cf15e9f89473f",
    "dtype=bf16,values=peaked,bias=b11k,bias_dtype=fp32,mask=leading": "9ab465fd065f2c75",
    "dtype=fp16,values=large,mask=padding,layout=broadcast,do_layout=broadcast": "3f1cb7b790f2b957",
    "dtype=fp32,values=rising,scale=0.3,mask=rows,alibi=head": "dee65467a2332f10",
    "dtype=bf16,values=sink,storage=packed,lengths=empty": "4fb131694636724c",
    "dtype=fp16,values=repeated,storage=packed_paged,page_size=8,pages=shared": "0c0c927bdfa0436a",
    "dtype=bf16,values=alternating,storage=gappy": "58a1c0b3694ef9dd",
    "dtype=fp32,values=one_hot,mask=documents": "5afdad7140b03cfa",
    "dtype=e4m3,values=outliers,descale=head": "d2c4d53891077317",
    "dtype=e5m2,values=low,descale=amax": "14eb1d05e4659f12",
    "dtype=fp16,values=negative,storage=paged,cache=int4_g8": "e6b0f9285a0473a1",
    "dtype=bf16,values=equal_keys,storage=padded,cache=fp8": "6ee17047209f05ee",
}


def checksum(case, device="cpu"):
    problem = build_problem(case, device)
    call = store(problem, case, gradients=problem.do is not None)
    digest = hashlib.sha256(repr(problem.lengths).encode())
    for x in (problem.q, problem.k, problem.v, *(x for _, x in sorted(call.tensors().items()))):
        digest.update(bits(x).cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("axes", PINNED)
def test_pinned_checksums(axes, device):
    assert checksum(Case.parse(f"{SHAPE},{axes}"), device) == PINNED[axes]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_kernel_file_that_sets_torch_s_default_dtype_changes_nothing(dtype):
    torch.set_default_dtype(dtype)
    try:
        assert {axes: checksum(Case.parse(f"{SHAPE},{axes}")) for axes in PINNED} == PINNED
    finally:
        torch.set_default_dtype(torch.float32)


def test_torch_s_default_device_changes_nothing():
    with torch.device("meta"):
        assert {axes: checksum(Case.parse(f"{SHAPE},{axes}")) for axes in PINNED} == PINNED


@pytest.mark.gpu
@pytest.mark.parametrize("values", FAMILIES)
def test_cuda_draws_what_the_cpu_draws(values):
    for axes in (
        "dtype=fp32,scale=0.3,bias=bhqk,bias_inf=true,alibi=batch,sinks=true,mask=random,v_dim=7",
        *("dtype=fp16", "dtype=bf16,storage=packed"),
        *(f"dtype={t},descale={d}" for t in ("e4m3", "e5m2") for d in ("tensor", "head", "amax", "none")),
        *(f"dtype={t},storage=paged,cache={c}" for t in ("fp16", "bf16") for c in ("int4", "int4_g8", "fp8")),
    ):
        case = Case.parse(f"batch=3,q_len=70,kv_len=203,heads=4,kv_heads=2,dim=192,values={values},{axes}")
        assert checksum(case, "cuda") == checksum(case), case.id


def test_the_hash_is_splitmix64():
    def word(index):
        z = (stable_hash(5, "q", 3, 7) + index * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    expected = [word(i // 4) >> 16 * (i % 4) & 0xFFFF for i in range(21)]
    assert Draw(5, torch.device("cpu")).levels("q", 3, 7).flatten().tolist() == expected


def test_no_normal_quantile_is_near_a_rounding_boundary():
    """So a maths library may be a hundred ulps off without changing the table."""
    exact = scipy.special.ndtri((np.arange(LEVELS) + 0.5) / LEVELS) * 2**20
    margin = np.abs(exact - np.floor(exact) - 0.5)
    assert (margin > 100 * np.spacing(np.abs(exact))).all()
    assert np.array_equal(normal_quantiles(torch.device("cpu")).numpy(), np.round(exact) / 2**20)


def test_draws_are_standard_normal_and_unrelated():
    first, second = (Draw(seed, torch.device("cpu")) for seed in (0, 1))
    x = first.normal("q", 2**16)
    rows = torch.stack((x, x.roll(1), x.roll(4), first.normal("k", 2**16), second.normal("q", 2**16)))
    torch.testing.assert_close(rows @ rows.T / 2**16, torch.eye(5), rtol=0, atol=0.02)
    assert rows.mean(1).abs().max() < 0.02
    assert abs(x.pow(4).mean() - 3) < 0.15
