"""The adapters against the real libraries that run on a CPU. Each test is skipped where its library is missing.

A library is loaded in a process of its own, as in a run: this file is also that process's program.
"""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from attncheck.backends.external.libraries import LIBRARIES

SMALL = "dtype=fp16,q_len=17,kv_len=64,dim=32"
GROUPED = "dtype=fp16,batch=2,q_len=5,kv_len=64,heads=4,kv_heads=2,dim=64"
CAUSAL = f"{GROUPED},causal=bottom_right"
DECODE = "dtype=bf16,batch=2,q_len=1,kv_len=70,storage=paged"
MLA = f"{DECODE},heads=16,kv_heads=1,dim=576,v_dim=512,shared_kv=true"
ALL = "forward lse backward"

# Backend to (case, checks, status). The failures are the libraries' own faults, which an adapter must not hide.
EXPECTED = {
    "jax-xla": [
        ("dtype=bf16,batch=2,q_len=17,kv_len=33,heads=4,kv_heads=2,causal=top_left,window=7:0", ALL, "pass"),
        ("batch=2,q_len=17,kv_len=33,heads=2,bias=1hqk,bias_grad=true,mask=rows,storage=padded", ALL, "pass"),
    ],
    "sage": [
        (f"{GROUPED},scale=0.2", "forward", "pass"),
        ("dtype=fp16,batch=2,q_len=70,kv_len=70,dim=64,causal=top_left,storage=packed", "forward", "pass"),
        ("dtype=fp16,q_len=17,kv_len=70,dim=64", "forward", "fail"),  # padding keys take part
        (GROUPED, "bounds", "fail"),  # overwrites K
    ],
    "aiter-mha": [(f"{CAUSAL},alibi=head,storage=packed", ALL, "pass"), (SMALL, "merge", "pass")],
    "aiter-mha-v3": [
        (f"{CAUSAL},storage=packed", ALL, "pass"),
        ("dtype=e4m3,batch=2,q_len=17,kv_len=64,heads=2,descale=head", "forward lse", "pass"),
        (f"{SMALL},causal=bottom_right,window=7:0", "forward", "pass"),
        (f"{SMALL},causal=bottom_right,window=7:0", "backward", "fail"),  # ignores the window
    ],
    "aiter-decode": [(f"{CAUSAL},storage=paged", "forward lse", "pass")],
    "aiter-unified": [
        (f"{CAUSAL},storage=packed_paged,window=7:0,softcap=5,alibi=head", "forward", "pass"),
        (f"{CAUSAL},storage=packed_paged,window=7:0,softcap=5,sinks=true", "forward", "pass"),
    ],
    "aiter-paged": [(f"{DECODE},heads=4,kv_heads=2,dim=64", "forward", "pass")],
    "aiter-extend": [(f"{CAUSAL},storage=paged,softcap=5", "forward", "pass")],
    "aiter-mla": [(MLA, "forward", "pass")],
    "aiter-sparse-mla": [(f"{MLA},index_lists=shared", "forward", "pass")],
    "flash-attn-2-triton": [
        (f"{CAUSAL},alibi=head,storage=packed", ALL, "pass"),
        (f"{SMALL},window=7:0", "forward", "fail"),  # ignores the window
        (f"{SMALL},softcap=2", "forward", "fail"),  # and softcap
    ],
    "flash-attn-2-triton-decode": [(f"{CAUSAL},storage=padded,lengths=full", "forward lse", "pass")],
    "xformers-splitk": [
        (f"{CAUSAL},storage=paged,page_size=64,cache=int4_g8", "forward lse", "pass"),
        (f"{GROUPED},storage=gappy,cache=fp8,splits=2", "forward lse merge", "pass"),
    ],
}
# Backend to (the backend whose script is run on its library, case, check). FlashAttention 2's compiled kernels need a
# GPU, but its Triton back end has the same Python functions.
SCRIPTS = {
    "sage": [("sage", f"{GROUPED},scale=0.2", "forward")],
    "flash-attn-2-triton": [
        ("flash-attn-2", f"{CAUSAL},scale=0.2", "lse"),
        ("flash-attn-2", f"{CAUSAL},storage=packed", "backward"),
    ],
}


@pytest.mark.parametrize("name", EXPECTED)
def test_verdicts_on_the_real_library(name):
    entry = LIBRARIES[name]
    if importlib.util.find_spec(entry.requires) is None:
        pytest.skip(f"{entry.requires} is not installed: {entry.install}")
    env = os.environ | {"TRITON_INTERPRET": "1", "FLASH_ATTENTION_TRITON_AMD_ENABLE": "TRUE"} | dict(entry.env)
    child = subprocess.run([sys.executable, __file__, name], env=env, capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stderr
    result = json.loads(child.stdout.splitlines()[-1])
    if isinstance(result, str):
        pytest.skip(result)
    assert result == []


def surprises(name):
    """Returns the results that are not as expected, or the reason why the backend is unavailable."""
    import torch

    from attncheck.backends.registry import load_backend
    from attncheck.backends.spec import BackendSpec, entries
    from attncheck.cases import Case
    from attncheck.checks import Trial, run_check
    from attncheck.diagnose import write_script
    from attncheck.errors import Unsupported
    from attncheck.loading import load_object

    try:
        backend = load_backend(BackendSpec.parse(name), torch.device("cpu"))
    except Unsupported as reason:
        return str(reason)
    found = []
    for case, checks, status in EXPECTED[name]:
        trial = Trial(backend, Case.parse(case))
        outcomes = {check: run_check(trial, check) for check in checks.split()}
        found += [f"{case} {check}: {o.status} {o.reason}" for check, o in outcomes.items() if o.status != status]
    for writer, case, check in SCRIPTS.get(name, []):
        backend.script = load_object(entries()[writer].target)().script
        with backend.running(), pytest.raises(SystemExit) as stopped:
            exec(write_script(Trial(backend, Case.parse(case)), check, None), {})
        if stopped.value.code:
            found.append(f"{case} {check}: the script of {writer} fails")
    return found


if __name__ == "__main__":
    print(json.dumps(surprises(sys.argv[1])))
