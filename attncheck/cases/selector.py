"""Selectors: the grammar of case ids, extended with comparisons. They are parsed, never evaluated as Python.

selector    = alternative { ";" alternative }       any may hold
alternative = clause { "," clause }                 all must hold
clause      = term [ "%" ( number | field ) ] op ( field | value { "|" value } )
term        = field | field "-" field | "(" field "-" field ")"

An alternative that names `queries` or `keys` holds if all its clauses hold for some sequence of the case.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from attncheck.cases.axes import AXES, DEFAULTS, find_axis, nearest_axis, read_value
from attncheck.cases.case import Case
from attncheck.cases.derived import DERIVED, OF_A_SEQUENCE, Lengths, distinct_lengths, field_value
from attncheck.cases.readers import Choice, means_true
from attncheck.errors import UsageError

MAX_LENGTH = 20_000  # characters
_ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_CLAUSE = re.compile(
    r"\s*+(\([^()]*+\)|[\w-]++(?:\s*+-?\s*+[\w-]++)?)\s*+(?:%\s*+(\d{1,10}|[A-Za-z_]++)\s*+)?(==|!=|<=|>=|=|<|>)(.*)",
    re.ASCII | re.DOTALL,
)


def _field(name: str) -> str | None:
    word = name.strip().lower()
    return word if word in DERIVED else find_axis(word)


def _is_numeric(field: str) -> bool:
    return type(DEFAULTS[DERIVED.get(field, field)]) in (int, float, type(None))


@dataclass(frozen=True)
class Term:
    """The left side of a clause: a field or the difference of two, and perhaps its remainder."""

    field: str
    minus: str = ""
    modulus: int | str = 0  # a number or a field

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(name for name in (self.field, self.minus, self.modulus) if name and isinstance(name, str))

    def value(self, case: Case, lengths: Lengths) -> Any:
        """Returns the term's value for one sequence of a case. It is None where a field has no number."""
        value = field_value(case, self.field, lengths)
        if self.minus and value is not None:
            other = field_value(case, self.minus, lengths)
            value = None if other is None else value - other
        if self.modulus and value is not None:
            modulus = field_value(case, self.modulus, lengths) if isinstance(self.modulus, str) else self.modulus
            value = value % modulus if modulus else None
        return value

    def __str__(self) -> str:
        text = f"{self.field}-{self.minus}" if self.minus else self.field
        return (f"({text})" if self.minus else text) + f"%{self.modulus}" if self.modulus else text


@dataclass(frozen=True)
class Clause:
    term: Term
    op: str
    values: tuple[Any, ...] = ()
    other_field: str | None = None

    @property
    def fields(self) -> tuple[str, ...]:
        return (*self.term.fields, self.other_field) if self.other_field else self.term.fields

    def accepts(self, left: Any, rights: Sequence[Any]) -> bool:
        if self.op in _ORDERINGS:
            return left is not None and rights[0] is not None and _ORDERINGS[self.op](left, rights[0])
        return (left in rights) != (self.op == "!=")

    def implies(self, other: Clause) -> bool:
        """Returns whether the other clause holds wherever this one does, as far as their form shows."""
        is_alike = (self.term, self.values, self.other_field) == (other.term, other.values, other.other_field)
        if is_alike and (self.op == other.op or (self.op in ("<", ">") and other.op == "!=")):
            return True
        is_listed = self.term == other.term and self.op in ("=", "==") and not (self.other_field or other.other_field)
        return is_listed and all(other.accepts(value, other.values) for value in self.values)

    def holds(self, case: Case, lengths: Lengths) -> bool:
        rights = (field_value(case, self.other_field, lengths),) if self.other_field else self.values
        return self.accepts(self.term.value(case, lengths), rights)


class Conjunction:
    """Clauses that must all hold, and for one sequence."""

    def __init__(self, clauses: Iterable[Clause]) -> None:
        self.clauses = tuple(clauses)
        self._by_sequence = any(field in OF_A_SEQUENCE for clause in self.clauses for field in clause.fields)

    def matches(self, case: Case) -> bool:
        for lengths in distinct_lengths(case) if self._by_sequence else ((0, 0),):
            if all(clause.holds(case, lengths) for clause in self.clauses):
                return True
        return False


def _known_field(name: str) -> str:
    field = _field(name)
    if field is None:
        raise UsageError(f"unknown axis {name.strip()!r}; {nearest_axis(name.strip(), DERIVED)}")
    return field


def _parse_term(text: str, modulus: str | None) -> Term:
    name = text.strip("()")
    first, minus, second = name.partition("-")
    is_difference = minus and not _field(name) and _field(first)  # a name may have a hyphen for an underscore
    if is_difference and modulus and name == text:
        raise UsageError(f"the remainder of a difference needs brackets, as in ({name})%{modulus}")
    if modulus and modulus.isdigit() and int(modulus) == 0:
        raise UsageError("cannot divide by 0")
    divisor = 0 if not modulus else int(modulus) if modulus.isdigit() else _known_field(modulus)
    if is_difference:
        return Term(_known_field(first), _known_field(second), divisor)
    return Term(_known_field(name), "", divisor)


def _parse_clause(text: str) -> Clause:
    match = _CLAUSE.fullmatch(text.strip())
    if not match:
        examples = "dim<=128, kv_len%64!=0, causal=true or dtype=fp16|bf16"
        raise UsageError(f"expected a comparison such as {examples}, got {text.strip()!r}")
    name, modulus, op, right = match.groups()
    if re.search("[=<>]", right) and re.search(r"[\w'\"]\s+[A-Za-z(]|[&|]", right):
        raise UsageError("join comparisons with , for 'and' and with ; for 'or'")
    term = _parse_term(name, modulus)
    is_arithmetic = bool(term.minus or term.modulus) or op in _ORDERINGS
    if is_arithmetic and (words := [field for field in term.fields if not _is_numeric(field)]):
        raise UsageError(f"{words[0]} is not a number: it takes only == and !=")
    if _is_numeric(term.field) and (other := _field(right)) and _is_numeric(other):
        return Clause(term, op, other_field=other)
    words = right.split("|")
    values = tuple(value for word in words for value in _parse_values(term.field, word, bounded=not is_arithmetic))
    if op in _ORDERINGS and len(values) > 1:
        raise UsageError(f"{op} takes one value")
    return Clause(term, op, values)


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
            self.alternatives = [Conjunction(map(_parse_clause, clauses)) for clauses in alternatives if clauses]
        except UsageError as error:
            raise UsageError(f"selector {self.text[:200]!r}: {error}") from None

    @classmethod
    @lru_cache(maxsize=1024)
    def cached(cls, text: str) -> Selector:
        """Returns the selector of a text that is used again and again."""
        return cls(text)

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
        return not self.alternatives or any(each.matches(case) for each in self.alternatives)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Selector({self.text!r})"
