"""The fused reference against `ref.py` and `noise.py`: on a GPU if there is one, else under the interpreter."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kit import Simple, outcome, scores_of

from attncheck import fused_ref, ref
from attncheck.attention.random import Draw
from attncheck.budget import noise
from attncheck.budget.precision import EAGER, FUSED, Precision
from attncheck.cases import Case
from attncheck.expected import Expected
from attncheck.inputs import build_problem
from attncheck.kernels import interpreter
from attncheck.tolerance import Comparison, _plain_figures

pytest.importorskip("triton")

CASES = [
    "dtype=bf16,q_len=70,kv_len=90,heads=2,kv_heads=1,dim=32,causal=bottom_right",
    "dtype=fp16,q_len=75,kv_len=40,dim=16,causal=bottom_right,scale=-0.3,seed=1",
    "dtype=fp16,batch=3,q_len=70,kv_len=50,dim=16,window=9:3,storage=packed,lengths=empty,values=repeated",
    "dtype=fp16,batch=2,q_len=5,kv_len=140,heads=2,dim=64,causal=top_left,storage=padded,values=sink",
    "dtype=bf16,q_len=20,kv_len=40,dim=128,values=large",
    "dtype=bf16,q_len=1,kv_len=70,heads=2,kv_heads=1,dim=256,storage=paged,values=alternating",
]
ON_A_GPU = [
    f"dtype={dtype},batch=2,q_len=1023,kv_len=1100,heads=4,kv_heads=2,dim={dim},{rest}"
    for dtype, rest in (("bf16", "causal=bottom_right"), ("fp16", "window=100:37,values=peaked"))
    for dim in (64, 128, 256)
]


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setenv("ATTNCHECK_FUSED_REF", "1")
    monkeypatch.setattr(fused_ref, "runs_on", lambda device: True)
    if not interpreter.active():
        return torch.device("cuda")
    interpreter.repair()
    return torch.device("cpu")


@pytest.fixture(params=[*CASES, *(pytest.param(case, marks=pytest.mark.gpu) for case in ON_A_GPU)])
def problem(request, device):
    problem = build_problem(Case.parse(request.param), device)
    assert fused_ref.covers(problem)
    return problem


def pairs(a, b):
    assert a.tensors().keys() == b.tensors().keys()
    return [(name, x, b.tensors()[name]) for name, x in a.tensors().items()]


def assert_close(name, got, want, **tolerances):
    torch.testing.assert_close(got, want, msg=lambda text: f"{name}: {text}", **tolerances)


def signed_keys(problem):
    """Broadcasts to dK. Where one key has a row's whole weight, dS is 0, and either sign of its error is as good."""
    q, k, v, _ = ref.operands(problem, torch.float64)
    whole = torch.zeros(k.shape[:3], dtype=torch.bool, device=k.device)
    for block in ref.blocks(problem):
        takes_all = (ref.exact_forward(block, q, k, v).p > 1 - 1e-4).any(2)
        whole[block.at_keys] |= takes_all.unflatten(1, (-1, problem.group)).any(2)
    return ~whole.transpose(1, 2)[..., None]


def test_it_computes_what_the_plain_reference_does(problem):
    fused, truth = Expected(problem), ref.truth(problem)
    for name, got, want in pairs(fused.truth, truth):
        assert_close(name, got, want, rtol=1e-9, atol=1e-9)

    for name, got, want in pairs(fused.baseline, ref.baseline(problem)):
        if name == "lse":
            assert torch.isclose(got, want, rtol=1e-5, atol=1e-5).float().mean() > 0.9
        elif name in ("out", "dv") or got.is_cuda:  # a CPU's softmax has another backward
            assert (got == want).float().mean() > 0.9, name
        else:
            errors = [float((x - truth.tensors()[name]).abs().mean()) for x in (got, want)]
            assert errors[0] == pytest.approx(errors[1], rel=0.3), name

    for precision in (FUSED, Precision.parse("eager+half_grads+half_lse")):
        budget, plain = fused.budget(precision), noise.budget(problem, precision, truth)
        assert torch.equal(budget.unbounded_rows, plain.unbounded_rows)
        # Which rows without keys are granted a subnormal's error depends on how they fall into blocks.
        slack = 2 * noise.units_of(problem, precision).out_tiny * math.sqrt(problem.group)
        # The fused budget takes P from float32 scores, whose rounding is a relative error of P.
        rtol = 0.01 + 4 * noise.U32 * truth.lse.nan_to_num(neginf=0).abs().max().item()
        for name, got, want in pairs(budget.sigma, plain.sigma):
            judged = fused.judged(name) & (signed_keys(problem) if name == "dk" else True)
            assert_close(name, got[judged], want[judged], rtol=rtol, atol=slack)


def test_nan_in_an_input_spreads_and_nan_past_a_length_does_not(device):
    problem = build_problem(Case.parse("dtype=fp16,batch=2,q_len=4,kv_len=20,dim=16"), device).replace(kv_lens=(20, 9))
    problem.q[0, 2, 0, 3] = problem.k[1, 9:] = problem.v[1, 9:] = math.nan
    for name, got, want in pairs(Expected(problem).truth, ref.truth(problem)):
        assert_close(name, got, want, equal_nan=True)


@pytest.mark.parametrize("precision", [FUSED, EAGER])
@pytest.mark.parametrize("case", [CASES[2], CASES[4]])
def test_figures_are_those_of_torch(case, precision, device):
    expected = Expected(build_problem(Case.parse(case), device).replace(do=None))
    comparisons = [Comparison(name, x * 1.01, expected, precision) for name, x in expected.baseline.tensors().items()]
    together = expected.fused.figures([comparison._fused_operands() for comparison in comparisons])
    assert together == [pytest.approx(figures, rel=1e-9) for figures in _plain_figures(comparisons)]
    broken = Comparison("out", torch.full_like(expected.baseline.out, math.nan), expected, precision)
    assert broken.figures["not_finite"] == expected.judged("out").sum()


@pytest.mark.parametrize(("dropped", "status"), [(0, "pass"), (1, "fail")])
def test_a_lost_key_fails_against_it(dropped, status, device):
    def kernel(q, k, v, call):
        return (scores_of(q, k[:, :, dropped:], call).softmax(-1) @ v[:, :, dropped:].float()).to(q.dtype)

    backend = Simple(kernel, "fused")
    backend.device = device
    for check in ("forward", "backward"):
        assert outcome(backend, "dtype=fp16,q_len=9,kv_len=100,dim=16", check).status == status


@pytest.mark.parametrize(
    "axes", ["softcap=5", "chunk=4", "bias=11qk", "alibi=head", "sinks=true", "mask=random", "dropout=0.1", "v_dim=32"]
)
def test_other_options_are_left_to_the_plain_reference(axes, device):
    assert not fused_ref.covers(build_problem(Case.parse(f"dtype=bf16,q_len=8,kv_len=8,dim=16,{axes}"), device))


def test_it_compiles_for_hopper(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("hopper.py"), "32"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (run.returncode, len(run.stdout.splitlines())) == (0, 12), run.stderr


@pytest.mark.parametrize("seed", range(3))
def test_its_draws_have_the_same_bits(seed, device):
    shapes = {"q": (3, 7, 61), "k": (1,), "none": (2, 0), "v": (2, 1024)}
    source = fused_ref.source_for(device, worth_fusing=False)
    assert source is not Draw
    ours, plain = source(seed, device).normals(shapes), Draw(seed, torch.device("cpu")).normals(shapes)
    assert all(torch.equal(ours[name].cpu(), plain[name]) for name in shapes)


@pytest.mark.parametrize(
    ("setting", "worth_fusing", "length", "fused"),
    [("", False, 8, False), ("", True, 8, True), ("", False, 2**15, True), ("0", True, 2**15, False)],
)
def test_it_is_used_where_it_repays_compiling(setting, worth_fusing, length, fused, device, monkeypatch):
    monkeypatch.setenv("ATTNCHECK_FUSED_REF", setting)
    monkeypatch.setattr(fused_ref, "_is_tuned_for", lambda device: True)
    problem = build_problem(Case.parse(f"dtype=bf16,q_len={length},kv_len={length},heads=2,dim=16"), device)
    assert bool(Expected(problem, worth_fusing).fused) == fused


def test_without_a_compiler_the_plain_reference_serves_unless_it_was_asked_for(device, monkeypatch):
    monkeypatch.setattr("attncheck.fused_ref.reference.build_error", lambda problem: "no C compiler")
    monkeypatch.setattr(fused_ref, "_is_tuned_for", lambda device: True)
    problem = build_problem(Case.parse(CASES[0]), device)
    with pytest.raises(RuntimeError, match="no C compiler"):
        _ = Expected(problem).truth
    monkeypatch.delenv("ATTNCHECK_FUSED_REF")
    assert torch.equal(Expected(problem, worth_fusing=True).truth.out, ref.truth(problem).out)
