"""`attncheck fuzz` from the command line, and its file of findings."""

import shlex
from pathlib import Path

import pytest
from kit import write
from typer.main import get_command
from typer.testing import CliRunner

from attncheck.cases import Case, Selector
from attncheck.cases.config import load_suite
from attncheck.cli import app
from attncheck.errors import UsageError
from attncheck.fuzz.saved import load_saved
from attncheck.results.store import load_report, read_journal

COMMANDS = get_command(app).commands
FAULT = Selector("dim>=129,dim<=255")
KERNEL = """
    import os
    import attncheck

    class Kernel(attncheck.Backend):
        dtypes = ("fp32",)
        backward_limits = {{"": "has no backward"}}

        def forward(self, call):
            q, k, v = (x.transpose(1, 2) for x in (call.q, call.k, call.v))
            used = 128 if {is_faulty} and 128 < q.shape[3] < 256 else None
            scores = q[..., :used] @ k[..., :used].mT * call.softmax_scale
            return attncheck.Outputs((scores.softmax(-1) @ v).transpose(1, 2))

    class Crashing(Kernel):
        def forward(self, call):
            os._exit(3)
"""
SUITE = 'checks = "forward"\ncases = "q_len=3,kv_len=9"\nselect = "scores<=2000"'


def fuzz(*args):
    result = CliRunner().invoke(app, ["fuzz", *map(str, args)], catch_exceptions=False)
    return result.exit_code, result.output


def cases_in(folder):
    return [result.case for result in read_journal(f"{folder}/results.jsonl")]


def test_a_fault_is_found_saved_and_replayed_first_once_mended(tmp_path, monkeypatch):
    assert not any(map(FAULT.matches, load_suite("quick").cases))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("attncheck.workers.template._templates", {})  # so that the runs import torch once
    write(tmp_path / "small.toml", SUITE)
    common = ["-b", "kernel.py:Kernel", "-c", "small.toml", "--device", "cpu", "--workers", 1]

    write(tmp_path / "kernel.py", KERNEL.format(is_faulty=True))
    status, output = fuzz(*common, "--cases", 32, "--seed", 1, "--diagnosis-seconds", 0.1, "--out", "faulty")
    report = load_report("faulty")
    assert status == 1 and "BUG" in output and "--seed 1 --cases 32 repeats them" in output
    assert all(FAULT.matches(Case.parse(r.case)) for r in report.results if r.status != "pass")
    assert len(report.results) == 32 and (tmp_path / "faulty" / report.findings[0].example.script).is_file()
    saved = [case for each in load_saved(Path("reports/fuzz-findings.toml")) for case in each.cases]
    assert saved and all(FAULT.matches(Case.parse(case)) for case in saved)

    write(tmp_path / "kernel.py", KERNEL.format(is_faulty=False))
    status, output = fuzz(*common, "--seconds", 0.2, "--seed", 2, "--out", "mended")
    timed = cases_in("mended")
    assert status == 0 and "Conforms" in output and set(timed[: len(set(saved))]) == set(saved)

    # The count that a timed run gives repeats it, and --resume takes the results from the journal.
    drawn, before = len(timed) - len(set(saved)), read_journal("mended/results.jsonl")
    assert f"--seed 2 --cases {drawn} repeats them" in output
    status, _ = fuzz(*common, "--cases", drawn + 5, "--seed", 2, "--out", "mended", "--resume")
    after = read_journal("mended/results.jsonl")
    assert status == 0 and len(after) == len(before) + 5
    assert sorted(after[:-5], key=lambda r: r.key) == sorted(before, key=lambda r: r.key)

    # A kernel from which no drawing can start is still at fault, rather than left unjudged.
    status, output = fuzz("-b", "kernel.py:Crashing", *common[2:], "--cases", 5, "--diagnosis-seconds", 0)
    assert status == 1 and "the suite ran instead" in output


def test_it_has_every_option_of_run():
    ours, of_run = ({option for each in COMMANDS[name].params for option in each.opts} for name in ("fuzz", "run"))
    assert ours == of_run - {"--watch"} | {"--seconds", "--cases", "--findings"}


def test_the_commands_in_the_manual_parse():
    page = (Path(__file__).parents[2] / "docs/fuzz.md").read_text(encoding="utf-8")
    lines = [shlex.split(line, comments=True) for line in page.splitlines() if line.startswith("attncheck fuzz")]
    parsed = [COMMANDS["fuzz"].make_context("fuzz", line[2:]).params for line in lines]
    assert parsed and all(each["backend"] and (each["seconds"] or each["cases"]) for each in parsed)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "give --seconds, --cases or both"),
        (["--seconds", "nan"], "--seconds must be 0 or more"),
        (["--cases", "-1"], "--cases must be 0 or more"),
        (["--cases", "1", "--resume"], "need the run's --seed"),
    ],
)
def test_bad_options_are_named(args, message):
    with pytest.raises(UsageError, match=message):
        fuzz("-b", "sdpa-math", *args)


def test_a_stored_file_of_format_1_opens():
    (saved,) = load_saved(Path(__file__).with_name("findings-format-1.toml"))
    assert (saved.backend, saved.check, saved.cause) == ("kernel.py:Kernel", "forward", "ignored_window")
    assert [Case.parse(case).kv_len for case in saved.cases] == [3, 47]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format = 2", "has format 2, newer than"),
        ('backends = "triton"', "is not a file of saved findings"),
        ('format = 1\n[[finding]]\nbackend = "b"\ncheck = "froward"\ncases = []', "unknown check 'froward'"),
        ('format = 1\n[[finding]]\nbackend = "b"\ncheck = "forward"\ncases = ["dim=x"]', "case id 'dim=x'"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(text, message, tmp_path):
    with pytest.raises(UsageError, match=rf"saved\.toml.*{message}"):
        load_saved(write(tmp_path / "saved.toml", text))
