"""A run, the assertion, `judge` and the pytest fixture give one verdict for one input."""

import warnings

import pytest
from kit import Simple, outcome, scores_of

import attncheck
from attncheck.inputs import Outputs, build_problem
from attncheck.judge import save_call
from attncheck.judge.command import JudgeOptions, judge_files
from attncheck.pytest_plugin.fixture import CaseUnderTest


def attend(q, k, v, call, factor):
    return (scores_of(q, k, call).softmax(-1) @ v.float() * factor).to(q.dtype)


def status_of(action):
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            conforms = action()
    except AssertionError:
        return "fail"
    except (pytest.skip.Exception, attncheck.UsageError):
        return "skipped"
    return "fail" if conforms is False else "skipped" if any("proves nothing" in str(w) for w in caught) else "pass"


@pytest.mark.parametrize(
    ("values", "factor", "status"), [("normal", 1, "pass"), ("normal", 1.1, "fail"), ("negative", 1, "skipped")]
)
def test_all_fronts_agree(tmp_path, pytestconfig, values, factor, status):
    case = attncheck.Case(dtype="bf16", q_len=8, kv_len=64, dim=64, values=values)
    backend, fixture = Simple(lambda *args: attend(*args, factor)), CaseUnderTest(case, pytestconfig)
    call = fixture.inputs()
    out = backend.forward(call).out
    save_call(tmp_path / "call.safetensors", build_problem(case, call.q.device).replace(do=None), Outputs(out))
    found = {
        "run": outcome(backend, case.id).status,
        "fixture": status_of(lambda: fixture.assert_close(out)),
        "assertion": status_of(lambda: attncheck.assert_attention_close(out, call.q, call.k, call.v)),
        "judge": status_of(lambda: judge_files(JudgeOptions(tmp_path / "call.safetensors"), lambda text: None)),
    }
    assert found == dict.fromkeys(found, status)
