"""The conformance matrix: each backend against each dtype, check and feature, or against a few groups of them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from attncheck.cases.axes import AXES
from attncheck.cases.checks import check_order
from attncheck.cases.features import FEATURES, features_of
from attncheck.results.ids import case_of
from attncheck.results.model import FAULTS, PASSED, Report
from attncheck.results.summary import Tally, tallies
from attncheck.text import percent

_FIRST_DTYPES = ("fp32", "fp16", "bf16")  # the others follow in alphabetical order

Column = tuple[str, str]  # "dtype", "check", "feature" or "group", and its name

# The columns of the overview. A result counts once in each group that names its check or a feature of its case.
_GROUPS = {
    "fwd": {"forward", "lse"},
    "bwd": {"backward"},
    "masks": {"causal", "window", "chunk", "mask", "tree", "index_lists"},
    "scores": {name for name, axis in AXES.items() if axis.changes_scores},
    "ragged": {"packed", "padded", "gappy", "paged", "packed_paged", "indexed", "left_padded"},
}


@dataclass
class Cell:
    passed: int = 0
    known: int = 0
    faults: int = 0
    unjudged: int = 0

    def add(self, status: str, number: int) -> None:
        if status in PASSED:
            self.passed += number
        elif status in FAULTS:
            self.faults += number
        elif status == "known":
            self.known += number
        else:
            self.unjudged += number

    @property
    def state(self) -> str:
        """Returns the worst outcome among the cell's results."""
        states = {"fail": self.faults, "known": self.known, "pass": self.passed, "unjudged": self.unjudged}
        return next((state for state, number in states.items() if number), "absent")

    @property
    def passing(self) -> str:
        """Returns the percentage of the judged results that pass."""
        return percent(self.passed, self.passed + self.known + self.faults)


@dataclass
class Matrix:
    columns: list[Column]  # those that the run touched
    rows: list[tuple[Tally, dict[Column, Cell]]]


def columns_of(case_id: str) -> tuple[Column, ...]:
    case = case_of(case_id)
    return (("dtype", case.dtype), *(("feature", name) for name in features_of(case))) if case else ()


def _rows(
    report: Report, counts_in: Callable[[tuple[Column, ...]], Iterable[Column]]
) -> list[tuple[Tally, dict[Column, Cell]]]:
    """Returns each backend's cells. `counts_in` maps a result's dtype, features and check to its columns."""
    used = {case_id: columns_of(case_id) for case_id in {result.case for result in report.results}}
    rows: list[tuple[Tally, dict[Column, Cell]]] = []
    for tally in tallies(report):
        cells: dict[Column, Cell] = defaultdict(Cell)
        for (columns, check, status), number in Counter(
            (used[r.case], r.check, r.status) for r in tally.results
        ).items():
            for column in counts_in((*columns, ("check", check))):
                cells[column].add(status, number)
        rows.append((tally, cells))
    return rows


def _groups_of(columns: tuple[Column, ...]) -> list[Column]:
    names = {name for kind, name in columns if (kind, name) != ("check", "mask")}  # that check runs without masks too
    return [("group", group) for group, members in _GROUPS.items() if names & members]


def build_overview(report: Report) -> Matrix:
    """Returns a matrix of a few grouped columns, which fits a screen."""
    return Matrix([("group", name) for name in _GROUPS], _rows(report, _groups_of))


def build_matrix(report: Report) -> Matrix:
    rows = _rows(report, lambda columns: columns)
    touched = {column for _, cells in rows for column in cells}
    checks = sorted((name for kind, name in touched if kind == "check"), key=check_order)
    dtypes = dict.fromkeys([*_FIRST_DTYPES, *sorted(name for kind, name in touched if kind == "dtype")])
    kinds: dict[str, Iterable[str]] = {"dtype": dtypes, "check": checks, "feature": FEATURES}
    return Matrix([(kind, name) for kind, names in kinds.items() for name in names if (kind, name) in touched], rows)
