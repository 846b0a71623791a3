"""Writing files so that a failure leaves the old one whole."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from attncheck.errors import UsageError


@contextmanager
def explained(action: str, path: Path | str) -> Iterator[None]:
    """Turns the system's refusal, such as a full disk, into a UsageError."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot {action} {path}: {error.strerror or error}") from None


def require_writable(folder: Path) -> None:
    """For a folder that need not exist yet, before the work whose results go there."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not os.path.isdir(nearest):
        raise UsageError(f"cannot write to {folder}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"cannot write to {folder}: {nearest} is read-only")


def write_atomically(path: Path, data: bytes, *, verify: Callable[[Path], object] | None = None) -> None:
    """`verify` sees the new file before it replaces the old one, and may raise."""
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
