"""Says in a few words on which inputs a backend has passed."""

from collections.abc import Iterable, Sequence

from attncheck.cases import Case
from attncheck.cases.axes import words_of
from attncheck.cases.checks import DEFAULT_CHECKS
from attncheck.cases.features import FEATURES
from attncheck.results.ids import case_of
from attncheck.results.model import PASSED, Finding, Result

_LISTED_SIZES = 4  # more are given as a range
_SAID_OTHERWISE = {"causal", "top_left", "bottom_right", "empty", "descale", "bias_grad", *words_of("storage")}
_MAX_CASES = 5000  # that are looked at, evenly spread


def domain_words(results: Sequence[Result], findings: Sequence[Finding]) -> str:
    """Returns the dtypes, sizes, storages, options and checks of one backend's passes, or "" if it has none."""
    passes = [result for result in results if result.status in PASSED]
    bugs = [finding for finding in findings if finding.kind == "bug"]
    broken = [option for option in FEATURES if _is_broken(option, passes, bugs)]
    passes = [result for result in passes if not any(_uses(option, result) for option in broken)]
    ids = list(dict.fromkeys(result.case for result in passes))
    cases = [case for case in map(case_of, ids[:: len(ids) // _MAX_CASES + 1]) if case and not case.empty]
    if not cases:
        return ""
    paged = [case.page_size for case in cases if case.paged]
    options = [name for name, uses in FEATURES.items() if name not in _SAID_OTHERWISE and any(map(uses, cases))]
    checks = {result.check for result in passes}
    parts = [
        _present("dtype", cases),
        f"dim {_sizes(case.dim for case in cases)}",
        _present("storage", cases) + (f", pages of {_sizes(paged)}" if paged else ""),
        *_lengths(cases),
        _causality(cases),
        ", ".join(options),
        ", ".join(check for check in DEFAULT_CHECKS if check in checks),
    ]
    return "; ".join(filter(None, parts))


def _is_broken(option: str, passes: Sequence[Result], bugs: Sequence[Finding]) -> bool:
    """Returns whether an option passes only where its fault does not show, as a window wider than the keys does."""
    if option == "dropout":  # only its own check judges it
        own = [bug for bug in bugs if bug.checks == [option]]
        passes = [result for result in passes if result.check == option]
    else:
        own = [bug for bug in bugs if bug.cause == f"ignored_{option}"]
    return bool(own) and sum(bug.results for bug in own) > sum(_uses(option, result) for result in passes)


def _uses(option: str, result: Result) -> bool:
    return (case := case_of(result.case)) is not None and FEATURES[option](case)


def _present(axis: str, cases: list[Case]) -> str:
    found = {getattr(case, axis) for case in cases}
    return ", ".join(word for word in words_of(axis) if word in found)


def _sizes(sizes: Iterable[int]) -> str:
    found = sorted(set(sizes))
    return f"{found[0]} to {found[-1]}" if len(found) > _LISTED_SIZES else ", ".join(map(str, found))


def _lengths(cases: list[Case]) -> list[str]:
    if all(case.q_len == 1 for case in cases):
        return ["one query"]
    return ["equal lengths"] if all(case.q_len == case.kv_len for case in cases) else []


def _causality(cases: list[Case]) -> str:
    causal = [case for case in cases if case.causal != "none"]
    if all(case.q_len == 1 and (case.causal != "top_left" or case.kv_len == 1) for case in cases):
        return ""  # the last query sees every key either way
    if not causal:
        return "not causal"
    alignments = " or ".join(sorted({case.causal.replace("_", "-") for case in causal if not case.square}))
    return f"causal {alignments}".strip() + ("" if len(causal) == len(cases) else " or not")
