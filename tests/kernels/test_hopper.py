"""Which calls take the hopper path, and its results, judged by attncheck's own checks."""

import os
import subprocess
import sys
from importlib.metadata import version
from unittest import mock

import pytest
import torch
from kit import named, outcome

from attncheck.kernels import hopper
from attncheck.kernels.options import TENSOR_OPTIONS, Options, measure

CASES = {
    "one tile": "q_len=65,kv_len=1",
    "partial tiles": "batch=2,heads=4,kv_heads=2,q_len=77,kv_len=300,causal=bottom_right,layout=sliced",
    "keys that no query sees": "batch=3,heads=6,kv_heads=1,q_len=333,kv_len=700,causal=top_left,scale=0.3",
    "more queries than keys": "heads=3,q_len=700,kv_len=333,causal=top_left,layout=bhsd,do_layout=permuted",
    "several jobs for each program": "batch=9,heads=41,q_len=385,kv_len=385,causal=top_left,values=rising",
    "low scores beside padding": "heads=2,q_len=130,kv_len=130,values=negative",
    "offsets past 2^31": "batch=3,heads=2,q_len=129,kv_len=129,layout=huge_seq",
}
NUMBERS = {"left": 0, "right": 0, "chunk": 8, "softcap": 1.0, "dropout": 0.1, "splits": 2, "shared_kv": True}


def takes(q_len=65, kv_len=65, dim=64, dtype=torch.bfloat16, change=lambda k: k, **options):
    q, k = (torch.empty(2, length, 2, dim, dtype=dtype) for length in (q_len, kv_len))
    with mock.patch.object(hopper, "runs_on", return_value=True):
        return hopper.takes((q, change(k), k), Options(**options), measure(q, k, k, Options()))


def test_it_takes_plain_calls_in_which_every_query_sees_a_key():
    assert takes() and takes(dim=128, dtype=torch.float16, scale=0.5) and takes(kv_len=1, causal="top_left")
    assert not takes(kv_len=64, causal="bottom_right") and not takes(kv_len=0) and not takes(scale=0.0)


def test_it_leaves_other_sizes_dtypes_and_strides():
    assert not takes(q_len=64) and not takes(dim=256) and not takes(dtype=torch.float32)
    assert not takes(change=lambda k: k[:, :, :1].expand_as(k)) and not takes(change=lambda k: k.mT.contiguous().mT)


@pytest.mark.parametrize("name", [*Options._fields[:TENSOR_OPTIONS], *NUMBERS])
def test_it_leaves_every_other_option(name):
    assert not takes(**{name: NUMBERS.get(name, torch.zeros(1))})


COMPILE = """
import torch
from triton.backends.compiler import GPUTarget
from attncheck.kernels import launch, variants
from attncheck.kernels.hopper import calls
from attncheck.kernels.options import Options, measure

def build(kernel, grid, device, args, cfg):
    assert launch.build(kernel, args, cfg, GPUTarget("cuda", 90, 32)).metadata.shared <= variants.HOPPER_SHARED_BYTES
    print(kernel.__name__)

calls.launch, calls.multiprocessors = build, lambda device: 132
for dim in (64, 128):
    q = torch.zeros(1, 128, 1, dim, dtype=torch.bfloat16)
    call = Options(), measure(q, q, q, Options())
    calls.backward(q, q, q, q, *calls.forward(q, q, q, *call), *call)
"""


@pytest.mark.skipif(not version("triton").startswith("3.6."), reason="needs Triton 3.6; .ci/optional runs this test")
def test_its_kernels_compile_and_fit_shared_memory(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True)
    assert run.stdout.split() == 2 * ["hopper_forward", "hopper_dq", "hopper_dkv"], run.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dtype=fp16,dim=64", "dtype=bf16,dim=128"])
@pytest.mark.parametrize("name", CASES)
def test_it_conforms(name, kind):
    if not hopper.runs_on(torch.device("cuda", 0)):
        pytest.skip("needs a Hopper GPU and Triton 3.6")
    from attncheck.kernels.hopper import calls

    with mock.patch.object(calls, "launch", wraps=calls.launch) as launch:
        for check in ("forward", "lse", "backward", "bounds"):
            result = outcome(named("triton", "cuda"), f"{kind},{CASES[name]}", check)
            assert result.status == "pass", result.reason
    assert {call.args[0].__name__ for call in launch.call_args_list} == {"hopper_forward", "hopper_dq", "hopper_dkv"}
