"""The verdicts, diagnoses and reproducers of the serving features, on the self-test's kernels."""

import pytest
import torch
from backends.function_support import case_of, outcome
from kit import Simple, scores_of

from attncheck.checks import Trial, run_check
from attncheck.checks.partitions import pieces, shares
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
        ("score-mod-slope-lost", "score_mod=bent,storage=packed,values=normal3", "backward"),
        ("high-nibble-first", "dtype=fp16,cache=nvfp4,storage=paged", "forward"),
        ("block-scales-interleaved", "dtype=bf16,dim=96,v_dim=64,shared_kv=true,cache=mxfp8", "forward"),
        ("cache-descale-of-k-for-v", "dtype=bf16,cache=e4m3,storage=gappy", "forward"),
        ("int8-scale-of-first-head", "dtype=bf16,cache=int8", "lse"),
        ("out-assumed-contiguous", "layout=sliced,layout_of=out,storage=packed", "forward"),
        ("table-assumed-contiguous", "layout=sliced,layout_of=table,storage=paged,kv_len=40", "forward"),
        ("bf16-max-starts-at-sentinel", "dtype=bf16,values=huge", "forward"),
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


class InlineScales(Emulated):
    """Takes rows of bytes that end in their float32 scale."""

    overwrites = False

    def pack(self, call):
        k, v = (
            torch.cat((x, scale[..., None].view(torch.int8)), -1)
            for x, scale in ((call.k, call.k_scale), (call.v, call.v_scale))
        )
        return call.replace(k=k, v=v, k_scale=None, v_scale=None)

    def forward(self, call):
        k_scale, v_scale = (x[..., -4:].contiguous().view(torch.float32)[..., 0] for x in (call.k, call.v))
        outputs = super().forward(
            call.replace(k=call.k[..., :-4], v=call.v[..., :-4], k_scale=k_scale, v_scale=v_scale)
        )
        if self.overwrites:
            call.k[..., -1] = 0
        return outputs


def test_a_backend_packs_its_own_cache_and_that_is_watched():
    backend, axes = InlineScales(Flash), "dtype=bf16,cache=int8,storage=paged"
    assert {outcome(backend, f"{check} {axes}").status for check in ("forward", "mask", "bounds", "invariance")} == {
        "pass"
    }
    backend.overwrites = True
    assert outcome(backend, f"bounds {axes}").reason == "the call overwrote k"


@pytest.mark.parametrize("axes", ["kv_len=4096,values=uniform", "kv_len=4099,values=sink", "kv_len=16384"])
def test_a_half_precision_accumulator_passes_only_where_it_is_declared(axes):
    backend, what = CORRECT["half-acc"](), f"dtype=bf16,batch=1,heads=1,dim=64,{axes}"
    assert outcome(backend, what).status == "pass"
    backend.precision = "fused"
    assert outcome(backend, what).status == "fail"


def test_batch_invariance_fails_only_where_it_was_promised():
    backend, what = FAULTS["tile-by-batch-size"].backend(), "invariance dtype=bf16,kv_len=200,storage=packed"
    assert "in a batch of 33" in outcome(backend, what).reason
    backend.batch_invariant = False
    assert outcome(backend, what).status == "pass"


@pytest.mark.parametrize("partition", ["ring", "zigzag", "strided"])
@pytest.mark.parametrize("axes", ["q_len=23,causal=top_left", "q_len=1,causal=bottom_right", "q_len=5"])
def test_the_calls_of_a_partition_cover_each_visible_pair_once(partition, axes):
    case = case_of(f"kv_len=23,partition={partition},ranks=3,{axes}")
    covered = torch.zeros(case.q_len, 23)
    for rows, keys, is_causal in (piece for held in shares(23, partition, 3) for piece in pieces(case, held)):
        call = torch.ones(len(rows), len(keys))
        covered[torch.tensor(rows)[:, None], keys] += call.tril() if is_causal else call
        assert not is_causal or len(rows) == len(keys)
    assert torch.equal(covered, torch.ones_like(covered).tril(23 if case.causal == "none" else 23 - case.q_len))


@pytest.mark.parametrize("partition", ["ring", "zigzag", "strided"])
def test_a_partition_differentiates_through_the_lse(partition):
    def attention(detached):
        def function(q, k, v, call):
            scores = scores_of(q, k, call)
            return scores.softmax(-1) @ v, (scores.detach() if detached else scores).logsumexp(-1)

        backend = Simple(function)
        backend.features, backend.differentiable_lse = (*backend.features, "partition"), True
        return outcome(backend, f"merge q_len=20,kv_len=20,causal=top_left,partition={partition}")

    assert attention(detached=False).status == "pass"
    assert f"through a {partition} partition over 4 ranks" in attention(detached=True).reason


def test_a_batch_of_repeats_has_a_tree_for_each_sequence():
    backend = CORRECT["batch-invariant"]()
    case = case_of("dtype=fp16,q_len=4,kv_len=17,dim=16,causal=bottom_right,tree=binary")
    assert run_check(Trial(backend, case), "invariance").status == "pass"
