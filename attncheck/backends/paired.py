"""Pairs one backend's forward with another's backward, as when training mixes libraries."""

import math

from attncheck.backends.base import Backend
from attncheck.budget.precision import Precision
from attncheck.cases import Case
from attncheck.inputs import Call, Outputs


class Paired(Backend):
    def __init__(self, first: Backend, second: Backend) -> None:
        self._first, self._second = first, second
        for name in ("layout", "lse_limits", "dead_lse", "dead_output", "compiles_per_shape"):
            setattr(self, name, getattr(first, name))
        self.refusals = (*first.refusals, *second.refusals)
        self.packages = (*first.packages, *second.packages)
        self.max_scores = min(first.max_scores, second.max_scores)
        self.interpreted = first.interpreted or second.interpreted
        self.precision = "+".join(str(Precision.parse(backend.precision)) for backend in (first, second))
        self.check_limits = {"checkpoint": "a pair is not one autograd function"}

    def unsupported(self, case: Case, *, lse: bool = False, gradients: bool = False) -> str:
        if case.dropout:
            return "two libraries do not draw the same dropout mask"
        first = self._first.unsupported(case, lse=lse or gradients)
        return first or (self._second.unsupported(case, gradients=True) if gradients else "")

    def forward(self, call: Call) -> Outputs:
        return self._first.forward(call.replace(return_lse=call.return_lse or call.do is not None))

    def backward(self, call: Call, outputs: Outputs) -> Outputs:
        assert outputs.lse is not None
        lse = outputs.lse.detach().float()
        if self._second.dead_lse:  # each library has its own mark for a row without keys
            lse = lse.masked_fill(lse.abs() == math.inf, self._second.dead_lse[0])
        return self._second.backward_from(call, outputs.out.detach(), lse).replace(lse=outputs.lse)
