"""From the ids in results back to cases."""

import functools

from attncheck.cases import Case
from attncheck.errors import UsageError


@functools.lru_cache(maxsize=2**17)
def case_of(case_id: str) -> Case | None:
    """None for what is not an id of this version, such as the name of a file of the user's tensors."""
    try:
        return Case.parse(case_id)
    except UsageError:
        return None


def cost_of(case_id: str) -> tuple[int, int, str]:
    """Orders cases from the cheapest and plainest."""
    case = case_of(case_id)
    return case.scores * case.dim if case else 0, len(case_id), case_id
