"""Flash attention in Triton, usable on its own. See docs/kernel.md.

The exports are lazy: Triton chooses between its compiler and its interpreter when it is first imported.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attncheck.kernels.merging import merge
    from attncheck.kernels.ops import attention, attention_backward

__all__ = ["attention", "attention_backward", "merge"]

_MODULES = {"attention": "ops", "attention_backward": "ops", "merge": "merging"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module(f"{__name__}.interpreter").select()
    globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]
