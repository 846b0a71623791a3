"""Bare functions that launch Triton kernels, under the interpreter."""

import functools
import os

import pytest
import torch
from backends.function_support import assert_statuses, load, outcome

from attncheck.errors import UsageError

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
    def attention(q, k, v):
        if q.shape[2] == 7:
            kernels.assembly[(1,)](torch.ones(1))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    found = outcome(load(attention), "q_len=7")
    assert (found.status, found.reason.partition(":")[0]) == ("unsupported", "Triton's interpreter cannot run it")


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
