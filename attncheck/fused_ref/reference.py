"""Computes one problem's truth, baseline and budgets with the fused kernels."""

import dataclasses
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

import torch

from attncheck.budget.noise import Budget, heads_underflow_alike
from attncheck.budget.precision import FUSED, Precision
from attncheck.fused_ref import baseline, budget, figures, tiles, truth
from attncheck.fused_ref.tiles import Operands
from attncheck.inputs import Outputs, Problem

_build_errors: dict[Hashable, str] = {}


class Reference:
    """Gives the truth, baseline and budgets of a problem for which `fused_ref.covers` is true."""

    figures = staticmethod(figures.figures)

    def __init__(self, problem: Problem) -> None:
        self._operands = Operands.of(problem)

    @cached_property
    def truth(self) -> Outputs:
        return truth.truth(self._operands)

    def baseline(self) -> Outputs:
        return baseline.baseline(self._operands)

    def budget(self, precision: Precision) -> Budget | None:
        """Returns the error budget, or None for a precision class with terms that only `noise.py` has."""
        if precision.int8_scores or precision.half_splits or precision.half_acc or precision.fp8:
            return None
        if heads_underflow_alike(self._operands.problem, precision):
            return None
        return budget.budget(self._operands, precision, self.truth)


def build_error(problem: Problem) -> str:
    """Returns why Triton cannot build this kind of problem's kernels here, or ""."""
    kind = problem.q.device, problem.dtype, problem.q.shape[-1], problem.do is None, problem.independent_rows
    if kind not in _build_errors:
        _build_errors[kind] = _build(problem) if problem.q.is_cuda else ""
    return _build_errors[kind]


def _build(problem: Problem) -> str:
    """Compiles all of a problem's kernels in parallel, and returns the first error, or "".

    Each is launched on one query and one key, from a thread of its own. They run out of order and on unwritten memory,
    which is harmless: only the table decides what they address.
    """
    launches: list[Callable[[], object]] = []
    x = dataclasses.replace(
        Operands.of(problem.part(slice(1), slice(1), slice(1))),
        launch=lambda *args, **options: launches.append(partial(tiles.launch, *args, **options)),
    )
    exact, plain = truth.truth(x), baseline.baseline(x)
    sigma = budget.budget(x, FUSED, exact).sigma.out
    for got in (x.q, exact.out):  # the dtypes of a kernel's output and of a decoy, a trivially wrong answer
        launches.append(partial(figures.figures, [(got, exact.out, plain.out, sigma, sigma, sigma)]))
    torch.cuda.synchronize(x.q.device)  # the threads use another stream
    with ThreadPoolExecutor(len(launches), "attncheck-compile") as pool:
        errors = [future.exception() for future in [pool.submit(launch) for launch in launches]]
    torch.cuda.synchronize(x.q.device)
    return next((f"{type(error).__name__}: {error}" for error in errors if error), "")
