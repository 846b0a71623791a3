"""Tests whether a kernel's error grew between two runs by more than reordered additions explain.

A mean over n elements' errors varies from run to run by about 1/√n of itself at worst, when atomics change every
rounding. An error that few elements carry must therefore grow by more before it counts.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from attncheck.results.ids import case_of
from attncheck.results.model import Measurement, Result

MIN_RATIO = 1.5  # midway between no change and a doubling
_SPREADS = 4  # the logarithm of the ratio must exceed this many times 1/√n
_NEGLIGIBLE_SIGMAS = 0.01  # an error this far inside the rounding budget is noise on an exact answer
_NEGLIGIBLE_ERROR = 1e-30  # absolute; what underflow leaves of an exact zero
_PEAK_OVER_MEAN = 10  # typical, for a measurement without a largest error
_REPEATING = ("equal_keys", "repeated", "one_hot", "alternating")  # values whose rows all round alike
_UNKNOWN_ELEMENTS = 1024  # in a tensor of a case without an id
_DECISIVE = (_SPREADS / math.log(2)) ** 2  # the n from which one tensor shows a doubling


@dataclass(frozen=True)
class Growth:
    """The mean errors of one tensor."""

    tensor: str
    old: float
    new: float

    @property
    def ratio(self) -> float:
        return self.new / self.old if self.old else math.inf


def grown(pairs: Sequence[tuple[Result, Result]]) -> dict[int, Growth]:
    """Maps the index of each (old, new) pair whose error grew to the tensor that grew most."""
    found: list[tuple[int, Growth]] = []
    small: dict[tuple[str, str, str], list[tuple[int, Growth, float]]] = defaultdict(list)
    for index, (old, new) in enumerate(pairs):
        for tensor, after in new.measurements.items():
            before = old.measurements.get(tensor)
            if before is None or before.mean_error is None or after.mean_error is None:
                continue
            if before.mean_error == after.mean_error or not _matters(before, after):
                continue
            growth = Growth(tensor, before.mean_error, after.mean_error)
            samples = _elements(new.case, tensor) * min(_evenness(before), _evenness(after))
            if _significant(_log_ratio(growth), samples):
                found.append((index, growth))
            elif samples < _DECISIVE:
                small[new.backend, new.check, tensor].append((index, growth, samples))

    # Tensors that are too small to show growth one by one are pooled and tested together.
    for members in small.values():
        total = sum(samples for _, _, samples in members)
        if total and _significant(sum(_log_ratio(growth) * samples for _, growth, samples in members) / total, total):
            found += [(index, growth) for index, growth, _ in members if growth.ratio >= MIN_RATIO]
    return dict(sorted(found, key=lambda pair: pair[1].ratio))


def chance_ratio(case_id: str, tensor: str, measurement: Measurement) -> float:
    """Returns the factor by which an error that few elements carry may differ between two runs."""
    return math.exp(_SPREADS / math.sqrt(max(1, _elements(case_id, tensor) * _evenness(measurement))))


def _matters(before: Measurement, after: Measurement) -> bool:
    larger = max(before, after, key=lambda each: each.mean_error or 0)
    sigmas = larger.sigmas if larger.fused_sigmas is None else larger.fused_sigmas
    # An answer that was exact may have been so by luck, so from zero only a whole unit of the budget counts.
    floor = _NEGLIGIBLE_SIGMAS if before.mean_error and after.mean_error else 1
    return (larger.mean_error or 0) > _NEGLIGIBLE_ERROR and (sigmas is None or sigmas > floor)


def _log_ratio(growth: Growth) -> float:
    """Returns the logarithm of the growth, clamped so that one nearly exact tensor cannot outweigh the others."""
    return math.log(min(max(growth.ratio, 1 / 4), 4))


def _significant(log_ratio: float, samples: float) -> bool:
    return log_ratio >= math.log(MIN_RATIO) and log_ratio * math.sqrt(samples) >= _SPREADS


def _evenness(measurement: Measurement) -> float:
    """Returns a lower bound on the share of elements that carry the error."""
    if measurement.max_error is None:
        return 1 / _PEAK_OVER_MEAN
    return (measurement.mean_error or 0) / measurement.max_error if measurement.max_error else 1


def _elements(case_id: str, tensor: str) -> int:
    """Returns how many of the tensor's elements round independently."""
    case = case_of(case_id)
    if case is None:
        return _UNKNOWN_ELEMENTS
    queries, keys = case.heads * case.q_len, case.kv_heads * case.kv_len
    rows, channels = {
        "out": (case.batch * queries, case.v_dim),
        "dq": (case.batch * queries, case.dim),
        "dk": (case.batch * keys, case.dim),
        "dv": (case.batch * keys, case.v_dim),
        "lse": (case.batch * queries, 1),
        "dbias": (case.kv_len, case.q_len if "q" in case.bias else 1),
    }.get(tensor, (case.heads, 1))
    return channels if case.values in _REPEATING else rows * channels
