"""Shipping, spreading work over supervisors that come and go, and `--ray`. test_ci.py has the two-node cluster."""

import importlib.util
import socket
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest
from run.ci_project import RUN, finished, started, survivors, wait_for, write_project

from attncheck.backends.spec import BackendSpec
from attncheck.cases import Case
from attncheck.errors import UsageError
from attncheck.results.model import Environment
from attncheck.results.store import load_report
from attncheck.workers import cluster, pool, shipping
from attncheck.workers.messages import Setup

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
SETUP = Setup({"sdpa-math": BackendSpec.parse("sdpa-math")})


def test_shipping_follows_local_imports_without_running_them(tmp_path, monkeypatch):
    shipped = {
        "src/kernel.py": "import torch, os, sibling\nfrom spaced.inner import x\ndef f():\n import pack.deep\nexit()",
        "src/sibling.py": "import kernel, broken",
        "src/broken.py": "def (",
        "spaced/inner.py": "from . import near",
        "spaced/near.py": "",
        "pack/__init__.py": "",
        "pack/deep/op.cu": "",
        "pack/by_computed_name.py": "import top",
        "top.py": "",
        "masks.py": "",
        "layer.pt": "",
    }
    for name, text in (shipped | {"src/unused.py": "", "spaced/far.py": "", "pack/weights.pt": ""}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [])
    specs = [BackendSpec.parse("src/kernel.py:f"), BackendSpec.parse("sdpa-math")]
    named = shipping.references(specs, [Case(mask="masks.py:band"), Case(values="layer.pt"), Case(mask="random")])
    files = shipping.local_files(named)
    assert {str(path.relative_to(tmp_path)) for path in files} == set(shipped)

    monkeypatch.setattr(shipping, "MAX_BYTES", 10)
    with pytest.raises(UsageError, match=r"exceed the limit.*kernel\.py"):
        shipping.SourceBundle.pack(named)


def test_the_last_item_of_a_lost_actor_goes_to_an_idle_one():
    lost, taken, done = set(), threading.Event(), []

    class Fading(pool.WorkerPool):
        def ready(self, supervisor):
            time.sleep(0.001)
            return supervisor not in lost

    def work(supervisor, item):
        if supervisor == "doomed":
            taken.set()
            while len(done) < 9:
                time.sleep(0.001)
            lost.add(supervisor)
            raise pool.ActorLost
        taken.wait()
        done.append(item)

    team = Fading()
    team.supervisors = ["steady", "doomed"]
    team.each(range(10), work)
    assert lost and Counter(done) == Counter(range(10))


def test_xdists_pools_spread_over_the_gpus_and_share_the_cores(monkeypatch):
    class FourGpus(pool.Supervisor):
        def __init__(self, setup, env, health):
            super().__init__(setup, env, health)
            self.env = env

        def start(self, backend):
            pass

        def environment(self, backend):
            return Environment("cuda"), 4

    monkeypatch.setattr(pool, "Supervisor", FourGpus)
    monkeypatch.setattr(pool, "cores", lambda: 24)
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    pools = [pool.WorkerPool(pool.XdistSlot(number, 8)) for number in range(8)]
    for each in pools:
        each.start(SETUP, 1, 100)
    envs = [supervisor.env for each in pools for supervisor in each.supervisors]
    assert [env.get("CUDA_VISIBLE_DEVICES", "4") for env in envs] == list("45674567")
    assert {env["OMP_NUM_THREADS"] for env in envs} == {"3"}


def test_ray_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UsageError, match=r"--ray needs Ray.*`ray` extra"):
        cluster.RayPool("local").start(SETUP, 1, 1)


def test_an_address_that_does_not_answer():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(UsageError, match=f"no Ray cluster answers at {address}"):
            cluster.RayPool(address).start(SETUP, 1, 1)


@pytest.mark.parametrize("address", ["locl", "127.0.0.1:port", ":1", "127.0.0.1:99999"])
def test_a_malformed_address(address):
    with pytest.raises(UsageError, match="--ray takes HOST:PORT, auto or local"):
        cluster.RayPool(address).start(SETUP, 1, 1)


def test_the_watcher_ends_its_processes_when_its_pipe_closes():
    with subprocess.Popen(["sleep", "60"]) as watched, subprocess.Popen(["sleep", "60"]) as other:
        with cluster.ended_with_us([watched.pid]):
            assert watched.poll() is None
        assert watched.wait(10) == -9 and other.poll() is None
        other.kill()


# Waits while the test looks at the processes.
HOOK = """\
import pathlib, time
here = pathlib.Path(__file__).parent
if q.shape[2] == 24 and not (here / "go").exists():
    (here / "waiting").touch()
    while not (here / "go").exists():
        time.sleep(0.05)
"""
MASKED = """\
import attncheck, torch
from tiles import used_keys

@attncheck.backend(layout="bhsd")
def attention(q, k, v, attn_mask=None):
    used_keys(q, k)
    if q.shape[2] == 5:
        q.no_such_method()
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask)
"""


@needs_ray
def test_a_local_cluster_runs_shipped_files_on_loopback_and_leaves_nothing(tmp_path):
    project = write_project(tmp_path, MASKED)
    (project / "hook.py").write_text(HOOK)
    (project / "masks.py").write_text("def even(b, h, i, j):\n    return j % 2 == 0")
    (project / "ci.toml").write_text('checks = "forward"\ncases = ["q_len=24,mask=masks.py:even", "q_len=5"]')
    options = ("--backend", f"{project}/kernels/mine.py:attention", "--diagnosis-seconds", "0", "--timeout", "300")
    with started(project, *RUN, *options, "--ray", "local", "--out", "out", HOOK=str(project / "hook.py")) as run:
        wait_for(project / "waiting", run)
        processes = run.children(recursive=True)
        commands = [" ".join(process.cmdline()) for process in processes]
        addresses = {
            end.ip for p in (run, *processes) for c in p.net_connections() for end in (c.laddr, c.raddr) if end
        }
        (project / "go").touch()
        status, output = finished(run)
    assert not survivors(processes)
    assert any("raylet" in command for command in commands)
    assert not any(command.split()[1].endswith("dashboard.py") for command in commands if " " in command.strip())
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert status == 1, output
    passed, error = load_report(project / "out").results
    assert passed.status == "pass" and f'File "{project}/kernels/mine.py"' in error.traceback
