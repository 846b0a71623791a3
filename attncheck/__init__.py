"""attncheck: the conformance harness for attention kernels. Importing it does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

from attncheck.errors import Unsupported, UsageError

if TYPE_CHECKING:
    from attncheck.api import check
    from attncheck.backends.base import Backend
    from attncheck.backends.function import backend
    from attncheck.cases import Case
    from attncheck.inputs import Call, Outputs
    from attncheck.judge import assert_attention_close, capture
    from attncheck.pytest_plugin import suite

__version__ = "0.1.0"
__all__ = [
    "Backend",
    "Call",
    "Case",
    "Outputs",
    "Unsupported",
    "UsageError",
    "assert_attention_close",
    "backend",
    "capture",
    "check",
    "suite",
]

_MODULES = {
    "Backend": "backends.base",
    "Call": "inputs",
    "Case": "cases",
    "Outputs": "inputs",
    "assert_attention_close": "judge",
    "backend": "backends.function",
    "capture": "judge",
    "check": "api",
    "suite": "pytest_plugin",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'attncheck' has no attribute {name!r}")
    return getattr(importlib.import_module(f"attncheck.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
