"""Sweep the tile sizes of the fused reference, to fill the tables in attncheck/fused_ref.

python benchmarks/reference_tiles.py
"""

import dataclasses
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
from kernel import milliseconds
from triton.errors import TritonError

from attncheck.budget.precision import FUSED
from attncheck.cases import Case
from attncheck.fused_ref import baseline, budget, tiles, truth
from attncheck.fused_ref.tiles import Operands, Tiling
from attncheck.inputs import build_problem

CASE = "dtype=bf16,batch=4,heads=6,causal=bottom_right,dim={},q_len={length},kv_len={length}"
LENGTH = 4096

# Queries, keys, warps and stages, for each kernel and head size.
# fmt: off
CANDIDATES = {
    ("truth.forward", 64): [(64, 64, 4), (64, 32, 4, 2), (32, 64, 2), (32, 32, 2)],
    ("truth.forward", 128): [(16, 64, 4), (128, 16, 8), (16, 32, 2), (32, 64, 4), (16, 128, 8), (16, 64, 4, 2)],
    ("truth.forward", 256): [(16, 32, 4), (16, 64, 8), (16, 64, 4), (16, 32, 4, 2)],
    ("truth.dq", 64): [(64, 32, 4), (64, 32, 4, 2), (32, 32, 2)],
    ("truth.dq", 128): [(16, 32, 4), (16, 64, 4), (16, 32, 4, 2), (16, 32, 2)],
    ("truth.dq", 256): [(16, 16, 8), (16, 32, 4), (16, 32, 8)],
    ("truth.dkv", 64): [(32, 32, 4), (32, 32, 4, 2), (16, 32, 2), (64, 16, 4)],
    ("truth.dkv", 128): [(32, 32, 8), (32, 32, 4), (64, 16, 8), (64, 16, 4), (32, 32, 8, 2)],
    ("truth.dkv", 256): [(16, 16, 8), (16, 16, 4)],
    ("baseline.forward", 64): [(64, 64, 4), (128, 64, 8, 3)],
    ("baseline.forward", 128): [(64, 64, 4), (128, 64, 8, 3)],
    ("baseline.forward", 256): [(64, 32, 4, 2), (64, 64, 4)],
    ("baseline.dq", 64): [(64, 32, 4), (64, 64, 4)],
    ("baseline.dq", 128): [(64, 64, 4, 2), (64, 64, 4)],
    ("baseline.dq", 256): [(64, 32, 8), (64, 32, 4)],
    ("baseline.dkv", 64): [(64, 64, 4, 2), (32, 64, 4, 3)],
    ("baseline.dkv", 128): [(32, 64, 4, 2), (32, 128, 8, 3)],
    ("baseline.dkv", 256): [(16, 32, 8), (32, 64, 8), (64, 32, 8)],
    ("budget.forward", 64): [(64, 64, 4), (128, 64, 8)],
    ("budget.forward", 128): [(64, 32, 4), (64, 32, 4, 2)],
    ("budget.forward", 256): [(32, 64, 8), (64, 32, 8), (16, 64, 4), (32, 32, 4), (32, 64, 4)],
    ("budget.dq", 64): [(64, 32, 4), (32, 32, 4), (32, 64, 4)],
    ("budget.dq", 128): [(32, 32, 4), (32, 64, 8), (16, 64, 4), (32, 32, 4, 2)],
    ("budget.dq", 256): [(16, 32, 8), (16, 32, 4), (16, 64, 8)],
    ("budget.dk", 64): [(64, 32, 4), (64, 32, 4, 2), (64, 16, 4, 2)],
    ("budget.dk", 128): [(64, 16, 4), (64, 32, 8, 2), (64, 16, 4, 2)],
    ("budget.dk", 256): [(32, 16, 8), (64, 16, 8)],
    ("budget.dv", 64): [(32, 64, 4), (64, 64, 4)],
    ("budget.dv", 128): [(64, 32, 4), (64, 32, 4, 2)],
    ("budget.dv", 256): [(32, 16, 8), (64, 16, 4), (64, 32, 8)],
}
# fmt: on


@functools.cache
def launches(dim, length, device="cuda"):
    """The arguments of each kernel, by its name."""
    found = {}

    def record(kernel, grid, *args, **options):
        found[f"{kernel.__module__.rpartition('.')[2]}.{kernel.__name__.removesuffix('_kernel')}"] = kernel, grid, args

    x = Operands.of(build_problem(Case.parse(CASE.format(dim, length=length)), device))
    x = dataclasses.replace(x, launch=record)
    baseline.baseline(x)
    budget.budget(x, FUSED, truth.truth(x))
    return found


def launch(name, dim, tiling, length, device="cuda"):
    kernel, (_, *grid), args = launches(dim, length, device)[name]
    tile = tiling.keys if name.endswith(("dkv", "dk", "dv")) else tiling.queries
    sizes = dim, tiling.queries, tiling.keys
    return tiles.launch(
        kernel, (-(-length // tile), *grid), *args, sizes=sizes, warps=tiling.warps, stages=tiling.stages
    )


def fits(name, dim, tiling):
    """Also fills Triton's disk cache."""
    try:
        launch(name, dim, tiling, 1)
    except TritonError:  # too large for the GPU, or for the compiler
        return False
    return True


def compile_all(workers=None):
    jobs = [(*key, Tiling(*tiling)) for key, candidates in CANDIDATES.items() for tiling in candidates]
    with ProcessPoolExecutor(workers, mp_context=multiprocessing.get_context("spawn")) as pool:
        return [job for job, fit in zip(jobs, pool.map(fits, *zip(*jobs, strict=True)), strict=True) if fit]


def measure(jobs):
    """In the order of `CANDIDATES`, each kernel reads what those before it wrote."""
    times = {job: milliseconds(functools.partial(launch, *job, LENGTH), 1) for job in jobs}
    for key in CANDIDATES:
        ranked = sorted((time, tuple(job[2])) for job, time in times.items() if job[:2] == key)
        print(*key, *(f" {tiling} {time:.2f}" for time, tiling in ranked), flush=True)


if __name__ == "__main__":
    print(f"milliseconds on {torch.cuda.get_device_name()}")
    measure(compile_all())
