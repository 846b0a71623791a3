import errno
import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from report.samples import CASES, report, result, results

from attncheck.errors import UsageError
from attncheck.report.store import schema, write_report
from attncheck.results import store
from attncheck.results.model import Measurement, Picture
from attncheck.results.store import Journal, load_report, read_journal

FILES = ["junit.xml", "report.html", "report.json", "summary.md"]
SCHEMA = Path(__file__).parents[2] / "docs" / "report.schema.json"
PICTURE = Picture("mask", "keys", "query", "key", (2, 2), ["1+", "-1"])
SMALL = report(results(lambda case: case.kv_len == 64, cases=CASES[:12], pictures=[PICTURE]), shard=(1, 2))


def test_a_journal_cut_anywhere_keeps_its_whole_lines_and_goes_on(tmp_path):
    path, listed = tmp_path / "results.jsonl", [result(case, "error", reason="naïve") for case in CASES[:3]]
    with Journal(path) as journal:
        journal.append(listed[:2])
        assert read_journal(path) == listed[:2]
    data = path.read_bytes()
    for size in range(len(data)):
        path.write_bytes(data[:size])
        whole = listed[: data[:size].count(b"\n")]
        assert read_journal(path) == whole
        with Journal(path) as journal:
            journal.append(listed[2:])
        assert read_journal(path) == whole + listed[2:]


def test_damage_inside_a_journal_is_named(tmp_path):
    (tmp_path / "j").write_text('{"backend": 1}\n')
    with pytest.raises(UsageError, match="line 1 is not a result"):
        read_journal(tmp_path / "j")


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_a_journal_that_cannot_grow_says_so_and_stays_whole(tmp_path):
    code = """
import resource, sys
from attncheck.results.store import Journal, Result
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
with Journal(sys.argv[1]) as journal:
    for number in range(100):
        journal.append([Result("mine", f"seed={number}", "forward", "pass")])
"""
    done = subprocess.run([sys.executable, "-B", "-c", code, tmp_path / "j"], capture_output=True, text=True)
    assert "UsageError: cannot write" in done.stderr
    assert (tmp_path / "j").read_bytes().endswith(b"\n")
    assert len(read_journal(tmp_path / "j")) > 10


def test_a_report_opens_from_its_folder_its_file_or_a_gzip(tmp_path):
    write_report(SMALL, tmp_path / "run")
    assert sorted(os.listdir(tmp_path / "run")) == FILES
    (tmp_path / "report.json.gz").write_bytes(gzip.compress((tmp_path / "run/report.json").read_bytes()))
    for name in ("run", "run/report.json", ".", "report.json.gz"):
        assert load_report(tmp_path / name) == SMALL


def test_odd_reports_can_be_written(tmp_path):
    write_report(report([]), tmp_path)
    assert load_report(tmp_path).results == []
    infinite = {"out": Measurement(False, float("nan"), float("inf"), 1.0, sigmas=float("inf"))}
    listed = [result(case, "fail", measurements=infinite) for case in (CASES[0], "dump.safetensors")]
    write_report(report([*listed, result(CASES[1])]), tmp_path, baseline=SMALL)
    assert load_report(tmp_path).results[0].measurements["out"].max_error is None


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is truncated"),
        (b'{"format": 1, "results": [{"backend": "mi', "is truncated"),
        (gzip.compress(b'{"format": 1, "results": []}')[:-9], "is truncated"),
        (b'{"format": 2, "results": "anything"}', "format 2, newer.*upgrade"),
        (b'{"format": 2}', "format 2, newer.*upgrade"),
        (b'{"name": "package"}', "not an attncheck report"),
        (b'{"format": 1}', "not an attncheck report"),
        (b"<html>", "not an attncheck report"),
        (b'{"a":' * 100_000, "not an attncheck report"),
        (b'{"format": 1, "results": [{"backend": "\xff"}]}', "not an attncheck report"),
        (b'{"format": 1, "results": [{"backend": "a", "case": "b", "check": "c", "status": "ok"}]}', r"results\[0\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_report_is_refused_by_name(tmp_path, data, message):
    (tmp_path / "report.json").write_bytes(data)
    with pytest.raises(UsageError, match=f"report.json.*{message}"):
        load_report(tmp_path)


def test_a_missing_or_huge_report_is_refused(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="No such file"):
        load_report(tmp_path / "absent")
    (tmp_path / "results.jsonl").touch()
    with pytest.raises(UsageError, match="--resume"):
        load_report(tmp_path)
    monkeypatch.setattr(store, "MAX_BYTES", 2**20)
    (tmp_path / "report.json.gz").write_bytes(gzip.compress(b"{" + b" " * 2**21))
    with pytest.raises(UsageError, match="limit of 1 MiB"):
        load_report(tmp_path)


@pytest.mark.parametrize("room", [0, 1])
def test_a_full_disk_loses_nothing(tmp_path, monkeypatch, room):
    write_report(SMALL, tmp_path)
    page, newer, written = (tmp_path / "report.html").read_bytes(), report([result(CASES[0])]), []

    def fsync(descriptor):
        if len(written) == room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written.append(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(UsageError, match="No space left"):
        write_report(newer, tmp_path)
    assert load_report(tmp_path) == (newer if room else SMALL)
    assert sorted(os.listdir(tmp_path)) == FILES
    assert (tmp_path / "report.html").read_bytes() == page


def test_an_unwritable_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"cannot write .*file/out/report\.json"):
        write_report(SMALL, tmp_path / "file" / "out")
    with pytest.raises(UsageError, match="cannot write"), Journal(tmp_path / "file" / "results.jsonl"):
        pass


def test_the_published_schema_is_current_and_describes_reports(tmp_path):
    published = json.loads(SCHEMA.read_text(encoding="utf-8"))
    assert published == schema(), "docs/reports.md has the command that writes it again"
    write_report(SMALL, tmp_path)
    written = json.loads((tmp_path / "report.json").read_text())
    validator = jsonschema.Draft202012Validator(published)
    validator.validate(written)
    written["results"][0]["status"] = "fine"
    assert not validator.is_valid(written)
