"""Diagnoses a failure with the help of further calls to the kernel."""

import dataclasses
from collections.abc import Collection, Iterator
from contextlib import suppress

from attncheck.attention.option import Mask
from attncheck.attention.options import CAPS, OPTIONS
from attncheck.cases import Case
from attncheck.cases.checks import CHECKS
from attncheck.checks import Outcome, Trial, run_check
from attncheck.checks.trial import BackendError
from attncheck.diagnose.allocations import unwritten_memory, unwritten_zeros
from attncheck.diagnose.evidence import Evidence
from attncheck.diagnose.explanation import Diagnosis, best_of_each, conclude, fitting_mistakes, in_words
from attncheck.diagnose.fitting import Fit, fit
from attncheck.diagnose.keys_seen import KeysSeen, read_keys
from attncheck.diagnose.mistakes.breakdowns import BLANK
from attncheck.diagnose.other_dtype import OTHER_HALF, is_noisy, rounding_in_both
from attncheck.diagnose.pairs_seen import under_mask_seen
from attncheck.errors import CannotJudge, Unsupported, UsageError
from attncheck.inputs.storage import Malformed

_MASK_CAUSES = (
    *("causal_alignment", "causal_added", "diagonal_off_by_one", "window_off_by_one"),
    *("inverted_mask", "mask_as_bias", "lost_keys", "ignored_padding"),
    *(f"ignored_{name}" for name, option in OPTIONS.items() if issubclass(option, Mask)),
)
_OFF_BY_ONE = ("diagonal_off_by_one", "window_off_by_one")
# Special inputs can fake a cause: with few keys, or rows that are alike, many faults give the same numbers. A cause is
# therefore confirmed on ordinary values, and on these axes. A clamp that no score reaches looks like no cap.
_CONFIRMED_ON: dict[str, dict[str, object]] = {
    f"ignored_{name}": {"scale": None, name: tight} for name, tight in CAPS.items()
}
_CONFIRMING_LENGTH = 16  # queries and keys that such a case has at least
_OBSERVED = ("never_written", "uninitialised_memory")  # seen in the kernel's memory, and not inferred from values
_KERNEL_FAILURES = (BackendError, Unsupported, CannotJudge, Malformed)
_MORE_ROWS = 5  # queries that a neighbouring case has at least
_MAX_NEIGHBOUR_SCORES = 2**24


def diagnose(trial: Trial, check: str, outcome: Outcome, *, hint: str = "", pictures: bool = True) -> Diagnosis:
    """Returns the diagnosis. Beyond `explain`, it reads back the keys that the kernel saw and decides between fits."""
    if check == "mask":
        keys = _keys_seen(trial)
        if keys is None:
            return Diagnosis()
        fits = keys.fitting_mistakes()
        fits = [found for found in fits if found.cause == hint] or _narrowed(trial, check, fits)
        return Diagnosis(keys.text(), *in_words(fits), [keys.picture()] if pictures else [])

    evidence = _evidence(trial, check, outcome)
    if evidence is None:
        return Diagnosis()
    fits = _fits(trial, evidence, hint)
    if not all(found.cause in (hint, BLANK, *_OBSERVED) for found in fits):
        fits = _confirmed(trial, check, evidence, fits)
    fits = _narrowed(trial, check, fits) or _rounding(trial, check, evidence)
    if "out" in evidence.wrong and CHECKS[check].is_direct:
        fits = _exactly_one_off(trial, fits)
    diagnosis = conclude(evidence, fits, pictures=pictures)
    finite = "out" in evidence.wrong and bool(evidence.wrong["out"].value.isfinite().all())
    mask_like = finite and CHECKS[check].is_direct and all(found.cause in _MASK_CAUSES for found in fits)
    if mask_like and pictures and (keys := _keys_seen(trial)):
        diagnosis.location += f"; {keys.text()}"
        diagnosis.pictures.append(keys.picture())
    return diagnosis


def causes(trial: Trial, check: str, outcome: Outcome) -> list[str]:
    """Returns the keys of all the mistakes that fit this one case."""
    if check == "mask":
        keys = _keys_seen(trial)
        return [found.cause for found in keys.fitting_mistakes()] if keys else []
    evidence = _evidence(trial, check, outcome)
    return [found.cause for found in _fits(trial, evidence) or _rounding(trial, check, evidence)] if evidence else []


def on_case(trial: Trial, case: Case) -> Trial:
    return dataclasses.replace(trial, case=case, shared=None)


def _evidence(trial: Trial, check: str, outcome: Outcome) -> Evidence | None:
    if outcome.got is None or outcome.expected is None:
        return None
    precision = trial.precision.replace(half_splits=True) if check == "merge" else trial.precision
    case = trial.case if CHECKS[check].is_direct else None
    return Evidence(outcome.got, outcome.expected, trial.rule, precision, case, trial.backend.layout)


def _keys_seen(trial: Trial) -> KeysSeen | None:
    with suppress(*_KERNEL_FAILURES):
        return None if trial.tainted else read_keys(trial)
    return None


def _exactly_one_off(trial: Trial, fits: list[Fit]) -> list[Fit]:
    """Drops off-by-one fits that the keys read back contradict, as when a second extra key has no weight."""
    if not any(found.cause in _OFF_BY_ONE for found in fits) or (keys := _keys_seen(trial)) is None:
        return fits
    shown = {found.cause for found in keys.fitting_mistakes()}
    return [found for found in fits if found.cause not in _OFF_BY_ONE or found.cause in shown]


def _fits(trial: Trial, e: Evidence, hint: str = "", among: Collection[str] | None = None) -> list[Fit]:
    """Returns the mistakes that fit. With `among`, it tries only those causes, and so gets past more specific ones."""
    if not e.wrong or e.expected is not trial.expected or trial.tainted:
        return fitting_mistakes(e, hint, among)
    with suppress(*_KERNEL_FAILURES):
        if among is None and (found := unwritten_memory(trial, e)):
            return [found]
    fits = fitting_mistakes(e, hint, among)
    with suppress(*_KERNEL_FAILURES):
        if all(found.cause == BLANK for found in fits):
            if among is None and (found := unwritten_zeros(trial, e)):
                return [found]
            predictions = (p for p in under_mask_seen(trial, e) if among is None or p.cause in among)
            return best_of_each(fit(prediction, e) for prediction in predictions)[:1] or fits
    return fits


def _rounding(trial: Trial, check: str, e: Evidence) -> list[Fit]:
    """Returns the fit of an undeclared rounding, if the other half-precision dtype shows it too."""
    if not (e.wrong and CHECKS[check].is_direct and trial.case.dtype in OTHER_HALF) or trial.tainted:
        return []
    case = trial.case.changed({"dtype": OTHER_HALF[trial.case.dtype]})
    if case is None or not is_noisy(e):
        return []
    twin = on_case(trial, case)
    other = _evidence(twin, check, run_check(twin, check))
    return [found] if other and (found := rounding_in_both(e, other)) else []


def _confirmed(trial: Trial, check: str, e: Evidence, fits: list[Fit]) -> list[Fit]:
    """Returns the fits that hold on an ordinary case too. If none does, it tries here the causes that fit there."""
    if not CHECKS[check].is_direct or trial.tainted:
        return fits
    axes = {"values": "normal", **(_CONFIRMED_ON.get(fits[0].cause, {}) if len(fits) == 1 else {})}
    for grown in (("q_len", "kv_len"), ("kv_len",), ()):  # a kernel may take only some lengths
        with suppress(UsageError):
            case = trial.case.replace(**axes, **{n: max(getattr(trial.case, n), _CONFIRMING_LENGTH) for n in grown})
            if case == trial.case:
                break
            neighbour = on_case(trial, case)
            outcome = run_check(neighbour, check)
            if outcome.status == "fail" and (evidence := _evidence(neighbour, check, outcome)):
                there = {found.cause for found in _fits(neighbour, evidence, fits[0].cause if len(fits) == 1 else "")}
                return [found for found in fits if found.cause in there] or (
                    _fits(trial, e, among=there) if there else []
                )
            if outcome.status != "unsupported":
                break
    return fits


def _narrowed(trial: Trial, check: str, fits: list[Fit]) -> list[Fit]:
    """Returns the fits that also hold on neighbouring cases, where mistakes that agree on this one often differ."""
    if not (CHECKS[check].is_direct or check == "mask") or trial.tainted:
        return fits
    for axis, case in _neighbours(trial.case):
        if len(fits) < 2:
            break
        neighbour = on_case(trial, case)
        outcome = run_check(neighbour, check)
        if outcome.status == "fail":
            there = causes(neighbour, check, outcome)
            fits = [found for found in fits if found.cause in there] or fits
        elif outcome.status == "pass":
            # A pass rules out only a mistake that does not depend on the axis that was changed.
            cleared = {"values": BLANK, "layout": "axes_swapped"}.get(axis)
            fits = [found for found in fits if found.cause != cleared]
    return fits


def _neighbours(case: Case) -> Iterator[tuple[str, Case]]:
    """Yields steps towards a case on which no two mistakes agree. Each keeps the steps before it."""
    q_len = max(case.q_len, _MORE_ROWS)
    steps: list[tuple[str, dict[str, object]]] = [
        ("values", {"values": "normal"}),
        ("layout", {"layout": "contiguous"}),
        ("q_len", {"q_len": q_len, "kv_len": q_len if case.q_len == case.kv_len else case.kv_len}),
        ("kv_len", {"kv_len": max(case.kv_len, q_len) + 37}),
        ("scale", {"scale": None if case.scale is None else 0.37}),
        *((name, {name: getattr(case, name) and 3.7 * tight}) for name, tight in CAPS.items()),
    ]
    for axis, changes in steps:
        with suppress(UsageError):
            changed = case.replace(**changes)
            if changed != case and changed.scores <= _MAX_NEIGHBOUR_SCORES:
                case = changed
                yield axis, case
