"""Intercepts a model's attention calls, and tracks which layer makes them."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from attncheck.errors import UsageError

Function = Callable[..., Any]
Record = Callable[[str, Mapping[str, Any], Callable[[], Any]], Any]  # the function's name, its arguments, the call

_SDPA = torch._C._nn.scaled_dot_product_attention
_SDPA_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_SDPA_LAYOUTS = {2: "sd", 3: "hsd", 4: "bhsd", 5: "bkgsd"}
_FLASH_MODULES = ("flash_attn", "flash_attn_interface", "flash_attn.cute")
_FLASH_FUNCTIONS = ("flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache")


class Layers:
    """Tracks the running modules, and names the innermost one by its path from the outermost."""

    def __init__(self) -> None:
        self._running: list[nn.Module] = []

    @property
    def current(self) -> str:
        if not self._running:
            return ""
        names = {id(module): name for name, module in self._running[0].named_modules()}
        known = (names.get(id(module)) for module in reversed(self._running))
        return next(filter(None, known), type(self._running[-1]).__name__)

    @contextmanager
    def tracked(self) -> Iterator[None]:
        def leave(module: nn.Module, *_: object) -> None:
            if self._running and self._running[-1] is module:
                self._running.pop()

        with (
            register_module_forward_pre_hook(lambda module, _: self._running.append(module)),
            register_module_forward_hook(leave, always_call=True),
        ):
            yield


class TorchCalls(TorchFunctionMode):
    """Intercepts torch's own attention functions, however the model imported them."""

    def __init__(self, record: Record, skip: Callable[[str], None]) -> None:
        super().__init__()
        self._record, self._skip = record, skip

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _SDPA:
            return self._sdpa(*args, **kwargs)
        if func is not functional.multi_head_attention_forward:
            return func(*args, **kwargs)
        if kwargs.get("need_weights", True):
            self._skip("nn.MultiheadAttention calls no attention kernel unless need_weights=False")
        # A mode is switched off inside the functions that it sees, so the inner call is caught by its name.
        with _replaced([vars(functional)], _SDPA, self._sdpa):
            return func(*args, **kwargs)

    def _sdpa(self, *args: Any, **kwargs: Any) -> Any:
        entries = dict(zip(_SDPA_PARAMETERS, args, strict=False)) | kwargs
        call = functools.partial(_SDPA, *args, **kwargs)
        if not isinstance(q := entries.get("query"), Tensor):
            return call()
        entries["layout"] = _SDPA_LAYOUTS.get(q.ndim, "bhsd")
        entries["is_causal"] = "top_left" if entries.get("is_causal") else "none"
        if (variant := getattr(entries.get("attn_mask"), "variant", None)) is not None:  # torch's CausalBias
            entries |= {"attn_mask": None, "is_causal": variant.name}
        if torch.amp.is_autocast_available(q.device.type) and torch.is_autocast_enabled(q.device.type):
            dtype = torch.get_autocast_dtype(q.device.type)  # what the kernel receives
            entries |= {name: x.to(dtype) for name, x in entries.items() if _is_autocast(x)}
        return self._record("scaled_dot_product_attention", entries, call)


def _is_autocast(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64


@contextmanager
def _replaced(namespaces: list[dict[str, Any]], old: Function, new: Function) -> Iterator[int]:
    """Binds every name that holds `old` to `new` for a while, and gives the number of such names."""
    places = [(names, name) for names in namespaces for name, value in list(names.items()) if value is old]
    for names, name in places:
        names[name] = new
    try:
        yield len(places)
    finally:
        for names, name in places:
            names[name] = old


@contextmanager
def _watched(
    function: Function, record: Record, conventions: Callable[[dict[str, Any]], Mapping[str, Any]]
) -> Iterator[None]:
    """Replaces a function in every module that holds it, so that it does not matter how it was imported."""
    name = getattr(function, "__name__", type(function).__name__)
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        raise UsageError(f"capture cannot read the parameters of {function!r}; wrap it in a Python function") from None

    @functools.wraps(function)
    def watching(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        entries = bound.arguments | bound.kwargs
        return record(name, conventions(entries), lambda: function(*args, **kwargs))

    modules = [vars(module) for module in list(sys.modules.values()) if issubclass(type(module), type(sys))]
    with _replaced(modules, function, watching) as places:
        if not places:
            raise UsageError(f"capture cannot reach {name}: it is no module's global; define it at the top of a module")
        yield


def own_function(function: Function, record: Record, layouts: Mapping[str, str]) -> AbstractContextManager[None]:
    return _watched(function, record, lambda entries: entries | dict(layouts))


def flash_functions() -> set[Function]:
    """Returns the attention functions of the FlashAttention packages that are already imported."""
    modules = [vars(sys.modules[name]) for name in _FLASH_MODULES if sys.modules.get(name)]
    return {names[name] for names in modules for name in _FLASH_FUNCTIONS if inspect.isfunction(names.get(name))}


def flash_function(function: Function, record: Record) -> AbstractContextManager[None]:
    def conventions(entries: dict[str, Any]) -> dict[str, Any]:
        if isinstance(used := entries.get("cache_seqlens"), int):
            entries["cache_seqlens"] = [used] * len(entries["q"])
        return entries | {"causal": "bottom_right" if entries.get("causal") else "none"}

    return _watched(function, record, conventions)
