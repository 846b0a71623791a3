"""Finds the case and the cost behind the id in a result."""

import functools

from attncheck.cases import Case
from attncheck.errors import UsageError


@functools.lru_cache(maxsize=2**17)
def case_of(case_id: str) -> Case | None:
    """Returns the case with this id, or None if the text is not an id, such as the name of a user's tensor file."""
    try:
        return Case.parse(case_id)
    except UsageError:
        return None


def cost_of(case_id: str) -> tuple[int, int, str]:
    """Returns a sort key that puts the cheapest and plainest cases first."""
    case = case_of(case_id)
    return case.scores * case.dim if case else 0, len(case_id), case_id
