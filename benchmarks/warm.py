"""Warm verdicts beside `attncheck run`: python benchmarks/warm.py [--kernel torch|triton] [--candidates 500].

The first part edits a correct kernel several times. It times `attncheck run` from the shell on the last edit, and
`attncheck serve` from each request to its answer, after a pause in which a person would be editing. No edit changes
a Triton kernel's own source, so only the first answer includes compiling, and `run` finds Triton's cache filled.

The second part sends candidates without a pause: a tenth crash, a third are wrong, and the rest are right. Memory is
the proportional set size of the server and all its processes, and on a GPU also what the device reports as used.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ATTNCHECK = [sys.executable, "-m", "attncheck"]
TORCH_KERNEL = """
import ctypes
import torch

def attention(q, k, v, causal=False, scale=None):
    assert q.dtype in (torch.float16, torch.bfloat16) and q.shape[-1] in (64, 128), "not supported"
    keys, values = (x.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = q.float() @ keys.transpose(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        scores = scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(), -torch.inf)
    {fault}
    return (scores.softmax(-1) @ (values * {gain}) / {gain}).to(q.dtype)
"""
TRITON_KERNEL = Path(__file__).parents[1] / "examples" / "fixed_kernel.py"
FAULTS = {
    "right": "pass",
    "wrong": "scores = scores * 1.5",
    "crashing": "if k.shape[2] == 65: ctypes.string_at(0)",
}
VERDICTS = {"right": "conforms", "wrong": "fails", "crashing": "fails"}
SMALL_SUITE = {
    "checks": ["forward", "backward"],
    "grid": {
        "dtype": ["fp16", "bf16"],
        "dim": 64,
        "q_len": [17, 64],
        "kv_len": [64, 65],
        "causal": ["none", "top_left"],
    },
}
MEMORY_SAMPLES = 5


def source_of(kernel, edit, kind="right"):
    if kernel == "triton":
        return f"{TRITON_KERNEL.read_text()}\n\nEDIT = {edit}\n"
    return TORCH_KERNEL.format(fault=FAULTS[kind], gain=1 + edit / 997)  # each edit rounds in another way


@contextmanager
def server(folder, options):
    """Yields the process, and a function from a request to its answer and the seconds that it took."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    started = time.perf_counter()
    with subprocess.Popen([*ATTNCHECK, "serve", *options], cwd=folder, text=True, **pipes) as process:
        if not (first := process.stderr.readline()).startswith("ready"):
            sys.exit(first + process.stderr.read())
        print(f"serve is {first.partition(', with seed')[0]} after {time.perf_counter() - started:.1f} s", flush=True)

        def ask(request):
            sent = time.perf_counter()
            print(json.dumps(request), file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                sys.exit(process.stderr.read())
            return json.loads(line), time.perf_counter() - sent

        yield process, ask


def edited_kernel(ask, folder, options, args):
    path, request, times = folder / "edited.py", {"backend": "edited.py:attention", "config": args.config}, []
    for edit in range(args.edits + 1):
        path.write_text(source_of(args.kernel, edit))
        answer, seconds = ask(request)
        label = f"edit {edit}" if edit else "first verdict, which computes the references"
        print(f"{label}: {seconds:.2f} s. {answer['feedback'].partition('. Within')[0]}", flush=True)
        times.append(seconds)
        time.sleep(args.pause)
    started = time.perf_counter()
    command = [*ATTNCHECK, "run", "--backend", request["backend"], "--config", args.config, *options]
    status = subprocess.run(command, cwd=folder, capture_output=True, check=False).returncode
    cold, warm = time.perf_counter() - started, statistics.median(times[1:])
    print(f"run: {cold:.2f} s, exit {status}. Warm, the median: {warm:.2f} s, which is {cold / warm:.1f}x as fast")
    if answer["verdict"] != ("conforms", "fails", "inconclusive")[status]:
        sys.exit("the verdicts differ")


def memory_of(process):
    """Returns the memory and the open files of the server, and the memory of all its processes, as text."""
    root, sizes = psutil.Process(process.pid), []
    for each in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            sizes.append(each.memory_full_info().pss / 2**20)
    text = f"server {sizes[0]:.0f} MiB and {root.num_fds()} open files; {len(sizes)} processes {sum(sizes):.0f} MiB"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader"]
        text += f"; GPU {', '.join(subprocess.check_output(query, text=True).splitlines())}"
    return text


def many_candidates(process, ask, folder, args):
    counts, times, unexpected = Counter(), {kind: [] for kind in FAULTS}, []
    step = max(args.candidates // MEMORY_SAMPLES, 1)
    for number in range(1, args.candidates + 1):
        kind = "crashing" if number % 10 == 5 else "wrong" if number % 3 == 0 else "right"
        (folder / f"candidate_{number}.py").write_text(source_of("torch", number, kind))
        answer, seconds = ask({"backend": f"candidate_{number}.py:attention", "config": SMALL_SUITE})
        counts[answer["verdict"]] += 1
        times[kind].append(seconds)
        if answer["verdict"] != VERDICTS[kind]:
            unexpected.append(f"candidate {number} is {kind}: {answer['feedback']}")
        if number % step == 0:
            time.sleep(args.pause)  # so that every sample finds the same workers waiting
            print(f"after {number}: {memory_of(process)}", flush=True)
    medians = ", ".join(f"{len(own)} {kind} {statistics.median(own):.2f} s" for kind, own in times.items() if own)
    print(f"{args.candidates} candidates in {sum(map(sum, times.values())):.0f} s: {dict(counts)}. Medians: {medians}")
    if unexpected:
        sys.exit("\n".join(unexpected))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kernel", choices=["torch", "triton"], default="torch", help="the one that is edited")
    parser.add_argument("--config", default="quick", help="for the edited kernel")
    parser.add_argument("--edits", type=int, default=3, help="0 leaves the first part out")
    parser.add_argument("--candidates", type=int, default=500, help="0 leaves the second part out")
    parser.add_argument("--pause", type=float, default=3.0, help="seconds")
    parser.add_argument("--workers", default="0")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    options = ["--workers", args.workers, "--device", args.device, "--seed", "0"]
    with tempfile.TemporaryDirectory() as name, server(Path(name), options) as (process, ask):
        if args.edits:
            edited_kernel(ask, Path(name), options, args)
        if args.candidates:
            many_candidates(process, ask, Path(name), args)


if __name__ == "__main__":
    main()
