"""The adapters for ONNX Runtime against the real library. `.ci/optional` installs it."""

import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from kit import named, outcome

from attncheck.backends.external.libraries import LIBRARIES

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("onnxruntime", "onnx"))),
    reason="onnxruntime and onnx are not installed; .ci/optional runs this file",
)
SCRIPT = Path(__file__).parents[2] / "examples" / "findings" / "onnx_runtime.py"
CHUNK = "batch=2,q_len=5,kv_len=21,heads=4,dim=16"
GROUPED = f"{CHUNK},kv_heads=2"


@functools.cache
def backend(name):
    os.environ.update(LIBRARIES[name].env)
    return named(name)


@pytest.mark.parametrize(
    ("name", "case", "status"),
    [
        ("onnx-attention", f"{GROUPED},dtype=fp16,causal=top_left,softcap=5,bias=1h1k,v_dim=8", "pass"),
        ("onnx-attention", f"{GROUPED},causal=bottom_right,storage=padded,mask=rows", "pass"),
        ("onnx-attention", f"{GROUPED},window=5:2,scale=0.4", "pass"),
        ("onnx-attention", f"{GROUPED},scale=-0.125", "unsupported"),
        ("onnx-attention", f"{GROUPED},scale=-0.125,window=5:2", "fail"),  # opset 25 takes the scale's root
        ("onnx-mha", f"{CHUNK},causal=bottom_right,bias=b1qk", "pass"),
        ("onnx-mha", f"{CHUNK},storage=padded,v_dim=8", "pass"),
        ("onnx-mha", f"{CHUNK},mask=padding", "pass"),
        ("onnx-mha", "q_len=6,kv_len=2,dim=16,causal=top_left", "pass"),
        ("onnx-mha", "q_len=2,kv_len=6,dim=16,causal=top_left", "fail"),  # the last query is not masked
        ("onnx-mha", f"{CHUNK},scale=0", "fail"),  # read as the default
        ("onnx-gqa", f"{GROUPED},dtype=fp16,causal=bottom_right,window=7:0,softcap=5,sinks=true", "pass"),
        ("onnx-gqa", "batch=3,q_len=1,kv_len=40,heads=4,kv_heads=1,dim=16,storage=padded,bias=bhqk", "pass"),
        ("onnx-gqa", "q_len=9,kv_len=9,dim=16", "pass"),
        ("onnx-gqa", "q_len=9,kv_len=9,dim=12", "unsupported"),
        ("onnx-gqa", "q_len=9,kv_len=9,dim=16,scale=0", "fail"),
    ],
)
def test_verdicts(name, case, status):
    result = outcome(backend(name), case)
    assert result.status == status, result.reason


def test_the_script_shows_what_the_manual_says():
    text = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True, check=True).stdout
    assert "[[1.   0.   0.   0.   0.   0.   0.   0.  ]\n [0.17 0.17 0.17 0.17 0.17 0.17 0.   0.  ]]" in text
    assert "score 11000 [[0. 0. 1." in text and "GroupQueryAttention [0.2 0.8" in text
    assert "opset 24 runs ['Attention']" in text and "opset 25 runs ['Attention']" not in text
