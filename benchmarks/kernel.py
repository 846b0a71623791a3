"""Our kernel's speed beside torch's flash and cuDNN kernels, and paged decode beside a device copy.

python benchmarks/kernel.py [--peers DIR] [--only PART]

DIR is a folder made by benchmarks/field_set/fetch.py. With it, MLA decode is timed beside SGLang's and vLLM's kernels.
"""

import argparse
import itertools
import statistics
import sys
import time

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attncheck.kernels import attention

TOKENS, WIDTH = 16_384, 2048  # batch · length and heads · dim, fixed so that every shape fills the GPU
LENGTHS = (2048, 4096, 8192, 16_384)
DECODE_KEYS = 32_768
DECODE_SHAPES = ((4, 128, 16), (16, 128, 16), (16, 128, 256), (16, 64, 16))  # batch, dim, page size
LATENT_DIM, LATENT_V_DIM, LATENT_SCALE, TOPK = 576, 512, 0.1352, 2048  # DeepSeek-V3.2
LATENT_SHAPES = ((1, 16, 32_768), (16, 16, 8192), (128, 16, 4096), (16, 128, 8192))  # batch, heads, keys
PEER_SPLITS = (1, 4, 16, 64, 128)  # the peers leave this choice to their caller, so each gets its best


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
    pairs = [(f"ours{passes}", f"{peer}{passes}") for passes in ("", "+bwd") for peer in ("flash", "cuDNN")]
    for ours, peer in (*pairs, ("ours fp8", "ours")):
        ratios = [row[ours] / row[peer] for row in rows]
        mean = statistics.geometric_mean(ratios)
        print(f"{ours} / {peer}: {mean:.2f}x (geometric mean; the least is {min(ratios):.2f}x)")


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


def latent_inputs(batch, heads, keys, device):
    """Returns one query for each sequence, a cache of token slots, and each sequence's shuffled slots."""
    q = torch.randn(batch, heads, LATENT_DIM, device=device, dtype=torch.bfloat16)
    cache = torch.randn(batch * keys, 1, LATENT_DIM, device=device, dtype=torch.bfloat16)
    return q, cache, torch.randperm(batch * keys, device=device, dtype=torch.int32).view(batch, keys)


def our_latent(q, cache, slots, *, listed):
    """Returns a call that attends to the slots, given as a top-k list into the pool or as a table of pages of one."""
    if listed:
        q, k, options = q[None], cache[None], {"index_lists": slots[None, :, None]}
    else:
        lengths = slots.new_full((len(slots),), slots.shape[1])
        q, k, options = q[:, None], cache[:, None], {"page_table": slots, "kv_lens": lengths}
    return lambda: attention(q, k, k[..., :LATENT_V_DIM], shared_kv=True, scale=LATENT_SCALE, **options).flatten(0, 1)


def sglang_latent(q, cache, slots, splits):
    from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

    (batch, keys), out = slots.shape, q.new_empty((*q.shape[:2], LATENT_V_DIM))
    starts = torch.arange(batch + 1, device=q.device, dtype=torch.int32) * keys
    parts, lses = (q.new_empty((*q.shape[:2], splits, *last), dtype=torch.float32) for last in ([LATENT_V_DIM], []))
    tensors = q, cache, cache[..., :LATENT_V_DIM], out, starts, slots.flatten(), parts, lses
    counts = slots.new_full((batch,), splits)

    def run():
        decode_attention_fwd(*tensors, counts, splits, LATENT_SCALE, 1.0, 1.0, has_mla=True)
        return out

    return run


def vllm_latent(q, cache, slots, splits):
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    out, pages = q.new_empty((*q.shape[:2], LATENT_V_DIM)), cache[:, None]
    lse, parts = (q.new_empty((*q.shape[:2], *last), dtype=torch.float32) for last in ([], [splits, LATENT_V_DIM + 1]))
    tensors = q, pages, pages[..., :LATENT_V_DIM], out, lse, slots, slots.new_full((len(slots),), slots.shape[1]), parts
    one = lse.new_ones(())

    def run():
        decode_attention_fwd(*tensors, splits, LATENT_SCALE, k_scale=one, v_scale=one, is_mla=True)
        return out

    return run


def vllm_sparse(q, cache, slots):
    from vllm.v1.attention.ops.xpu_mla_sparse import triton_bf16_mla_sparse_interface

    return lambda: triton_bf16_mla_sparse_interface(q, cache, slots[:, None], LATENT_SCALE)[0]


def latent_calls(inputs, *, listed, peers):
    """Returns each kernel's calls by its name. A list without holes is also a table of slots, so all take one."""
    calls = {"ours": [our_latent(*inputs, listed=listed)]}
    if peers:
        calls["SGLang"] = [sglang_latent(*inputs, splits) for splits in PEER_SPLITS]
        calls["vLLM"] = [vllm_latent(*inputs, splits) for splits in PEER_SPLITS]
        if listed:
            calls["vLLM sparse"] = [vllm_sparse(*inputs)]
    wanted = calls["ours"][0]()
    for call in itertools.chain(*calls.values()):
        torch.testing.assert_close(call(), wanted, atol=0.03, rtol=0.03)
    return calls


def latent(peers):
    print("\nMLA decode over token slots, in microseconds and GB/s of cache read")
    for listed, (batch, heads, keys) in itertools.product((False, True), LATENT_SHAPES):
        q, cache, slots = latent_inputs(batch, heads, keys, "cuda")
        slots = slots[:, :TOPK].contiguous() if listed else slots
        cells = []
        for name, calls in latent_calls((q, cache, slots), listed=listed, peers=peers).items():
            best = min(milliseconds(graphed(call)) for call in calls)
            cells.append(f"{name} {best * 1e3:.0f} us, {slots.numel() * cache[0].nbytes / 1e6 / best:.0f} GB/s")
        print(f"batch {batch:3}, {heads:3} heads, {slots.shape[1]:5} of {keys:5} keys: {'; '.join(cells)}")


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
    parts = {"prefill": prefill, "decode": decode, "mla": lambda: latent(bool(args.peers)), "launch": launch_overhead}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", metavar="DIR")
    parser.add_argument("--only", choices=parts)
    args = parser.parse_args()
    if args.peers:
        sys.path.insert(0, args.peers)
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA device")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in [args.only] if args.only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
