"""The examples in the pages on configs, CI and reports, run on a small project, and the interface that they list."""

import inspect
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from kit import write
from typer.main import get_command
from typer.testing import CliRunner

import attncheck
from attncheck import pytest_plugin
from attncheck.cli import app
from attncheck.results.known_file import load_known
from attncheck.results.model import Report
from attncheck.results.store import load_report

DOCS = Path(__file__).parents[1] / "docs"
PAGES = {name: (DOCS / f"{name}.md").read_text(encoding="utf-8") for name in ("configs", "ci", "reports")}
COMMAND = get_command(app)
SUITE = 'backends = "sdpa-math"\nchecks = "forward"\n[grid]\nq_len = [3, 4, 5, 6]\nkv_len = 9'
LIBRARY = """
    import torch
    from torch.nn.functional import scaled_dot_product_attention as sdpa

    def attention(q, k, v):
        return sdpa(q, k, v)

    def my_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, causal):
        offsets = cu_seqlens_q, cu_seqlens_k, cu_seqlens_k
        parts = (x.tensor_split(at[1:-1].tolist()) for x, at in zip((q, k, v), offsets))
        outs = (sdpa(*(x.transpose(0, 1) for x in one), is_causal=causal, enable_gqa=True) for one in zip(*parts))
        return torch.cat([out.transpose(0, 1) for out in outs])
"""


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page])


def commands(page, start):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    return [line for line in lines if line.startswith(start)]


def execute(line):
    program, *args = shlex.split(line, comments=True)
    if program != "attncheck":
        return subprocess.run(line, shell=True, check=True)
    result = CliRunner().invoke(app, args, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def project(tmp_path, monkeypatch):
    """`standard` is made small, since a file comes before a shipped suite of its name."""
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "ci.toml", SUITE)
    write(tmp_path / "standard", SUITE)
    return tmp_path


def test_the_regression_gate(project):
    outputs = [execute(line) for line in commands("ci", ("attncheck", "gzip")) if "--ray" not in line]
    assert len(outputs) == 3 and "No regression: 4 passed" in outputs[-1]


def test_the_shards(project):
    assert "Conforms: 4 passed" in [execute(line) for line in commands("reports", "attncheck")][-1]
    assert len(load_report("whole").results) == 4


def test_the_python_examples(capsys):
    _, run = blocks("configs", "python")
    (loop,) = blocks("reports", "python")
    names = {}
    exec(run, names)
    assert names["report"].summary["pass"] == 2
    names["report"].results[0].status = "fail"
    exec(loop, names)
    assert capsys.readouterr().out.split()[:2] == ["100", "forward"]


def test_the_predicate(project):
    from attncheck.attention.block import Block
    from attncheck.inputs import build_problem

    write(project / "masks.py", blocks("configs", "python")[0])
    problem = build_problem(attncheck.Case.parse("heads=2,mask=masks.py:near"))
    assert Block.whole(problem).visible[0, :, 64].sum(-1).tolist() == [17, 33]


def test_the_case_id_and_the_known_fault(project):
    (case_id,) = re.findall(r"(?m)^dtype=.*", PAGES["configs"])
    assert attncheck.Case.parse(case_id).id == case_id
    (fault,) = load_known([write(project / "known.toml", *blocks("reports", "toml"))])
    assert fault.selectors[0].matches(attncheck.Case.parse("mask=random,kv_len=192"))


def test_the_pytest_examples(pytester, monkeypatch):
    """One session runs the ini file's suite, the test file's suite and the fixture, on a small `quick`."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (ini,), (declared, own), (line,) = blocks("ci", "toml"), blocks("ci", "python"), commands("ci", "pytest")
    pytester.makepyprojecttoml(ini)
    pytester.makepyfile(my_library=LIBRARY, test_declared=declared, test_own=own)
    write(pytester.path / "ci.toml", SUITE)
    write(pytester.path / "known.toml", *blocks("reports", "toml"))
    write(pytester.path / "quick", 'cases = ["q_len=3", "dtype=bf16,batch=3,storage=packed,causal=true"]')
    args = line.replace("-n 8", "-n 0").split()[1:]
    result = pytester.runpytest_subprocess("-p", "attncheck", "-p", "xdist", *args, "-rp", timeout=300)
    result.assert_outcomes(passed=6, skipped=1)
    result.stdout.fnmatch_lines_random(["PASSED*test_conformance*", "PASSED*test_varlen*", "PASSED attncheck::*"])
    assert load_report(pytester.path / "report").summary["pass"] == 4


@pytest.mark.parametrize("page", PAGES)
def test_every_command_and_option_that_is_named_exists(page):
    for line in commands(page, "attncheck"):
        _, name, *args = shlex.split(line, comments=True)
        COMMAND.commands[name].make_context(name, args)
    existing = {o for each in (COMMAND, *COMMAND.commands.values()) for p in each.params for o in p.opts}
    existing |= {f"--attncheck-{name.replace('_', '-')}" for name in ("", *pytest_plugin.OPTIONS)} | {"--lf"}
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", PAGES[page])) <= existing


def test_the_whole_interface_is_documented():
    def missing(names, text):
        return [name for name in names if not re.search(rf"[`( ]{name}[`= ,]", text)]

    def options(*commands):
        return [option for each in commands for p in each.params for option in p.opts if option.startswith("--")]

    assert not missing(options(COMMAND, COMMAND.commands["run"], COMMAND.commands["cases"]), PAGES["configs"])
    assert not missing(options(COMMAND.commands["merge"], COMMAND.commands["report"]), PAGES["reports"])
    assert not missing(options(COMMAND.commands["judge"]), (DOCS / "your-tensors.md").read_text(encoding="utf-8"))
    assert not missing((f"--attncheck-{name.replace('_', '-')}" for name in pytest_plugin.OPTIONS), PAGES["ci"])
    assert not missing(inspect.signature(attncheck.check).parameters, PAGES["configs"].partition("### From Python")[2])
    assert not missing(inspect.signature(attncheck.suite).parameters, PAGES["ci"].partition("`suite` takes")[2])
    assert not missing([*Report.__struct_fields__, "ok"], PAGES["reports"].partition("## In Python")[2])
    manual = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    assert [name for name in attncheck.__all__ if not re.search(rf"(`|attncheck\.){name}\b", manual)] == []
