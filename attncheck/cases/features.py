"""Features: the optional parts of attention that a case uses. Backends declare support, and reports count, by these."""

import functools

from attncheck.cases.axes import AXES, DEFAULTS, Condition
from attncheck.cases.case import Case


def _is_on(axis: str) -> Condition:
    return lambda case: getattr(case, axis) != DEFAULTS[axis]


FEATURES: dict[str, Condition] = {
    feature: condition
    for name, axis in AXES.items()
    for feature, condition in ({name: _is_on(name)} if axis.features is None else axis.features).items()
}


@functools.lru_cache(maxsize=64)  # each check of a case asks
def features_of(case: Case) -> tuple[str, ...]:
    return tuple(name for name, uses in FEATURES.items() if uses(case))
