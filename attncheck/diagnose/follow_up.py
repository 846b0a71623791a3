"""Diagnoses a failure with the help of further calls to the kernel."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress

from attncheck.attention.option import Mask
from attncheck.attention.options import OPTIONS
from attncheck.cases import Case
from attncheck.cases.checks import CHECKS
from attncheck.checks import Outcome, Trial, run_check
from attncheck.checks.trial import BackendError
from attncheck.diagnose.evidence import Evidence
from attncheck.diagnose.explanation import Diagnosis, conclude, fitting_mistakes, in_words
from attncheck.diagnose.fitting import Fit
from attncheck.diagnose.keys_seen import KeysSeen, read_keys
from attncheck.diagnose.mistakes.breakdowns import BLANK
from attncheck.errors import CannotJudge, Unsupported, UsageError
from attncheck.inputs.storage import Malformed

_MASK_CAUSES = (
    *("causal_alignment", "causal_added", "diagonal_off_by_one", "window_off_by_one"),
    *("inverted_mask", "mask_as_bias", "lost_keys"),
    *(f"ignored_{name}" for name, option in OPTIONS.items() if issubclass(option, Mask)),
)
_OFF_BY_ONE = ("diagonal_off_by_one", "window_off_by_one")
# Causes that special inputs can fake, and the axes of a case on which they cannot be faked. A clamp that no score
# reaches looks like no softcap. Where rows are alike or one key takes the weight, a gross fault looks like rounding.
_CONFIRMED_ON: dict[str, dict[str, object]] = {
    "ignored_softcap": {"values": "normal", "scale": None, "softcap": 1.0},
    "precision": {"values": "normal"},
}
_CONFIRMING_LENGTH = 16  # queries and keys that such a case has at least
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
    fits = _narrowed(trial, check, fitting_mistakes(evidence, hint))
    if "out" in evidence.wrong and CHECKS[check].is_direct:
        fits = _exactly_one_off(trial, fits)
    if len(fits) == 1 and fits[0].cause != hint and _refuted(trial, check, fits[0].cause):
        fits = []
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
    return [found.cause for found in fitting_mistakes(evidence)] if evidence else []


def on_case(trial: Trial, case: Case) -> Trial:
    return dataclasses.replace(trial, case=case, shared=None)


def _evidence(trial: Trial, check: str, outcome: Outcome) -> Evidence | None:
    if outcome.got is None or outcome.expected is None:
        return None
    precision = trial.precision.replace(half_splits=True) if check == "merge" else trial.precision
    case = trial.case if CHECKS[check].is_direct else None
    return Evidence(outcome.got, outcome.expected, trial.rule, precision, case, trial.backend.layout)


def _keys_seen(trial: Trial) -> KeysSeen | None:
    with suppress(BackendError, Unsupported, CannotJudge, Malformed):
        return None if trial.tainted else read_keys(trial)
    return None


def _exactly_one_off(trial: Trial, fits: list[Fit]) -> list[Fit]:
    """Drops off-by-one fits that the keys read back contradict, as when a second extra key has no weight."""
    if not any(found.cause in _OFF_BY_ONE for found in fits) or (keys := _keys_seen(trial)) is None:
        return fits
    shown = {found.cause for found in keys.fitting_mistakes()}
    return [found for found in fits if found.cause not in _OFF_BY_ONE or found.cause in shown]


def _refuted(trial: Trial, check: str, cause: str) -> bool:
    """Returns whether the kernel fails in another way on a case where this cause cannot be faked."""
    if cause not in _CONFIRMED_ON or not CHECKS[check].is_direct or trial.tainted:
        return False
    lengths = {axis: max(getattr(trial.case, axis), _CONFIRMING_LENGTH) for axis in ("q_len", "kv_len")}
    with suppress(UsageError):
        case = trial.case.replace(**_CONFIRMED_ON[cause], **lengths)
        if case != trial.case:
            neighbour = on_case(trial, case)
            outcome = run_check(neighbour, check)
            return outcome.status == "fail" and cause not in causes(neighbour, check, outcome)
    return False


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
    ]
    for axis, changes in steps:
        with suppress(UsageError):
            changed = case.replace(**changes)
            if changed != case and changed.scores <= _MAX_NEIGHBOUR_SCORES:
                case = changed
                yield axis, case
