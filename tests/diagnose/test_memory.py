"""The checked interpreter names the line of a bad access, and only of one that matters."""

import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from attncheck.backends import interpreted
from attncheck.backends.registry import load_backend
from attncheck.backends.spec import BackendSpec
from attncheck.cases import Case
from attncheck.checks import Trial
from attncheck.diagnose import AccessFinder
from attncheck.diagnose.memory import rerun
from attncheck.results.model import Result
from attncheck.run.settings import Settings
from attncheck.run.single import Reproduction
from attncheck.search.causes import with_bad_access
from attncheck.search.engine import Observation

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels would be compiled")

CASE = "dtype=fp32,batch=2,q_len=20,kv_len=20,dim=16"
KERNEL = """
import torch, triton, triton.language as tl, attncheck

@triton.heuristics({"N": lambda args: 32})
@triton.jit
def weigh(Q, K, P, stride, n, N: tl.constexpr):
    b, i, d = tl.program_id(0), tl.arange(0, N), tl.arange(0, 16)
    at, ok = b * stride + i[:, None] * 16 + d[None, :], i[:, None] < n
    q = tl.load(Q + at, mask=ok, other=0.0)
    k = tl.load(K + at, mask=ok, other=0.0)
    p = tl.exp(tl.where(i[None, :] < n, tl.dot(q, tl.trans(k)) * 0.25, -1e9))
    tl.store(P + b * N * N + i[:, None] * N + i[None, :], p / tl.sum(p, 1)[:, None])

@triton.jit
def mix(P, V, Out, stride, n, N: tl.constexpr):
    b, i, d = tl.program_id(0), tl.arange(0, N), tl.arange(0, 16)
    at, ok = b * stride + i[:, None] * 16 + d[None, :], i[:, None] < n
    p = tl.load(P + b * N * N + i[:, None] * N + i[None, :])
    v = tl.load(V + at, mask=ok, other=0.0)
    tl.store(Out + b * n * 16 + i[:, None] * 16 + d[None, :], tl.dot(p, v), mask=ok)

class Mine(attncheck.Backend):
    features, limits = ("dense", "padded"), {"heads>1;dim!=16;q_len!=kv_len;q_len>32": "one small head"}

    def forward(self, call):
        batch, n = call.q.shape[:2]
        p, out = torch.empty(batch, 32, 32), call.q.new_empty(call.q.shape)
        weigh[(batch,)](call.q, call.k, p, call.q.stride(0), n)
        mix[(batch,)](p, call.v, out, call.v.stride(0), n, 32)
        return attncheck.Outputs(out)
"""
UNMASKED_V = "V + at, mask=ok, other=0.0", "V + at"
UNMASKED_K = "K + at, mask=ok, other=0.0", "K + at"


@pytest.fixture
def changed(tmp_path, monkeypatch):
    """Returns a function that writes the kernel with one change, and gives its spec and the changed line."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.chdir(tmp_path)
    importlib.import_module("triton")
    interpreted.launches()

    def write(before="", after=""):
        Path("mine.py").write_text(KERNEL.replace(before, after))
        line = KERNEL[: KERNEL.index(before)].count("\n") + 1
        return BackendSpec.parse(f"{tmp_path}/mine.py:Mine"), f"mine.py:{line}"

    return write


def found(spec, case=CASE, finder=None, **options):
    trial = Trial(load_backend(spec, torch.device("cpu")), Case.parse(case))
    return (finder or AccessFinder()).find(trial, spec, "forward", **options)


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (*UNMASKED_V, "loads from outside V (first at offset 640 of shape (2, 20, 1, 16)"),
        ("K + at,", "K + at - 2**30,", "loads from outside K (first at offset -1,073,741,824"),
        ("tl.dot(p, v), mask=ok", "tl.dot(p, v)", "stores outside Out"),
        ("tl.store(Out + b * n * 16", "tl.store(Out", "should store all of Out, and 320 elements are never written"),
        ("tl.store(Out + b * n * 16", "tl.atomic_add(Out + b * n * 17", "stores outside Out"),
        (
            "tl.load(V + at, mask=ok, other=0.0)",
            "tl.make_tensor_descriptor(V + b * stride, [N, 16], [16, 1], [N, 16]).load([0, 0])",
            "loads from outside V",
        ),
    ],
)
def test_a_bad_access_is_given_with_its_line(changed, before, after, words):
    spec, line = changed(before, after)
    assert found(spec).startswith(f"{line} {words}")


def test_a_load_of_unwritten_memory_names_the_store_too(changed):
    spec, store = changed("tl.store(P + b * N * N", "tl.store(P")
    text = found(spec)
    assert text.startswith("mine.py:18 loads elements of P that were never written") and store in text


def test_a_load_from_the_gap_in_a_view_is_outside_it(changed):
    assert "loads from outside Q" in found(changed()[0], f"{CASE},layout=sliced")


def test_a_load_of_unused_cache_slots_is_found(changed):
    assert "loads slots of K that no sequence uses" in found(changed()[0], f"{CASE},storage=padded")


def test_a_right_kernel_has_no_bad_access(changed):
    assert found(changed()[0], crashed=True) == ""


def test_a_load_that_is_discarded_counts_only_after_a_crash(changed):
    spec, line = changed(*UNMASKED_K)
    assert found(spec) == ""
    assert found(spec, crashed=True).startswith(line)


def test_a_kernel_that_never_ends_is_stopped(changed, monkeypatch):
    monkeypatch.setattr(rerun, "_SECONDS", 0.2)
    spec, _ = changed("    v = tl.load(V", "    while n > 0:\n        v = tl.load(V")
    assert found(spec) == ""


def test_a_process_that_compiles_asks_one_that_interprets(changed, monkeypatch):
    spec, line = changed(*UNMASKED_V)
    monkeypatch.delenv("TRITON_INTERPRET")
    assert found(spec).startswith(f"{line} loads from outside V")


def test_a_process_that_compiles_is_told_if_the_interpreter_gets_the_case_right(changed, monkeypatch):
    spec, _ = changed()
    monkeypatch.delenv("TRITON_INTERPRET")
    assert found(spec).startswith("it is right under Triton's interpreter")


@pytest.mark.parametrize(("cause", "location"), [("wrong_mask", "interpreted; out"), ("ignored_window", "out")])
def test_missed_keys_are_tried_under_the_interpreter_since_a_compiler_can_lose_them(cause, location):
    fault = Result("mine", CASE, "forward", "fail", cause=cause, location="out")
    seen = Observation(Result("mine", CASE, "forward", "skipped", location="interpreted"))
    assert with_bad_access(SimpleNamespace(observe=lambda experiments: [seen]), fault).location == location


def test_a_process_that_fails_gives_nothing_and_is_not_started_again(changed, monkeypatch, tmp_path):
    spec, finder = changed(*UNMASKED_V)[0], AccessFinder()
    failing = tmp_path / "python"
    failing.write_text("#!/bin/sh\necho started >> starts\nexit 1\n")
    failing.chmod(0o755)
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(sys, "executable", str(failing))
    assert [found(spec, finder=finder) for _ in range(2)] == ["", ""]
    assert Path("starts").read_text() == "started\n"


def test_the_line_reaches_the_report_of_the_smallest_case(changed):
    spec, line = changed("tl.store(Out + b * n * 16", "tl.store(Out")
    axes = {"dtype": "fp32", "batch": 2, "q_len": 4, "kv_len": 4, "dim": 16}
    settings = Settings({"checks": ["forward"], "grid": [axes]}, [spec.text], "cpu")
    (finding,) = Reproduction(settings).run(shrink=True).findings
    result = finding.example
    assert (result.status, result.cause) == ("fail", "never_written")
    assert result.location.startswith(f"{line} should store all of Out")
