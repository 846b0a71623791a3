"""The checks by name, and the cases for which each has something to say. `attncheck.checks` implements them."""

from collections.abc import Callable, Iterable

from attncheck.cases.case import Case
from attncheck.errors import UsageError, suggest

DEFAULT_CHECKS = ("forward", "lse", "backward")


def has_gradients(case: Case) -> bool:
    """Paged and quantised caches exist only in inference."""
    return not case.paged and case.cache == "none"


def has_diagonal(case: Case) -> bool:
    """Whether a query's result depends on its position among the keys."""
    return case.causal != "none" or case.windowed or case.chunk > 0 or case.alibi != "none"


def _repeatable(case: Case) -> bool:
    return case.dropout == 0 and not case.empty


def _accepts_probes(case: Case) -> bool:
    """Whether V can be replaced by one-hot rows that reach the kernel unchanged."""
    return not case.empty and not (case.paged and case.pages == "shared")


APPLIES: dict[str, Callable[[Case], bool]] = {
    "forward": lambda c: c.dropout == 0,
    "lse": lambda c: c.dropout == 0,
    "backward": lambda c: c.dropout == 0 and has_gradients(c),
    "dropout": lambda c: c.dropout > 0 and _accepts_probes(c),
    "mask": lambda c: c.dropout == 0 and _accepts_probes(c),
    "determinism": _repeatable,
    "bounds": _repeatable,
    "invariance": _repeatable,
    "merge": lambda c: _repeatable(c) and c.kv_len > 1 and not (has_diagonal(c) or c.sinks or c.packed_queries),
    "stream": _repeatable,
    "graph": _repeatable,
    "compile": _repeatable,
    "checkpoint": lambda c: not c.empty and has_gradients(c) and not c.fp8,
    "refusal": lambda c: _repeatable(c) and c.storage == "dense" and c.cache == "none",
}


def read_checks(names: Iterable[str]) -> tuple[str, ...]:
    """The named checks, in the order in which they run. `all` names every one."""
    words = {str(name).strip().lower() for name in names}
    for word in sorted(words - {*APPLIES, "all"}):
        raise UsageError(f"unknown check {word!r}; {suggest(word, APPLIES)}")
    return tuple(check for check in APPLIES if check in words or "all" in words)


def checks_for(case: Case, requested: tuple[str, ...]) -> tuple[str, ...]:
    """Under dropout, the `dropout` check is what judges output and gradients, so it stands in for those checks."""
    if case.dropout and "dropout" not in requested and any(check in requested for check in DEFAULT_CHECKS):
        requested = (*requested, "dropout")
    return tuple([check for check in requested if APPLIES[check](case)])
