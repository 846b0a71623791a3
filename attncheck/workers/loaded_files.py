"""Records the files that a worker loads for its kernels, so that `--resume` can tell when one has changed."""

import hashlib
import os
import re
import sys
import sysconfig
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

_PACKAGE = str(Path(__file__).parents[1])
_INSTALLED = re.compile(r"/(site|dist)-packages/")
# What is not the kernel's: the system, the libraries whose versions every report records, and compilers' caches.
_NOT_WATCHED = re.compile(
    r"^/(proc|sys|dev|etc)/|-packages/(torch|triton|numpy|scipy|sympy|mpmath|nvidia)[/.]"
    r"|/(__pycache__|\.triton|torchinductor_[^/]*|[^/]*\.dist-info)/"
)
_WRITES = os.O_WRONLY | os.O_RDWR


def signature(path: str) -> str:
    """Returns text that changes when the file does, or "" if there is no such file."""
    with suppress(OSError):
        if not os.path.isfile(path):
            return ""
        if _INSTALLED.search(path):  # a library has thousands of files, and installing one sets their times
            status = os.stat(path)
            return f"{status.st_size}:{status.st_mtime_ns}"
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


class LoadedFiles:
    """Watches this process from now on. Python cannot remove an audit hook, so only workers make one."""

    def __init__(self) -> None:
        self._home = os.getcwd()
        self._stdlib = sysconfig.get_path("stdlib")
        self._seen = _mapped_files()  # what has been reported, or is not to be
        self._new: set[str] = set()
        self._linked = False  # a shared library was loaded, and with it perhaps others
        sys.addaudithook(self._hear)

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(args[0], int):
            (self._seen if args[2] & _WRITES else self._new).add(os.path.abspath(os.fsdecode(args[0])))
        elif event == "exec" and hasattr(args[0], "co_filename"):  # the source of a module, even if its .pyc was read
            self._new.add(os.path.abspath(args[0].co_filename))
        elif event == "ctypes.dlopen" or (event == "import" and str(args[1]).endswith(tuple(EXTENSION_SUFFIXES))):
            self._linked = True

    def take(self) -> dict[str, str]:
        """Returns the signature of each file loaded since the last call. Paths in the project are relative."""
        if self._linked:
            self._linked = False
            self._new |= _mapped_files()
        fresh = set(self._new) - self._seen
        self._seen |= fresh
        self._new -= self._seen
        signatures = {self._short(path): signature(path) for path in fresh if self._is_watched(path)}
        return {path: text for path, text in signatures.items() if text}

    def _is_watched(self, path: str) -> bool:
        is_pythons_own = path.startswith(self._stdlib) and not _INSTALLED.search(path)
        return not (is_pythons_own or path.startswith(_PACKAGE) or _NOT_WATCHED.search(path))

    def _short(self, path: str) -> str:
        return path.removeprefix(self._home + os.sep) if not _INSTALLED.search(path) else path


def _mapped_files() -> set[str]:
    with suppress(OSError):  # only Linux has this file
        lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
        return {line[line.index("/") :] for line in lines if "/" in line}
    return set()


def source_hash(pickled: bytes, files: dict[str, str]) -> str:
    """Returns a hash of a backend's own Python source, which is the same on every machine."""
    own = sorted(text for path, text in files.items() if path.endswith(".py") and not _INSTALLED.search(path))
    return hashlib.sha256(pickled + "".join(own).encode()).hexdigest()[:16]
