"""Tells undeclared rounding from a small fault by the same case in the other half-precision dtype.

Rounding errors are eight times as large in bfloat16 as in float16, and so is their budget. A fault in the arithmetic
keeps its size. This needs no pattern in the errors, so it also serves a decode kernel's few rows.
"""

import math

import torch

from attncheck.budget.precision import Precision
from attncheck.diagnose.evidence import Evidence
from attncheck.diagnose.fitting import Fit
from attncheck.tolerance import SIGMAS, Comparison

OTHER_HALF = {"fp16": "bf16", "bf16": "fp16"}
_NOISY = 0.75  # σ, as a root mean square. A kernel within its class stays well under this
_ALIKE = 2.5  # the factor by which the errors may miss that ratio; a fault misses it by 8
_FORWARD = (("half_splits",), ("eager",), ("half_acc",), ("eager", "half_acc", "half_splits"))
_EXTRAS = {"out": _FORWARD, "lse": (("half_lse",), ("half_sum",), ("eager", "half_lse", "half_sum"))}
# Gradients inherit the forward's rounding.
_BACKWARD = tuple(dict.fromkeys((("half_grads",), ("eager",), ("eager", "half_grads"), *_FORWARD)))


def _errors(e: Evidence, name: str) -> tuple[float, float]:
    """Returns the root mean square of a tensor's errors, in σ and as they are."""
    comparison = Comparison(name, e.got.tensors()[name].detach(), e.expected, e.precision)
    judged = e.expected.judged(name)
    in_sigmas, plain = (x[judged].square().mean().sqrt() for x in (comparison.in_sigmas(e.precision), comparison.error))
    return float(in_sigmas), float(plain)


def is_noisy(e: Evidence) -> bool:
    """Returns whether the errors are finite and spread over the tensor, as rounding's are."""
    return _NOISY < _errors(e, e.targets[0])[0] < math.inf


def _keeps_the_answer(e: Evidence) -> bool:
    """Returns whether the errors are smaller than the truth. Larger ones, as from garbage, have any ratio by chance."""
    return all(e.wrong[name].error.norm() < e.wrong[name].truth.norm() for name in e.targets)


def rounding_in_both(e: Evidence, other: Evidence) -> Fit | None:
    """Returns the cause, if the errors in the other dtype differ from these as the two precisions do."""
    ours, theirs = (_errors(each, e.targets[0]) for each in (e, other))
    expected = (1, torch.finfo(other.problem.dtype).eps / torch.finfo(e.problem.dtype).eps)
    if not all(1 / _ALIKE < b / a / ratio < _ALIKE for a, b, ratio in zip(ours, theirs, expected, strict=True)):
        return None
    if not (_keeps_the_answer(e) and _keeps_the_answer(other)):
        return None
    text = "matches rounding beyond the declared class: the errors follow the dtype's precision, as a fault's do not"
    if precision := _wider_class(e):
        return Fit("precision", f'{text}; if that is meant, precision="{precision}" makes it conform', 0.0)
    return Fit("precision", f"{text}; no usual class allows so much, so keep running sums and maxima in float32", 0.0)


def _wider_class(e: Evidence) -> Precision | None:
    """Returns a class that accepts the errors: if it can, with room to spare for the kernel's other cases."""

    def accepts(precision: Precision) -> bool:
        return all(e.rule.passes(name, e.wrong[name].got, e.expected, precision) for name in e.targets)

    def is_tight(precision: Precision) -> bool:
        return any(float(e.wrong[name].in_sigmas(precision).max()) > SIGMAS / 2 for name in e.targets)

    wider = (e.precision.replace(**dict.fromkeys(extras, True)) for extras in _EXTRAS.get(e.targets[0], _BACKWARD))
    return min(filter(accepts, wider), key=is_tight, default=None)
