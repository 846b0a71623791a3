import re
import shlex
from pathlib import Path

from judge.plain import cli

PAGE = Path(__file__).parents[2] / "docs" / "your-tensors.md"


def test_the_page_runs_and_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names, printed = {}, []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.S | re.M):
        if language == "python":
            exec(block, names)
        elif language == "text":
            assert block == capsys.readouterr().out
        else:
            printed += [cli(*shlex.split(line)[2:]) for line in block.splitlines()]
    assert [status for status, _ in printed] == [0] * 4
    assert "differ only by rounding" in printed[0][1] and "0 of 3 calls failed" in printed[-1][1]
