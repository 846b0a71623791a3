"""The verdicts, diagnoses and reproducers of the serving features, on the self-test's kernels."""

import pytest
import torch
from backends.function_support import case_of, outcome

from attncheck.checks import Trial, run_check
from attncheck.diagnose import diagnose, write_script
from attncheck.selftest.catalogue import CORRECT, FAULTS
from attncheck.selftest.correct import Flash, FlashFused
from attncheck.selftest.emulated import Emulated

APPEND = "dtype=bf16,q_len=5,kv_len=40,lengths=extend,append=true"


class Switched(Emulated):
    """Scripts load this, and the test chooses its kernel."""

    chosen = Flash

    def __init__(self):
        super().__init__(self.chosen)


@pytest.mark.parametrize(
    ("fault", "axes", "check"),
    [
        ("shared-v-from-last-channels", "shared_kv=true,v_dim=8,storage=paged", "forward"),
        ("shared-gradient-overwritten", "shared_kv=true,v_dim=8,storage=packed,layout=sliced", "backward"),
        ("list-repeat-counts-once", "index_lists=shared,topk=8,list_order=repeats,list_holes=rows", "backward"),
        ("list-of-first-kv-head", "index_lists=kv_head,topk=2,list_block=4,kv_len=30,storage=packed_paged", "lse"),
        ("tree-sees-siblings", "tree=random,storage=packed_paged,kv_len=20,lengths=extend", "forward"),
        ("ragged-mask-row-stride", "mask=scattered,storage=gappy,batch=3", "backward"),
        ("left-padding-ignored", "storage=left_padded", "forward"),
        ("append-not-kept", f"{APPEND},storage=indexed", "append"),
        ("append-stored-unrotated", f"{APPEND},storage=packed_paged,rope=interleaved,shared_kv=true,v_dim=8", "append"),
        ("rope-keys-from-zero", f"{APPEND},storage=padded,rope=halves,rope_dim=8", "forward"),
        ("rope-queries-share-one-position", f"{APPEND},storage=gappy,rope=halves,causal=bottom_right", "lse"),
    ],
)
def test_a_reproducer_has_its_own_reference_and_passes_once_mended(fault, axes, check, monkeypatch):
    trial = Trial(FAULTS[fault].backend(), case_of(axes))
    found = run_check(trial, check)
    assert found.status == "fail"
    diagnose(trial, check, found)
    script = write_script(trial, check, found, spec=f"{__name__}:Switched")
    assert "# The reference" in script
    for kernel, status in ((FAULTS[fault].kernel, 1), (Flash, 0)):
        monkeypatch.setattr(Switched, "chosen", kernel)
        with pytest.raises(SystemExit) as stopped, torch.random.fork_rng(devices=[]):
            exec(script, {"__name__": "__main__"})
        assert stopped.value.code == status


@pytest.mark.parametrize(
    ("fault", "axes", "reason"),
    [
        ("append-not-kept", "storage=paged", "in the V cache, 10 of 10 new rows were not written"),
        ("append-stored-unrotated", "storage=paged,rope=halves", "were written without their rotation"),
        ("append-writes-one-more", "storage=gappy", "2 other slots changed (first: the unused slot"),
        ("rope-keys-from-zero", "storage=padded,rope=halves", "new rows are wrong, by up to"),
    ],
)
def test_a_wrong_cache_is_described(fault, axes, reason):
    assert reason in outcome(FAULTS[fault].backend(), f"append {APPEND},{axes}").reason


def test_an_append_is_no_fault_under_bounds_but_a_stray_write_is():
    what = f"bounds {APPEND},storage=gappy"
    assert outcome(CORRECT["flash"](), what).status == "pass"
    assert "overwrote k" in outcome(FAULTS["append-writes-one-more"].backend(), what).reason


def test_a_kernel_that_rounds_its_rotation_needs_that_term():
    trial = Trial(Emulated(FlashFused), case_of(f"{APPEND},storage=padded,rope=halves,values=normal3"))
    assert run_check(trial, "lse").status == "pass"
    unaware = type(trial.expected)(trial.problem.replace(rotary=None))
    assert not trial.judge(trial.run(return_lse=True), ["lse"], unaware).ok


class SinkLeftOut(Flash):
    def add_sinks(self, part, sinks):
        self.lse = part.lse
        return super().add_sinks(part, sinks)

    def returned_lse(self):
        return self.lse


@pytest.mark.parametrize(("kernel", "declared"), [(Flash, True), (SinkLeftOut, False)])
def test_the_lse_has_the_sink_or_not_as_declared(kernel, declared):
    backend, what = Emulated(kernel), "lse sinks=true,index_lists=shared,list_holes=rows"
    backend.sink_in_lse = declared
    assert outcome(backend, what).status == "pass"
    backend.sink_in_lse = not declared
    assert outcome(backend, what).status == "fail"
