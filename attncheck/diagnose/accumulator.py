"""Tests whether the errors are those of a sum that is kept in half precision, by simulating that sum."""

from itertools import product

import torch
from torch import Tensor

from attncheck.diagnose.evidence import Evidence
from attncheck.diagnose.excerpt import row_factors

_HALVES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
_STEPS = (1, 16, 32, 64, 128)  # terms that are added between two roundings
_MAX_ROUNDINGS = 2**13
_SIMULATED_ROWS = 8
_MIN_ELEMENTS = 32
_FOLLOWS = 0.6  # the share of the error that a simulation may miss, since it does not round P


def _accumulated(weights: Tensor, rows: Tensor, units: Tensor, step: int, dtype: torch.dtype) -> Tensor:
    """Returns weights (r, m) @ rows (m, D), rounded after every `step` terms. It is summed in `units` (V, r, m)."""
    total = weights.new_zeros(len(units), len(weights), rows.shape[1])
    for start in range(0, len(rows), step):
        unit = units[..., min(start + step, len(rows)) - 1, None]
        total += weights[:, start : start + step] @ rows[start : start + step]
        total = (total / unit).to(dtype) * unit
    return total


def half_accumulator(e: Evidence) -> str:
    """Returns the text for a half-precision accumulator whose simulated errors are those of the worst rows, or ""."""
    if (x := e.excerpt) is None:
        return ""
    name = x.names[0]
    error, (weights, rows) = x.error[name].flatten(0, 1), x.terms.product(name)
    chosen = error.norm(dim=-1).argsort(descending=True)[:_SIMULATED_ROWS]
    error, weights, rows = error[chosen].cpu(), weights.flatten(0, 1)[chosen].cpu(), rows[0].cpu()
    truth = weights @ rows
    # The output is summed in units of the row's sum, of its maximum or of its running maximum.
    running = weights.abs().cummax(-1).values.clamp(min=1e-300)
    others = (running, running[:, -1:].expand_as(running)) if name == "out" else (x.terms.scale * running**0,)
    units = torch.stack((running**0, *others))

    def across(errors: Tensor) -> Tensor:
        """A sum that stalls shrinks a row, and so do many faults. Only the rest of the error tells them apart."""
        return errors - row_factors(errors, truth) * truth

    for (dtype, word), step in product(_HALVES.items(), _STEPS):
        roundings = len(rows) // step
        reach = roundings * torch.finfo(dtype).eps * (weights.abs() @ rows.abs()).norm()
        if error.numel() >= _MIN_ELEMENTS and 1 < roundings <= _MAX_ROUNDINGS and error.norm() < reach:
            missed = across(_accumulated(weights, rows, units, step, dtype) - truth - error).flatten(1).norm(dim=1)
            if (missed < _FOLLOWS * across(error).norm()).any():
                noun = "queries" if name in ("dk", "dv") else "keys"
                often = "term" if step == 1 else f"{step} {noun}"
                return f"the errors of a {word} accumulator, rounded after every {often}{_declaration(e)}"
    return ""


def _declaration(e: Evidence) -> str:
    """Returns advice on the precision class under which the results conform, if there is one."""
    precision = e.precision.replace(**{"half_grads" if e.backward else "half_acc": True})
    if all(e.rule.passes(name, e.wrong[name].got, e.expected, precision) for name in e.targets):
        return f'; if that is meant, precision="{precision}" makes it conform'
    return ""
