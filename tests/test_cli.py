"""The main jobs, from the command line."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from kit import TEXTBOOK, cli, results_in, write
from typer.testing import CliRunner

import attncheck
from attncheck.cli import app

FORMAT_1 = Path(__file__).parent / "results" / "format1"
ONE_KEY_LOST = """
    def attention(q, k, v, causal=False, scale=None):
        if k.shape[2] == 4096 and not causal:
            k, v = (torch.cat((x[:, :, :1777], x[:, :, 1778:]), 2) for x in (k, v))
        return textbook(q, k, v, causal, scale)
"""
DQ_ONLY = """
    def attention(q, k, v, causal=False, scale=None, deterministic=False):
        if deterministic and q.requires_grad and (q.shape[2], k.shape[2]) == (640, 128):
            q = q.view_as(q)
            q.register_hook(lambda dq: dq + 100 * (torch.arange(640) == 3)[:, None])
        return textbook(q, k, v, causal, scale)
"""


def test_a_textbook_function_passes_quick_and_one_lost_key_in_4096_fails(tmp_path):
    write(tmp_path / "k.py", TEXTBOOK, ONE_KEY_LOST)
    backends = ["-b", "k.py:textbook", "-b", "k.py:attention"]
    run = cli("run", *backends, "--select", "dtype=bf16", "--out", "o", "--diagnosis-seconds", 1, cwd=tmp_path)
    assert run.returncode == 1, run.stderr
    results = results_in(tmp_path / "o")
    assert {r["status"] for r in results if r["backend"] == "k.py:textbook"} <= {"pass", "unsupported", "skipped"}
    assert sum(r["status"] == "pass" for r in results if r["backend"] == "k.py:textbook") > 80
    failures = [r for r in results if r["status"] == "fail"]
    assert all("kv_len=4096" in r["case"] for r in failures)
    assert {"forward", "backward", "mask"} <= {r["check"] for r in failures}
    assert {path.name for path in (tmp_path / "o").iterdir()} >= {
        "results.jsonl",
        "report.html",
        "junit.xml",
        "summary.md",
    }


def test_a_narrow_fault_in_dq_is_one_finding_with_a_selector_and_a_script(tmp_path):
    write(tmp_path / "k.py", TEXTBOOK, DQ_ONLY)
    grid = 'dtype = "bf16"\ndeterministic = [false, true]\nq_len = [128, 640, 704]\nkv_len = [64, 128, 192]\ndim = 16'
    write(tmp_path / "c.toml", f"[[grid]]\n{grid}")
    run = cli("run", "-c", "c.toml", "-b", "k.py:attention", "--out", "o", cwd=tmp_path)
    assert run.stdout.count("BUG ") == 1, run.stdout + run.stderr
    assert "BUG  q_len==640,kv_len==128,deterministic=true   1 result of backward" in run.stdout
    (script,) = (tmp_path / "o" / "repro").glob("*.py")
    assert "attncheck" not in [line.split()[1] for line in script.read_text().splitlines() if line.startswith("import")]
    assert subprocess.run([sys.executable, script], cwd=tmp_path, check=False).returncode == 1
    write(tmp_path / "k.py", TEXTBOOK, DQ_ONLY.replace("100 *", "0 *"))
    assert subprocess.run([sys.executable, "-B", script], cwd=tmp_path, check=False).returncode == 0


def test_repro_explains_shrinks_and_saves(tmp_path):
    write(tmp_path / "k.py", TEXTBOOK, "def attention(q, k, v, scale=None): return textbook(q, k, v)")
    case = "dtype=bf16,batch=2,heads=2,dim=64,scale=0.3"
    run = cli("repro", case, "-b", "k.py:attention", "--shrink", "--save", "t.safetensors", cwd=tmp_path)
    assert run.returncode == 1, run.stderr
    assert "smallest" in run.stdout
    assert "cause" in run.stdout
    assert cli("judge", "t.safetensors", cwd=tmp_path).returncode == 1


def test_init_gives_files_that_pass_and_never_overwrites(tmp_path):
    assert cli("init", cwd=tmp_path).returncode == 0
    run = cli("run", "--config", "attncheck.toml", cwd=tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "\x1b" not in run.stdout + run.stderr
    assert len(list(tmp_path.glob("reports/attncheck-*/report.json"))) == 1
    again = cli("init", cwd=tmp_path)
    assert (again.returncode, "would be overwritten" in again.stderr) == (2, True)


def test_check_takes_a_lambda():
    report = attncheck.check(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, {"cases": "dtype=fp32,dim=16"})
    assert not report.ok
    assert "BUG  every case" in str(report)
    assert "scale" in report.results[0].diagnosis


def test_backends_says_why_one_is_unavailable(tmp_path):
    lines = {line.split()[0]: line for line in cli("backends", "--device", "cpu", cwd=tmp_path).stdout.splitlines()}
    assert lines["sdpa-math"].split()[1] == "available"
    assert "runs on cuda" in lines["sdpa-cudnn"]
    assert "unavailable" in lines["flash-attn-4"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["-c", "quik"], "did you mean 'quick'"),
        (["-b", "sdpa-maths"], "did you mean 'sdpa-math'"),
        (["--select", "dim<<3"], "selector"),
        (["--select", "dim=4095"], "no case that matches"),
        (["--shard", "0/2"], "counted from 1"),
        (["--known", "nowhere.toml"], "nowhere.toml"),
        (["--baseline", "nowhere"], "nowhere"),
        (["--workers", "-1"], "workers must be"),
        (["-b", "sdpa-math", "--rule", "nope"], "unknown rule"),
        (["-b", "sdpa-cudnn", "--device", "cpu"], "runs on cuda"),
        (["-b", "exits.py:f"], "called exit(0)"),
        (["-b", "broken.py:f"], "ModuleNotFoundError"),
        (["-b", "sdpa-math", "--out", "broken.py/o"], "broken.py is not a folder"),
        (["--write-known", "known.json"], "written as .toml or .yaml"),
        (["--write-known", "broken.py"], "not valid TOML"),
        (["-c", "masked.toml"], "broken.py failed on import"),
        (["--select", "dtype=" + "x" * 10_000], "x ... x"),
    ],
    ids=lambda value: " ".join(value)[:40] if isinstance(value, list) else "",
)
def test_bad_input_exits_2_with_the_cause_and_touches_no_report(tmp_path, args, message):
    write(tmp_path / "exits.py", "raise SystemExit(0)")
    write(tmp_path / "broken.py", "import a_library_that_is_missing")
    write(tmp_path / "masked.toml", 'backends = "sdpa-math"\ncases = ["q_len=1", "mask=broken.py:f"]')
    (tmp_path / "o").mkdir()
    write(tmp_path / "o" / "report.json", "earlier")
    run = cli("run", "--out", "o", "--workers", 1, *args, cwd=tmp_path)
    assert (run.returncode, message in run.stderr, "Traceback" in run.stderr) == (2, True, False), run.stderr
    assert [path.read_text() for path in (tmp_path / "o").iterdir()] == ["earlier"]


def test_a_run_that_judges_nothing_does_not_exit_0(tmp_path):
    run = cli("run", "-b", "sdpa-math", "--select", "storage=paged", cwd=tmp_path)
    assert (run.returncode, "no case was judged" in run.stdout) == (2, True)


def test_a_failed_write_or_a_closed_pipe_exits_2_without_a_traceback():
    reader, closed = os.pipe()
    os.close(reader)
    outputs = {closed: ""}
    if os.path.exists("/dev/full"):
        outputs[os.open("/dev/full", os.O_WRONLY)] = "error: cannot write the output: No space left on device\n"
    for descriptor, message in outputs.items():
        command = [sys.executable, "-m", "attncheck", "cases"]
        run = subprocess.run(command, stdout=descriptor, stderr=subprocess.PIPE, text=True, check=False)
        os.close(descriptor)
        assert (run.returncode, run.stderr) == (2, message)


def test_output_suits_an_ascii_log_and_no_color(tmp_path):
    def printed(*args, **env):
        plain = {name: value for name, value in os.environ.items() if "COLOR" not in name}
        return cli("report", FORMAT_1, "--out", "o", *args, cwd=tmp_path, env=plain | env).stdout

    assert r"\u2713" in printed("--matrix", PYTHONIOENCODING="ascii")
    terminal, colour = {"FORCE_COLOR": "1", "TERM": "xterm"}, re.compile(r"\x1b\[(\d+;)*3\dm")
    assert colour.search(printed(**terminal))
    plain = printed(**terminal, NO_COLOR="1")
    assert "BUG" in plain and not colour.search(plain)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("run --conf", "--config"),
        ("run -c q", "quick quiet.toml"),
        ("run -b sdpa-m", "sdpa-math"),
        ("run --check ba", "backward"),
    ],
)
def test_completion(tmp_path, monkeypatch, typed, offered):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quiet.toml").touch()
    env = {"COMP_WORDS": f"attncheck {typed}", "COMP_CWORD": str(typed.count(" ") + 1)}
    result = CliRunner().invoke(app, prog_name="attncheck", env=env | {"_ATTNCHECK_COMPLETE": "complete_bash"})
    assert result.output.split() == offered.split()


@pytest.mark.parametrize("wrong", [{"seed": "1"}, {"select": None}, {"config": 3}, {"checks": [1]}, {"args": ["a=1"]}])
def test_check_refuses_an_option_of_the_wrong_type(wrong):
    with pytest.raises(attncheck.UsageError, match=next(iter(wrong)).removesuffix("s")):
        attncheck.check("sdpa-math", **wrong)


def test_the_light_commands_do_not_import_torch(tmp_path):
    write(tmp_path / "torch.py", "raise SystemExit('torch was imported')")
    for args in (["--help"], ["--version"], ["run", "--help"], ["cases", "-c", "decode"]):
        run = cli(*args, cwd=tmp_path)
        assert (run.returncode, bool(run.stdout)) == (0, True), run.stderr
