"""An envelope is a range for each element of a tensor, inside which the rule is known to pass the tensor.

It shows a pass in two operations, and is a fifth of the size of a truth with its budgets. It never shows a failure:
a tensor that leaves its envelope is judged by the rule itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attncheck.budget.precision import Precision
from attncheck.expected import Expected
from attncheck.tolerance import SIGMAS, Comparison, Rule

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size in bytes
_INSIDE = 0.999  # of the default rule's limits, so that its own rounding cannot put an end of the range beyond them


class Envelope(NamedTuple):
    low: Tensor
    high: Tensor

    def holds(self, got: Tensor) -> bool:
        """Returns whether every element is in its range. NaN never is."""
        return all_hold([(self, got)])


def all_hold(pairs: Sequence[tuple[Envelope, Tensor]]) -> bool:
    """Returns whether every tensor is inside its envelope. It waits for the device only once."""
    if any(got.dtype != each.low.dtype or got.shape != each.low.shape for each, got in pairs):
        return False
    return not pairs or all(torch.stack([(got.clamp(*each) == got).all() for each, got in pairs]).tolist())


def envelope_of(name: str, dtype: torch.dtype, expected: Expected, rule: Rule, precision: Precision) -> Envelope | None:
    """Returns the widest range that the default rule would allow, or None if this rule does not allow all of it.

    No rule passes a larger error where it fails a smaller one, and only zeros fail for another reason. So the rule is
    asked about two tensors: the one with every element at the far end of its range, and zeros.
    """
    truth = expected.truth.tensors()[name]
    if not truth.numel():
        return Envelope(truth.to(dtype), truth.to(dtype))
    exact, judged = Comparison(name, truth, expected, precision), expected.judged(name)
    baseline_error = (expected.baseline.tensors()[name] - exact.truth).masked_fill(~judged, 0).abs().max()
    ceiling = rule.settings.get("factor", 1.0) * torch.maximum(baseline_error, exact.sigma(precision).max())
    sigmas = rule.settings.get("sigmas", SIGMAS) * expected.bound(name, precision).double()
    radius = (_INSIDE * torch.fmin(sigmas, ceiling)).masked_fill(~judged, torch.inf)
    envelope = Envelope(_at_least(exact.truth - radius, dtype), -_at_least(-exact.truth - radius, dtype))
    farthest = torch.where((envelope.low - exact.truth).abs() > (envelope.high - exact.truth).abs(), *envelope)
    extremes = [farthest, *filter(envelope.holds, [torch.zeros_like(farthest)])]
    return envelope if all(rule.passes(name, x, expected, precision) for x in extremes) else None


def _at_least(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds float64 values upwards to a dtype."""
    nearest = x.to(dtype)
    code = nearest.view(_INTEGERS[dtype.itemsize])
    following = torch.where(nearest < 0, code - 1, code + 1).masked_fill(nearest == 0, 1).view(dtype)
    return torch.where(nearest.double() < x, following, nearest)
