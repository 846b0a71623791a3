"""`attncheck.check`."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from attncheck.backends.registry import BackendSpec
from attncheck.errors import UsageError
from attncheck.report.model import Report
from attncheck.run.plan import make_plan
from attncheck.run.session import Session
from attncheck.run.settings import DEFAULT_TIMEOUT, Settings

_Path = str | os.PathLike[str]


def check(
    backend: Any,
    /,
    config: _Path | Mapping[str, Any] = "quick",
    *,
    device: str = "auto",
    select: str = "",
    assume: str = "",
    checks: Sequence[str] = (),
    args: Mapping[str, Any] | None = None,
    rule: str = "",
    seed: int = 0,
    workers: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    known: Sequence[_Path] = (),
    out: _Path | None = None,
) -> Report:
    """Runs a suite on a function, a `Backend` or a backend's name, in worker processes, and returns the report.

    `report.ok` is the verdict and `print(report)` the summary. Files are written only if `out` names a folder. The
    options are those of `attncheck run`. Raises `UsageError` if the run cannot be made as asked.
    """
    settings = Settings(
        config=config,
        backends=[backend if isinstance(backend, str) else _by_value(backend)],
        device=str(device),
        select=select,
        assume=assume,
        checks=[checks] if isinstance(checks, str) else checks,
        args=args or {},
        rule=rule,
        seed=seed,
        workers=workers,
        timeout=timeout,
        known=[Path(path) for path in ([known] if isinstance(known, str | os.PathLike) else known)],
        out=None if out is None else Path(out),
    )
    return Session(make_plan(settings)).run()


def _by_value(backend: Any) -> BackendSpec:
    """A lambda, or a function from a notebook or a test file, has no name under which a worker could import it."""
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
