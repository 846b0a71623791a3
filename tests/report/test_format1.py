"""Files of format 1, with made-up results, that every later version must open."""

from pathlib import Path

from attncheck.report.store import write_report
from attncheck.results.diff import diff
from attncheck.results.known import apply_known
from attncheck.results.known_file import load_known
from attncheck.results.store import load_report

FOLDER = Path(__file__).parent / "format1"


def test_a_format_1_report_and_known_fault_file_open(tmp_path):
    old = load_report(FOLDER)
    listed = apply_known(old, load_known([FOLDER / "known.toml"]))
    assert [each.status for each in listed.results if each.check == "forward"] == ["known", "fixed"]
    assert old.results[0].measurements["out"].worst == (0, 0, 0, 17)
    write_report(listed, tmp_path, baseline=old)
    assert not diff(old, load_report(tmp_path)).regressed
