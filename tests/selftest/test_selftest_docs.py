import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from attncheck.cli import app
from attncheck.selftest.catalogue import CORRECT, FAULTS

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/selftest.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("command", re.findall(r"^attncheck (selftest.*)", PAGE, re.MULTILINE))
def test_each_command_runs(command, tmp_path, monkeypatch):
    """Runs each command on a suite of one case, so faults escape and it exits with 1."""
    monkeypatch.chdir(tmp_path)
    Path("one.toml").write_text('checks = ["forward"]\ncases = ["q_len=3,kv_len=5,dim=16"]')
    result = CliRunner().invoke(app, [*shlex.split(command, comments=True), "--config", "one.toml", "--no-peers"])
    assert (result.exit_code, "0 false alarms" in result.output) == (1, True), result.output


def test_the_page_describes_the_catalogue_as_it_is():
    assert [name for name in CORRECT if f"`{name}`" not in PAGE] == []
    assert f"{sum(not fault.gpu for fault in FAULTS.values())} faulty kernels and {len(CORRECT)} correct" in PAGE
    example = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
    assert example in (ROOT / "attncheck/selftest/faults/mask_geometry.py").read_text(encoding="utf-8")
