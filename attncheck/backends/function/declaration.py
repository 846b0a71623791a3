"""`@attncheck.backend`: what an author says about a function, so that probing need not find it out."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from attncheck.attention import layouts
from attncheck.backends.function.conventions import WORDS
from attncheck.backends.function.roles import ROLE_OF_NAME, ROLES
from attncheck.budget.precision import Precision
from attncheck.cases import Selector
from attncheck.cases.axes import read_value
from attncheck.cases.readers import read_flag
from attncheck.errors import UsageError, suggest

ATTRIBUTE = "_attncheck_declaration"
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Declaration:
    conventions: Mapping[str, str] = field(default_factory=dict)
    dtypes: tuple[str, ...] = ()
    dims: tuple[int, ...] = ()
    assume: str = ""
    precision: str = ""
    backward: Callable[..., Any] | None = None
    names: Mapping[str, str | None] = field(default_factory=dict)  # parameter to role; None leaves it alone
    args: Mapping[str, Any] = field(default_factory=dict)


def backend(function: Any = None, /, **declared: Any) -> Any:
    """Declares a function's conventions and limits. The result is called just as the function is.

    Whatever is left out is found by probing, or learned from refusals.

    - `layout`, `kv_layout`, `out_layout`: the order of axes, such as "bshd", "bhsd", "(bh)sd" or "thd".
    - `dtypes`, `dims`: all that it supports. An exception on one of them is an error, not a refusal.
    - `assume`: a selector for the cases that it is meant for, such as "q_len==kv_len,kv_len%128=0".
    - `causal`: "top_left" or "bottom_right". A function without a causal parameter is then always causal.
    - `window`: "pair" for (left, right), "left" for the keys before the diagonal, "keys" to count the diagonal too.
    - `mask`: "bool" (True is visible), "hidden" (True is hidden), "ones" (1.0 is visible), "additive" or "both".
    - `prescaled_q`: True if it leaves the scale to its callers. q is then multiplied by the scale before the call.
    - `head_groups`: "round_robin" if query head h reads KV head `h % kv_heads`, and not `h // group`.
    - `lse`: its layout, such as "bhs", or False if there is none. `lse_base`: "e" or 2.
    - `sink_in_lse`: whether the LSE counts the sink.
    - `dead_output`: "zero" or "any", in rows without keys. `dead_lse`: a number, several, or "any".
    - `precision`: the roundings that it is entitled to, such as "fused" or "fused+tf32".
    - `backward`: a function that takes dO and returns dq, dk and dv; or False if there is no backward.
    - `names`: roles of parameters with unusual names, as in {"temp": "scale"}; None leaves a parameter alone.
    - `args`: values for other parameters, as `--arg` gives them.
    """
    declaration = _read(declared)

    def decorate(target: _Function) -> _Function:
        if not callable(target):
            raise UsageError(f"attncheck.backend takes keywords and decorates a function, not {target!r}")
        declared_target: Any = target if isinstance(target, type) else _wrapper(target)
        setattr(declared_target, ATTRIBUTE, declaration)
        return declared_target

    return decorate if function is None else decorate(function)


def _wrapper(target: Callable[..., Any]) -> Callable[..., Any]:
    """Carries the attribute, which a builtin cannot and somebody else's function should not."""

    @functools.wraps(target, updated=())
    def declared(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    declared.__name__ = getattr(target, "__name__", type(target).__name__)
    return declared


def _read(declared: Mapping[str, Any]) -> Declaration:
    conventions, fields = {}, {}
    for key, value in declared.items():
        if key not in _CONVENTIONS and key not in _FIELDS:
            raise UsageError(f"attncheck.backend has no {key!r}; {suggest(key, [*_CONVENTIONS, *_FIELDS])}")
        if value is None:
            continue
        try:
            if key == "backward" and value is False:
                conventions[key] = "none"
            elif key in _CONVENTIONS:
                conventions["lse_layout" if key == "lse" else key] = _CONVENTIONS[key](value)
            else:
                fields[key] = _FIELDS[key](value)
        except UsageError as error:
            raise UsageError(f"attncheck.backend({key}=...): {error}") from None
    return Declaration(conventions, **fields)


def _several(value: Any) -> list[Any]:
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not values:
        raise UsageError("the list is empty")
    return values


def _one_of(*words: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        word = str(value).lower().replace("-", "_")
        if word not in words:
            raise UsageError(f"unknown value {value!r}; {suggest(word, words)}")
        return word

    return read


def _yes_or_no(value: Any) -> str:
    return "yes" if read_flag(value) else "no"


def _dead_lse(value: Any) -> str:
    if value == "any":
        return "any"
    if not all(isinstance(number, int | float) and not math.isnan(number) for number in _several(value)):
        raise UsageError(f"expected numbers, such as -math.inf, or 'any'; got {value!r}")
    return " or ".join(repr(float(number)) for number in _several(value))


def _function(value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise UsageError(f"expected a function or False, got {value!r}")
    return value


def _table(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) and name.isidentifier() for name in value):
        raise UsageError(f"expected a dict whose keys are names of parameters, got {value!r}")
    return dict(value)


def _role(name: Any) -> str | None:
    if name is None or name in ROLES:
        return name
    if name not in ROLE_OF_NAME:
        raise UsageError(f"unknown role {name!r}; {suggest(str(name), ROLES)}")
    return ROLE_OF_NAME[name]


def _selector(value: Any) -> str:
    if not isinstance(value, str):
        raise UsageError(f"expected a selector such as 'kv_len%64=0', got {value!r}")
    return Selector(value).text


_CONVENTIONS: dict[str, Callable[[Any], str]] = {
    "layout": layouts.with_all_axes,
    "kv_layout": layouts.with_all_axes,
    "out_layout": layouts.with_all_axes,
    "causal": _one_of("top_left", "bottom_right"),
    "window": _one_of("pair", "left", "keys"),
    "mask": _one_of(*(word for word in WORDS["mask"] if word != "none")),
    "lse": lambda value: "none" if value is False else layouts.with_all_axes(value, layouts.LSE_AXES),
    "lse_base": _one_of(*WORDS["lse_base"]),
    "sink_in_lse": _yes_or_no,
    "prescaled_q": _yes_or_no,
    "head_groups": _one_of(*WORDS["head_groups"]),
    "dead_output": _one_of(*WORDS["dead_output"]),
    "dead_lse": _dead_lse,
}
_FIELDS: dict[str, Callable[[Any], Any]] = {
    "dtypes": lambda value: tuple(read_value("dtype", each) for each in _several(value)),
    "dims": lambda value: tuple(read_value("dim", each) for each in _several(value)),
    "assume": _selector,
    "precision": lambda value: str(Precision.parse(str(value))),
    "backward": _function,
    "names": lambda value: {name: _role(role) for name, role in _table(value).items()},
    "args": _table,
}
