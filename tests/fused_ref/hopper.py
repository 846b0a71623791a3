"""Compiles the fused reference for sm_90 without a GPU, through Triton's own launcher.

TRITON_INTERPRET=0 python tests/fused_ref/hopper.py DIM... prints each kernel's registers, spills and shared memory.
"""

import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from attncheck.budget.precision import FUSED
from attncheck.cases import Case
from attncheck.fused_ref import draws, figures, tiles
from attncheck.fused_ref.reference import Reference
from attncheck.inputs import build_problem

SHARED_BYTES = 227 * 1024


def resources(kernel, grid, *args, sizes, warps=4, stages=1):
    """Returns a thread's registers and spilled bytes, and the bytes of shared memory."""
    compiled = kernel.warmup(*args, *sizes, grid=grid, num_warps=warps, num_stages=stages)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return *map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()), compiled.metadata.shared


def report(kernel, grid, *args, **options):
    registers, spilled, shared = resources(kernel, grid, *args, **options)
    print(f"{kernel.__module__}.{kernel.__name__} {options}: {registers} registers, {spilled} spilled, {shared} shared")
    assert shared <= SHARED_BYTES


def pretend_hopper():
    target = GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)


if __name__ == "__main__":
    pretend_hopper()
    tiles.launch = report
    for dim in sys.argv[1:]:
        reference = Reference(build_problem(Case.parse(f"dtype=bf16,q_len=8,kv_len=8,dim={dim}")))
        baseline, sigma = reference.baseline().out, reference.budget(FUSED).sigma.out
    figures.figures([(baseline.to(torch.bfloat16), reference.truth.out, baseline, sigma, sigma, sigma)])
    draws.FusedDraw(0, torch.device("cpu")).normal("q", 8)
