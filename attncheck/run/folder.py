"""A run's folder: the journal, what `--resume` may take from it, and the reproducer scripts."""

import fcntl
import hashlib
import itertools
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from attncheck.disk import explained, require_writable, write_atomically
from attncheck.errors import UsageError
from attncheck.report.store import write_report
from attncheck.results.model import BackendInfo, Environment, Report, Result, RunInfo
from attncheck.results.store import read_journal
from attncheck.workers.loaded_files import signature

JOURNAL = "results.jsonl"
_DEPENDENCIES = "resume.json"
_LOCK = ".lock"
_PREVIOUS = "report.previous.json"
_REPORTS = ("report.json", "report.html", "junit.xml", "summary.md")
_SCRIPT = re.compile(r"[\w.-]+-[0-9a-f]{8}\.py")


def _slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "_", text).strip("_")[-60:] or "run"


@contextmanager
def default_folder(config: str, *, resume: bool) -> Iterator[Path]:
    """Gives a new folder under reports/, or for `resume` the newest one of this config.

    A new one is made at once, so that runs which start together get one each. It is removed if it stays empty.
    """
    stem = _slug(Path(config).stem)
    if resume and (earlier := sorted(Path("reports").glob(f"{stem}-[0-9]*/{JOURNAL}"))):
        yield earlier[-1].parent
        return
    folder = first = Path("reports") / f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    require_writable(folder)
    with explained("write", folder):
        for number in itertools.count(2):
            with suppress(FileExistsError):
                folder.mkdir(parents=True)
                break
            folder = first.with_name(f"{first.name}_{number}")
    try:
        yield folder
    finally:
        with suppress(OSError):
            os.removedirs(folder)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other runs out of the folder. The system releases the lock however this process ends."""
    with ExitStack() as stack:
        with explained("write", folder):
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((folder / _LOCK).open("w"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"another run is writing to {folder}; give this one an --out of its own") from None
        yield


class Dependencies(msgspec.Struct):
    """Everything on which one backend's results depend. Which of the suite's cases are run is not part of it."""

    setup: str  # a hash of the settings, the environment and the backend's description
    files: dict[str, str] = {}  # those that workers loaded for it, with their signatures


def setup_hash(run: RunInfo, environment: Environment, info: BackendInfo, autotune: str) -> str:
    setup = (run.suite_hash, run.rule, run.assume, run.args, autotune, environment, info)
    return hashlib.sha256(msgspec.json.encode(setup, order="sorted")).hexdigest()


def reusable(folder: Path, current: dict[str, Dependencies]) -> tuple[list[Result], list[str]]:
    """Returns the journal's results that still hold, and the backends whose results no longer do.

    The files behind the results that hold are added to `current`.
    """
    if not (folder / JOURNAL).is_file():
        return [], []
    try:
        earlier = msgspec.json.decode((folder / _DEPENDENCIES).read_bytes(), type=dict[str, Dependencies])
    except (OSError, msgspec.DecodeError):
        earlier = {}
    unchanged = {
        name: old
        for name, old in earlier.items()
        if name in current
        and old.setup == current[name].setup
        and all(signature(path) == text for path, text in old.files.items())
    }
    current |= unchanged
    results = {result.key: result for result in read_journal(folder / JOURNAL)}.values()
    kept = [result for result in results if result.backend in unchanged and not result.harness_fault]
    return kept, sorted(({result.backend for result in results} & current.keys()) - unchanged.keys())


def save_dependencies(folder: Path, dependencies: Mapping[str, Dependencies]) -> None:
    write_atomically(folder / _DEPENDENCIES, msgspec.json.format(msgspec.json.encode(dependencies), indent=1))


def begin(folder: Path, dependencies: Mapping[str, Dependencies], kept: list[Result]) -> None:
    """Leaves the journal with only the kept results. At no moment does it claim a result for the wrong setup.

    An earlier report is set aside until `end`: it must neither pass for this run's nor be lost if this run is.
    """
    write_atomically(folder / JOURNAL, b"".join(msgspec.json.encode(result) + b"\n" for result in kept))
    save_dependencies(folder, dependencies)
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
    """Writes a script and returns its path in the folder. The name is unique across shards."""
    digest = hashlib.sha256(" ".join(result.key).encode()).hexdigest()[:8]
    name = f"repro/{_slug(result.backend)}-{result.check}-{digest}.py"
    write_atomically(folder / name, source.encode())
    return name
