"""The error limits of a script. Any conforming kernel meets them, and the faulty one does not."""

import math
import sys
from dataclasses import dataclass

import torch
from torch import Tensor

from attncheck.budget.precision import Precision
from attncheck.checks.append import allowed_error
from attncheck.diagnose.evidence import BY_KEY, BY_QUERY, by_row, largest_at
from attncheck.expected import Expected
from attncheck.inputs import Call, Outputs, Problem
from attncheck.inputs.storage import logical_rows
from attncheck.tolerance import SIGMAS, Comparison, Rule

_UNBOUNDED = 1e30  # stands for no limit, and still rejects infinity


@dataclass
class ErrorLimit:
    name: str
    largest: float  # the error allowed
    at: tuple[int, ...] = ()  # for one element, with all sequences end to end; empty: for the whole tensor
    excess: float = 0.0  # the faulty kernel's error over this limit


def limits(names: list[str], expected: Expected, precision: Precision, got: Outputs | None = None) -> list[ErrorLimit]:
    """Returns a limit for each tensor, and one for its worst element if the fault stays below the tensor's limit."""
    found = []
    for name in names:
        truth = expected.truth.tensors()[name]
        comparison = Comparison(name, truth if got is None else got.tensors()[name], expected, precision)
        allowed = _end_to_end(name, _allowed(comparison), expected)
        error = _end_to_end(name, comparison.error.nan_to_num(math.inf, math.inf), expected)
        if not error.numel():
            continue
        whole = _rounded_up(float(allowed.max()))
        found.append(ErrorLimit(name, whole, excess=float(error.max()) / whole))
        at = tuple(largest_at(error / allowed))
        one = _rounded_up(float(allowed[at]))
        if found[-1].excess < 2 and float(error[at]) > one:
            found.append(ErrorLimit(name, one, at, float(error[at]) / one))
    return found


def cache_limits(call: Call, problem: Problem) -> list[ErrorLimit]:
    """Returns the limits for the keys and values that the call's cache holds, once the kernel has written it."""
    found, used = [], problem.used_keys()
    for name in "kv":
        error = (logical_rows(name, getattr(call, name), call).double() - getattr(problem, name))[used].abs()
        largest = _rounded_up(float(allowed_error(problem, name).max()))
        excess = float(error.nan_to_num(math.inf).max()) / (largest or sys.float_info.min)
        found.append(ErrorLimit(name, largest, excess=excess))
    return found


def _allowed(c: Comparison) -> Tensor:
    """Returns the error that the default rule allows in each element."""
    own, fused = (c.expected.bound(c.name, p) for p in (c.precision, c.precision.replace(eager=False)))
    pytorch = Rule().settings["factor"] * max(c.figures["baseline_max"], c.figures["largest_sigma"])
    allowed = torch.minimum(SIGMAS * own, (SIGMAS * fused).clamp(min=pytorch))
    if (reach := c.reach_of_any_mean()) is not None:
        allowed = allowed.fmin(reach)
    return allowed.nan_to_num(_UNBOUNDED, _UNBOUNDED).double()


def _end_to_end(name: str, x: Tensor, expected: Expected) -> Tensor:
    if name in BY_KEY:
        return x[expected.problem.used_keys()]
    if name in BY_QUERY:
        rows = by_row(name, x)[expected.problem.used_queries()]
        return rows[..., 0] if name == "lse" else rows
    return x


def _rounded_up(x: float) -> float:
    return float(f"{x * 1.05:.2g}")


def verdict_source(found: list[ErrorLimit], sequences: int) -> str:
    """Returns source that compares the kernel's results with `truth`, prints the errors and exits."""
    lines = ["errors = {}"]
    for name in dict.fromkeys(limit.name for limit in found):
        rows = "keys" if name in (*BY_KEY, "k", "v") else "queries"
        value = f"{name}.mT" if name == "lse" else name
        if name in (*BY_QUERY, *BY_KEY, "k", "v"):
            value = f"torch.cat([{rows}({value}.double(), b) for b in range({sequences})])"
        lines.append(f'errors["{name}"] = error({value}, truth["{name}"])')
    rows_of_table = "".join(f'    ("{limit.name}", {limit.at or "..."}, {limit.largest:g}),\n' for limit in found)
    return _VERDICT.format(errors="\n".join(lines), table=rows_of_table)


_VERDICT = """\
def error(got, want):
    assert got.shape == want.shape, f"shape {{tuple(got.shape)}}, expected {{tuple(want.shape)}}"
    return (got.detach().double() - want).abs().masked_fill(~want.isfinite(), 0)


{errors}
failed = False
for name, where, limit in [  # the most that rounding can explain on these inputs
{table}]:
    largest = errors[name][where].max().item()
    failed |= not largest <= limit
    place = "" if where is ... else list(where)
    print(f"{{name}}{{place}}: error {{largest:.3g}}, limit {{limit:g}}:", "ok" if largest <= limit else "WRONG")
raise SystemExit(failed)"""
