import sys

import pytest

from attncheck.errors import UsageError
from attncheck.loading import load_object


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_files_modules_siblings_and_packages(tmp_path):
    write(tmp_path / "loose/tile_sizes.py", "TILE = 64")
    write(tmp_path / "loose/my-kernel.py", "from tile_sizes import TILE\nclass Op:\n    apply = TILE")
    write(tmp_path / "loaded_package/__init__.py", "TILE = 32")
    write(tmp_path / "loaded_package/kernel.py", "from . import TILE")
    assert load_object("loose/my-kernel.py:Op.apply") == 64
    assert load_object("loaded_package/kernel.py:TILE") == load_object("loaded_package.kernel:TILE") == 32


def test_files_of_one_name_stay_apart_and_replace_no_library(tmp_path):
    library = sys.modules["random"]
    for name in "ab":
        write(tmp_path / name / "random.py", f"who = {name!r}")
    assert [load_object(f"{name}/random.py:who") for name in "ab"] == ["a", "b"]
    assert sys.modules["random"] is library


@pytest.mark.parametrize(
    ("source", "reference", "message"),
    [
        ("", "mine.py", "name the function too"),
        ("", "other.py:f", "no such file"),
        ("", "no_such_module_here:f", "ModuleNotFoundError"),
        ("def attention(): ...", "mine.py:atention", "did you mean 'attention'"),
        ("def f(:", "mine.py:f", "failed on import: SyntaxError"),
        ("def f():\n 1 / 0\nf()", "mine.py:f", r"ZeroDivisionError.* \(at \S*mine.py:3, then \S*mine.py:2\)"),
        ("raise SystemExit(3)", "mine.py:f", r"called exit\(3\)"),
    ],
)
def test_failures_name_the_cause(tmp_path, source, reference, message):
    write(tmp_path / "mine.py", source)
    with pytest.raises(UsageError, match=message):
        load_object(reference)


def test_an_absolute_path_is_found_among_the_files_sent_to_another_machine(tmp_path, monkeypatch):
    write(tmp_path / "sent/elsewhere/sent_mask.py", "size = 8")
    monkeypatch.setenv("ATTNCHECK_SHIPPED", str(tmp_path / "sent"))
    assert load_object("/elsewhere/sent_mask.py:size") == 8
