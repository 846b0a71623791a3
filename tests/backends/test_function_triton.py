"""Bare functions that launch Triton kernels, under the interpreter."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from backends.function_support import assert_statuses, load, outcome

import attncheck
from attncheck.backends.function.launching import Launcher
from attncheck.cases import Case
from attncheck.checks import Trial, run_check
from attncheck.diagnose.script import write_script
from attncheck.errors import UsageError
from attncheck.loading import load_object
from attncheck.report.failure import result_lines
from attncheck.results.model import Result, RunInfo
from attncheck.results.symptom import Symptom

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter")

from backends import function_triton as kernels  # noqa: E402

TILES = "batch=1,heads=1,q_len=256,kv_len=256"


def test_tutorial_kernel_is_judged_in_bf16_and_its_config_is_recorded():
    backend = load(kernels.Attention.apply)
    assert_statuses(backend, passes=f"{TILES},dtype=bf16,causal=top_left", skipped="q_len=1024,kv_len=1024")
    assert backend.conventions()["backward"] == "none"
    assert backend.dispatched().startswith("tiles(BLOCK=128")
    assert_statuses(backend, unsupported=f"backward {TILES};kv_len=256")
    assert load(kernels.Attention.apply, conventions=backend.conventions()).max_scores == backend.max_scores


def test_a_head_size_that_does_not_compile_is_refused():
    assert_statuses(load(kernels.Attention.apply), passes=TILES, unsupported=f"{TILES},dim=24")


def test_a_head_size_that_only_the_decode_path_cannot_compile_is_refused():
    def attention(q, k, v):
        if q.shape[2] == 1:
            kernels.launch(k, k, v, False, 1.0)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    decode = "batch=1,heads=1,q_len=1,kv_len=128"
    assert_statuses(load(attention), passes=f"{decode};{TILES},dim=24", unsupported=f"{decode},dim=24")


def test_inline_assembly_is_no_fault_under_the_interpreter():
    found = with_seven_queries(lambda: kernels.assembly[(1,)](torch.ones(1)))
    assert (found.status, found.reason.partition(":")[0]) == ("unsupported", "Triton's interpreter cannot run it")


def interpreted(launch):
    return Launcher("first").run(launch)


def test_one_approximate_instruction_is_computed():
    x, out = torch.tensor([-3.0, -1.0, 0.0, 1.0]), torch.zeros(4)
    interpreted(lambda: kernels.instructions[(1,)](x, out))
    torch.testing.assert_close(out, x.exp2().tanh())


def test_the_methods_of_an_aggregate_run():
    out = torch.zeros(8, dtype=torch.int32)
    interpreted(lambda: kernels.numbered[(2,)](out, 4))
    assert out.tolist() == list(range(8))


def test_a_sum_through_a_descriptor_stays_inside_its_shape():
    out = torch.zeros(8, 16)
    interpreted(lambda: kernels.summed[(3,)](out, 5))
    assert out.mean(1).tolist() == [3] * 5 + [0] * 3


def with_seven_queries(action):
    def attention(q, k, v):
        if q.shape[2] == 7:
            action()
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    return outcome(load(attention), "q_len=7")


def test_a_use_of_the_gpus_generator_needs_a_gpu():
    found = with_seven_queries(lambda: torch.cuda.default_generators[0])
    assert (found.status, found.reason.partition(":")[0]) == ("unsupported", "needs a GPU")
    assert with_seven_queries(lambda: ()[len(torch.ones(1))]).status == "error"


def test_an_instruction_that_the_interpreter_lacks_is_no_fault(monkeypatch):
    interpreted(lambda: None)
    monkeypatch.delattr("triton.runtime.interpreter.InterpreterBuilder.create_descriptor_reduce")
    assert with_seven_queries(lambda: kernels.summed[(1,)](torch.zeros(8, 16), 8)).status == "unsupported"


def test_an_error_deep_in_a_kernel_is_quoted_once_and_with_its_line():
    found = with_seven_queries(lambda: kernels.nested[(1,)](torch.ones(1)))
    assert (found.status, found.reason) == ("error", """InterpreterError: NameError("name 'missing' is not defined")""")
    result = Result("mine", "", "forward", "error", found.reason, traceback=found.traceback)
    file, _, line = dict(result_lines(result, None, RunInfo()))["raised"].rpartition(":")
    assert "return x + missing" in Path(file).read_text().splitlines()[int(line) - 1]
    stored = Symptom(message=("InterpreterError: InterpreterError('NameError(\"name \\'missin",))
    assert stored._has_message_of(result)


def test_a_warm_up_says_that_the_kernel_fits_and_can_launch_it():
    out = torch.zeros(8, dtype=torch.int32)
    compiled = interpreted(lambda: kernels.numbered.warmup(out, 4, grid=(1,)))
    assert 0 < compiled.metadata.shared < 2**16 and not out.any()
    interpreted(lambda: compiled[(2,)](out, 4))
    assert out.tolist() == list(range(8))


def test_a_kernel_that_the_interpreter_can_never_run_is_sent_to_a_gpu():
    def attention(q, k, v):
        kernels.assembly[(1,)](torch.ones(1))

    with pytest.raises(UsageError, match=r"(?s)inline_asm.*function_triton.py:\d+.*Run it on a GPU"):
        load(attncheck.backend(layout="bhsd", dtypes="fp32", dims=16)(attention))


def test_the_script_of_a_bf16_kernel_passes_once_the_kernel_is_right(tmp_path):
    source = tmp_path / "mine.py"
    source.write_text(
        f"{Path(kernels.__file__).read_text()}\n\ndef mine(q, k, v):\n    return launch(q, k, v, False, 1.0)\n"
    )
    case, spec = f"{TILES},dtype=bf16,dim=16", f"{source}:mine"
    trial = Trial(load(load_object(spec), spec, conventions={"layout": "bhsd", "interpreted": "yes"}), Case.parse(case))
    (tmp_path / "repro.py").write_text(write_script(trial, "forward", run_check(trial, "forward"), spec=spec))
    assert subprocess.run([sys.executable, tmp_path / "repro.py"]).returncode == 1
    source.write_text(source.read_text().replace("False, 1.0)", "False, 0.25)"))
    assert subprocess.run([sys.executable, tmp_path / "repro.py"]).returncode == 0


def test_whole_tile_kernel_survives_a_wrong_first_guess():
    assert load(kernels.sequence_first).conventions()["layout"] == "bshd"


@pytest.mark.parametrize(("mode", "statuses"), [("first", {"pass"}), ("native", {"pass"}), ("every", {"pass", "fail"})])
def test_only_every_reaches_a_fault_in_the_second_config(mode, statuses):
    recorded = {"layout": "bhsd", "interpreted": "yes"}
    backend = load(functools.partial(kernels.launch, bad=64), autotune=mode, conventions=recorded)
    found = {(outcome(backend, f"{TILES},scale=0.{n}").status, backend.dispatched()[:15]) for n in range(1, 5)}
    assert found <= {("pass", "tiles(BLOCK=128"), ("fail", "tiles(BLOCK=64,")}
    assert {status for status, _ in found} >= statuses - {"pass"}
    assert {status for status, _ in found} <= statuses


def test_kernel_itself_is_refused_with_advice():
    with pytest.raises(UsageError, match="function that launches it"):
        load(kernels.tiles)


def test_a_launch_that_would_take_the_interpreter_minutes_is_skipped():
    backend = load(kernels.a_program_for_each_row, conventions={"layout": "bhsd", "interpreted": "yes"})
    large = outcome(backend, "q_len=256,kv_len=256")
    assert (large.status, large.code) == ("skipped", "too_slow")
    assert_statuses(backend, passes="batch=1,q_len=20,kv_len=20")
