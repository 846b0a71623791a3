"""What several test files need: running one check in this process, and running the CLI."""

import json
import subprocess
import sys
import textwrap

import torch
from msgspec.structs import replace

from attncheck.backends.base import Backend
from attncheck.backends.registry import load_backend
from attncheck.backends.spec import BackendSpec
from attncheck.cases import Case
from attncheck.checks import Trial, run_check
from attncheck.inputs import Outputs
from attncheck.search.engine import Search
from attncheck.search.shrinking import shrink
from attncheck.tolerance import Rule
from attncheck.workers.drivers import InProcessDriver
from attncheck.workers.executor import Executor
from attncheck.workers.messages import Setup

TEXTBOOK = """
import torch

def textbook(q, k, v, causal=False, scale=None):
    scores = q @ k.transpose(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        scores = scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(), -torch.inf)
    return scores.softmax(-1) @ v
"""


class Simple(Backend):
    """Dense attention from a function of BHSD q, k, v and the call, which returns the output or (output, LSE)."""

    layout = "bhsd"
    dtypes = ("fp32", "fp16", "bf16", "e4m3", "e5m2")
    features = ("dense", "causal", "top_left", "scale", "softcap", "dropout")
    lse_limits = {}  # noqa: RUF012
    device = torch.device("cpu")

    def __init__(self, function, precision=""):
        self.function, self.precision = function, precision

    def forward(self, call):
        result = self.function(*(x.transpose(1, 2) for x in (call.q, call.k, call.v)), call)
        out, lse = result if isinstance(result, tuple) else (result, None)
        return Outputs(out.transpose(1, 2), lse)


def scores_of(q, k, call):
    scores = q.float() @ k.float().mT * call.softmax_scale
    if call.is_causal:
        scores = scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(), -torch.inf)
    return scores


def named(name, device="cpu"):
    return load_backend(BackendSpec.parse(name), torch.device(device))


def search_on(backend, assume="", seconds=120):
    """A search whose experiments run on this backend, named "b", in this process."""
    executor = Executor(Setup({"b": BackendSpec("b", "k.py:b")}, "cpu", assume=assume))
    executor._load = lambda spec: backend
    return Search(InProcessDriver(executor, "b"), seconds)


def shrunk(backend, case, check="forward", cause="", **options):
    failure = search_on(backend).result(case, check)
    return shrink(search_on(backend, **options), replace(failure, cause=cause))


def outcome(backend, case_id, check="forward", rule="default"):
    return run_check(Trial(backend, Case.parse(case_id), Rule.parse(rule)), check)


def cli(*args, cwd, timeout=240, **options):
    command = [sys.executable, "-m", "attncheck", *map(str, args)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=timeout, check=False, **options)


def write(path, *parts):
    path.write_text("\n".join(map(textwrap.dedent, parts)))
    return path


def results_in(folder):
    return json.loads((folder / "report.json").read_text())["results"]
