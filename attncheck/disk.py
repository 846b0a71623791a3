"""Writes files so that a failure leaves the old one whole."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from attncheck.errors import UsageError


@contextmanager
def explained(action: str, path: Path | str) -> Iterator[None]:
    """Turns an `OSError`, such as a full disk, into a `UsageError` that names the action and the path."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot {action} {path}: {error.strerror or error}") from None


def require_writable(folder: Path) -> None:
    """Raises `UsageError` unless the folder can be written to, or created. Call it before long work."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not os.path.isdir(nearest):
        raise UsageError(f"cannot write to {folder}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"cannot write to {folder}: {nearest} is read-only")


def write_atomically(path: Path, data: bytes, *, verify: Callable[[Path], object] | None = None) -> None:
    """Replaces a file in one step. `verify` gets the new file's path first, and may raise to keep the old one."""
    draft = path.with_name(f".{path.stem}.{os.getpid()}.draft{path.suffix}")
    with explained("write", path):
        try:
            with suppress(FileExistsError):  # opening the draft says "Not a directory", which is plainer
                path.parent.mkdir(parents=True)
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if verify:
                verify(draft)
            draft.replace(path)
        finally:
            with suppress(OSError):
                draft.unlink()
