"""A built-in adapter's reproducer makes the same call as its `forward`, and needs no attncheck."""

import pytest
import torch
from backends.stand_ins import LIBRARIES, described, stand_in
from kit import named

from attncheck.cases import Case
from attncheck.checks import Trial
from attncheck.diagnose import write_script

SIZES = "dtype=fp16,batch=2,q_len=5,kv_len=9,heads=4,kv_heads=2,dim=16"


@pytest.fixture(autouse=True)
def restored_deterministic_mode():
    before = torch.get_deterministic_debug_mode()
    yield
    torch.set_deterministic_debug_mode(before)


def run_script(trial, check):
    """Returns the script's exit status and its variables."""
    script, variables = write_script(trial, check, None), {}
    assert not any("attncheck" in line for line in script.splitlines() if not line.startswith("#"))
    with pytest.raises(SystemExit) as stopped:
        exec(script, variables)
    return int(stopped.value.code), variables


@pytest.mark.parametrize("name", ["sdpa-math", "sdpa-flash"])
@pytest.mark.parametrize(
    "options", ["causal=top_left,scale=0.3", "causal=bottom_right", "mask=rows", "bias=1hqk,deterministic=true"]
)
def test_sdpas_script_passes_and_has_the_bits_of_its_forward(name, options):
    trial = Trial(named(name), Case.parse(f"{SIZES},{options}"))
    status, made = run_script(trial, "backward")
    assert (status, torch.are_deterministic_algorithms_enabled()) == (0, trial.case.deterministic)
    call = trial.store(gradients=True)
    call = call.replace(**{name: made[name] for name in call.tensors()})
    outputs = trial.backend.backward(call, trial.backend.forward(call))
    assert all(torch.equal(made[name], x) for name, x in outputs.tensors().items())


@pytest.mark.parametrize(
    ("name", "options", "check"),
    [
        ("torch-flash", "window=3:1,scale=0.3", "lse"),
        ("torch-flash", "storage=packed,causal=bottom_right,deterministic=true", "backward"),
        ("torch-varlen", "storage=packed,causal=bottom_right,window=3:0", "lse"),
        ("torch-varlen", "storage=packed,scale=0.3,deterministic=true", "backward"),
        ("flash-attn-2", "window=3:1,softcap=5,alibi=head,deterministic=true", "backward"),
        ("flash-attn-2", "storage=packed,causal=bottom_right,scale=0.3", "lse"),
        ("flash-attn-3", "chunk=4,softcap=5,splits=2", "forward"),
        ("flash-attn-3", "storage=packed,causal=bottom_right,window=3:0,deterministic=true", "backward"),
        ("flash-attn-4", "window=3:1,softcap=5,splits=2", "lse"),
        ("flash-attn-4", "causal=bottom_right,sinks=true,deterministic=true", "backward"),
        ("sage", "scale=0.3", "forward"),
    ],
)
def test_a_script_gives_the_library_the_arguments_of_forward(name, options, check, monkeypatch):
    backend, calls = stand_in(name, monkeypatch)
    trial = Trial(backend, Case.parse(f"{SIZES},{options}"))
    backend.forward(trial.store(gradients=check == "backward", return_lse=check == "lse"))
    assert run_script(trial, check)[0] == 1  # a stand-in does not compute attention
    by_forward, by_script = described(calls)
    assert by_script == by_forward
    assert torch.are_deterministic_algorithms_enabled() == (trial.case.deterministic and name.startswith("torch"))


@pytest.mark.parametrize("name", [*LIBRARIES, "sdpa-math"])
def test_forward_is_traced_as_one_graph(name, monkeypatch):
    backend = stand_in(name, monkeypatch)[0] if name in LIBRARIES else named(name)
    storage = "packed" if name == "torch-varlen" else "dense"
    call = Trial(backend, Case.parse(f"{SIZES},causal=top_left,storage={storage}")).store()
    torch.compiler.reset()
    traced = torch.compile(lambda q: backend.forward(call.replace(q=q)).out, fullgraph=True, backend="eager")
    assert torch.equal(traced(call.q), backend.forward(call).out)
