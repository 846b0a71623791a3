"""Intercepts a model's attention calls."""

import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from attncheck.errors import UsageError
from attncheck.judge.capturing import conventions, transformers
from attncheck.judge.capturing.invocation import Entries, Function, Invocation, Translation

Translate = Callable[[Entries], Translation]

_SDPA = torch._C._nn.scaled_dot_product_attention
_FLASH_MODULES = ("flash_attn", "flash_attn_interface", "flash_attn.cute")
_FLASH_FUNCTIONS = ("flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache")


class Interceptor(TorchFunctionMode):
    """Hands each attention call to `record`, with whether compiled code made it. `record` makes the call.

    As a mode it sees torch's own functions, however the model imported them. Other functions are replaced by name.
    """

    def __init__(self, record: Callable[[Invocation, bool], Any], skip: Callable[[str], None]) -> None:
        super().__init__()
        self._record, self._skip = record, skip
        self._stance, self._lock = ExitStack(), threading.Lock()
        self._is_active = False
        self._calls_under_way = 0
        self.never_called: dict[Function, str] = {}  # of the user's functions, with their names

    @contextmanager
    def active(self, functions: Sequence[Function], layouts: Mapping[str, str]) -> Iterator[None]:
        def translate_own(entries: Entries) -> Translation:
            if not transformers.has_its_signature(entries):
                return conventions.own_function(layouts, entries)
            translation = transformers.translate(None, entries)
            translation.entries["out_layout"] = layouts.get("out_layout", "bshd")
            return translation

        with ExitStack() as stack:
            known = dict.fromkeys(_flash_functions(), conventions.flash_attention)
            for function in functions:
                self.never_called[function] = _name(function)
                if not stack.enter_context(self._replacing(function, known.pop(function, translate_own))):
                    self._require_registered(function)
            for function, translate in known.items():
                stack.enter_context(self._replacing(function, translate))
            stack.enter_context(transformers.watched_registry(self._from_registry))
            stack.enter_context(self._stance)
            stack.enter_context(self)
            self._is_active = True
            self._count_calls(0)
            stack.callback(setattr, self, "_is_active", False)
            yield

    def _require_registered(self, function: Function) -> None:
        if not transformers.is_registered(function):
            raise UsageError(
                f"capture cannot reach {_name(function)}: it is no module's global; define it at the top of a module"
            )

    def _count_calls(self, change: int) -> None:
        """Keeps compilation off outside the intercepted functions: a compiled graph makes no calls that Python sees."""
        with self._lock:
            self._calls_under_way += change
            self._stance.close()
            if self._is_active and not self._calls_under_way:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))

    @contextmanager
    def _as_without_capture(self) -> Iterator[None]:
        """Lets an intercepted function compile as it always does, so that its real kernel is judged."""
        with ExitStack() as stack:
            if _get_current_function_mode() is self:
                stack.enter_context(_pop_mode_temporarily())
            self._count_calls(1)
            stack.callback(self._count_calls, -1)
            yield

    def _watching(self, function: Function, parameters: Sequence[str], translate: Translate, **more: Any) -> Function:
        def uncaptured(*args: Any, **kwargs: Any) -> Any:
            with self._as_without_capture():
                return function(*args, **kwargs)

        @functools.wraps(function)
        def watching(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._is_active:
                return function(*args, **kwargs)
            self.never_called.pop(function, None)
            return self._recorded(Invocation(_name(function), uncaptured, args, kwargs, parameters, translate, **more))

        return watching

    def _from_registry(self, function: Function, implementation: str) -> Function:
        return self._watching(
            function, transformers.PARAMETERS, functools.partial(transformers.translate, implementation)
        )

    @contextmanager
    def _replacing(self, function: Function, translate: Translate) -> Iterator[int]:
        """Replaces a function in every module that holds it, and gives the number of such places."""
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise UsageError(
                f"capture cannot read the parameters of {function!r}; wrap it in a Python function"
            ) from None
        positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        with _replaced(_globals(), function, self._watching(function, positional, translate, defaults=defaults)) as n:
            yield n

    def _recorded(self, invocation: Invocation, own_compilations: int = 0) -> Any:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        compilations = sum(frame.f_code.co_name == "compile_wrapper" for frame in frames)
        return self._record(invocation, compilations > own_compilations)

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _SDPA:
            return self._sdpa(*args, **kwargs)
        if isinstance(func, torch._ops.HigherOrderOperator) and func.name() == "flex_attention":
            call = Invocation(func.name(), func, args, kwargs, conventions.FLEX_PARAMETERS, conventions.flex_attention)
            return self._recorded(call, own_compilations=1)  # even eager FlexAttention goes through torch.compile
        if func is not functional.multi_head_attention_forward:
            return func(*args, **kwargs)
        if kwargs.get("need_weights", True):
            self._skip("nn.MultiheadAttention calls no attention kernel unless need_weights=False")
        # A mode is switched off inside the functions that it sees, so the inner call is caught by its name.
        with _replaced([vars(functional)], _SDPA, self._sdpa):
            return func(*args, **kwargs)

    def _sdpa(self, *args: Any, **kwargs: Any) -> Any:
        call = Invocation(_SDPA.__name__, _SDPA, args, kwargs, conventions.SDPA_PARAMETERS, conventions.sdpa)
        return self._recorded(call) if isinstance(call.entries.get("query"), Tensor) else call.run({})


def _name(function: Function) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _globals() -> list[dict[str, Any]]:
    return [vars(module) for module in list(sys.modules.values()) if issubclass(type(module), type(sys))]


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


def _flash_functions() -> set[Function]:
    """Returns the attention functions of the FlashAttention packages that are already imported."""
    modules = [vars(sys.modules[name]) for name in _FLASH_MODULES if sys.modules.get(name)]
    return {names[name] for names in modules for name in _FLASH_FUNCTIONS if inspect.isfunction(names.get(name))}
