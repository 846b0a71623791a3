"""Finds the user's files that a run depends on, and copies them to another machine.

Imports are read from the source and never run, since the machine that starts a run may lack the kernel's libraries.
"""

import ast
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from attncheck.backends.spec import BackendSpec
from attncheck.cases import Case
from attncheck.cases.axes import FILE_AXES, names_file
from attncheck.disk import explained
from attncheck.errors import UsageError

MAX_BYTES = 2**30  # of a bundle, which is held in memory and copied to every actor
_NEVER_SHIPPED = ("attncheck", "torch", "triton")  # even from a checkout: every node has them, in one version
# What a package may compile or read when it runs. Its other files, such as checkpoints, stay behind.
_PACKAGE_SUFFIXES = (".py", ".so", ".cu", ".cuh", ".cpp", ".cc", ".c", ".h", ".hpp", ".hip", ".ptx", ".json", ".yaml")


def file_values(cases: Iterable[Case]) -> set[tuple[str, str]]:
    """Returns each predicate and tensor file that the cases name, with its axis."""
    values = {(axis, getattr(case, axis)) for case in cases for axis in FILE_AXES}
    return {(axis, value) for axis, value in values if names_file(axis, value)}


def references(specs: Iterable[BackendSpec], cases: Iterable[Case] = ()) -> set[str]:
    """Returns each `file.py:name`, `module:name` and tensor file that these name."""
    named = {spec.text for spec in specs if not spec.built_in and not spec.pickled}
    return named | {value for _, value in file_values(cases)}


def local_files(named: Iterable[str]) -> set[Path]:
    """Returns the files behind some references, with every module that they import and that is not installed."""
    found: set[Path] = set()
    for reference in named:
        where, roots = reference.rpartition(":")[0], _import_roots()
        if os.path.isfile(reference):
            found.add(_absolute(reference))
        elif where.endswith(".py"):
            path = _absolute(os.path.expanduser(where))
            package = _top_package(path)
            found |= _with_imports(_package_files(package) if package else [path], [(package or path).parent, *roots])
        else:
            found |= _with_imports(_module_files(where, roots), roots)
    return {path for path in found if path.is_file()}


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))


def _import_roots() -> list[Path]:
    """Returns the working directory, and what PYTHONPATH and editable installs add to Python's own path."""
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
    folders = map(_absolute, [".", *sys.path])
    local = (path for path in folders if not str(path).startswith(installed) and not path.name.endswith("-packages"))
    return [path for path in dict.fromkeys(local) if path.is_dir()]


def _top_package(path: Path) -> Path | None:
    package = None
    for folder in path.parents:
        if not (folder / "__init__.py").is_file():
            break
        package = folder
    return package


def _package_files(package: Path) -> list[Path]:
    """Returns the whole package, since packages often import their parts by computed names."""
    files = (path for path in package.rglob("*") if path.suffix in _PACKAGE_SUFFIXES)
    return [path for path in files if not any(part.startswith(".") for part in path.relative_to(package).parts)]


def _module_files(name: str, roots: list[Path]) -> Iterator[Path]:
    parts = [part for part in name.split(".") if part]
    if not parts or parts[0] in _NEVER_SHIPPED:
        return
    for folder in roots:
        for part in parts:  # through namespace packages, down to a module or a package
            yield from (path for path in (folder / f"{part}.py", *folder.glob(f"{part}.*so")) if path.is_file())
            folder /= part
            if (folder / "__init__.py").is_file():
                yield folder / "__init__.py"
                break


def _with_imports(first: Iterable[Path], roots: list[Path]) -> set[Path]:
    found: set[Path] = set()
    seen: set[tuple[str, Path | None]] = set()
    pending = list(first)
    while pending:
        if (path := pending.pop()) in found:
            continue
        found.add(path)
        if path.name == "__init__.py" and _top_package(path) == path.parent:
            pending += _package_files(path.parent)
        for name, base in set(_imports(path)) - seen:
            seen.add((name, base))
            pending += _module_files(name, [base] if base else roots)
    return found


def _imports(path: Path) -> Iterator[tuple[str, Path | None]]:
    """Yields each name that may be a module, with the folder in which a relative import starts."""
    try:
        nodes = ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ()
    except (OSError, SyntaxError, ValueError):  # the worker that imports it says what is wrong
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(path.parents):
            base = path.parents[node.level - 1] if node.level else None
            yield from ((f"{node.module or ''}.{alias.name.strip('*')}", base) for alias in node.names)


@dataclass(frozen=True)
class SourceBundle:
    """Files by absolute path. Unpacked, they keep their places relative to each other and to the working directory."""

    files: dict[str, bytes]
    cwd: str
    roots: list[str]  # the local part of `sys.path`

    @classmethod
    def pack(cls, named: Iterable[str]) -> "SourceBundle":
        sizes = {path: path.stat().st_size for path in local_files(named)}
        if sum(sizes.values()) > MAX_BYTES:
            largest = max(sizes, key=sizes.__getitem__)
            raise UsageError(f"the files to ship exceed the limit of {MAX_BYTES >> 20:,} MiB; the largest is {largest}")
        files = {}
        for path in sizes:
            with explained("read", path):
                files[str(path)] = path.read_bytes()
        searched = set(map(_absolute, sys.path))
        return cls(files, os.getcwd(), [str(root) for root in _import_roots() if root in searched])

    def unpack(self, root: str) -> None:
        """Writes the files under `root`, and makes this process and its children find them there."""
        for name, data in self.files.items():
            Path(root + name).parent.mkdir(parents=True, exist_ok=True)
            Path(root + name).write_bytes(data)
        os.makedirs(root + self.cwd, exist_ok=True)
        os.chdir(root + self.cwd)
        # Ray adds the working directory to the path, and on this node that may hold another version of the files.
        others = (folder for folder in sys.path if folder != self.cwd or Path(folder) == Path(__file__).parents[2])
        sys.path[:] = [*(root + folder for folder in self.roots), *others]
        os.environ["ATTNCHECK_SHIPPED"] = root
