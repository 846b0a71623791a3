import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from attncheck.cli import app

DOCS = Path(__file__).parents[2] / "docs"


def run_page(name, capsys):
    """Runs a page's examples, and returns each command's exit status and output."""
    names, printed = {}, []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", (DOCS / name).read_text(encoding="utf-8"), re.S | re.M):
        if language == "python":
            exec(block, names)
        elif language == "text":
            assert block == capsys.readouterr().out
        else:
            results = [CliRunner().invoke(app, shlex.split(line, comments=True)[1:]) for line in block.splitlines()]
            printed += [(result.exit_code, result.output) for result in results]
    return printed


def test_the_page_on_tensors(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    printed = run_page("your-tensors.md", capsys)
    assert [status for status, _ in printed] == [0] * 3 and "differ only by rounding" in printed[0][1]


def test_the_page_on_models(tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers", reason="transformers is not installed; .ci/optional runs this test")
    monkeypatch.chdir(tmp_path)
    (judged, _), (differs, text) = run_page("your-model.md", capsys)
    shown = re.findall(r"(?m)^> (.*)", (DOCS / "your-model.md").read_text(encoding="utf-8"))
    assert (judged, differs) == (0, 1) and shown and all(line.rstrip("\\") in text for line in shown)
