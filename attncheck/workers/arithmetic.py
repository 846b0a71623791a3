"""Notices when code under test has changed the arithmetic that the reference and the verdict rely on.

`GlobalState` undoes the usual patches. This catches the rest, such as an aten operator that was registered anew.
"""

import time

import torch

from attncheck.attention.random import normal_quantiles
from attncheck.cases import Case
from attncheck.errors import UsageError
from attncheck.expected import Expected
from attncheck.inputs import build_problem
from attncheck.tolerance import Rule

_CASE = Case.parse("dtype=bf16,q_len=5,kv_len=7,heads=2,kv_heads=1,dim=8,causal=top_left,bias=b11k,softcap=2")
_INTERVAL = 1.0  # seconds; one look takes about ten milliseconds
_SAME = 1e-3  # relative; the baseline's sums may be ordered differently from one look to the next


class ArithmeticWatch:
    """Compares one small reference and verdict with what they were before any foreign code ran."""

    def __init__(self) -> None:
        self._first: list[float] = []
        self._device, self._due = torch.device("cpu"), 0.0

    def start(self, device: torch.device) -> None:
        if not self._first:
            self._device = device
            self._first = self._figures()

    def verify(self, backend: str, *, if_due: bool = False) -> None:
        """Raises `UsageError` if the figures have changed. `if_due` looks only if the last look was a while ago.

        A kernel's stray write may have hit the table that inputs are drawn from, which is then made again.
        """
        if not self._first or (if_due and time.monotonic() < self._due):
            return
        self._due = time.monotonic() + _INTERVAL * if_due
        if self._is_unchanged():
            return
        normal_quantiles.cache_clear()
        if not self._is_unchanged():
            raise UsageError(
                f"{backend} changes how torch computes for the whole process, the reference included, so it cannot "
                "be judged; make its override of torch's operators apply only inside its own calls"
            )

    def _is_unchanged(self) -> bool:
        return all(abs(a - b) <= _SAME * abs(a) for a, b in zip(self._first, self._figures(), strict=True))

    def _figures(self) -> list[float]:
        expected = Expected(build_problem(_CASE, self._device))
        doubled = expected.truth.replace(**{name: x + x for name, x in expected.truth.tensors().items()})
        measured = Rule().judge(doubled, expected).measurements.values()
        return [float(x or 0) for m in measured for x in (m.max_error, m.mean_error, m.sigmas, m.ok)]
