"""Sweep the tile sizes of our kernel, to fill the table in attncheck/kernels/variants.py.

python benchmarks/kernel_tiles.py
"""

import functools
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
from kernel import decode_bandwidth, decode_inputs, forward_flops, milliseconds, prefill_inputs
from triton.runtime.errors import OutOfResources

from attncheck.kernels import attention, attention_backward, forward
from attncheck.kernels.variants import TUNED, Tiles

SHAPES = ((2048, False), (2048, True), (8192, False), (8192, True))  # length, causal
PROGRAMS_PER_MULTIPROCESSOR = (2, 4, 8, 16)

# Queries, keys, warps, stages and, for some, a register cap.
# fmt: off
CANDIDATES = {
    ("forward", "dense", 64): [
        (128, 64, 8, 3, 128), (128, 64, 8, 4, 128), (128, 128, 8, 3), (64, 128, 4, 3), (64, 128, 4, 2, 168),
        (64, 64, 4, 3, 128), (128, 64, 4, 3), (256, 64, 16, 3),
    ],
    ("forward", "dense", 128): [
        (128, 128, 8, 3), (128, 128, 8, 2), (128, 64, 8, 3), (64, 64, 4, 3), (128, 64, 4, 2), (64, 64, 4, 2, 168),
        (256, 64, 8, 3),
    ],
    ("forward", "dense", 256): [(128, 64, 8, 2), (128, 32, 8, 4)],
    ("forward", "ragged", 64): [(128, 64, 8, 3, 128), (64, 64, 4, 3), (64, 128, 4, 3)],
    ("forward", "ragged", 128): [(128, 64, 8, 3), (128, 128, 8, 3), (64, 64, 4, 3)],
    ("forward_fp8", "dense", 64): [
        (64, 128, 4, 3, 128), (64, 128, 4, 3, 168), (128, 128, 8, 3, 128), (64, 256, 4, 3), (128, 128, 4, 3),
    ],
    ("forward_fp8", "dense", 128): [
        (64, 128, 4, 3), (64, 128, 4, 2, 168), (128, 128, 8, 3), (128, 256, 8, 3), (64, 64, 4, 3, 168),
    ],
    ("dq", "dense", 64): [(128, 64, 8, 3), (64, 64, 4, 3, 168), (64, 128, 4, 3), (128, 128, 8, 3), (128, 64, 4, 3)],
    ("dq", "dense", 128): [(128, 64, 8, 3), (128, 128, 8, 2), (64, 64, 4, 2), (64, 32, 4, 4)],
    ("dq", "ragged", 64): [(128, 64, 8, 3), (64, 64, 4, 3)],
    ("dkv", "dense", 64): [(64, 64, 4, 3), (64, 64, 4, 2), (64, 128, 8, 3), (32, 128, 4, 3), (32, 64, 4, 3, 168)],
    ("dkv", "dense", 128): [(64, 64, 4, 2), (64, 128, 8, 3), (64, 128, 8, 2), (32, 64, 4, 4), (32, 128, 8, 4)],
    ("dkv", "ragged", 128): [(32, 64, 4, 3), (64, 128, 8, 3), (32, 128, 8, 3)],
    ("forward", "decode", 64): [(16, 128, 4, 3), (16, 128, 4, 5), (16, 64, 4, 5, 128), (16, 64, 2, 5), (16, 32, 1, 5)],
    ("forward", "decode", 128): [
        (16, 64, 4, 3), (16, 64, 4, 5), (16, 64, 4, 7), (16, 32, 4, 5, 128), (16, 32, 2, 5), (16, 128, 8, 5),
    ],
}
# fmt: on

cached_prefill_inputs, cached_decode_inputs = functools.cache(prefill_inputs), functools.cache(decode_inputs)


def prefill_call(key, inputs, causal):
    """A call that runs the key's kernel and returns what it writes, and its work in forward passes."""
    kernel, path, _ = key
    q, k, v, dout = inputs
    options = {"causal": "top_left" if causal else None, "window": (2**20, -1)}  # a window keeps it off the hopper path
    if path == "ragged":
        options["kv_lens"] = torch.full(k.shape[:1], k.shape[1], dtype=torch.int32, device=k.device)
    if kernel == "forward_fp8":
        q, k, v = (x.to(torch.float8_e4m3fn) for x in (q, k, v))
    if kernel.startswith("forward"):
        return lambda: attention(q, k, v, **options), 1
    out, lse = attention(q, k, v, return_lse=True, **options)
    return lambda: attention_backward(dout, q, k, v, out, lse, **options)[0 if kernel == "dq" else 1], 2.5


def compile_candidate(key, tiles):
    """Fill Triton's disk cache. Returns whether the tiles fit the GPU."""
    inputs = torch.randn(4, 1, 1 if key[1] == "decode" else 128, 1, key[2], device="cuda", dtype=torch.bfloat16)
    with mock.patch.dict(TUNED, {key: tiles}):
        try:
            prefill_call(key, inputs, False)[0]()
        except OutOfResources:
            return False
    return True


def compile_all(workers=None):
    jobs = [(key, Tiles(*tiles)) for key, candidates in CANDIDATES.items() for tiles in candidates]
    with ProcessPoolExecutor(workers, mp_context=multiprocessing.get_context("spawn")) as pool:
        fits = pool.map(compile_candidate, *zip(*jobs, strict=True))
        return [job for job, fit in zip(jobs, fits, strict=True) if fit]


def prefill_rates(key, tiles):
    """TFLOP/s for each shape; for dq and dkv, of the whole backward pass."""
    rates = []
    for length, causal in SHAPES:
        call, passes = prefill_call(key, cached_prefill_inputs(length, key[2]), causal)
        wanted = call()
        with mock.patch.dict(TUNED, {key: tiles}):
            torch.testing.assert_close(call(), wanted, atol=0.1, rtol=0.05)
            rates.append(passes * forward_flops(length, causal) / 1e9 / milliseconds(call, 5))
    return rates


def decode_rates(key, tiles, programs):
    """GB/s for a small and a large batch."""
    with mock.patch.dict(TUNED, {key: tiles}), mock.patch.object(forward, "PROGRAMS_PER_MULTIPROCESSOR", programs):
        return [decode_bandwidth(*cached_decode_inputs(batch, key[2], 16)) for batch in (4, 16)]


def measure(key, tiles):
    """Print the candidate's rates, and return their geometric mean."""
    if key[1] == "decode":
        rates = [rate for programs in PROGRAMS_PER_MULTIPROCESSOR for rate in decode_rates(key, tiles, programs)]
    else:
        rates = prefill_rates(key, tiles)
    mean = statistics.geometric_mean(rates)
    print(key, tuple(tiles), *(f"{rate:.0f}" for rate in rates), f"mean {mean:.0f}", flush=True)
    return mean


def main():
    means = {job: measure(*job) for job in compile_all()}
    for key, tiles in dict(sorted(means, key=means.__getitem__)).items():
        print(f"{key}: {tiles},")


if __name__ == "__main__":
    main()
