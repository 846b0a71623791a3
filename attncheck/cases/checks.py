"""The checks, one row each: what a check needs, and the cases that it applies to. `attncheck.checks` runs them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from attncheck.cases.case import Case
from attncheck.errors import UsageError, suggest


@dataclass(frozen=True)
class Check:
    function: str  # module:name, under attncheck.checks
    applies: Callable[[Case], bool]
    needs_lse: bool = False  # a backend without one is `unsupported`
    needs_gradients: bool = False
    judges_gradients: bool = False  # it looks at them if there are any, so the reference must compute them
    is_direct: bool = False  # it judges one call made as the case says, and neither moves the inputs nor joins calls
    is_default: bool = False
    is_optional: bool = False  # it asks more than most kernels promise, so it runs only where it is named
    stalls_the_device: bool = False  # on purpose, so one hang that does not recur need not be the kernel's


def has_gradients(case: Case) -> bool:
    """Returns False for the caches that exist only in inference: paged, quantised or written ones, among others."""
    return case.storage in ("dense", "packed", "padded", "gappy") and case.cache == "none" and not case.append


def _without_dropout(case: Case) -> bool:
    return case.dropout == 0


def _repeatable(case: Case) -> bool:
    return case.dropout == 0 and not case.empty


def _accepts_probes(case: Case) -> bool:
    """Returns whether V can be replaced by one-hot rows that reach the kernel unchanged."""
    return not case.empty and not (case.paged and case.pages == "shared")


def _holds_any_value(case: Case) -> bool:
    """Returns whether one element of an input can be made NaN or infinite, and reach the kernel as that."""
    encoded = case.fp8 or case.cache != "none" or case.quantize != "none" or case.rope != "none"
    return _repeatable(case) and _accepts_probes(case) and not encoded and case.layout != "broadcast"


def _can_be_cut(case: Case) -> bool:
    """Returns whether a kernel can be given parts of the keys."""
    if case.partition != "none":
        return True
    by_position = case.has_diagonal or case.index_lists != "none" or case.append
    return _repeatable(case) and case.kv_len > 1 and not (by_position or case.sinks or case.packed_queries)


# In the order in which they run.
CHECKS = {
    "forward": Check("accuracy:forward", _without_dropout, is_direct=True, is_default=True),
    "lse": Check("accuracy:lse", _without_dropout, needs_lse=True, is_direct=True, is_default=True),
    "backward": Check(
        "accuracy:backward",
        lambda c: c.dropout == 0 and has_gradients(c),
        needs_gradients=True,
        judges_gradients=True,
        is_direct=True,
        is_default=True,
    ),
    "dropout": Check(
        "dropout:dropout", lambda c: c.dropout > 0 and _accepts_probes(c), judges_gradients=True, is_direct=True
    ),
    "append": Check("append:append", lambda c: c.append, is_direct=True),
    "mask": Check("mask:mask", lambda c: c.dropout == 0 and _accepts_probes(c)),
    "determinism": Check("determinism:determinism", _repeatable, judges_gradients=True),
    "bounds": Check("bounds:bounds", _repeatable, judges_gradients=True),
    "invariance": Check("invariance:invariance", _repeatable),
    "merge": Check(
        "merge:merge",
        _can_be_cut,
        needs_lse=True,
        judges_gradients=True,
    ),
    "stream": Check("runtime:stream", _repeatable, stalls_the_device=True),
    "graph": Check("runtime:graph", _repeatable),
    "compile": Check("runtime:compiled", _repeatable, judges_gradients=True),
    "checkpoint": Check(
        "runtime:checkpoint",
        lambda c: not c.empty and has_gradients(c) and not c.fp8,
        needs_gradients=True,
        judges_gradients=True,
    ),
    "refusal": Check("refusal:refusal", lambda c: _repeatable(c) and c.storage == "dense" and c.cache == "none"),
    "nonfinite": Check("nonfinite:nonfinite", _holds_any_value, is_optional=True),
    "corrupt": Check("corrupt:corrupt", lambda c: _repeatable(c) and c.storage != "dense", is_optional=True),
}
DEFAULT_CHECKS = tuple(name for name, check in CHECKS.items() if check.is_default)


_ORDER = {check: position for position, check in enumerate(CHECKS)}


def check_order(check: str) -> tuple[int, str]:
    """Orders checks as they run. One that this version does not know comes last."""
    return _ORDER.get(check, len(_ORDER)), check


def read_checks(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the named checks, in the order in which they run. `all` names all but the optional ones."""
    words = {str(name).strip().lower() for name in names}
    if unknown := words - {*CHECKS, "all"}:
        raise UsageError(f"unknown check {min(unknown)!r}; {suggest(min(unknown), CHECKS)}")
    return tuple(name for name, check in CHECKS.items() if name in words or ("all" in words and not check.is_optional))


def checks_for(case: Case, requested: tuple[str, ...]) -> tuple[str, ...]:
    """Returns those that apply. `dropout` stands in for the default checks, and `append` goes with `forward`."""
    if case.append and "forward" in requested:
        requested = read_checks((*requested, "append"))
    if case.dropout and "dropout" not in requested and any(check in requested for check in DEFAULT_CHECKS):
        requested = (*requested, "dropout")
    return tuple([check for check in requested if CHECKS[check].applies(case)])
