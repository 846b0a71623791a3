"""`Evidence` holds one failure: which tensors are wrong, and by how much in each element."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from attncheck.budget.precision import Precision
from attncheck.cases import Case
from attncheck.diagnose.excerpt import Excerpt
from attncheck.expected import Expected
from attncheck.inputs import Outputs, Problem
from attncheck.tolerance import SIGMAS, Comparison, Rule

TILES = (8, 16, 32, 64, 128, 256)  # the block sizes that kernels use
BY_QUERY = ("out", "lse", "dq")
BY_KEY = ("dk", "dv")


def by_row(name: str, x: Tensor) -> Tensor:
    """Returns a result as (batch, position, head, channel). The LSE gets one channel."""
    return x.transpose(1, 2)[..., None] if name == "lse" else x


def largest_at(x: Tensor) -> list[int]:
    return [int(i) for i in torch.unravel_index(x.argmax().cpu(), x.shape)]


@dataclass(eq=False)
class Evidence:
    got: Outputs
    expected: Expected
    rule: Rule
    precision: Precision
    case: Case | None = None  # how the inputs were stored; unknown for a user's saved tensors
    order: str = "bshd"  # the backend's own memory order

    @property
    def problem(self) -> Problem:
        return self.expected.problem

    @cached_property
    def wrong(self) -> dict[str, Comparison]:
        """The tensors that fail the rule."""
        truth = self.expected.truth.tensors()
        return {
            name: Comparison(name, x.detach(), self.expected, self.precision)
            for name, x in self.got.tensors().items()
            if name in truth and not self.rule.passes(name, x.detach(), self.expected, self.precision)
        }

    @cached_property
    def excess(self) -> dict[str, Tensor]:
        """Each element's error as a multiple of its limit, infinite where the element is not finite."""
        return {name: _excess(comparison) for name, comparison in self.wrong.items()}

    @cached_property
    def targets(self) -> list[str]:
        """The tensors to explain. A backward builds on the forward, so a wrong forward is explained by itself."""
        return next(([name] for name in ("out", "lse") if name in self.wrong), list(self.wrong))

    @property
    def backward(self) -> bool:
        return self.targets[0] not in ("out", "lse")

    @cached_property
    def flat(self) -> bool:
        """Whether q · k is the same for all of a row's keys. Many mistakes then come down to one constant factor."""
        p = self.problem
        return not p.softmax_scale or not p.q.any() or bool((p.k == p.k[:, :1]).all())

    def wrong_rows(self, name: str) -> Tensor:
        """Returns bool (B, S, H): the rows that have a wrong element."""
        return (by_row(name, self.excess[name]) > 1).any(-1)

    @cached_property
    def worst(self) -> list[int]:
        """The index (batch, position, head, channel) of the first target's worst element."""
        name = self.targets[0]
        return largest_at(by_row(name, self.excess[name]))

    @cached_property
    def excerpt(self) -> Excerpt | None:
        """The head with the worst element, unless it is too large or its results are not finite."""
        wrong = {name: self.wrong[name] for name in self.targets if name in ("out", "dq", *BY_KEY)}
        excerpt = Excerpt(wrong, self.worst) if wrong else None
        return excerpt if excerpt and excerpt.is_usable else None

    @property
    def is_stored_plainly(self) -> bool:
        """Whether the kernel gets the problem's own numbers: no codes, and no buffer of gigabytes."""
        case = self.case
        return not self.problem.fp8 and (case is None or (case.cache == "none" and not case.layout.startswith("huge")))


def _excess(comparison: Comparison) -> Tensor:
    """Returns each element's error over its limit.

    Rules other than the default can fail a tensor that is within its budget. Half its largest error is then the limit.
    """
    broken = ~comparison.value.isfinite()
    for precision in (comparison.precision, comparison.precision.replace(eager=False)):
        excess = (comparison.in_sigmas(precision) / SIGMAS).masked_fill(broken, math.inf)
        if (excess > 1).any():
            return excess
    return (2 * comparison.error / comparison.error.max()).nan_to_num(0)
