import pytest
import torch
from pins import catches, stored

from attncheck.cases import Case
from attncheck.cases.checks import CHECKS
from attncheck.cases.config import load_suite
from attncheck.checks import Trial, run_check
from attncheck.checks.trial import CaseReference, differing
from attncheck.selftest.catalogue import CORRECT, FAULTS

CLASSES = {
    "Partial last tile",
    "Mask geometry",
    "Empty rows",
    "Extreme values",
    "Layout",
    "Index overflow",
    "Stale memory",
    "Special paths",
    "Races and state",
    "Dropout",
    "Ignored options",
    "Shared K and V",
    "Index lists",
    "Trees and functions",
    "Append and RoPE",
    "Scaled caches",
    "Batches and ranks",
}
GPU_CHECKS = {"stream", "graph"}
CATCHES = stored.read("catches")

# Between them, these use every feature of a call.
VARIED = [
    "dtype=bf16,batch=2,q_len=33,kv_len=140,heads=4,kv_heads=2,dim=32,causal=bottom_right,window=50:0,sinks=true",
    "dtype=fp32,batch=2,q_len=40,kv_len=9,heads=2,dim=24,v_dim=8,mask=rows,bias=1hqk,bias_grad=true,layout=sliced",
    "dtype=fp16,batch=4,q_len=20,kv_len=30,dim=32,storage=packed,lengths=empty,softcap=5,alibi=batch,scale=0.3",
    "dtype=bf16,batch=2,q_len=1,kv_len=70,heads=2,kv_heads=1,dim=64,storage=paged,cache=int4_g8,splits=3",
    "dtype=fp16,batch=2,q_len=3,kv_len=40,dim=32,storage=gappy,cache=fp8,chunk=16",
    "dtype=e4m3,batch=2,q_len=16,kv_len=16,heads=2,dim=32,causal=top_left,descale=head",
    "dtype=fp16,q_len=64,kv_len=64,dim=32,causal=top_left",
    "dtype=bf16,batch=2,q_len=5,kv_len=50,heads=4,kv_heads=2,dim=48,v_dim=32,shared_kv=true,index_lists=kv_head,topk=5"
    ",list_block=8,list_holes=rows,causal=bottom_right",
    "dtype=fp16,batch=3,q_len=6,kv_len=40,heads=2,dim=32,storage=packed,tree=random,mask=scattered,score_mod=bent",
    "dtype=bf16,batch=2,q_len=3,kv_len=40,dim=32,storage=paged,lengths=extend,append=true,rope=halves",
    "dtype=bf16,batch=2,q_len=2,kv_len=30,heads=2,dim=32,storage=indexed,cache=nvfp4",
]


def test_the_catalogue_is_large_and_covers_every_class():
    classes = [fault.fault_class for fault in FAULTS.values()]
    assert set(classes) == CLASSES
    assert min(map(classes.count, CLASSES)) >= 5
    assert len(FAULTS) >= 70
    assert len(CORRECT) >= 12
    assert not FAULTS.keys() & CORRECT.keys()
    assert all(fault.description and fault.base in CORRECT for fault in FAULTS.values())
    assert sum(bool(fault.report) for fault in FAULTS.values()) >= len(FAULTS) / 4
    assert {"", "fused"} <= {make().precision for make in CORRECT.values()}


def test_every_cpu_check_has_a_catch():
    assert {catch["check"] for catch in CATCHES.values()} == CHECKS.keys() - GPU_CHECKS


def test_every_fault_has_a_catch_that_a_shipped_suite_runs():
    planned = {(case.id, check) for case, work in load_suite(catches.SUITES).cases.items() for check in work.checks}
    held = [name for name, catch in CATCHES.items() if (catch["case"], catch["check"]) in planned]
    assert held == catches.CPU_FAULTS, "run: python -m tests.pins catches"


@pytest.mark.parametrize("name", CATCHES)
def test_a_fault_fails_the_check_that_its_base_passes(name):
    assert catches.why_not_caught(name, Case.parse(CATCHES[name]["case"]), CATCHES[name]["check"]) == ""


@pytest.mark.gpu
def test_a_launch_on_the_default_stream_fails_the_stream_check():
    statuses = []
    for backend in (CORRECT["flash"](), FAULTS["default-stream"].backend()):
        backend.device = torch.device("cuda")
        statuses.append(run_check(Trial(backend, Case(dtype="fp16")), "stream").status)
    assert statuses == ["pass", "fail"]


@pytest.mark.parametrize("case", [*map(Case.parse, VARIED)], ids=str)
def test_correct_kernels_conform(case):
    shared = CaseReference(case, torch.device("cpu"))
    for name, make in CORRECT.items():
        trial = Trial(make(), case, shared=shared)
        for check in ("forward", "lse", "backward")[: 2 if shared.problem.do is None else 3]:
            outcome = run_check(trial, check)
            assert outcome.status == "pass" or "proves nothing" in outcome.reason, (name, check, outcome.reason)


def test_correct_kernels_round_differently():
    case = Case.parse("dtype=bf16,q_len=16,kv_len=600,dim=48,causal=bottom_right,softcap=5")
    outs = {Trial(make(), case).inference_outputs.out.float().numpy().tobytes() for make in CORRECT.values()}
    assert len(outs) >= 12


@pytest.mark.parametrize("case", [*map(Case.parse, VARIED)], ids=str)
def test_a_fault_equals_its_base_where_it_says_that_it_cannot_show(case):
    shared = CaseReference(case, torch.device("cpu"))

    def run(backend):
        return Trial(backend, case, shared=shared).run(return_lse=True, gradients=shared.problem.do is not None)

    bases = {name: run(CORRECT[name]()) for name in {fault.base for fault in FAULTS.values()}}
    for fault in FAULTS.values():
        for tensor in differing(run(fault.backend()), bases[fault.base]):
            shows = fault.can_show("forward", case, lse=tensor == "lse", backward=tensor.startswith("d"))
            assert shows, (fault.name, tensor)
