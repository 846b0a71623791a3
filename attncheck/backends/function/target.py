"""What the user named, as something to call and a list of its parameters."""

import ast
import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import torch

from attncheck.backends.function.declaration import ATTRIBUTE, Declaration
from attncheck.errors import UsageError

_BY_NAME = Parameter.POSITIONAL_OR_KEYWORD
_UNKNOWN = [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]


@dataclass(frozen=True)
class Target:
    function: Callable[..., Any]
    parameters: list[Parameter]
    constructor: list[Parameter] | None = None  # of an `nn.Module` class, which is built for each call
    suffix: str = ""  # leads from the object that the user named to `function`
    module: torch.nn.Module | None = None  # the instance that it is, wraps or is a method of
    to_module: str = "function"  # source for `module`, given `function`
    declaration: Declaration | None = None
    source: str = ""  # the function's own, where Python can find it
    compiled: bool = False  # by `torch.compile`


def resolve(named: Any, label: str) -> Target:
    layers = list(_layers(named))
    core = layers[-1]
    if any(type(layer).__module__.startswith("triton.runtime") for layer in layers):
        raise UsageError(f"{label} is a Triton kernel; name the Python function that launches it")
    if not callable(named):
        raise UsageError(f"{label} is not a function: its type is {type(named).__name__}")
    declared = (getattr(each, ATTRIBUTE, None) for each in (*layers, getattr(core, "__self__", None)))
    declaration = next((each for each in declared if isinstance(each, Declaration)), None)

    function, suffix, constructor = named, "", None
    if isinstance(named, type) and issubclass(named, torch.autograd.Function):
        function, suffix = named.apply, ".apply"  # type: ignore[attr-defined]
    elif isinstance(named, type):
        plain = named.__init__ in (torch.nn.Module.__init__, object.__init__)  # type: ignore[misc]
        constructor = [] if plain else _of_python(named.__init__)[1:]  # type: ignore[misc]
    parameters = _parameters(function)
    if parameters and parameters[0].name == "ctx":
        raise UsageError(f"{label} takes a ctx; name the class of the autograd function, or its apply")
    module, to_module = _module(layers)
    compiled = any(hasattr(layer, mark) for layer in layers for mark in ("_torchdynamo_orig_callable", "_orig_mod"))
    return Target(function, parameters, constructor, suffix, module, to_module, declaration, _source(core), compiled)


def _layers(function: Any) -> Iterator[Any]:
    """The function, and in turn whatever it wraps."""
    while function is not None:
        yield function
        if isinstance(function, functools.partial):
            function = function.func
        else:
            function = None if inspect.ismethod(function) else inspect.getattr_static(function, "__wrapped__", None)


def _module(layers: list[Any]) -> tuple[torch.nn.Module | None, str]:
    *wrappers, core = layers
    path = "function"
    for layer in wrappers:  # a reproducer runs without the declaration, and so with one wrapper fewer
        path = f"{path}.func" if isinstance(layer, functools.partial) else f"getattr({path}, '__wrapped__', {path})"
    if inspect.ismethod(core):
        core, path = core.__self__, f"{path}.__self__"
    return (core, path) if isinstance(core, torch.nn.Module) else (None, "function")


def _autograd_class(function: Any) -> Any:
    owner = getattr(function, "__self__", None) if getattr(function, "__name__", "") == "apply" else function
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def _parameters(function: Any) -> list[Parameter]:
    if isinstance(function, functools.partial):
        return _remaining(_parameters(function.func), function)
    if owner := _autograd_class(function):
        takes_ctx = owner.setup_context is torch.autograd.Function.setup_context
        named = _of_python(owner.forward)[takes_ctx:]
        return [p.replace(kind=Parameter.POSITIONAL_ONLY) if p.kind == _BY_NAME else p for p in named]
    if isinstance(function, torch.nn.Module):
        return _parameters(getattr(function, "_orig_mod", None) or function.forward)
    if isinstance(function, type):
        return _of_python(getattr(function, "forward", function.__call__))[1:]
    if isinstance(function, torch._ops.OpOverloadPacket):
        return _parameters(getattr(function, function.overloads()[0]))
    if isinstance(function, torch._ops.OpOverload):
        return _of_schema(function._schema)
    if isinstance(function, torch._library.custom_ops.CustomOpDef):
        return _parameters(function._opoverload)
    if inspect.isfunction(function) and hasattr(function, "__wrapped__"):
        own = list(inspect.signature(function, follow_wrapped=False).parameters.values())
        passes_on = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in own)
        return _parameters(function.__wrapped__) if passes_on else own
    return _of_python(function)


def _remaining(parameters: list[Parameter], partial: functools.partial[Any]) -> list[Parameter]:
    """What a partial fixed stays fixed."""
    left, given, by_keyword = [], len(partial.args), False
    for p in parameters:
        if given and p.kind in (p.POSITIONAL_ONLY, _BY_NAME):
            given -= 1
        elif p.name in partial.keywords:
            by_keyword = True
        elif not (by_keyword and p.kind == p.VAR_POSITIONAL):
            left.append(p.replace(kind=p.KEYWORD_ONLY) if by_keyword and p.kind == _BY_NAME else p)
    return left


def _of_python(function: Any) -> list[Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return _of_docstring(function.__doc__ or "")


def _of_schema(schema: Any) -> list[Parameter]:
    return [
        Parameter(
            argument.name,
            Parameter.KEYWORD_ONLY if argument.kwarg_only else _BY_NAME,
            default=argument.default_value if argument.has_default_value() else Parameter.empty,
            annotation=str(argument.type),
        )
        for argument in schema.arguments
    ]


def _of_docstring(text: str) -> list[Parameter]:
    """torch's builtins and pybind11's functions start their docstring with their signature."""
    match = re.match(r"\s*[\w.]+\((.*?)\)\s*(->|:?$)", text, re.DOTALL | re.MULTILINE)
    try:
        definition = ast.parse(f"def f({match[1].replace('::', '.') if match else '*args, **kwargs'}): ...").body[0]
    except SyntaxError:
        return _UNKNOWN
    assert isinstance(definition, ast.FunctionDef)
    arguments = definition.args
    if arguments.vararg:
        return _UNKNOWN
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + [*arguments.defaults, *arguments.kw_defaults]
    return [
        Parameter(
            argument.arg,
            Parameter.KEYWORD_ONLY if argument in arguments.kwonlyargs else _BY_NAME,
            default=_literal(default),
        )
        for argument, default in zip([*positional, *arguments.kwonlyargs], defaults, strict=True)
    ]


def _literal(node: ast.expr | None) -> Any:
    if node is None:
        return Parameter.empty
    try:
        return ast.literal_eval(node)
    except ValueError:
        return None


def _source(core: Any) -> str:
    owner = _autograd_class(core) or core
    with contextlib.suppress(OSError, TypeError):
        return inspect.getsource(getattr(owner, "forward", owner))
    return ""
