"""Selectors: the grammar of case ids, extended with comparisons. They are parsed, never evaluated as Python.

selector    = alternative { ";" alternative }       any may hold
alternative = clause { "," clause }                 all must hold
clause      = field [ "%" number ] op ( field | value { "|" value } )
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from attncheck.cases.axes import AXES, DEFAULTS, find_axis, nearest_axis, read_value
from attncheck.cases.case import Case
from attncheck.cases.readers import Choice, means_true
from attncheck.errors import UsageError

MAX_LENGTH = 20_000  # characters
# Fields that follow from the axes, each with an axis whose values are of the same kind.
DERIVED = {"group": "seed", "scores": "seed", "window_left": "chunk", "window_right": "chunk", "square": "sinks"}
_ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_CLAUSE = re.compile(r"\s*([\w-]+)\s*(?:%\s*(\d{1,10})\s*)?(==|!=|<=|>=|=|<|>)(.*)", re.ASCII | re.DOTALL)


def _field(name: str) -> str | None:
    word = name.strip().lower()
    return word if word in DERIVED else find_axis(word)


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
    match = _CLAUSE.fullmatch(text.strip())
    if not match:
        examples = "dim<=128, kv_len%64!=0, causal=true or dtype=fp16|bf16"
        raise UsageError(f"expected a comparison such as {examples}, got {text.strip()!r}")
    name, digits, op, right = match.groups()
    if re.search("[=<>]", right) and re.search(r"[\w'\"]\s+[A-Za-z(]|[&|]", right):
        raise UsageError("join comparisons with , for 'and' and with ; for 'or'")
    field = _field(name)
    if field is None:
        raise UsageError(f"unknown axis {name!r}; {nearest_axis(name, DERIVED)}")
    modulus = None if digits is None else int(digits)
    if modulus == 0:
        raise UsageError("cannot divide by 0")
    numeric = _is_numeric(field)
    if not numeric and (modulus or op in _ORDERINGS):
        raise UsageError(f"{field} is not a number: it takes only == and !=")
    if numeric and (other := _field(right)) and _is_numeric(other):
        return _Clause(field, modulus, op, other_field=other)
    bounded = not modulus and op not in _ORDERINGS
    values = tuple(value for word in right.split("|") for value in _parse_values(field, word, bounded=bounded))
    if op in _ORDERINGS and len(values) > 1:
        raise UsageError(f"{op} takes one value")
    return _Clause(field, modulus, op, values)


def _parse_values(field: str, word: str, *, bounded: bool) -> list[Any]:
    """Returns the values that a word means. Unless `bounded`, they may lie outside the axis, as in `dim%8=0`."""
    word = word.strip().strip("'\"")
    reader = AXES[field].read if field in AXES else None
    if isinstance(reader, Choice) and "true" in (*reader.words, *reader.spellings) and means_true(word):
        return [choice for choice in reader.words if choice != "none"]  # `causal=true` is either alignment
    try:
        if bounded:
            return [read_value(field if find_axis(field) else DERIVED[field], word)]
        number = read_value("scale", word)
    except UsageError as error:
        raise UsageError(f"{field}:{str(error).partition(':')[2]}") from None
    if number is None:
        raise UsageError(f"{field}: expected a number, got {word!r}")
    return [number]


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

    @classmethod
    def all_of(cls, texts: Iterable[str]) -> Selector:
        """Returns the selector of the cases that match all of these."""
        joined = cls()
        for other in map(cls, texts):
            ours, theirs = ([part for part in s.text.split(";") if part.strip(", \t\n")] for s in (joined, other))
            if len(ours) * len(theirs) > MAX_LENGTH:
                raise UsageError(f"together, the selectors are longer than the limit of {MAX_LENGTH:,} characters")
            joined = cls(";".join(f"{a},{b}" for a in ours for b in theirs) or ";".join(ours + theirs))
        return joined

    def matches(self, case: Case) -> bool:
        return not self._alternatives or any(all(c.holds(case) for c in each) for each in self._alternatives)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Selector({self.text!r})"
