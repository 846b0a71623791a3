"""A run's folder: the journal, what `--resume` may take from it, and the reproducer scripts."""

import hashlib
import json
import re
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec

from attncheck.report.disk import explained, write_atomically
from attncheck.report.model import BackendInfo, Environment, Report, Result, RunInfo
from attncheck.report.store import read_journal, write_report

JOURNAL = "results.jsonl"
_FINGERPRINTS = "resume.json"
_PREVIOUS = "report.previous.json"
_REPORTS = ("report.json", "report.html", "junit.xml", "summary.md")
_SCRIPT = re.compile(r"[\w.-]+-[0-9a-f]{8}\.py")


def _slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "_", text).strip("_")[-60:] or "run"


def default_folder(config: str, *, resume: bool) -> Path:
    """A new folder under reports/, or for `resume` the newest one of this config."""
    stem = _slug(Path(config).stem)
    earlier = sorted(Path("reports").glob(f"{stem}-[0-9]*/{JOURNAL}"))
    if resume and earlier:
        return earlier[-1].parent
    folder = first = Path("reports") / f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in range(2, 1000):
        if not folder.exists():
            break
        folder = first.with_name(f"{first.name}_{number}")
    return folder


def fingerprint(run: RunInfo, environment: Environment, info: BackendInfo, autotune: str, sources: str) -> str:
    """Everything on which a backend's results depend. Which of the suite's cases are run is not part of it."""
    setup = (run.suite_hash, run.rule, run.assume, run.args, autotune, environment, info, sources)
    return hashlib.sha256(msgspec.json.encode(setup, order="sorted")).hexdigest()


def reusable(folder: Path, fingerprints: Mapping[str, str]) -> tuple[list[Result], list[str]]:
    """The journal's results that still hold, and the backends whose results no longer do."""
    if not (folder / JOURNAL).is_file():
        return [], []
    try:
        earlier = dict(json.loads((folder / _FINGERPRINTS).read_bytes()))
    except (OSError, ValueError, TypeError):
        earlier = {}
    results = {result.key: result for result in read_journal(folder / JOURNAL)}.values()
    stale = {
        result.backend for result in results if fingerprints.get(result.backend) != earlier.get(result.backend, "")
    }
    kept = [result for result in results if result.backend not in stale and not result.harness_fault]
    return kept, sorted(stale & fingerprints.keys())


def begin(folder: Path, fingerprints: Mapping[str, str], kept: list[Result]) -> None:
    """Leaves the journal with only the kept results. At no moment does it claim a result for the wrong setup.

    An earlier report is set aside until `end`: it must neither pass for this run's nor be lost if this run is.
    """
    write_atomically(folder / JOURNAL, b"".join(msgspec.json.encode(result) + b"\n" for result in kept))
    write_atomically(folder / _FINGERPRINTS, json.dumps(dict(fingerprints), indent=1).encode())
    scripts = [path for path in (folder / "repro").glob("*.py") if _SCRIPT.fullmatch(path.name)]
    with explained("write", folder):
        if (folder / "report.json").exists() and not (folder / _PREVIOUS).exists():  # else it is a partial run's
            (folder / "report.json").replace(folder / _PREVIOUS)
        for path in (*(folder / name for name in _REPORTS), *scripts):
            path.unlink(missing_ok=True)


def end(folder: Path, report: Report, baseline: Report | None) -> None:
    try:
        write_report(report, folder, baseline=baseline)
    finally:
        if (folder / "report.json").exists() and not report.run.stopped:
            with explained("write", folder):
                (folder / _PREVIOUS).unlink(missing_ok=True)


def save_script(folder: Path, result: Result, source: str) -> str:
    """Returns its path in the folder. The name is unique across shards."""
    digest = hashlib.sha256(" ".join(result.key).encode()).hexdigest()[:8]
    name = f"repro/{_slug(result.backend)}-{result.check}-{digest}.py"
    write_atomically(folder / name, source.encode())
    return name
