"""The clauses that a selector could be built from, each with the set of cases for which it holds.

A set of cases is an integer with one bit for each, so that trying a combination of clauses is one `&`.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attncheck.cases import Case
from attncheck.cases.axes import AXES, DEFAULTS
from attncheck.cases.readers import write_value

# The seed is left out: it would separate any few failures and explain none.
FIELDS = (*(axis for axis in AXES if axis != "seed"), "group", "window_left", "window_right")
_PLAIN = DEFAULTS | {"group": 1, "window_left": -1, "window_right": -1}
_SIZES = ("batch", "q_len", "kv_len", "heads", "kv_heads", "dim", "v_dim", "page_size")
_ORDERED = {field for field in FIELDS if type(_PLAIN[field]) in (int, float)}
_TILED = ("kv_len", "q_len", "dim", "v_dim")
_TILES = (128, 64, 32, 16, 8, 4, 2, 256)  # if several fit, the first is named, as the safest limit to assume
_COMPARED = (("q_len", "kv_len"), ("v_dim", "dim"))
_OPERATORS = {"!=": operator.ne, "=": operator.eq, ">": operator.gt, "<": operator.lt}
_OPERATORS |= {">=": operator.ge, "<=": operator.le}
_MAX_LISTED = 3  # values in `dim=16|24|40`
_MAX_LEVELS = 24  # values of one field that are tried whatever the failures are

# What a clause costs the reader, and how likely it is to fit by chance. Of two selectors that fit, the cheaper wins.
_FEATURE, _VALUE, _PATTERN, _THRESHOLD, _ODD, _LIST = 10, 11, 12, 13, 15, 17


@dataclass(frozen=True)
class Criterion:
    field: str
    op: str
    right: str
    cases: int
    cost: int
    modulus: int = 0

    @property
    def is_exception(self) -> bool:
        """Whether the clause rules out one ordinary value, as `q_len!=63` does."""
        return self.op == "!=" and self.cost == _ODD

    def text(self) -> str:
        op = self.op
        if op == "!=" and self.right in ("true", "false"):
            return f"{self.field}={'true' if self.right == 'false' else 'false'}"
        if op == "=" and (self.modulus or self.right in AXES):
            op = "=="
        return f"{self.field}{f'%{self.modulus}' if self.modulus else ''}{op}{self.right}"


def _bits(flags: NDArray[Any]) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


class _Column:
    """One field of every case: `levels` are its distinct values and `codes` each case's index among them."""

    def __init__(self, field: str, values: list[Any]) -> None:
        self.field = field
        self.levels = sorted(set(values), key=None if field in _ORDERED else write_value)
        code_of = {level: code for code, level in enumerate(self.levels)}
        self.codes = np.fromiter(map(code_of.__getitem__, values), np.int32, len(values))

    @cached_property
    def numbers(self) -> NDArray[Any]:
        return np.array(self.levels)[self.codes]

    def among(self, codes: Sequence[int], op: str = "=") -> Criterion:
        levels = [self.levels[code] for code in codes]
        # A clause that says that a feature is on is cheaper than one that names its value.
        plain = levels == [_PLAIN[self.field]] and self.field not in _SIZES and self.field != "dtype"
        single = {"=": _THRESHOLD if plain else _VALUE, "!=": _FEATURE if plain else _ODD}[op]
        cost = single if len(codes) == 1 else _LIST + len(codes) * (2 if self.field in _SIZES else 0)
        holds = np.logical_or.reduce([self.codes == code for code in codes]) == (op == "=")
        return Criterion(self.field, op, "|".join(map(write_value, levels)), _bits(holds), cost)

    def beyond(self, op: str, code: int) -> Criterion:
        level = self.levels[code]
        cost = _FEATURE - 1 if (self.field, op, level) == ("group", ">", 1) else _THRESHOLD
        return Criterion(self.field, op, write_value(level), _bits(_OPERATORS[op](self.codes, code)), cost)

    def remainder(self, tile: int, op: str, remainder: int) -> Criterion:
        holds = _OPERATORS[op](self.numbers % tile, remainder)
        cost = _PATTERN if (op, remainder) == ("!=", 0) else _ODD
        return Criterion(self.field, op, str(remainder), _bits(holds), cost, tile)

    def general(self) -> Iterator[Criterion]:
        if self.field in _TILED:
            yield from (self.remainder(tile, op, 0) for tile in _TILES for op in ("!=", "="))
        if self.field == "scale":
            odd = [code for code, scale in enumerate(self.levels) if scale is not None and scale <= 0]
            if odd:
                yield self.among(odd)
        for code in range(0, len(self.levels), -(-len(self.levels) // _MAX_LEVELS)):
            yield from (self.among([code], op) for op in ("=", "!="))
            if self.field in _ORDERED:
                yield from (self.beyond(op, code) for op in (">", "<"))

    def around(self, rows: NDArray[Any]) -> Iterator[Criterion]:
        """Yields the tightest clauses that hold for all these cases. A threshold is the nearest value outside them."""
        codes = np.unique(self.codes[rows]).tolist()
        if len(codes) <= _MAX_LISTED:
            yield self.among(codes)
        if self.field in _ORDERED and codes[0] > 0:
            yield self.beyond(">", codes[0] - 1)
        if self.field in _ORDERED and codes[-1] < len(self.levels) - 1:
            yield self.beyond("<", codes[-1] + 1)
        if self.field in _TILED and len(codes) >= _MAX_LISTED:
            for tile in _TILES:
                remainders = {self.levels[code] % tile for code in codes}
                if len(remainders) == 1:
                    yield self.remainder(tile, "=", remainders.pop())


class FieldTable:
    """The cases of a report, by column."""

    def __init__(self, cases: dict[str, Case]) -> None:
        self._row = {case_id: row for row, case_id in enumerate(cases)}
        columns = (_Column(field, list(map(operator.attrgetter(field), cases.values()))) for field in FIELDS)
        self._columns = {column.field: column for column in columns}
        self._varying = [column for column in self._columns.values() if len(column.levels) > 1]

    def __contains__(self, case_id: str) -> bool:
        return case_id in self._row

    def _rows(self, ids: Iterable[str]) -> NDArray[Any]:
        return np.array([self._row[case_id] for case_id in ids if case_id in self._row], dtype=np.int64)

    def set_of(self, ids: Iterable[str]) -> int:
        flags = np.zeros(len(self._row), dtype=bool)
        flags[self._rows(ids)] = True
        return _bits(flags)

    @cached_property
    def general(self) -> list[Criterion]:
        """Lists the clauses that are worth trying on any failures, cheapest first."""
        clauses = [clause for column in self._varying for clause in column.general()]
        for left, right in _COMPARED:
            for op, compare in _OPERATORS.items():
                holds = compare(self._columns[left].numbers, self._columns[right].numbers)
                cost = _FEATURE if op == "!=" else _PATTERN if op in "<>" else _ODD
                clauses.append(Criterion(left, op, right, _bits(holds), cost))
        return sorted(clauses, key=lambda clause: clause.cost)

    def around(self, ids: Iterable[str]) -> list[Criterion]:
        rows = self._rows(ids)
        return [clause for column in self._varying for clause in column.around(rows)]
