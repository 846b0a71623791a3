"""Makes new cases that put a condition to the test: far apart inside it, and just outside each clause."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from attncheck.cases import Case
from attncheck.cases.axes import AXES, DEFAULTS, WINDOW_SIDES
from attncheck.cases.fair import filled
from attncheck.cases.moves import Changes
from attncheck.cases.readers import OPEN
from attncheck.cases.rng import Rng
from attncheck.cases.selector import Clause, Term
from attncheck.search.conditions import Condition

_AXIS_OF = {"queries": "q_len", "keys": "kv_len"}
_TOGETHER = (("heads", "kv_heads"), ("dim", "v_dim"))
_NOT_BORROWED = ("q_len", "kv_len", "values", "seed", "dropout", *(axis for pair in _TOGETHER for axis in pair))
_LONGEST = 400
_LENGTH_DRAWS = 12


def value_of(term: Term, case: Case) -> Any:
    """Returns a term's value for the case's longest sequence."""
    return term.value(case, (case.q_len, case.kv_len))


def _settings(case: Case, field: str, value: Any) -> Iterator[Changes]:
    """Yields the ways to give a field a value. The first keeps the relations that the case has with other axes."""
    axis = _AXIS_OF.get(field, field)
    if axis in ("q_len", "kv_len") and case.q_len == case.kv_len:
        yield {"q_len": value, "kv_len": value}
    if axis == "dim" and case.dim == case.v_dim:
        yield {"dim": value, "v_dim": value}
    if axis == "heads":
        yield {"heads": value, "kv_heads": value // case.group if value % case.group == 0 else 1}
    if axis in ("kv_heads", "group"):
        kv_heads, group = (value, case.group) if axis == "kv_heads" else (case.kv_heads, value)
        yield {"heads": kv_heads * group, "kv_heads": kv_heads}
    elif axis in WINDOW_SIDES:
        yield {"window": (value, case.window_right) if axis == WINDOW_SIDES[0] else (case.window_left, value)}
    elif axis == "window_hides":  # a window that is too wide to hide a key is nearer than none
        widest = max(case.q_len, case.kv_len)
        sides = tuple(side if side == OPEN else widest for side in case.window)
        yield from () if value else [{"window": sides}, {"window": DEFAULTS["window"]}]
    elif axis in ("ragged", "empty_rows"):
        yield from () if value else [{"lengths": "full"} if axis == "ragged" else filled(case)]
    else:
        yield {axis: value}
    if axis in ("q_len", "kv_len"):  # with their difference kept
        yield {name: getattr(case, name) + value - getattr(case, axis) for name in ("q_len", "kv_len")}


def with_value(case: Case, field: str, value: Any) -> list[Case]:
    return list(filter(None, map(case.changed, _settings(case, field, value))))


def shifted(case: Case, term: Term, shift: float) -> list[Case]:
    """Returns the ways to move a term by this much, before its remainder is taken."""
    whole = Term(term.field, term.minus)
    if (before := value_of(whole, case)) is None:
        return []
    moves = [(term.field, shift), (term.minus, -shift)] if term.minus else [(term.field, shift)]
    moved = (each for field, by in moves for each in with_value(case, field, value_of(Term(field), case) + by))
    return [each for each in moved if value_of(whole, each) == before + shift and (case.empty or not each.empty)]


def is_count(clause: Clause, case: Case) -> bool:
    """Returns whether a clause is about a whole number, which can be stepped through."""
    return type(value_of(clause.term, case)) is int


def around(clause: Clause, case: Case, levels: Sequence[Any]) -> Iterator[list[Case]]:
    """Yields changes of one clause's term, on both sides of the clause, each as the list of ways to make it.

    `levels` are the values of the term in the cases that the backend has taken.
    """
    term, now = clause.term, value_of(clause.term, case)
    if term.modulus:
        size = term.modulus if isinstance(term.modulus, int) else getattr(case, term.modulus)
        remainders = {0, 1, now - 1, now + 1, now + size // 2, now + size // 4, size // 2, size - 1}
        shifts = [(remainder - now) % size or size for remainder in sorted(remainders)]
        yield from (
            shifted(case, term, shift)
            for shift in dict.fromkeys([*shifts, size, 2 * size, 3 * size, size - now + size])
        )
    elif not is_count(clause, case) or (term.field in ("dim", "v_dim", "page_size") and not term.minus):
        yield from (with_value(case, term.field, level) for level in levels if level != now)
    else:
        targets = [0, -1, 1, 2] if term.minus or clause.op == "!=" else []
        shifts = [*(target - now for target in targets), -1, 1, 2, abs(now) + 3, 64, 128]
        shifts += [now, -(now // 2), 16, 32] if clause.op == "==" else []
        yield from (shifted(case, term, shift) for shift in dict.fromkeys(shifts) if shift)


class Variety:
    """Draws cases inside a condition. Each starts from a failure and borrows all it can from a case of the run."""

    def __init__(self, donors: Sequence[Case], allowed: Callable[[Case], bool], rng: Rng, most_scores: int) -> None:
        self._donors, self._allowed, self._rng, self._most_scores = donors, allowed, rng, most_scores

    def inside(self, condition: Condition, failure: Case) -> Case:
        rng, donor, case = self._rng, self._rng.choice(self._donors), failure
        most = max(self._most_scores, 2 * failure.scores)

        def fits(moved: Case | None) -> bool:
            return moved is not None and moved.scores <= most and condition.matches(moved) and self._allowed(moved)

        for _ in range(_LENGTH_DRAWS):
            moved = case.changed(self._lengths(donor, failure))
            if moved and fits(moved := self._repaired(condition, moved, failure)):
                case = moved
                break
        # First about as many heads in groups of another size, since few donors may have that many.
        kv_heads = -(-case.heads // donor.group)
        borrowed: list[Changes] = [{"heads": kv_heads * donor.group, "kv_heads": kv_heads}]
        borrowed += [{axis: getattr(donor, axis) for axis in pair} for pair in _TOGETHER]
        borrowed += [{axis: getattr(donor, axis)} for axis in AXES if axis not in _NOT_BORROWED]
        borrowed += [{"seed": 1 + rng.below(999)}] if donor.seed == DEFAULTS["seed"] else []
        for changes in borrowed:
            if any(getattr(case, axis) != value for axis, value in changes.items()) and fits(
                moved := case.changed(changes)
            ):
                case = moved or case
        return case

    def _lengths(self, donor: Case, failure: Case) -> Changes:
        rng = self._rng

        def length() -> int:
            return 2 + rng.below(rng.choice((16, 64, 160, _LONGEST)))

        # The donor's lengths are of a kind that the backend takes, which random ones may not be.
        q_len, kv_len = length(), length() if failure.kv_len < _LONGEST else failure.kv_len + length()
        choices = [
            (donor.q_len, donor.kv_len),
            (donor.q_len, kv_len),
            (kv_len, kv_len),
            (q_len, kv_len),
            (q_len, kv_len),
        ]
        return dict(zip(("q_len", "kv_len"), rng.choice([*choices, (failure.q_len, kv_len)]), strict=True))

    def _repaired(self, condition: Condition, case: Case, failure: Case) -> Case:
        """Moves the terms of the clauses that do not hold to where the failure has them."""
        for clause in self._rng.shuffled(condition.clauses):
            if is_count(clause, case) and not Condition((clause,)).matches(case):
                term = clause.term
                target = clause.values[0] if clause.op != "!=" else value_of(term, failure)
                shift = target - value_of(term, case)
                if isinstance(term.modulus, int) and term.modulus:
                    shift %= term.modulus
                elif clause.op == ">=" and not term.modulus:
                    shift += self._rng.below(abs(target) + 32)
                case = self._rng.choice(shifted(case, term, shift) or [case])
        return case
