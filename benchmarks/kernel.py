"""Our kernel's speed beside torch's flash and cuDNN kernels, and paged decode beside a device copy.

python benchmarks/kernel.py
"""

import itertools
import statistics
import time

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attncheck.kernels import attention

TOKENS, WIDTH = 16_384, 2048  # batch · length and heads · dim, fixed so that every shape fills the GPU
LENGTHS = (2048, 4096, 8192, 16_384)
DECODE_KEYS = 32_768
DECODE_SHAPES = ((4, 128, 16), (16, 128, 16), (16, 128, 256), (16, 64, 16))  # batch, dim, page size


def milliseconds(function, repeats=7):
    """The median device time of calls queued back to back."""
    function()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    function()
    for event in events:
        event.record()
        function()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))


def graphed(function):
    """`function` as a CUDA graph, for calls that take less time than Python needs to launch them."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def prefill_inputs(length, dim):
    """q, k, v and dout."""
    return torch.randn(4, TOKENS // length, length, WIDTH // dim, dim, device="cuda", dtype=torch.bfloat16).unbind()


def forward_flops(length, causal):
    return 4 * TOKENS * length * WIDTH / (2 if causal else 1)


def sdpa(backend):
    def run(q, k, v, causal):
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal).transpose(
                1, 2
            )

    return run


KERNELS = {"ours": attention, "flash": sdpa(SDPBackend.FLASH_ATTENTION), "cuDNN": sdpa(SDPBackend.CUDNN_ATTENTION)}


def prefill_rates(length, dim, causal):
    """TFLOP/s by column. The backward counts as 2.5 forwards, whatever a kernel recomputes."""
    *inputs, dout = prefill_inputs(length, dim)
    leaves = [x.detach().requires_grad_() for x in inputs]
    codes = [x.to(torch.float8_e4m3fn) for x in inputs]
    work = forward_flops(length, causal) / 1e9
    rates = {}
    for name, kernel in KERNELS.items():
        rates[name] = work / milliseconds(lambda run=kernel: run(*inputs, causal=causal))
    rates["ours fp8"] = work / milliseconds(lambda: attention(*codes, causal=causal))
    for name, kernel in KERNELS.items():
        both = milliseconds(lambda run=kernel: torch.autograd.grad(run(*leaves, causal=causal), leaves, dout), 3)
        rates[f"{name}+bwd"] = 3.5 * work / both
    return rates


def prefill():
    rows = []
    for dim, causal, length in itertools.product((64, 128), (False, True), LENGTHS):
        rows.append(prefill_rates(length, dim, causal))
        if len(rows) == 1:
            print("bf16, TFLOP/s\n dim causal length" + "".join(f"{name:>11}" for name in rows[0]))
        print(f"{dim:4} {causal!s:>6} {length:6}" + "".join(f"{rate:11.0f}" for rate in rows[-1].values()))
    for ours, peer, target in (
        ("ours", "flash", 1.4),
        ("ours", "cuDNN", 0.8),
        ("ours+bwd", "flash+bwd", 1.1),
        ("ours fp8", "ours", 1.0),
    ):
        ratio = statistics.geometric_mean(row[ours] / row[peer] for row in rows)
        print(f"{ours} / {peer}: {ratio:.2f}x (geometric mean; target {target}x)")


def decode_inputs(batch, dim, page):
    """One query for 32 heads over 8 KV heads, in shuffled pages. Returns q, k, v and the options."""
    pages = batch * DECODE_KEYS // page
    k, v = torch.randn(2, pages, page, 8, dim, device="cuda", dtype=torch.bfloat16)
    options = {
        "page_table": torch.randperm(pages, device="cuda", dtype=torch.int32).view(batch, -1),
        "kv_lens": torch.full((batch,), DECODE_KEYS, device="cuda", dtype=torch.int32),
    }
    return torch.randn(batch, 1, 32, dim, device="cuda", dtype=torch.bfloat16), k, v, options


def decode_bandwidth(q, k, v, options):
    """GB/s of cache read."""
    return (k.nbytes + v.nbytes) / 1e6 / milliseconds(graphed(lambda: attention(q, k, v, **options)))


def decode():
    source, target = torch.randn(2, 2**28, device="cuda")
    copy = 2 * source.nbytes / 1e6 / milliseconds(lambda: target.copy_(source))
    print(f"\npaged GQA decode over {DECODE_KEYS} keys; a copy reads and writes {copy:.0f} GB/s")
    for batch, dim, page in DECODE_SHAPES:
        rate = decode_bandwidth(*decode_inputs(batch, dim, page))
        print(f"batch {batch:2}, dim {dim:3}, page {page:3}: {rate:.0f} GB/s, {rate / copy:.0%} of it (target 75%)")


def launch_overhead(calls=300):
    q = torch.randn(1, 128, 1, 64, device="cuda", dtype=torch.bfloat16)
    print("\nhost time of a small eager call")
    for name, kernel in KERNELS.items():
        kernel(q, q, q, causal=False)
        start = time.perf_counter()
        for _ in range(calls):
            kernel(q, q, q, causal=False)
        torch.cuda.synchronize()
        print(f"{name}: {(time.perf_counter() - start) / calls * 1e6:.0f} us")


def main():
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA device")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    prefill()
    decode()
    launch_overhead()


if __name__ == "__main__":
    main()
