"""Selectors: the grammar of case ids, extended with comparisons. They are parsed, never evaluated as Python.

selector    = alternative { ";" alternative }       any may hold
alternative = clause { "," clause }                 all must hold
clause      = field [ "%" number ] op ( field | value { "|" value } )
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from attncheck.cases.axes import AXES, find_axis, read_value
from attncheck.cases.case import DEFAULTS, Case
from attncheck.errors import UsageError, suggest

MAX_LENGTH = 20_000  # characters
# Fields that follow from the axes, each with an axis whose values are of the same kind.
DERIVED = {"group": "seed", "scores": "seed", "window_left": "scale", "window_right": "scale", "square": "sinks"}
_ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_CLAUSE = re.compile(r"\s*([\w-]+)\s*(?:%\s*(\d{1,10})\s*)?(==|!=|<=|>=|=|<|>)(.*)", re.ASCII | re.DOTALL)


def _field(name: str) -> str | None:
    return name.strip() if name.strip() in DERIVED else find_axis(name)


def _is_numeric(field: str) -> bool:
    return type(DEFAULTS[DERIVED.get(field, field)]) in (int, float, type(None))


@dataclass(frozen=True)
class _Clause:
    field: str
    modulus: int | None
    op: str
    values: tuple[Any, ...] = ()
    other_field: str | None = None

    def holds(self, case: Case) -> bool:
        left = getattr(case, self.field)
        if self.modulus and left is not None:
            left %= self.modulus
        rights = (getattr(case, self.other_field),) if self.other_field else self.values
        if self.op in _ORDERINGS:
            return left is not None and rights[0] is not None and _ORDERINGS[self.op](left, rights[0])
        return (left in rights) != (self.op == "!=")


def _parse_clause(text: str) -> _Clause:
    match = _CLAUSE.fullmatch(text)
    if not match:
        raise UsageError(f"expected a comparison such as dim<=128 or kv_len%64!=0, got {text.strip()!r}")
    name, digits, op, right = match.groups()
    field = _field(name)
    if field is None:
        raise UsageError(f"unknown axis {name!r}; {suggest(name, [*AXES, *DERIVED])}")
    modulus = None if digits is None else int(digits)
    if modulus == 0:
        raise UsageError("cannot divide by 0")
    numeric = _is_numeric(field)
    if not numeric and (modulus or op in _ORDERINGS):
        raise UsageError(f"{field} is not a number: it takes only == and !=")
    if numeric and (other := _field(right)) and _is_numeric(other):
        return _Clause(field, modulus, op, other_field=other)
    values = tuple(_parse_value(field, word, bounded=not modulus and op not in _ORDERINGS) for word in right.split("|"))
    if op in _ORDERINGS and len(values) > 1:
        raise UsageError(f"{op} takes one value")
    if field == "causal" and "true" in values:
        values += ("top_left", "bottom_right")
    return _Clause(field, modulus, op, values)


def _parse_value(field: str, word: str, *, bounded: bool) -> Any:
    """A threshold or a remainder need not be a value that the axis can take, as in `dim>0` or `dim%8=0`."""
    word = word.strip().strip("'\"")
    try:
        return read_value(DERIVED.get(field, field) if bounded else "scale", word)
    except UsageError as error:
        raise UsageError(f"{field}:{str(error).partition(':')[2]}") from None


class Selector:
    """A set of cases. The empty text selects all of them."""

    def __init__(self, text: str = "") -> None:
        self.text = text.strip().lstrip("\ufeff")
        try:
            if len(self.text) > MAX_LENGTH:
                raise UsageError(f"longer than the limit of {MAX_LENGTH:,} characters")
            alternatives = [[c for c in part.split(",") if c.strip()] for part in self.text.split(";")]
            self._alternatives = [[_parse_clause(c) for c in clauses] for clauses in alternatives if clauses]
        except UsageError as error:
            raise UsageError(f"selector {self.text[:200]!r}: {error}") from None

    def matches(self, case: Case) -> bool:
        return not self._alternatives or any(all(c.holds(case) for c in each) for each in self._alternatives)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Selector({self.text!r})"
