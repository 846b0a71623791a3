import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version

triton = pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")


def words(line):
    """Measured errors depend on the machine's arithmetic, so a line is compared without them."""
    return re.sub(r"\d[\d,.e-]*", "0", line).split() if re.match(r"\s*(out|where)\b", line) else line.split()


@pytest.mark.skipif(
    Version(triton.__version__) < Version("3.7") and Version(np.__version__) >= Version("2.4"),
    reason="the standalone script uses Triton's stock interpreter, which in 3.6 needs numpy<2.4",
)
def test_each_command_prints_what_the_page_shows(tmp_path):
    shutil.copytree(ROOT / "examples", examples := tmp_path / "examples")
    (tmp_path / "lengths.toml").write_text(re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1])
    statuses = []
    for language, block in re.findall(r"```(console|diff)\n(.*?)```", PAGE, re.DOTALL):
        if language == "diff":
            shutil.copy(examples / "fixed_kernel.py", examples / "buggy_kernel.py")
            continue
        typed, *shown = block.splitlines()
        _, program, *arguments = shlex.split(typed)
        if program == "attncheck":
            arguments = ["-m", "attncheck", *arguments, *["--workers=1", "--device=cpu"] * (arguments[0] == "run")]
        ran = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, check=False)
        printed = [words(line) for line in ran.stdout.splitlines()]
        assert [line for line in shown if line not in ("", "...") and words(line) not in printed] == [], ran
        statuses.append(ran.returncode)
    assert statuses == [1, 1, 1, 0, 0]


def test_the_fix_is_the_one_line_in_the_tutorial():
    buggy, fixed = ((ROOT / f"examples/{name}_kernel.py").read_text().splitlines()[1:] for name in ("buggy", "fixed"))
    (added,) = (line for line in fixed if line not in buggy)
    assert f"+{added}" in PAGE
    assert [line for line in fixed if line != added] == buggy
