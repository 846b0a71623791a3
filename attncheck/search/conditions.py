"""Proposes the simplest condition under which a fault shows, from the cases that failed and passed."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attncheck.cases import Case
from attncheck.cases.axes import AXES, DEFAULTS, WINDOW_SIDES, words_of
from attncheck.cases.derived import OF_A_SEQUENCE, distinct_lengths, field_value
from attncheck.cases.readers import OPEN, write_value
from attncheck.cases.selector import Clause, Conjunction, Term

MAX_CLAUSES = 5
_BEAM = 10
_MAX_SEQUENCES = 5  # of one case, that are told apart
_PASS = 2.0  # what a pass inside a condition costs it; a failure inside it earns 1, and a clause costs 1 to 6

# The seed is left out: it would separate any few failures and explain none.
_AXES = [axis for axis in AXES if axis != "seed"]
_NUMBERS = [axis for axis in _AXES if type(DEFAULTS[axis]) in (int, float, type(None))] + ["group", *WINDOW_SIDES]
_FLAGS = ["ragged", "empty_rows", "window_hides"]
_WORDS = [axis for axis in _AXES if axis not in _NUMBERS] + _FLAGS
_FIELDS = (*_NUMBERS, *OF_A_SEQUENCE, *_WORDS)
_SIZES = {axis for axis in _AXES if AXES[axis].is_size} | {"group", "page_size", *OF_A_SEQUENCE}
_OFF = DEFAULTS | dict.fromkeys(WINDOW_SIDES, OPEN) | dict.fromkeys(_FLAGS, False) | {"group": 1}
_OPTIONAL = (*WINDOW_SIDES, "chunk")
_LISTED_SIZES = ("dim", "page_size", "group")
_TILES = (64, 128, 32, 16, 8, 4, 2, 256)
_ODD_MODULI = (3, 5, 7, 48, 96)


def _terms(q_len: str, kv_len: str) -> list[Term]:
    lengths = [Term(kv_len), Term(q_len), Term(kv_len, q_len)]
    remainders = [Term(term.field, term.minus, tile) for term in lengths for tile in (*_TILES, *_ODD_MODULI)]
    others = [Term(kv_len, other) for other in (*WINDOW_SIDES, "page_size", "chunk")]
    return [*lengths, *remainders, *others, Term(kv_len, modulus="page_size")]


# Code that tells a tensor's layout from its shape goes wrong where two of its sizes are equal.
_COINCIDENCES = [Term(length, size) for length in ("kv_len", "q_len") for size in ("kv_heads", "heads", "dim", "batch")]
_COINCIDENCES += [Term("heads", "dim"), Term("batch", "heads")]
_COINCIDENCE_COST = 2.8  # just under that of a size's exact value
_COMMON_TERMS = [
    *_terms("q_len", "kv_len"),
    *(Term(field) for field in _NUMBERS if field not in ("q_len", "kv_len")),
    Term("v_dim", "dim"),
    *(Term(field, modulus=tile) for field in ("dim", "v_dim", "window_left", "chunk") for tile in (16, 8, 32, 64, 2)),
    *(Term(field, modulus=tile) for field in ("heads", "kv_heads", "group", "batch", "page_size") for tile in (2, 4)),
    Term("group", modulus=16),
]


@dataclass(frozen=True)
class Condition:
    clauses: tuple[Clause, ...] = ()

    def matches(self, case: Case) -> bool:
        return Conjunction(self.clauses).matches(case)

    def without(self, clause: Clause) -> "Condition":
        return Condition(tuple(other for other in self.clauses if other != clause))

    def __str__(self) -> str:
        joined: dict[object, Clause] = {}  # `mask!=none,mask!=rows` reads better as one clause
        for clause in self.clauses:
            key = clause.term if clause.op == "!=" else clause
            joined[key] = (
                Clause(clause.term, clause.op, (*joined[key].values, *clause.values)) if key in joined else clause
            )
        return ",".join(map(_written, joined.values()))


def _roundness(number: int) -> int:
    return number & -number if number else 2**32


def _written(clause: Clause) -> str:
    """Returns a clause in a selector's grammar, in its most usual form."""
    term, op, values = clause.term, clause.op, clause.values
    if op in ("<=", ">=") and isinstance(values[0], int):
        strict = values[0] + (1 if op == "<=" else -1)
        if _roundness(strict) > _roundness(values[0]) or (op, strict) == (">=", 1):
            op, values = op[0], (strict,)
    if term.minus and not term.modulus and values == (0,):
        if term.field == "v_dim" or term in _COINCIDENCES:
            return f"{term.field}{op}{term.minus}"
        return f"{term.minus}{op.translate(str.maketrans('<>', '><'))}{term.field}"
    if op == "==" and term.field in _WORDS:
        others = [word for word in words_of(term.field) if word not in (*values, "true")] if term.field in AXES else []
        op, values = ("!=", tuple(others)) if 0 < len(others) < len(values) else ("=", values)
    if op == "!=" and isinstance(values[0], bool):
        op, values = "=", (not values[0],)
    return f"{term}{op}{'|'.join(map(write_value, values))}"


@lru_cache(maxsize=2**13)
def _rows(case: Case) -> list[tuple[Any, ...]]:
    """Returns the fields of each of a case's sequences."""
    sequences = distinct_lengths(case)[:_MAX_SEQUENCES] or ((case.q_len, case.kv_len),)
    return [tuple(field_value(case, field, lengths) for field in _FIELDS) for lengths in sequences]


class _Table:
    """Holds each field as an array (sequence, case). A case with fewer sequences repeats its first."""

    def __init__(self, cases: Sequence[Case]) -> None:
        rows = [_rows(case) for case in cases]
        self.depth = max(map(len, rows))
        columns = zip(*(own[i if i < len(own) else 0] for i in range(self.depth) for own in rows), strict=True)
        self.levels: dict[str, list[Any]] = {}
        self._arrays: dict[str, NDArray[Any]] = {}
        for field, column in zip(_FIELDS, columns, strict=True):
            if field in _WORDS:
                self.levels[field] = list(dict.fromkeys(column))
                column = tuple(map({level: code for code, level in enumerate(self.levels[field])}.get, column))
            self._arrays[field] = np.array(column, dtype=float).reshape(self.depth, -1)  # None becomes NaN

    def values(self, term: Term) -> NDArray[Any]:
        values = self._arrays[term.field] - (self._arrays[term.minus] if term.minus else 0)
        return (
            values % (self._arrays[term.modulus] if isinstance(term.modulus, str) else term.modulus or np.inf)
            if term.modulus
            else values
        )

    def holds(self, clause: Clause) -> NDArray[np.bool_]:
        values, field = self.values(clause.term), clause.term.field
        rights = [self.levels[field].index(v) if field in _WORDS else v for v in clause.values]
        if clause.op in ("<=", ">="):
            return values <= rights[0] if clause.op == "<=" else values >= rights[0]
        among = np.logical_or.reduce([np.isnan(values) if right is None else values == right for right in rights])
        return among if clause.op == "==" else ~among


def _number(term: Term, value: float) -> float | None:
    if np.isnan(value):
        return None
    return int(value) if type(_OFF.get(term.field, 0)) is int else float(value)


def _word_clauses(table: _Table, field: str) -> Iterator[tuple[Clause, float]]:
    """Yields each clause with its cost: what it asks of a reader, and how easily it fits by chance."""
    own, term = table.levels[field][0], Term(field)
    for level in table.levels[field]:
        is_off = level == _OFF[field] and field != "dtype"
        if level == own:
            yield Clause(term, "==", (level,)), 4 if field == "window" and not is_off else 1.4 if is_off else 1.2
        elif is_off or field != "window":  # one window among all is left out only by chance
            yield Clause(term, "!=", (level,)), 1 if is_off else 2.5 if field in ("dtype", "causal") else 4


def _number_clauses(table: _Table, term: Term, failed: NDArray[np.bool_]) -> Iterator[tuple[Clause, float]]:
    values = table.values(term)
    is_plain, is_relation = not (term.minus or term.modulus), bool(term.minus and not term.modulus)
    extra = (
        0.3 * (term.field in OF_A_SEQUENCE)
        + 2.5 * (term.modulus in _ODD_MODULI)
        + 0.5 * (not is_plain and bool(term.minus))
    )
    if is_plain and term.field not in _SIZES:
        yield Clause(term, "!=", (_OFF[term.field],)), 1.1
    if term.modulus or is_relation:
        yield from ((Clause(term, op, (0,)), cost + extra) for op, cost in (("!=", 1), ("==", 1.5)))
    if is_relation:
        yield from ((Clause(term, op, (edge,)), 1 + extra) for op, edge in ((">=", 1), ("<=", -1)))
        yield from ((Clause(term, op, (0,)), 1.5 + extra) for op in (">=", "<="))
        if term.minus not in ("q_len", "queries"):
            return
    for own in (_number(term, value) for value in np.unique(values[:, 0])):
        is_usual = is_plain and (own == 1 if term.field in _SIZES else own == _OFF[term.field])
        yield Clause(term, "==", (own,)), (1.5 if is_usual else 2.5 if term.modulus else 3) + extra
    if term.modulus and (term.modulus not in _TILES[:4] or term.field not in ("q_len", "kv_len", *OF_A_SEQUENCE)):
        return
    # A threshold lies on a failing case. Experiments then move it outwards as far as it goes.
    for edge in (_number(term, value) for value in np.unique(values[:, failed]) if not np.isnan(value)):
        is_usual = is_plain and edge == 2 and term.field in _SIZES
        cost = (4 if term.modulus else 2) + extra
        yield Clause(term, ">=", (edge,)), cost - is_usual
        yield Clause(term, "<=", (edge,)), cost


class _Proposer:
    """Searches conjunctions of clauses that hold for the table's first case."""

    def __init__(self, failed: Sequence[Case], passed: Mapping[Case, float], refuted: Container[Clause]) -> None:
        self._table = table = _Table([*failed, *passed])
        self._earns = np.array([1.0] * len(failed) + [0.0] * len(passed), dtype=np.float32)
        self._costs = np.array([0.0] * len(failed) + list(passed.values()), dtype=np.float32)
        terms = _COMMON_TERMS + (_terms(*OF_A_SEQUENCE) if table.depth > 1 else [])
        # Arithmetic on an option that is off is only a roundabout way to say something else.
        off = {field for field in _OPTIONAL if getattr(failed[0], field) == _OFF[field]}
        terms = [term for term in terms if term.minus not in off and not (term.modulus and term.field in off)]
        priced = [pair for field in _WORDS for pair in _word_clauses(table, field)]
        priced += [pair for term in terms for pair in _number_clauses(table, term, self._earns > 0)]
        priced += [(Clause(term, "==", (0,)), _COINCIDENCE_COST) for term in _COINCIDENCES]
        distinct: dict[bytes, tuple[Clause, float, NDArray[np.bool_]]] = {}
        for clause, cost in sorted(priced, key=lambda pair: pair[1]):
            holds = table.holds(clause)
            if holds[:, 0].any() and not holds.all() and clause not in refuted:
                distinct.setdefault(holds.tobytes(), (clause, cost, holds))
        self._clauses = [clause for clause, _, _ in distinct.values()]
        self._prices = np.array([cost for _, cost, _ in distinct.values()])
        self._holds = np.array([holds for _, _, holds in distinct.values()], dtype=bool).reshape(
            -1, table.depth, len(self._earns)
        )

    def best(self) -> Condition:
        scores: dict[frozenset[int], float] = {frozenset(): float(self._earns.sum() - _PASS * self._costs.sum())}
        beam: list[frozenset[int]] = [frozenset()]
        for _ in range(MAX_CLAUSES):
            promise: dict[frozenset[int], float] = {}
            for chosen in beam:
                self._extend(chosen, scores, promise)
            # Half of the beam is what scores well already, and half what has narrowed the passes down most cheaply.
            beam = sorted(promise, key=promise.__getitem__, reverse=True)[:_BEAM]
            beam = list(dict.fromkeys(beam + sorted(promise, key=scores.__getitem__, reverse=True)[:_BEAM]))
        # A clause that came early may have a simpler stand-in, now that the others are known.
        for chosen in sorted(scores, key=scores.__getitem__, reverse=True)[:3]:
            for index in chosen:
                self._extend(chosen - {index}, scores, {})
        leaders = sorted(scores, key=scores.__getitem__, reverse=True)[: 3 * _BEAM]
        return max(map(self._with_lists, leaders), key=lambda pair: pair[1])[0]

    def _extend(
        self, chosen: frozenset[int], scores: dict[frozenset[int], float], promise: dict[frozenset[int], float]
    ) -> None:
        """Scores each conjunction that has one more clause. `promise` gets those that still hold a pass."""
        inside = np.asarray(self._holds[list(chosen)].all(0))
        columns = np.flatnonzero(inside.any(0))
        held = (self._holds[:, :, columns] & inside[:, columns]).any(1)
        earned, lost = held @ self._earns[columns], held @ self._costs[columns]
        useful = np.flatnonzero(held[:, 0] & (lost < self._costs[columns].sum() - 0.01))
        price = self._prices + self._prices[list(chosen)].sum()
        score = earned - _PASS * lost - price
        # Quinlan's FOIL gain, over all cases.
        prior = self._earns.sum() / (self._earns.sum() + self._costs.sum())
        gain = earned * np.log((earned + 1e-9) / (earned + lost + 1e-9) / prior) - price
        for ranking in (score, gain):
            for index in useful[np.argsort(-ranking[useful], kind="stable")[: 2 * _BEAM]]:
                scores[chosen | {index}] = float(score[index])
                if lost[index] > 0:
                    promise[chosen | {index}] = float(gain[index])

    def _with_lists(self, chosen: frozenset[int]) -> tuple[Condition, float]:
        """Returns a conjunction and its score, with further values listed in its clauses where they fail too."""
        clauses, price = [self._clauses[i] for i in chosen], float(self._prices[list(chosen)].sum())
        held = [self._holds[i] for i in chosen]

        def score(parts: list[NDArray[np.bool_]]) -> float:
            inside = np.logical_and.reduce([np.ones(self._holds.shape[1:], dtype=bool), *parts]).any(0)
            return float(inside @ self._earns - _PASS * (inside @ self._costs))

        for i, clause in enumerate(clauses):
            field, is_word = clause.term.field, clause.term.field in _WORDS
            if clause.op != "==" or clause.term != Term(field) or not (is_word or field in _LISTED_SIZES):
                continue
            step = 0.3 if is_word and field != "window" else 1.5
            for level in (
                self._table.levels[field]
                if is_word
                else np.unique(self._table.values(clause.term)).astype(int).tolist()
            ):
                wider = [*held[:i], held[i] | self._table.holds(Clause(clause.term, "==", (level,))), *held[i + 1 :]]
                if score(wider) > score(held) + step:
                    held, price = wider, price + step
                    clauses[i] = Clause(clause.term, "==", tuple(sorted((*clauses[i].values, level))))
            others = [level for level in self._table.levels.get(field, ()) if level not in clauses[i].values]
            if 0 < len(others) < len(clauses[i].values) - 1:  # a long list reads better as the few that it leaves out
                clauses[i] = Clause(clause.term, "!=", tuple(sorted(others)))
        order = [*_AXES, *_FIELDS]
        clauses.sort(key=lambda clause: (order.index(clause.term.field), clause.op == "<=", _written(clause)))
        return Condition(tuple(clauses)), score(held) - price


def propose(failed: Sequence[Case], passed: Mapping[Case, float], refuted: Container[Clause] = ()) -> Condition:
    """Returns a simple condition that holds for the first failure and many others, and for next to no pass.

    Each pass comes with a weight from 0 to 1, for how surely it would have shown the fault. No clause
    among `refuted` is used.
    """
    return _Proposer(failed, passed, refuted).best()
