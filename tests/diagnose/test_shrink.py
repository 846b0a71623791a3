import pytest
from diagnose.mistaken import failure
from kit import shrunk

from attncheck.cases import Selector

BUSY = "dtype=bf16,batch=2,q_len=70,kv_len=203,heads=4,kv_heads=2,dim=32,softcap=30,alibi=head,layout=sliced,seed=5"


def smallest(bug, case=BUSY, check="forward", when=lambda case: True, **options):
    trial = failure(bug, case, check, when)[0]
    return shrunk(trial.backend, trial.case, check, **options).id


@pytest.mark.parametrize(
    ("when", "minimum"),
    [
        (lambda c: c.kv_len > 64 and c.kv_len % 64, "dtype=fp32,q_len=1,kv_len=65,dim=16"),
        (lambda c: c.kv_len >= 150 and c.q_len >= 43, "dtype=fp32,q_len=43,kv_len=150,dim=16"),
        (lambda c: c.kv_len - c.q_len == 133, "dtype=fp32,q_len=1,kv_len=134,dim=16"),
        (lambda c: c.group > 1 and c.dtype == "bf16", "dtype=bf16,q_len=1,kv_len=1,heads=2,kv_heads=1,dim=16"),
        (lambda c: c.softcap and c.batch > 1, "dtype=fp32,batch=2,q_len=1,kv_len=1,dim=16,softcap=30"),
    ],
)
def test_reaches_the_minimum(when, minimum):
    assert smallest("raises", when=when) == minimum


def test_wrong_values_shrink_to_a_case_that_still_tells_the_cause():
    assert (
        smallest("key_17", BUSY.replace("alibi=head", "sinks=true"), cause="lost_keys")
        == "dtype=fp32,q_len=1,kv_len=18,dim=16"
    )
    # With one key, a window that is one short hides nothing.
    found = smallest("short_left", BUSY + ",window=40:9", cause="window_off_by_one")
    assert found.startswith("dtype=fp32,") and "window=" in found and "alibi" not in found


def test_another_kind_of_failure_is_not_followed():
    trial = failure("zeros", BUSY)[0]
    forward = trial.backend.forward
    trial.backend.forward = lambda call: forward(call) if call.case.q_len > 9 else 1 / 0
    assert shrunk(trial.backend, trial.case).q_len == 10


def test_makes_no_call_outside_the_declared_limits():
    seen = []
    trial = failure("raises", BUSY, when=lambda case: not seen.append(case))[0]
    assume = "q_len>=16,dtype=bf16"
    assert shrunk(trial.backend, trial.case, assume=assume).id == "dtype=bf16,q_len=16,kv_len=1,dim=16"
    assert all(map(Selector(assume).matches, seen))


def test_without_time_the_case_stays():
    assert smallest("zeros", seconds=0) == failure("zeros", BUSY)[0].case.id
