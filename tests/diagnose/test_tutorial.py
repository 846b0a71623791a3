from pathlib import Path

import torch

from attncheck.backends.registry import BackendSpec, load_backend
from attncheck.cases import Case
from attncheck.checks import Trial, run_check
from attncheck.diagnose import diagnose

ROOT = Path(__file__).parents[2]
CASE = Case.parse("dtype=fp16,q_len=1,kv_len=32,heads=2,dim=64")


def trial_of(name):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return Trial(load_backend(BackendSpec.parse(f"{ROOT}/examples/{name}_kernel.py:attention"), device), CASE)


def test_the_bug_is_told_as_the_tutorial_shows_and_the_fix_mends_it():
    buggy = trial_of("buggy")
    found = diagnose(buggy, "forward", run_check(buggy, "forward"))
    assert found.cause == "padding_keys"
    assert found.text in (ROOT / "docs/tutorial.md").read_text()
    assert run_check(trial_of("fixed"), "forward").status == "pass"


def test_the_fix_is_the_one_line_in_the_tutorial():
    buggy, fixed = ((ROOT / f"examples/{name}_kernel.py").read_text().splitlines()[1:] for name in ("buggy", "fixed"))
    (added,) = (line for line in fixed if line not in buggy)
    assert f"+{added}" in (ROOT / "docs/tutorial.md").read_text()
    assert [line for line in fixed if line != added] == buggy
