"""A user's small project, and the commands that tests run in it."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

from attncheck.results.store import load_report

KERNEL = """\
import torch
from tiles import used_keys


def attention(q, k, v):
    assert q.dtype != torch.float32, "half precision only"
    keys = used_keys(q, k)
    scores = q.float() @ k[:, :, :keys].float().transpose(-1, -2) * q.shape[-1] ** -0.5
    out = scores.softmax(-1) @ v[:, :, :keys].float()
    return out.to(q.dtype)
"""
# Probes use other lengths than the suite's 24 and 40 queries, so a test's hook sees the suite's calls alone.
TILES = """\
import os
import runpy


def used_keys(q, k):
    if "HOOK" in os.environ and q.shape[2] in (24, 40) and k.shape[2] >= 64:
        runpy.run_path(os.environ["HOOK"], {"q": q, "k": k, "source": __file__})
    return k.shape[2] // 64 * 64 or k.shape[2]  # the fault: a last, partial tile is dropped
"""
CONFIG = """\
backends = ["kernels/mine.py:attention"]
checks = ["forward", "backward"]
top_up = true

[[grid]]
dtype = ["fp16", "bf16"]
q_len = [24, 40]
kv_len = [64, 100, 128]
heads = 2
dim = 32

[[grid]]
dtype = "fp32"
q_len = 24
kv_len = 192
batch = 3
dim = 32
"""
RUN = ("run", "--config", "ci.toml", "--device", "cpu", "--workers", "1")
SECONDS = 180  # for anything that should end, on a busy machine


def write_project(folder, kernel=KERNEL):
    (folder / "kernels").mkdir(parents=True, exist_ok=True)
    for name, text in {"kernels/mine.py": kernel, "kernels/tiles.py": TILES, "ci.toml": CONFIG}.items():
        (folder / name).write_text(text)
    return folder


@contextmanager
def started(folder, *args, module="attncheck", **env):
    """The running command. It and whatever it started are ended on the way out."""
    command, env = [sys.executable, "-P", "-m", module, *map(str, args)], os.environ | env
    with psutil.Popen(command, cwd=folder, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
        try:
            yield run
        finally:
            if run.poll() is None:
                end([*run.children(recursive=True), run])


def end(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def finished(run):
    output = run.communicate(timeout=SECONDS)[0]
    return run.returncode, output


def command(folder, *args, **options):
    """Its exit status and output."""
    with started(folder, *args, **options) as run:
        return finished(run)


def wait_for(path, run):
    deadline = time.monotonic() + SECONDS
    while not path.exists():
        assert run.poll() is None, run.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def survivors(processes):
    """Those that are still at work after a while. An orphan may stay a zombie in a container."""

    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 20
    while (left := list(filter(alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    names = [process.cmdline() for process in left]
    end(left)
    return names


def verdicts(folder):
    """A list in the report's order, so that a repeated result shows."""
    return [(*result.key, result.status, result.measurements) for result in load_report(folder).results]
