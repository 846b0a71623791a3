"""A mapping from cases that holds only their ids."""

from collections.abc import Iterable, Iterator, Mapping, ValuesView
from typing import TypeVar

from attncheck.cases.case import Case

T = TypeVar("T")


class CaseTable(Mapping[Case, T]):
    """Maps cases to values, in order. An id is a quarter of a case's size, so each pass makes its cases anew."""

    def __init__(self, by_id: dict[str, T]) -> None:
        self.by_id = by_id

    @classmethod
    def of(cls, pairs: Iterable[tuple[Case, T]]) -> "CaseTable[T]":
        return cls({case.id: value for case, value in pairs})

    def __len__(self) -> int:
        return len(self.by_id)

    def __iter__(self) -> Iterator[Case]:
        return map(Case.restored, self.by_id)

    def __contains__(self, case: object) -> bool:
        return isinstance(case, Case) and case.id in self.by_id

    def __getitem__(self, case: Case) -> T:
        return self.by_id[case.id]

    def values(self) -> ValuesView[T]:
        return self.by_id.values()
