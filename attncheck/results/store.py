"""Reads and writes a run's journal and its `report.json`."""

import gzip
import mmap
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import msgspec

from attncheck.disk import explained
from attncheck.errors import UsageError
from attncheck.results.migration import with_reason_codes
from attncheck.results.model import FORMAT, Report, Result

MAX_BYTES = 2**31  # of a report, unpacked: about three million results
_GZIP_MAGIC = b"\x1f\x8b"
_READ_BYTES = 2**24


class _Header(msgspec.Struct):
    """The fields that tell a report from other JSON, and show whether it needs a migration."""

    format: int
    results: msgspec.Raw = msgspec.Raw()
    warning_codes: msgspec.Raw = msgspec.Raw()


class Journal:
    """Appends each result to `results.jsonl` at once, one a line and without buffering."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def __enter__(self) -> Self:
        with explained("write", self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a+b", buffering=0)
            self._drop_torn_line()
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def append(self, results: Iterable[Result]) -> None:
        unwritten = memoryview(b"".join(_encode(result) + b"\n" for result in results))
        with explained("write", self.path):
            try:
                while unwritten:
                    unwritten = unwritten[self._file.write(unwritten) :]
            except OSError:
                self._drop_torn_line()
                raise

    def _drop_torn_line(self) -> None:
        if os.fstat(self._file.fileno()).st_size:
            with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                whole = data.rfind(b"\n") + 1
            self._file.truncate(whole)


def read_journal(path: str | os.PathLike[str]) -> list[Result]:
    """Returns the results in a journal. A last line that a killed run left unfinished is ignored."""
    decoder = msgspec.json.Decoder(Result)
    results = []
    with explained("read", Path(path)), open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.endswith(b"\n") and line.strip():
                    results.append(decoder.decode(line))
            except (ValueError, msgspec.DecodeError) as error:
                raise UsageError(f"{path}: line {number} is not a result: {error}") from None
    return results


def load_report(path_or_dir: str | os.PathLike[str]) -> Report:
    """Loads the report in a run's folder, a `report.json` or a `report.json.gz`."""
    path = _locate(Path(path_or_dir))
    data = _read(path)
    try:
        header = msgspec.json.decode(data, type=_Header)
        if header.format == FORMAT and header.results:
            report = msgspec.json.decode(data, type=Report)
            return report if header.warning_codes else with_reason_codes(report)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        problem = "is truncated" if "truncated" in str(error) else f"is not an attncheck report: {error}"
        raise UsageError(f"{path} {problem}") from None
    if header.format > FORMAT:
        raise UsageError(f"{path} has format {header.format}, newer than this version's {FORMAT}; upgrade attncheck")
    raise UsageError(f"{path} is not an attncheck report: it holds no results of format {FORMAT}")


def _locate(path: Path) -> Path:
    with explained("read", path):
        if not path.is_dir():
            return path
        for name in ("report.json", "report.json.gz"):
            if (path / name).exists():
                return path / name
        unfinished = (path / "results.jsonl").exists()
    raise UsageError(f"{path} holds no report.json" + ("; finish its run with --resume" if unfinished else ""))


def _read(path: Path) -> bytearray:
    data = bytearray()
    with explained("read", path), path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        try:
            while chunk := stream.read(_READ_BYTES):
                data += chunk if data else chunk.removeprefix(b"\xef\xbb\xbf").lstrip()
                if data and not data.startswith(b"{"):
                    raise UsageError(f"{path} is not an attncheck report: it does not hold a JSON object")
                if max(len(data), path.stat().st_size) > MAX_BYTES:
                    raise UsageError(f"{path} is larger than the limit of {MAX_BYTES >> 20:,} MiB")
        except (EOFError, zlib.error):
            raise UsageError(f"{path} is truncated or damaged") from None
    return data


def encode_report(report: Report) -> bytes:
    """Returns the report as indented JSON with one result a line, which suits grep and line diffs."""
    fields = {name: value for name, value in msgspec.structs.asdict(report).items() if name != "results"}
    head = msgspec.json.format(_encode(fields | {"results": []}), indent=1)
    return head[: head.rindex(b"[")] + b"[\n" + b",\n".join(map(_encode, report.results)) + b"\n]}\n"


def _encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # a lone surrogate, as in a message that quotes undecodable bytes
        return msgspec.json.encode(_encodable(msgspec.to_builtins(value)))


def _encodable(value: Any) -> Any:
    match value:
        case str():
            return value.encode(errors="backslashreplace").decode()
        case dict():
            return {_encodable(key): _encodable(item) for key, item in value.items()}
        case list() | tuple():
            return [_encodable(item) for item in value]
    return value
