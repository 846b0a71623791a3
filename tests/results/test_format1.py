"""Files of format 1, with made-up results, that every later version must open."""

from pathlib import Path

from msgspec.structs import replace

from attncheck.report.store import write_report
from attncheck.report.terminal import report_text
from attncheck.results.diff import diff
from attncheck.results.known import apply_known
from attncheck.results.known_file import load_known
from attncheck.results.merge import merge, shard_of
from attncheck.results.store import load_report
from attncheck.results.summary import finish

FOLDER = Path(__file__).parent / "format1"


def test_a_format_1_report_and_known_fault_file_open(tmp_path):
    old = load_report(FOLDER)
    listed = apply_known(old, load_known([FOLDER / "known.toml"]))
    assert [each.status for each in listed.results if each.check == "forward"] == ["known", "fixed"]
    assert old.results[0].measurements["out"].worst == (0, 0, 0, 17)
    write_report(listed, tmp_path, baseline=old)
    assert not diff(old, load_report(tmp_path)).regressed


def test_warnings_that_were_stored_without_codes_are_replaced_and_not_repeated(tmp_path, monkeypatch):
    monkeypatch.chdir(FOLDER)  # a warning names the known-fault file
    old = load_report("warnings.json")
    assert list(old.warning_codes.values()) == ["known_stale", "known_fixed", "beyond_fused", "few_judged"]
    assert finish(apply_known(old, load_known(["warnings.toml"]))) == old
    assert finish(apply_known(replace(old, results=[]), [])).warnings == ["failures were not shrunk: interrupted"]
    assert "not installed: jax (see" in report_text(old)
    write_report(old, tmp_path)
    assert load_report(tmp_path) == old


def test_merging_derives_such_warnings_again():
    old = load_report(FOLDER / "warnings.json")
    shards = [
        replace(old, run=replace(old.run, shard=(n, 2)), results=[r for r in old.results if shard_of(r.case, 2) == n])
        for n in (1, 2)
    ]
    assert merge(shards).warnings == [text for text in old.warnings if not text.startswith("known fault at")]


def test_a_warning_is_found_by_its_code_and_not_by_its_words(tmp_path):
    old = load_report(FOLDER)
    other = "known fault of mine was judged on only Mondays"
    write_report(replace(old, warnings=[other, "reworded"], warning_codes={"reworded": "few_judged"}), tmp_path)
    assert finish(apply_known(load_report(tmp_path), [])).warnings == [other]
