"""A run neither loses nor wrongly reuses a result, and does not blame the kernel for its surroundings."""

import subprocess
import sys

import pytest
from kit import TEXTBOOK, cli, results_in, write

from attncheck import UsageError, check
from attncheck.backends.spec import read_specs
from attncheck.run import folder

CONFIG = 'checks = ["forward", "backward"]\n[[grid]]\nq_len = 8\nkv_len = [8, 9, 10, 11]'
RUN = ("run", "-c", "c.toml", "--workers", 1, "--diagnosis-seconds", 0, "--out", "o")


def test_a_leak_a_flood_of_output_and_a_kill_from_outside_cost_no_result(tmp_path):
    troubled = """
        import os, pathlib, signal
        calls = []

        def attention(q, k, v):
            keys, mark = k.shape[2], pathlib.Path(__file__).with_name("killed")
            calls.append(keys)
            if keys == 8:
                os.write(1, bytes(2**23))
            if keys == 9 and not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if keys == 11 and 10 in calls:
                raise MemoryError
            return textbook(q, k, v) * (2 if keys == 11 else 1)
    """
    write(tmp_path / "k.py", TEXTBOOK, troubled)
    write(tmp_path / "c.toml", CONFIG)

    command = f"ulimit -f 4096; {sys.executable} -m attncheck {' '.join(map(str, RUN))} -b k.py:attention"
    run = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, check=False)
    assert run.returncode == 1, run.stderr
    statuses = {(r["case"].split(",")[2], r["status"]) for r in results_in(tmp_path / "o")}
    assert statuses == {("kv_len=8", "pass"), ("kv_len=9", "pass"), ("kv_len=10", "pass"), ("kv_len=11", "fail")}


@pytest.mark.skipif(sys.platform != "linux", reason="builds a shared library")
def test_resume_notices_a_library_that_the_kernel_loads_late(tmp_path):
    late = """
        import ctypes, os

        def attention(q, k, v):
            factor = ctypes.CDLL(os.path.abspath("factor.so")).factor() if k.shape[2] == 11 else 1
            return textbook(q, k, v) * factor
    """
    write(tmp_path / "k.py", TEXTBOOK, late)
    write(tmp_path / "c.toml", CONFIG)
    endings = []
    for factor in (1, 2):
        source = f"int factor(void) {{ return {factor}; }}"
        subprocess.run(["cc", "-shared", "-xc", "-ofactor.so", "-"], input=source, text=True, cwd=tmp_path, check=True)
        endings.append(cli(*RUN, "-b", "k.py:attention", "--resume", cwd=tmp_path))
    assert [run.returncode for run in endings] == [0, 1]
    assert "reused nothing" in endings[1].stdout


def test_each_users_backend_has_a_worker_and_a_name_of_its_own(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        write(tmp_path / name / "k.py", TEXTBOOK)
    specs = read_specs([f"{tmp_path}/a/k.py:textbook", f"{tmp_path}/b/k.py:textbook", "sdpa-math", "triton"], {})
    assert len({spec.name for spec in specs}) == 4
    assert len({spec.entry.worker for spec in specs}) == 3


def test_two_runs_cannot_share_a_folder(tmp_path):
    with folder.locked(tmp_path), pytest.raises(UsageError, match="another run is writing"):
        check("sdpa-math", {"cases": "dim=8"}, out=tmp_path, workers=1)


def test_runs_that_start_together_get_a_default_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with folder.default_folder("quick", resume=False) as a, folder.default_folder("quick", resume=False) as b:
        assert a != b
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_stdout_is_not_the_kernels_fault(tmp_path):
    command = f"{sys.executable} -m attncheck cases -c quick >/dev/full 2>&1"
    assert subprocess.run(command, shell=True, cwd=tmp_path, check=False).returncode == 2
