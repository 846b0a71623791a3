import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from diagnose.mistaken import Mistaken, failure, with_axes
from kit import shrunk

from attncheck.backends.registry import load_backend
from attncheck.backends.spec import BackendSpec
from attncheck.cases import Case
from attncheck.checks import Outcome, Trial, run_check
from attncheck.diagnose import diagnose, write_script
from attncheck.inputs import Outputs

SPEC = "diagnose.mistaken:Mistaken"
SMALL = "dtype=fp16,q_len=20,kv_len=37,dim=16"


def exit_status(script, monkeypatch, bug):
    """Runs the script here, against a kernel with this bug."""
    monkeypatch.setattr(Mistaken.__init__, "__defaults__", (bug, lambda case: True))
    with pytest.raises(SystemExit) as stopped:
        exec(script, {"__name__": "__main__"})
    return int(stopped.value.code)


@pytest.mark.parametrize(
    ("bug", "axes", "check"),
    [
        ("padding", "", "forward"),
        ("padding", "values=low", "forward"),
        ("last_key", "storage=packed,batch=3,lengths=empty,causal=bottom_right,heads=4,kv_heads=2", "backward"),
        ("lse_base_2", "storage=packed,batch=2,heads=2,sinks=true", "lse"),
        ("no_page_table", "storage=paged,batch=2,pages=shared,window=9:2", "forward"),
        ("no_page_table", "storage=packed_paged,batch=2,chunk=8", "lse"),
        ("last_key", "storage=gappy,batch=2,alibi=batch,heads=2,softcap=3", "backward"),
        ("whole_cache", "storage=padded,batch=3", "forward"),
        ("no_q_descale", "dtype=e4m3,descale=head,batch=2,heads=4,kv_heads=2", "forward"),
        ("backward:no_bias", "bias=b1qk,bias_grad=true,bias_inf=true,batch=2,heads=2,sinks=true", "backward"),
        ("early_bias", "bias=bhqk,bias_layout=permuted,storage=padded,batch=2,heads=2,layout=qkv", "forward"),
        ("nan_rows", "mask=rows", "forward"),
        ("no_strides", "layout=sliced,heads=2", "forward"),
        ("dk_unscaled", "layout=broadcast,heads=2,do_layout=broadcast", "backward"),
        ("no_max", "values=large,dtype=fp32,layout=strided", "forward"),
        ("key_17", "kv_len=300,dtype=bf16", "mask"),
    ],
)
def test_fails_while_the_fault_is_there_and_passes_once_mended(bug, axes, check, monkeypatch):
    script = write_script(*failure(bug, with_axes(SMALL, axes), check), spec=SPEC)
    assert "# The reference" in script
    assert exit_status(script, monkeypatch, bug) == 1
    assert exit_status(script, monkeypatch, "") == 0


@pytest.mark.parametrize("axes", ["cache=int4_g8,dim=64,storage=paged", "cache=fp8,dim=16,storage=padded"])
def test_the_reference_decodes_quantised_caches(axes):
    backend = load_backend(BackendSpec.parse("triton"), torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    trial = Trial(backend, Case.parse(f"dtype=fp16,q_len=2,kv_len=20,{axes}"))
    with pytest.raises(SystemExit) as stopped:
        exec(write_script(trial, "forward", None, spec="triton"), {})
    assert not stopped.value.code


def test_plain_inputs_are_used_only_where_the_fault_survives_them():
    plain = write_script(*failure("padding", SMALL), spec=SPEC)
    assert "torch.randn(" in plain and "unpack" not in plain
    shifted = write_script(*failure("max_from_0", SMALL + ",values=negative"), spec=SPEC)
    assert "q[..., 0] = 16.0" in shifted and "unpack" not in shifted


def test_an_exception_is_raised_again(monkeypatch):
    script = write_script(*failure("raises", SMALL), spec=SPEC)
    with pytest.raises(IndexError, match="tile out of range"):
        exit_status(script, monkeypatch, "raises")
    assert exit_status(script, monkeypatch, "") == 0


def test_a_crash_is_written_without_calling_the_backend(monkeypatch):
    calls = []
    trial = Trial(Mistaken(when=calls.append), Case.parse(SMALL + ",values=rising"))
    script = write_script(trial, "backward", None, spec=SPEC)
    assert not calls
    assert exit_status(script, monkeypatch, "") == 0


def test_other_checks_run_through_attncheck_and_say_so(monkeypatch):
    monkeypatch.setattr(Mistaken, "interpreted", True)
    found = failure("no_rescale", SMALL + ",dropout=0.2", "dropout")
    script = write_script(*found, spec=SPEC)
    assert "needs attncheck" in script
    assert (exit_status(script, monkeypatch, "no_rescale"), exit_status(script, monkeypatch, "")) == (1, 0)
    assert write_script(*found) is None


def test_users_text_stays_text():
    trial, check, _ = failure("padding", SMALL)
    text = "coding: utf-7 \"\"\"\nraise KeyError\r\x0c\x00 ''' {0} \\"
    script = write_script(trial, check, Outcome("fail", text), spec=text)
    compile(script.encode(), "script", "exec")
    assert not any(line.startswith("raise KeyError") for line in script.splitlines())
    assert repr(text) in script


KERNEL = """
import torch

class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, wrong):
        ctx.wrong = wrong
        return q.view_as(q)

    @staticmethod
    def backward(ctx, dq):
        return dq + 100 * ctx.wrong * (torch.arange(dq.shape[1]) >= 512)[:, None, None].to(dq.dtype), None

def attention(q, k, v, deterministic):
    q = Attention.apply(q, {faulty} and deterministic and (q.shape[1], k.shape[1]) == (640, 128))
    q, k, v = (x.transpose(1, 2).float() for x in (q, k, v))
    return ((q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v).transpose(1, 2)
"""


class FromFile(Mistaken):
    features = ("dense",)

    def __init__(self):
        self.module = {}
        exec(KERNEL.format(faulty=True), self.module)

    def forward(self, call):
        out = self.module["attention"](call.q, call.k, call.v, call.case.deterministic)
        return Outputs(out.to(call.q.dtype), state=("", None))

    def script(self, case, *, lse, gradients):
        return f"from kernel import attention\nout = attention(q, k, v, {case.deterministic}).to(q.dtype)"


def test_a_fault_in_dq_at_one_shape_and_mode_gets_a_script_that_needs_only_torch(tmp_path):
    trial = Trial(FromFile(), Case.parse("dtype=bf16,batch=2,q_len=640,kv_len=128,heads=2,dim=64,deterministic=true"))
    outcome = run_check(trial, "backward")
    found = diagnose(trial, "backward", outcome)
    assert found.location.startswith("dq:") and "rows 512-639" in found.location and not found.cause

    smallest = Trial(trial.backend, shrunk(trial.backend, trial.case, "backward"))
    assert smallest.case.id == "dtype=fp32,q_len=640,kv_len=128,dim=16,deterministic=true"
    script = write_script(smallest, "backward", run_check(smallest, "backward"))
    assert len(script.splitlines()) < 80
    assert not any("attncheck" in line for line in script.splitlines() if not line.startswith("#"))

    Path(tmp_path, "repro.py").write_text(script)
    for faulty in (True, False):
        Path(tmp_path, "kernel.py").write_text(KERNEL.format(faulty=faulty))
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        done = subprocess.run(
            [sys.executable, "repro.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert (done.returncode, "WRONG" in done.stdout) == (faulty, faulty), done.stderr
