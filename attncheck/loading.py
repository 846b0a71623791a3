"""Importing what a user names as `file.py:name` or `package.module:name`. This runs that code."""

import functools
import importlib
import importlib.util
import os
import pkgutil
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from attncheck.errors import UsageError, suggest

# For the folder of each file that was loaded, its modules that have made way for another folder's namesakes.
_set_aside: dict[Path, dict[str, ModuleType]] = {}


def located(path: str) -> Path:
    """Where a user's file is. On another machine, one named by an absolute path has a copy below ATTNCHECK_SHIPPED."""
    root = os.environ.get("ATTNCHECK_SHIPPED")
    if root and os.path.isabs(path) and os.path.isfile(root + path):
        return Path(root + path)
    return Path(os.path.expanduser(path))


def load_object(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    if not where or not name:
        raise UsageError(f"{reference}: name the function too, as in {reference.rstrip(':')}:attention")
    try:
        prefer_siblings(reference)
        found: Any = _import_file(located(where).resolve()) if where.endswith(".py") else _import_module(where)
    except UsageError:
        raise
    except SystemExit as error:
        raise UsageError(f"{where} called exit({error.code!r}) when it was imported") from error
    except Exception as error:
        raise UsageError(f"{where} failed on import: {type(error).__name__}: {error}{_place(error)}") from error
    for part in name.split("."):
        if not hasattr(found, part):
            public = [n for n in dir(found) if not n.startswith("_") and callable(getattr(found, n, None))]
            raise UsageError(f"{where} has no {part!r}; {suggest(part, public[:40])}")
        found = getattr(found, part)
    return found


def _import_root(path: Path) -> Path:
    """Returns the file's folder or, if it is part of a package, the folder that holds the package."""
    root = path.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    return root


def prefer_siblings(reference: str) -> None:
    """Makes imports find the modules beside this `file.py:name`, and not their namesakes beside another file."""
    where = reference.rpartition(":")[0]
    if not where.endswith(".py") or not (path := located(where).resolve()).is_file():
        return
    root = _import_root(path)
    siblings = {module.name for module in pkgutil.iter_modules([str(root)])}
    _set_aside.setdefault(root, {})
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in siblings and (file := getattr(module, "__file__", None)):
            owner = _import_root(Path(file).resolve())
            if owner != root and owner in _set_aside:
                _set_aside[owner][name] = sys.modules.pop(name)
    sys.modules.update(_set_aside[root])
    _set_aside[root].clear()
    if str(root) in sys.path:
        sys.path.remove(str(root))
    # First, as for a script; but a user's triton.py or queue.py must not replace the real one.
    shadows = not siblings.isdisjoint({"torch", "triton", "numpy", *sys.stdlib_module_names})
    others = (index for index, folder in enumerate(sys.path) if Path(folder) in _set_aside and index > 0)
    sys.path.insert(next(others, len(sys.path)) if shadows else 0, str(root))


def _place(error: Exception) -> str:
    """The user's statement that failed, and the line that raised."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if f.filename not in (__file__, importlib.__file__) and not f.filename.startswith("<")]
    places = dict.fromkeys(f"{frame.filename}:{frame.lineno}" for frame in own[:1] + own[-1:])
    return f" (at {', then '.join(places)})" if places else ""


def _import_module(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


@functools.cache
def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"{path}: no such file")
    parts = path.relative_to(_import_root(path)).with_suffix("").parts
    if str(Path.cwd()) not in sys.path:  # the project that it sits in
        sys.path.append(str(Path.cwd()))
    if len(parts) > 1:
        module = importlib.import_module(".".join(parts))
        if Path(module.__file__ or "").resolve() == path:
            return module

    name = path.stem.replace(".", "_")
    rival = None if name in sys.modules else importlib.util.find_spec(name)
    if name in sys.modules or (rival and rival.origin != str(path)):
        name = f"{name}_{len(sys.modules)}"  # a user's triton.py must not replace Triton
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Not through the loader: its bytecode cache misses an edit that keeps the size within the same second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), module.__dict__)
    return module
