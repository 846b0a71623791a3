"""Removes from a user's problem what cannot be judged, and says what was removed."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from attncheck import ref
from attncheck.expected import Expected
from attncheck.inputs import Outputs, Problem
from attncheck.text import count

FINITE_MASK = -9984.0  # BERT's -10000 in bf16: the mildest of the numbers that models use for minus infinity


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def hidden_rows(problem: Problem) -> Tensor | None:
    """Returns bool (B, Sq, H): the queries whose keys are all hidden by a finite mask; None if there are none.

    Adding the mask rounds their scores away, so one correct kernel gives the mean of V and another the plain softmax.
    """
    if problem.bias is None or not ((masked := problem.bias <= FINITE_MASK) & problem.bias.isfinite()).any():
        return None
    strict = problem.replace(bias=problem.bias.masked_fill(masked, -math.inf))
    hidden = ref.rows_with_keys(problem) & ~ref.rows_with_keys(strict)
    return hidden.transpose(1, 2) if hidden.any() else None


class Fitted:
    """A problem without its undefined rows, held to the precision of an output's dtype if that is the narrower."""

    def __init__(self, problem: Problem, out_dtype: torch.dtype) -> None:
        self.notes: list[str] = []
        self._tainted: Tensor | None = None  # bool (B, Sq, H): undefined rows that take a gradient
        if problem.q.dtype == torch.float64 == out_dtype and problem.dtype == torch.float32:
            self.notes.append("float64 is held to float32's rounding budget")
        if not problem.fp8 and torch.finfo(out_dtype).eps > torch.finfo(problem.dtype).eps:
            self.notes.append(f"judged at the precision of the output, {dtype_name(out_dtype)}, not of the inputs")
            problem = problem.replace(dtype=out_dtype)
        if (hidden := hidden_rows(problem)) is not None:
            problem = self._without(problem, hidden)
        self.expected = Expected(problem)

    def _without(self, problem: Problem, hidden: Tensor) -> Problem:
        rows = count(int(hidden.any(2).sum()), "row")
        self.notes.append(f"not judged: {rows} in which a finite mask hides every key")
        if problem.do is not None and (tainted := hidden & problem.do.ne(0).any(-1)).any():
            self._tainted = tainted
            self.notes.append("not judged: the gradients that those rows reach; set do to 0 there to have them judged")
        shown = ~hidden.transpose(1, 2)[..., None]
        return problem.replace(
            mask=shown if problem.mask is None else problem.mask & shown,
            ignore_rows=hidden if problem.ignore_rows is None else hidden | problem.ignore_rows,
        )

    def judged_part(self, got: Outputs) -> Outputs:
        """Returns `got`, with the truth in place of the gradients that undefined rows reach."""
        if self._tainted is None:
            return got
        problem, truth = self.expected.problem, self.expected.truth.tensors()
        keys = self._tainted.any(1).unflatten(1, (-1, problem.group)).any(2)[:, None, :, None]
        reached = {"dk": keys, "dv": keys, "dbias": keys.any(), "dsinks": self._tainted.any(1).any(0)}
        tensors = got.tensors()
        return got.replace(**{n: torch.where(at, truth[n], tensors[n]) for n, at in reached.items() if n in tensors})


def doubts(problem: Problem) -> Iterator[str]:
    """Yields warnings about the inputs that limit what a pass shows."""
    for name in "qkv":
        if bad := int((~getattr(problem, name).isfinite()).sum()):
            yield f"{name} holds {count(bad, 'NaN or infinite value')}; whatever they reach is not judged"
    if problem.causal == "top_left" and problem.shape[2] == 1 and problem.shape[3] > 1:
        yield "under a top-left causal mask a single query sees only the first key; decoding needs bottom_right"
