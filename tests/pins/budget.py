"""Summarises the truth, the baseline and σ of the pinned problems, and compares them with the stored summaries.

This is the only file of the pins that knows how the package computes them.
"""

import math

import torch

from attncheck.budget.precision import Precision
from attncheck.cases import Case
from attncheck.expected import Expected
from attncheck.inputs import build_problem

from .budget_cases import PINS

# For each part of a summary, the relative and the absolute difference that another CPU or torch release may make.
TOLERANCES = {
    "sigma": (1e-3, 0),  # computed in float32
    "truth": (1e-7, 1e-10),  # computed in float64; a gradient that cancels leaves only rounding
    "baseline": (0.5, 1e-5),  # one sum in another order moves a half-precision result by a whole step
}
_GOLDEN = (5**0.5 - 1) / 2


def _weights(count):
    """Returns numbers in [0, 1) with no period, so that a weighted sum changes when elements change places."""
    return torch.arange(1, count + 1, dtype=torch.float64) * _GOLDEN % 1


def _root_mean_square(x):
    return x.square().mean().sqrt().item()


def _tensors(outputs):
    return [(name, x) for name, x in outputs.tensors().items() if x.numel()]


def _expected(pin):
    problem = build_problem(Case.parse(pin.case))
    changes = {name: getattr(problem, name) * 2.0**exponent for name, exponent in pin.exponents.items()}
    if problem.dropout:
        changes["keep"] = _weights(math.prod(problem.shape)).view(problem.shape) >= problem.dropout
    if not pin.gradients:
        changes["do"] = None
    return Expected(problem.replace(**changes))


def _sigma(expected, precision):
    """Returns the geometric mean, which small elements move, a weighted mean, the largest, and the unbounded ones."""
    for name, sigma in _tensors(expected.budget(precision).sigma):
        sigma, unbounded = sigma.double().flatten(), expected.bound(name, precision).isinf().flatten()
        weights = _weights(len(sigma))
        figures = sigma.log().mean().exp(), (sigma * weights).mean(), sigma.max(), weights[unbounded].sum()
        yield name, [float(f"{x:.5g}") for x in figures]


def _truth(expected, precision):
    """Returns the root mean square and a weighted mean of the finite elements, and the count of the others."""
    for name, truth in _tensors(expected.truth):
        finite = truth.flatten().nan_to_num(0, 0, 0)
        figures = _root_mean_square(finite), (finite * _weights(len(finite))).mean(), (~truth.isfinite()).sum()
        yield name, [float(f"{round(float(x), 12):.10g}") for x in figures]


def _baseline(expected, precision):
    """Returns the root mean square error in half precision. In float32 it is all the doing of the machine's BLAS."""
    if expected.problem.dtype != torch.float32:
        for name, baseline in _tensors(expected.baseline):
            truth = getattr(expected.truth, name)
            error = (baseline - truth)[truth.isfinite()]
            yield name, [float(f"{round(_root_mean_square(error), 7):.2g}")]


_PARTS = {"sigma": _sigma, "truth": _truth, "baseline": _baseline}


def summarise(pin, parts=tuple(_PARTS)):
    expected, precision = _expected(pin), Precision.parse(pin.precision)
    return {f"{part} {name}": figures for part in parts for name, figures in _PARTS[part](expected, precision)}


def differences(pin, stored, parts=tuple(_PARTS)):
    """Returns a line for each figure of the pin that is not as stored."""
    found, wanted = summarise(pin, parts), {key: x for key, x in stored[pin.id].items() if key.split()[0] in parts}
    if found.keys() != wanted.keys():
        return [f"has {sorted(found)}, where {sorted(wanted)} are stored"]

    def agree(key):
        relative, absolute = TOLERANCES[key.split()[0]]
        pairs = zip(found[key], wanted[key], strict=True)
        return all(math.isclose(a, b, rel_tol=relative, abs_tol=absolute) for a, b in pairs)

    return [f"{key} is {found[key]}, where {wanted[key]} is stored" for key in found if not agree(key)]


def current():
    return {pin.id: summarise(pin) for pin in PINS}
