"""Sends a Python object to a worker as a backend."""

import sys
from pathlib import Path
from typing import Any

from attncheck.backends.spec import BackendSpec
from attncheck.errors import UsageError


def sendable(backend: Any) -> str | BackendSpec:
    """Returns a name as it is, and pickles an object: a worker could not import a lambda or a notebook's function."""
    if isinstance(backend, str):
        return backend
    import cloudpickle

    if not callable(backend) and not hasattr(backend, "forward"):
        raise UsageError(f"expected a function, a Backend or a backend's name, got {type(backend).__name__}")
    name = getattr(backend, "__name__", type(backend).__name__)
    module = sys.modules.get(getattr(backend, "__module__", None) or "")
    file = getattr(module, "__file__", None)
    by_value = (
        module is not None
        and file is not None
        and module.__name__ != "__main__"
        and not _importable(module.__name__, file)
    )
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        pickled = cloudpickle.dumps(backend)
    except Exception as error:
        raise UsageError(
            f"{name} cannot be sent to a worker ({error}); put it in a file and pass 'file.py:name'"
        ) from error
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)
    named = file is not None and getattr(module, name, None) is backend
    return BackendSpec(name, f"{file}:{name}" if named else name, pickled)


def _importable(name: str, file: str) -> bool:
    relative = Path(*name.split("."))
    wanted = Path(file).resolve()
    candidates = (Path(root, path) for root in sys.path for path in (f"{relative}.py", relative / "__init__.py"))
    return wanted.suffix != ".py" or any(path.resolve() == wanted for path in candidates)
