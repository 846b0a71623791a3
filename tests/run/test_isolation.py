"""Whatever a kernel does costs one case, and leaves nothing behind."""

import dataclasses
import json
import signal
import subprocess
import sys
import time

import psutil
import pytest
from kit import TEXTBOOK, cli, results_in, write

import attncheck
from attncheck.cases.checks import CHECKS

HOSTILE = """
    import ctypes, os, time
    seen = set()

    def attention(q, k, v, causal=False, scale=None):
        keys = k.shape[2]
        print("a kernel may print", flush=True)
        if keys == 11:
            ctypes.string_at(0)
        if keys == 12:
            time.sleep(1000)
        if keys == 14 and 13 in seen:
            os._exit(3)
        if keys == 15:
            return {}["oops"]
        if keys == 16:
            raise SystemExit(0)
        seen.add(keys)
        return textbook(q, k, v, causal, scale)
"""


def config(folder, lengths, checks='["forward"]'):
    return write(folder / "c.toml", f'checks = {checks}\n[[grid]]\ndtype = "bf16"\nq_len = 8\nkv_len = {lengths}')


def test_each_kind_of_breakdown_gets_its_status_and_the_run_finishes(tmp_path):
    write(tmp_path / "k.py", TEXTBOOK, HOSTILE)
    config(tmp_path, list(range(10, 18)))
    options = ["--timeout", 1, "--workers", 1, "--diagnosis-seconds", 0]
    run = cli("run", "-c", "c.toml", "-b", "k.py:attention", "--out", "o", *options, cwd=tmp_path)
    assert run.returncode == 1, run.stderr
    results = results_in(tmp_path / "o")
    assert [r["status"] for r in results] == ["pass", "crash", "timeout", "pass", "crash", "error", "error", "pass"]
    assert "SIGSEGV" in results[1]["reason"]
    assert "k.py" in results[1]["traceback"]
    assert "k.py" in results[2]["traceback"]
    assert [r.get("order_dependent", False) for r in results].index(True) == 4
    assert "a kernel may print" not in run.stdout


HANGS_ONCE = """
    import pathlib, time

    def attention(q, k, v):
        if k.shape[2] == 11 and not (mark := pathlib.Path(__file__).with_suffix(".hung")).exists():
            mark.touch()
            time.sleep(60)
        return textbook(q, k, v)
"""


@pytest.mark.parametrize(("stalls", "status"), [(False, "timeout"), (True, "pass")])
def test_one_hang_counts_unless_the_check_itself_stalls_the_device(tmp_path, monkeypatch, stalls, status):
    assert CHECKS["stream"].stalls_the_device  # which needs a GPU, so `forward` stands in for it
    monkeypatch.setitem(CHECKS, "forward", dataclasses.replace(CHECKS["forward"], stalls_the_device=stalls))
    kernel = write(tmp_path / "k.py", TEXTBOOK, HANGS_ONCE)
    report = attncheck.check(f"{kernel}:attention", config(tmp_path, [10, 11]), workers=1, device="cpu", timeout=1)
    assert [result.status for result in report.results] == ["pass", status]


DIES_WHEN_FREED = """
    import os, weakref

    def attention(q, k, v):
        if k.shape[2] == 11:  # as when a write past the output has damaged the heap
            weakref.finalize((out := textbook(q, k, v)).untyped_storage(), os.abort)
            return out
        return textbook(q, k, v)
"""


def test_a_death_just_after_the_result_is_the_kernels_doing(tmp_path, monkeypatch):
    monkeypatch.setattr("attncheck.run.exploration._TRIAGE_FACTORS", (0, 0))
    kernel = write(tmp_path / "k.py", TEXTBOOK, DIES_WHEN_FREED)
    one_task = config(tmp_path, '11\nlayout = ["contiguous", "sliced"]')
    report = attncheck.check(f"{kernel}:attention", one_task, workers=1, device="cpu")
    assert [(result.status, result.harness_fault) for result in report.results] == [("pass", False), ("crash", False)]


def test_a_backend_that_always_crashes_is_given_up(tmp_path, monkeypatch):
    from attncheck import check
    from attncheck.workers import supervisor

    monkeypatch.setattr(supervisor, "MAX_CRASHES", 1)
    monkeypatch.setattr("attncheck.run.exploration._TRIAGE_FACTORS", (0, 0))
    write(tmp_path / "k.py", "import os\ndef attention(q, k, v): os.abort()")
    report = check(f"{tmp_path}/k.py:attention", config(tmp_path, [8, 9, 10]), workers=1)
    assert [(r.status, "given up" in r.reason) for r in sorted(report.results, key=lambda r: r.status)] == [
        ("crash", False),
        ("skipped", True),
        ("skipped", True),
    ]
    assert not report.ok


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_a_partial_report_and_no_process(tmp_path, ending):
    write(tmp_path / "k.py", TEXTBOOK, HOSTILE)
    config(tmp_path, [9, 10, 12])
    # A shell that runs the tests in the background has SIGINT ignored, and children inherit that.
    main = "from signal import *; signal(SIGINT, default_int_handler); import attncheck.__main__"
    command = [sys.executable, "-c", main, "run", "-c", "c.toml", "-b", "k.py:attention", "--out", "o"]
    journal = tmp_path / "o" / "results.jsonl"
    with subprocess.Popen(command, cwd=tmp_path) as run:
        deadline = time.monotonic() + 120
        while not (journal.exists() and journal.read_text().count("\n") == 2) and time.monotonic() < deadline:
            time.sleep(0.05)
        workers = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(ending)
        assert run.wait(60) == 2
    report = json.loads((tmp_path / "o" / "report.json").read_text())
    assert (report["run"]["stopped"], report["summary"]["pass"]) == ("interrupted", 2)
    assert workers
    assert not any(worker.is_running() for worker in workers)


def test_a_fault_of_the_harness_is_not_the_backends(monkeypatch):
    from attncheck import ref
    from attncheck.results.summary import exit_status
    from attncheck.run.settings import Settings
    from attncheck.run.single import Reproduction

    monkeypatch.setattr(ref, "blocks", lambda problem: 1 / 0)
    report = Reproduction(Settings({"cases": "dim=8"}, ["sdpa-math"], "cpu", checks=["forward"])).run()
    assert [(r.status, r.harness_fault) for r in report.results] == [("skipped", True)]
    assert exit_status(report) == 2


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize(("culprit", "reason"), [("kernel", "backend ran out of memory"), ("truth", "the reference")])
def test_running_out_of_memory_is_a_skip_that_leaves_the_worker_fit(monkeypatch, device, culprit, reason):
    import torch

    from attncheck import ref
    from attncheck.backends.torch.sdpa import Math
    from attncheck.run.settings import Settings
    from attncheck.run.single import Reproduction

    def exhaust(*args, **options):
        if device == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        torch.empty(2**60, dtype=torch.uint8)

    reproduction = Reproduction(Settings({"cases": "dim=8"}, ["sdpa-math"], "cpu", checks=["forward"]))
    with monkeypatch.context() as patch:
        patch.setattr(*((Math, "forward") if culprit == "kernel" else (ref, "blocks")), exhaust)
        (result,) = reproduction.run().results
    assert (result.status, result.harness_fault, reason in result.reason) == ("skipped", False, True)
    assert reproduction.run().ok


@pytest.mark.gpu
def test_an_illegal_access_costs_one_case(tmp_path):
    illegal = """
        def attention(q, k, v, causal=False, scale=None):
            if k.shape[2] == 11:
                k.flatten()[torch.tensor([10**9], device=k.device)]
            return textbook(q, k, v, causal, scale)
    """
    write(tmp_path / "k.py", TEXTBOOK, illegal)
    config(tmp_path, [10, 11, 12])
    assert cli("run", "-c", "c.toml", "-b", "k.py:attention", "--out", "o", cwd=tmp_path).returncode == 1
    assert [r["status"] for r in results_in(tmp_path / "o")] == ["pass", "crash", "pass"]


def test_a_crash_among_references_that_travel_together_costs_one_case(tmp_path, monkeypatch):
    from attncheck import check
    from attncheck.run import plan, session

    monkeypatch.setattr(plan, "_COMMON_REFERENCES", 2)
    monkeypatch.setattr("attncheck.run.exploration._TRIAGE_FACTORS", (0, 0))
    tasks = []
    monkeypatch.setattr(session, "make_tasks", lambda *args: tasks.extend(plan.make_tasks(*args)) or tasks)
    write(tmp_path / "k.py", TEXTBOOK, HOSTILE)
    report = check(f"{tmp_path}/k.py:attention", config(tmp_path, [9, 10, 11, *range(20, 27)]), workers=1)
    assert [len(task.jobs) for task in tasks] == [8, 2]
    assert len(report.results) == 10
    assert [(r.case, r.status) for r in report.results if r.status != "pass"] == [
        ("dtype=bf16,q_len=8,kv_len=11,dim=32", "crash")
    ]


def test_a_supervisor_takes_no_work_until_its_lost_worker_is_replaced(tmp_path):
    from contextlib import closing

    from attncheck.run.plan import make_plan, make_tasks
    from attncheck.run.session import start_pool
    from attncheck.run.settings import Settings
    from attncheck.workers.pool import WorkerPool

    write(tmp_path / "k.py", TEXTBOOK, HOSTILE)
    plan = make_plan(Settings(config(tmp_path, [11, 20]), [f"{tmp_path}/k.py:attention"], workers=1))
    crashing, sound = make_tasks({plan.specs[0].name: plan.core}, plan.specs)
    with closing(WorkerPool()) as pool:
        start_pool(pool, plan)
        supervisor, results = pool.supervisors[0], []
        supervisor.run(crashing, results.append)
        assert not pool.ready(supervisor)
        pool.each([sound], lambda supervisor, task: supervisor.run(task, results.append))
        assert pool.ready(supervisor)
    assert [result.status for result in results if hasattr(result, "status")] == ["crash", "pass"]


def test_a_search_survives_a_crash_runs_it_once_and_does_not_hold_it_against_the_backend(tmp_path):
    from contextlib import closing

    from attncheck.cases import Case
    from attncheck.run.plan import make_plan
    from attncheck.run.session import start_pool
    from attncheck.run.settings import Settings
    from attncheck.search.engine import Experiment, OutOfTime, Search
    from attncheck.workers.drivers import PoolDriver
    from attncheck.workers.pool import WorkerPool

    log = tmp_path / "crashes"
    write(tmp_path / "k.py", TEXTBOOK, HOSTILE.replace("ctypes.string", f"os.system('echo >>{log}'); ctypes.string"))
    plan = make_plan(Settings(config(tmp_path, [20]), [f"{tmp_path}/k.py:attention"], workers=1))
    experiments = [Experiment(Case(q_len=8, kv_len=keys)) for keys in (11, 20, 11)]
    with closing(WorkerPool()) as pool:
        start_pool(pool, plan)
        driver = PoolDriver(pool, plan.specs[0].name)
        assert [seen.result.status for seen in Search(driver).observe(experiments)] == ["crash", "pass", "crash"]
        with pytest.raises(OutOfTime):
            Search(driver, seconds=0).observe(experiments)
    assert log.read_text() == "\n" and not pool.health.crashes


SQUARE_MASK = """
    import time

    def attention(q, k, v):
        if k.shape[2] > 2**14:
            time.sleep(0.4)
            square = torch.ones(k.shape[2] + 999, k.shape[2], dtype=torch.bool) if k.shape[2] % 2 else None
            time.sleep(60)
        return textbook(q, k, v)
"""


def test_a_long_case_that_outgrows_the_machine_is_no_hang(tmp_path):
    kernel = write(tmp_path / "k.py", TEXTBOOK, SQUARE_MASK)
    suite = config(tmp_path, [2**14 + 1, 2**14 + 2])
    report = attncheck.check(f"{kernel}:attention", suite, workers=1, device="cpu", timeout=1.5)
    assert [result.status for result in report.results] == ["skipped", "timeout"]
    assert "too large for this machine" in report.results[0].reason
