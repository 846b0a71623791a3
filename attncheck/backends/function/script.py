"""The part of a reproducer that finds the user's function without attncheck."""

import inspect
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

IMPORTS = """\
import importlib.util
import math
import sys
import types

import torch
"""
_LOAD_FILE = """\
def load(path):
    spec = importlib.util.spec_from_file_location("kernel_under_test", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[spec.name]
"""
NO_DECORATOR = """\
if importlib.util.find_spec("attncheck") is None:  # its decorator only declares
    sys.modules["attncheck"] = types.SimpleNamespace(backend=lambda function=None, **_: function or (lambda f: f))
"""
_PIN = """\
from triton.runtime.autotuner import Autotuner

def pinned(tuner, *args, run=Autotuner.run, **kwargs):  # the configs that ran when the case failed
    if len(tuner.configs) > 1:
        tuner.configs = [tuner.configs[{chosen!r}.get(tuner.base_fn.__name__, 0)]]
    return run(tuner, *args, **kwargs)

Autotuner.run = pinned
"""


def reference_to(function: Any) -> str:
    """`where:name`, if the function can be found again under its own name; else ""."""
    module, name = sys.modules.get(getattr(function, "__module__", None) or ""), getattr(function, "__qualname__", "")
    path = getattr(module, "__file__", None)
    if (
        module is None
        or module.__name__ == "__main__"
        or not path
        or inspect.getattr_static(module, name, None) is not function
    ):
        return ""
    return f"{path}:{name}"


def loader(references: Mapping[str, str]) -> str:
    """Source that sets each variable to the object at its `file.py:name` or `package.module:name`."""
    lines, modules, folders = [], dict[str, str](), [str(Path.cwd())]
    for variable, reference in references.items():
        where, _, name = reference.rpartition(":")
        expression = f"importlib.import_module({where!r})"
        if where.endswith(".py"):
            path = Path(where).resolve()
            parts, root = [path.stem], path.parent
            while (root / "__init__.py").is_file():
                parts, root = [root.name, *parts], root.parent
            folders.append(str(root))
            expression = f"importlib.import_module({'.'.join(parts)!r})" if len(parts) > 1 else f"load({str(path)!r})"
        if expression not in modules:
            modules[expression] = f"{variable}_module"
            lines.append(f"{variable}_module = {expression}")
        lines.append(f"{variable} = {modules[expression]}.{name}")
    helper = [_LOAD_FILE] if any(expression.startswith("load") for expression in modules) else []
    return "\n".join([*helper, f"sys.path += {list(dict.fromkeys(folders))!r}", *lines, ""])


def pin_autotuners(chosen: Mapping[str, int]) -> str:
    return _PIN.format(chosen=dict(chosen))


def without_gpu(source: str, loading: str, *, as_cuda: bool) -> str:
    """Returns the source of the module `without_gpu`, lines that switch it on, and the loader's lines under it."""
    lines = ["import triton", "", f"answers = answering(as_cuda={as_cuda})", "answers.__enter__()", ""]
    return "\n".join([source, "", *lines, "with CudaMeansCpu():", textwrap.indent(loading, "    ")])
