"""The harness's speed and memory beside the usual method of testing attention.

python benchmarks/harness.py [speed] [memory] [long] [--select SELECTOR] [--backend NAME ...]

For each backend and case the peer draws inputs, computes an eager float32 reference and an eager half-precision
baseline, differentiates both with autograd, and reads each largest error on the host. `speed` runs the half-precision
cases of `flash-attn-3` twice in one worker, and times the second pass. The rest needs a GPU.
"""

import argparse
import math
import multiprocessing
import os
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from unittest import mock

import torch

from attncheck.attention.formats import DTYPES
from attncheck.backends.registry import load_backend
from attncheck.cases import Case
from attncheck.inputs import Call
from attncheck.results.model import Result
from attncheck.run.plan import make_plan, make_tasks
from attncheck.run.session import setup_of, start_pool
from attncheck.run.settings import Settings
from attncheck.workers.executor import Executor
from attncheck.workers.messages import Job
from attncheck.workers.pool import WorkerPool, cores
from attncheck.workers.supervisor import worker_env

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BACKENDS = {"cuda": ["torch-flash", "triton", "sdpa-flash"], "cpu": ["sdpa-flash", "sdpa-math"]}
BOTH = ("forward", "backward")
MEMORY_CASE = "dtype=bf16,batch=4,heads=6,dim=128,causal=bottom_right,q_len={0},kv_len={0}"
MEMORY_LENGTH = 4096
LONG_CASES = {
    "dtype=bf16,heads=8,dim=128,causal=bottom_right,q_len=131072,kv_len=131072": BOTH,
    "dtype=bf16,dim=128,causal=bottom_right,q_len=1048576,kv_len=1048576": ("forward",),
    "dtype=bf16,heads=8,kv_heads=1,dim=128,q_len=1,kv_len=1048576": ("forward",),
}


def eager(case, q, k, v, do):
    """The output and gradients of textbook attention on (B, S, H, D), in the inputs' dtype."""
    leaves = [x.detach().requires_grad_(do is not None) for x in (q, k, v)]
    q, (k, v) = leaves[0], (x.repeat_interleave(case.group, 2) for x in leaves[1:])
    scores = torch.einsum("bqhd,bkhd->bhqk", q / math.sqrt(case.dim), k)
    left, right = case.window[0], case.window[1] if case.causal == "none" else 0
    if max(left, right) >= 0:
        diagonal = torch.arange(case.q_len, device=q.device)[:, None] + case.kv_len - case.q_len
        ahead = torch.arange(case.kv_len, device=q.device) - diagonal
        hidden = (ahead > right) | (ahead < -left) if left >= 0 else ahead > right
        p = scores.masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden.all(-1, keepdim=True), 0)
    else:
        p = scores.softmax(-1)
    out = torch.einsum("bhqk,bkhd->bqhd", p, v)
    return (out,) if do is None else (out, *torch.autograd.grad(out, leaves, do))


def random_qkv(case):
    sizes = [(case.q_len, case.heads), (case.kv_len, case.kv_heads), (case.kv_len, case.kv_heads)]
    return [torch.randn(case.batch, *size, case.dim, dtype=DTYPES[case.dtype], device=DEVICE) for size in sizes]


def call_of(case, qkv, do):
    """A training call if there is a dO."""
    leaves = [x.detach().requires_grad_(do is not None) for x in qkv]
    return Call(case, *leaves, [(case.q_len, case.kv_len)] * case.batch, do, causal=case.causal, window=case.window)


def usual_test(backend, case, gradients):
    """Whether the backend stays within twice the baseline's error."""
    q, k, v = random_qkv(case)
    do = torch.randn_like(q) if gradients else None
    call = call_of(case, (q, k, v), do)
    outputs = backend.forward(call)
    outputs = backend.backward(call, outputs) if gradients else outputs
    reference = eager(case, q.float(), k.float(), v.float(), do.float() if gradients else None)
    compared = zip((outputs.out, outputs.dq, outputs.dk, outputs.dv), reference, eager(case, q, k, v, do), strict=False)
    errors = [[(x - truth).abs().max().item() for x in (got, baseline)] for got, truth, baseline in compared]
    return all(error <= 2 * allowed + 3e-5 for error, allowed in errors)


def calls_alone(backend, case, gradients):
    """Seconds for the calls that `forward` and `backward` make, with nothing drawn, copied or judged."""
    qkv = random_qkv(case)
    calls = [call_of(case, qkv, do) for do in (None, torch.randn_like(qkv[0]))[: 1 + gradients]]
    wait = torch.get_device_module(DEVICE).synchronize
    wait()
    start = time.perf_counter()
    for call in calls:
        outputs = backend.forward(call)
        if call.do is not None:
            backend.backward(call, outputs)
        wait()
    return time.perf_counter() - start


def plan_of(names, select=""):
    return make_plan(Settings("flash-attn-3", names, select=select, workers=1, diagnosis_seconds=0, timeout=120))


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def peer_passes(names, select):
    """(cases judged, seconds) of the second pass."""
    plan = plan_of(names, select)
    backends = [load_backend(spec, DEVICE) for spec in plan.specs]

    tests = [(backend, case, "backward" in work.checks) for backend in backends for case, work in plan.core.items()]
    tests = [test for test in tests if not test[0].unsupported(test[1], gradients=test[2])]
    _, warm = (timed(lambda: len([usual_test(*test) for test in tests])) for _ in range(2))
    print(f"    the backends' calls alone take {sum(calls_alone(*test) for test in tests):.1f} s", flush=True)
    return warm


def results_in(messages):
    """A worker also tells of the files that it has loaded."""
    return [message for message in messages if isinstance(message, Result)]


def our_passes(names, select):
    """The same through a real worker and its pipe."""
    plan = plan_of(names, select)
    tasks = make_tasks({spec.name: plan.core for spec in plan.specs}, plan.specs)

    def one_pass(supervisor):
        messages = []
        for task in tasks:
            supervisor.run(task, messages.append)
        results = results_in(messages)
        print("   ", dict(Counter(result.status for result in results)), flush=True)
        return len({(result.backend, result.case) for result in results if result.status in ("pass", "fail")})

    with closing(WorkerPool()) as pool:
        start_pool(pool, plan)
        one_pass(pool.supervisors[0])
        return timed(one_pass, pool.supervisors[0])


def in_a_fresh_process(function, *args):
    """With a worker's settings for threads and memory."""
    with (
        mock.patch.dict(os.environ, worker_env(None, cores())),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(function, *args).result()


def speed(groups, select):
    for some in groups:
        print(", ".join(some), flush=True)
        rates = []
        for side, passes in (("peer", peer_passes), ("attncheck", our_passes)):
            cases, warm = in_a_fresh_process(passes, some, select)
            rates.append(cases / warm)
            print(f"  {side:<10}{cases:6,} cases in {warm:5.1f} s: {rates[-1]:,.1f} a second")
        print(f"  attncheck / peer: {rates[1] / rates[0]:.2f}x", flush=True)


def judged_here(name, case, checks):
    """The statuses of one case, judged in this process so that its memory can be read."""
    plan, messages = plan_of([name]), []
    Executor(setup_of(plan, plan.specs), messages.append).run([Job(name, case, checks)])
    return [result.status for result in results_in(messages)]


def peak_gib(function, *args):
    torch.cuda.reset_peak_memory_stats()
    return function(*args), torch.cuda.max_memory_allocated() / 2**30


def memory(name):
    short, long = (Case.parse(MEMORY_CASE.format(length)) for length in (MEMORY_LENGTH, 10 * MEMORY_LENGTH))
    _, peer = peak_gib(usual_test, load_backend(plan_of([name]).specs[0], DEVICE), short, True)
    print(f"peer at {short.q_len:,}: {peer:.2f} GiB")
    for case in (short, long):
        statuses, ours = peak_gib(judged_here, name, case, BOTH)
        print(f"attncheck at {case.q_len:,}: {ours:.2f} GiB, {ours / peer:.2f}x that; {statuses}", flush=True)


def long_cases(name):
    for id, checks in LONG_CASES.items():
        (statuses, seconds), gib = peak_gib(timed, judged_here, name, Case.parse(id), checks)
        print(f"{id}: {seconds:.1f} s, {gib:.1f} GiB; {statuses}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="speed, memory, long; by default all that this machine can run")
    parser.add_argument("--select", default="dtype=fp16|bf16", help="narrows the cases of `speed`")
    parser.add_argument(
        "--backend", action="append", help="repeatable; by default `speed` runs one backend, then several"
    )
    arguments = parser.parse_args()
    names = arguments.backend or BACKENDS[DEVICE.type]
    parts = {"speed": lambda: speed([names] if arguments.backend else [names[:1], names], arguments.select)}
    if DEVICE.type == "cuda":
        parts |= {"memory": lambda: memory(names[0]), "long": lambda: long_cases(names[0])}
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"cannot run {', '.join(sorted(unknown))} on this machine; it can run {', '.join(parts)}")
    print(f"{torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'CPU'}, torch {torch.__version__}")
    for part in arguments.parts or parts:
        parts[part]()


if __name__ == "__main__":
    main()
