import importlib.metadata

import pytest
import torch
from kit import named, outcome

from attncheck.backends import spec
from attncheck.backends.spec import BackendSpec
from attncheck.errors import Unsupported, UsageError

DENSE = "batch=2,q_len=37,kv_len=70,heads=4,kv_heads=2"


@pytest.mark.parametrize("name", ["sdpa-math", "sdpa-flash", "triton"])
@pytest.mark.parametrize(
    "options",
    ["dtype=bf16,causal=top_left", "dtype=fp16,causal=bottom_right,layout=qkv", "mask=rows", "bias=1hqk,scale=0.3"],
)
def test_forward_and_backward(name, options):
    for check in ("forward", "backward"):
        assert outcome(named(name), f"{DENSE},{options}", check).status == "pass"


@pytest.mark.parametrize(
    ("options", "check"),
    [
        ("dtype=bf16,storage=packed,lengths=empty,causal=bottom_right,window=9:0,sinks=true", "backward"),
        ("dtype=fp16,storage=paged,pages=shared,splits=3,softcap=5,alibi=batch", "bounds"),
        ("dtype=bf16,dim=64,storage=gappy,cache=int4_g8", "lse"),
        ("dtype=fp16,storage=padded,cache=fp8", "invariance"),
        ("dtype=e4m3,descale=head,chunk=16", "backward"),
        ("dtype=bf16,quantize=e4m3", "forward"),
        ("dtype=bf16,layout=huge_seq", "mask"),
        ("dtype=fp16,dropout=0.3,causal=top_left", "dropout"),
        ("dtype=bf16,mask=leading", "merge"),
        ("dtype=bf16", "refusal"),
    ],
)
def test_our_kernel_supports_everything(options, check):
    result = outcome(named("triton"), f"{DENSE},{options}", check)
    assert result.status == "pass", result.reason


@pytest.mark.parametrize("options", ["causal=bottom_right,window=9:0,softcap=5,alibi=head", "storage=packed,chunk=16"])
def test_flex(options):
    assert outcome(named("flex-eager"), f"{DENSE},{options}", "forward").status == "pass"


def test_a_pinned_back_end_refuses_instead_of_falling_back():
    result = outcome(named("sdpa-flash"), "layout=strided")
    assert (result.status, "No available kernel" in result.reason) == ("unsupported", True)
    assert outcome(named("sdpa-math"), "layout=strided").status == "pass"


def test_the_dispatched_kernel_is_recorded():
    backend = named("sdpa-flash")
    assert outcome(backend, "dtype=bf16", "lse").status == "pass"
    assert backend.dispatched() == "ScaledDotProductFlashAttentionForCpu"


def test_one_backends_forward_pairs_with_anothers_backward():
    assert outcome(named("sdpa-flash+triton"), f"{DENSE},causal=top_left", "backward").status == "pass"
    assert outcome(named("triton+sdpa-math"), DENSE, "backward").status == "unsupported"


def test_a_gpu_backend_is_unavailable_on_a_cpu():
    with pytest.raises(Unsupported, match="runs on cuda"):
        named("sdpa-cudnn")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sdpa-flsh", "did you mean 'sdpa-flash'"),
        ("nowhere.py:f", "no file nowhere.py"),
        ("mine.py", "mine.py:attention"),
    ],
)
def test_bad_names(text, message):
    with pytest.raises(UsageError, match=message):
        BackendSpec.parse(text)


def test_an_entry_point_registers_a_backend(tmp_path, monkeypatch):
    (tmp_path / "plugged.py").write_text("from attncheck.backends.torch.sdpa import Math\nclass Mine(Math): pass")
    info = tmp_path / "plugged-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugged\nVersion: 1")
    (info / "entry_points.txt").write_text("[attncheck.backends]\nplugged = plugged:Mine")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(spec, "entries", spec.entries.__wrapped__)
    assert importlib.metadata.version("plugged") == "1"
    assert outcome(named("plugged"), DENSE).status == "pass"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sdpa-flash", "sdpa-efficient", "sdpa-cudnn", "torch-flash", "flex", "triton"])
def test_on_a_gpu(name):
    assert torch.cuda.is_available()
    for check in ("forward", "lse", "backward"):
        assert outcome(named(name, "cuda"), "dtype=bf16,batch=2,heads=2,dim=64,causal=top_left", check).status == "pass"


def test_flex_without_a_compiler_is_unavailable_not_wrong(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(Unsupported, match="no-such-compiler was not found"):
        named("flex")
