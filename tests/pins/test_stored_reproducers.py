"""Reproducers that version 0.1.0 wrote with `attncheck repro --script` still run. They are never regenerated."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parent / "reproducers"


@pytest.mark.parametrize(("mended", "status"), [("", 1), ("yes", 0)], ids=["faulty", "mended"])
@pytest.mark.parametrize("name", ["standalone", "call_through_attncheck", "check_through_attncheck"])
def test_a_reproducer_exits_with_0_only_once_the_fault_is_mended(name, mended, status, monkeypatch):
    monkeypatch.setenv("KERNEL_IS_MENDED", mended)
    monkeypatch.syspath_prepend(FOLDER)
    if name == "standalone":
        monkeypatch.setitem(sys.modules, "attncheck", None)  # makes an import of it fail
    with pytest.raises(SystemExit) as stopped, torch.random.fork_rng(devices=[]):
        runpy.run_path(str(FOLDER / f"{name}.py.txt"), run_name="__main__")
    assert stopped.value.code == status
