"""Describes how a fault shows, and tests whether another result shows the same fault or a worse one."""

import math
import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

from attncheck.cases.checks import DEFAULT_CHECKS
from attncheck.results.growth import MIN_RATIO, chance_ratio
from attncheck.results.model import FAULTS, Measurement, Result
from attncheck.text import one_line, without_numbers

# The ways in which a tensor can fail: each is a field of `Symptom`, with its words in messages.
STATES = {"wrong": "wrong", "not_finite": "not finite", "zeros": "all zeros"}
SIZES = {"max_error": "largest error", "mean_error": "mean error"}
_WORSE_RATIO = 4  # a race hits other elements in each run, so a fault's size varies more than rounding does
_UNRELATED_COSINE = 0.1  # below this a tensor holds next to nothing of the answer, and its error's size is chance
_GARBAGE_ERROR = 1e4  # an unrelated tensor that is this far off holds garbage, which may be NaN in the next run
_MAX_MESSAGE = 60  # characters
# A message is cut here, since the rest varies between runs: a path, an example, or which of several repeats met a race.
_MESSAGE_END = re.compile(r"[/;]|(?<= changed) ")
_FRAME = re.compile(r'^  File "([^"<][^"]*)", line (\d+), in ', re.MULTILINE)
_LIBRARY = re.compile(
    r"-packages/(torch|triton|einops|numpy)/|/triton/(language|runtime|compiler)/"
    r"|/attncheck/(backends|checks|kernels)/|/python[\d.]+/\w+\.py"
)
_WRAPPED_AGAIN = re.compile(r"(?<=InterpreterError:) InterpreterError\(.*")


class Symptom(Struct, frozen=True, omit_defaults=True):
    """What a known fault may do. The fields are keys of a known-fault entry."""

    wrong: tuple[str, ...] = ()  # tensors that may be finite and wrong
    not_finite: tuple[str, ...] = ()
    zeros: tuple[str, ...] = ()
    max_error: dict[str, float] = {}  # limits, by tensor
    mean_error: dict[str, float] = {}
    message: tuple[str, ...] = ()  # where no tensor is wrong, the reason holds one of these, numbers aside
    cause: tuple[str, ...] = ()

    def differences(self, result: Result) -> Iterator[str]:
        """Yields each way in which a fault goes beyond this symptom."""
        states = failed_tensors(result)
        for tensor, state in states.items():
            if tensor not in getattr(self, state) and (self._names_tensors or self.message or state != "wrong"):
                yield f"{tensor} is {STATES[state]}"
            for size, words in SIZES.items():
                found, limit = getattr(result.measurements[tensor], size), getattr(self, size).get(tensor, math.inf)
                if state == "wrong" and found is not None and found > limit:
                    yield f"the {words} of {tensor} is {found:.3g}, over the listed {limit:.3g}"
        if not states and not self._has_message_of(result):
            yield f"it says {one_line(result.reason, 2 * _MAX_MESSAGE)!r}"
        if self.cause and result.cause and result.cause not in self.cause:
            yield f"its cause is {result.cause}"

    @property
    def _names_tensors(self) -> bool:
        return bool(self.wrong or self.not_finite or self.zeros)

    def _has_message_of(self, result: Result) -> bool:
        if not self.message:
            return not self._names_tensors or (result.observed or result.status) != "fail"
        # A worker asks about a crash before it happens, when there is no reason yet.
        return not result.reason or any(_wording(text) in _wording(result.reason) for text in self.message)


def _wording(text: str) -> str:
    # A stored message may be the start of an error that Triton's interpreter wrapped several times.
    return without_numbers(one_line(_WRAPPED_AGAIN.sub("", text)))


def place_of(result: Result) -> str:
    """Returns the last line of the backend's own code that an exception passed through, as "file:line", or ""."""
    frames = _FRAME.findall(result.traceback) if result.status == "error" else []
    return next((f"{file}:{line}" for file, line in reversed(frames) if not _LIBRARY.search(file)), "")


def failed_tensors(result: Result) -> dict[str, str]:
    """Returns the state, a key of `STATES`, of each tensor that failed."""
    return {tensor: _state(each) for tensor, each in result.measurements.items() if not each.ok}


def _state(measurement: Measurement) -> str:
    if measurement.max_error is None:
        return "not_finite"
    # Only a tensor of zeros has no cosine with a truth that is not zero, and a bias of exactly -100%.
    return "zeros" if measurement.cosine is None and measurement.bias == -1 else "wrong"


def _is_unrelated(measurement: Measurement) -> bool:
    return measurement.cosine is not None and abs(measurement.cosine) < _UNRELATED_COSINE


def _is_garbage(measurement: Measurement) -> bool:
    return _is_unrelated(measurement) and (measurement.max_error or 0) > _GARBAGE_ERROR


def _limits(result: Result, tensor: str) -> dict[str, float]:
    """Returns the sizes that a wrong tensor's error may reach in another run of the same kernel."""
    measurement = result.measurements[tensor]
    if _state(measurement) != "wrong" or _is_unrelated(measurement):
        return {}
    ratio = max(_WORSE_RATIO, chance_ratio(result.case, tensor, measurement))
    return {size: ratio * found for size in SIZES if (found := getattr(measurement, size))}


def _message(result: Result) -> str:
    if failed_tensors(result) or result.status in ("crash", "timeout"):  # corrupt memory ends in any signal
        return ""
    return _MESSAGE_END.split(_wording(result.reason))[0][:_MAX_MESSAGE].strip(" ,")


def kind_of(result: Result) -> tuple[object, ...]:
    """Returns a key that is equal for faults of one kind whose errors are of one order of magnitude."""
    states = failed_tensors(result)
    limits = {tensor: found["max_error"] for tensor in states if (found := _limits(result, tensor))}
    magnitude = math.floor(math.log10(max(limits.values()))) if limits else None
    return tuple(states.items()), tuple(limits), magnitude, _message(result)


def symptom_of(results: Sequence[Result]) -> Symptom:
    """Returns the symptom of faults that have one `kind_of`, with room for what varies between runs."""
    tensors: dict[str, list[str]] = {state: [] for state in STATES}
    sizes: dict[str, dict[str, float]] = {size: {} for size in SIZES}
    for tensor, state in failed_tensors(results[0]).items():
        tensors[state].append(tensor)
        if any(_is_garbage(result.measurements[tensor]) for result in results):
            tensors["not_finite"].append(tensor)
        for result in results:
            for size, limit in _limits(result, tensor).items():
                sizes[size][tensor] = max(float(f"{limit:.2g}"), sizes[size].get(tensor, 0))
    message = _message(results[0])
    return Symptom(
        wrong=tuple(tensors["wrong"]),
        not_finite=tuple(tensors["not_finite"]),
        zeros=tuple(tensors["zeros"]),
        max_error=sizes["max_error"],
        mean_error=sizes["mean_error"],
        message=(message,) if message else (),
        cause=tuple(sorted({result.cause for result in results if result.cause})),
    )


def worsening(old: Result, new: Result) -> str:
    """Says how a fault is worse than it was in an earlier run. Returns an empty text if it is not."""
    was, now = old.observed or old.status, new.observed or new.status
    if was != now:
        # An exception in place of a wrong answer is a new fault, and so is the reverse. A bad address gives a crash
        # in one run and wrong values in the next, so whatever follows a crash is no worse.
        return f"{was} -> {now}: {new.reason}" if was in ("fail", "error") and now in FAULTS else ""
    if not old.measurements:
        return ""
    if not new.measurements and new.check in DEFAULT_CHECKS:
        return f"there is no longer a tensor to judge: {new.reason}"
    return "; ".join(filter(None, (_tensor_worsening(old, new, tensor) for tensor in failed_tensors(new))))


def _tensor_worsening(old: Result, new: Result, tensor: str) -> str:
    before, after = old.measurements.get(tensor), new.measurements[tensor]
    if before is None or before.ok:
        # Reordered additions can take a tensor that was at the limit just past it.
        borderline = before and before.sigmas and after.sigmas and after.sigmas < MIN_RATIO * before.sigmas
        return "" if borderline else f"{tensor} is now {STATES[_state(after)]} too"
    if _state(before) == "not_finite" or _is_garbage(before):
        return ""
    if _state(after) not in ("wrong", _state(before)):
        return f"{tensor} was {STATES[_state(before)]} and is now {STATES[_state(after)]}"
    for size, limit in _limits(old, tensor).items():
        if (getattr(after, size) or 0) > limit:
            return f"the {SIZES[size]} of {tensor} grew from {getattr(before, size):.3g} to {getattr(after, size):.3g}"
    # Two causes can fit one output, so another name counts only if the error has grown as well.
    grew = (after.mean_error or 0) > MIN_RATIO * (before.mean_error or 0)
    if grew and old.cause and new.cause and old.cause != new.cause:
        return f"the cause was {old.cause} and is now {new.cause}"
    return ""
