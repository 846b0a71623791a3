"""A GPU loads each of torch's kernels when it is first used. A waiting worker rehearses, so that no candidate waits."""

import dataclasses
from contextlib import suppress

import torch
from torch import Tensor

from attncheck.backends.spec import BackendSpec
from attncheck.cases import Case
from attncheck.results.model import Result
from attncheck.workers.executor import Executor
from attncheck.workers.messages import Job, Setup

_SPEC = BackendSpec("rehearsal", f"{__name__}:attention")
_CHECKS = {
    "dtype=bf16,batch=2,heads=2,q_len=64,kv_len=64,causal=top_left": ("backward", "mask", "determinism", "invariance"),
    "dtype=fp16,batch=2,heads=2,q_len=37,kv_len=133": ("forward", "backward", "bounds", "invariance"),
    "dtype=fp32,batch=2,heads=2,q_len=17,kv_len=33,layout=strided": ("forward", "backward"),
}


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    """q, k and v are (batch, heads, length, dim)."""
    scores = q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5
    if causal:
        scores = scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(), -torch.inf)
    return scores.float().softmax(-1).to(q.dtype) @ v


def rehearse(setup: Setup) -> list[Result]:
    """Probes and judges a plain function of our own, and starts Triton's driver."""
    results: list[Result] = []
    stage = Executor(dataclasses.replace(setup, specs={_SPEC.name: _SPEC}, rule="default", diagnosis_seconds=0))
    for case_id, checks in _CHECKS.items():
        job = Job(_SPEC.name, Case.parse(case_id), checks)
        trial = stage.trial(job)
        results += [stage.check(trial, job, check) for check in checks]
    if stage.device.type == "cuda":
        with suppress(Exception):  # a kernel that needs Triton meets the error again, and reports it
            from triton.runtime import driver

            driver.active.get_current_target()
    return results
