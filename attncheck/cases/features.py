"""Features: the optional parts of attention that a case uses. Backends declare support, and reports count, by these."""

import functools
from collections.abc import Callable

from attncheck.cases.case import Case

FEATURES: dict[str, Callable[[Case], bool]] = {
    "gqa": lambda c: c.group > 1,
    "v_dim": lambda c: c.v_dim != c.dim,
    "empty": lambda c: c.empty,
    "causal": lambda c: c.causal != "none",
    # The alignment matters only where lengths differ. Without `causal`, a diagonal is aligned bottom-right.
    "top_left": lambda c: not c.square and c.causal == "top_left",
    "bottom_right": lambda c: (
        not c.square
        and c.causal != "top_left"
        and (c.causal == "bottom_right" or c.windowed or c.chunk > 0 or c.alibi != "none")
    ),
    "window": lambda c: c.windowed,
    "chunk": lambda c: c.chunk > 0,
    "mask": lambda c: c.mask != "none",
    "scale": lambda c: c.scale is not None,
    "bias": lambda c: c.bias != "none",
    "bias_grad": lambda c: c.bias_grad,
    "alibi": lambda c: c.alibi != "none",
    "softcap": lambda c: c.softcap > 0,
    "sinks": lambda c: c.sinks,
    "dense": lambda c: c.storage == "dense",
    "packed": lambda c: c.storage == "packed",
    "padded": lambda c: c.storage == "padded",
    "gappy": lambda c: c.storage == "gappy",
    "paged": lambda c: c.storage == "paged",
    "packed_paged": lambda c: c.storage == "packed_paged",
    "int4_cache": lambda c: c.cache.startswith("int4"),
    "fp8_cache": lambda c: c.cache == "fp8",
    "descale": lambda c: c.fp8 and c.descale != "none",
    "quantize": lambda c: c.quantize != "none",
    "dropout": lambda c: c.dropout > 0,
    "splits": lambda c: c.splits > 0,
}


@functools.lru_cache(maxsize=64)  # each check of a case asks
def features_of(case: Case) -> tuple[str, ...]:
    return tuple(name for name, uses in FEATURES.items() if uses(case))
