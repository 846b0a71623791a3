"""A mistake as a hypothesis: the problem that the kernel would have solved, and ways to write such problems."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from attncheck import ref
from attncheck.cases.readers import OPEN
from attncheck.inputs import Problem

MAX_PAIRS = 2**27  # (query, key) pairs of a mask that is written out
# A fitted factor nearer to 1 than this is not named: two operands truncated to TF32 shrink a product as much.
LEAST_CHANGE = 2.0**-9

Change = Callable[[Tensor], Tensor]


@dataclass(eq=False)
class Hypothesis:
    """The claim that the results, once `moved` and `adjusted`, are a right answer to `problem`."""

    cause: str
    text: str
    problem: Problem
    moved: Mapping[str, Change] = field(default_factory=dict)  # by tensor: puts its elements in other places
    adjusted: Mapping[str, Change] = field(default_factory=dict)  # by tensor: changes its values
    # By tensor, the elements on which the guess is silent. Whoever makes the guess has checked them.
    exempt: Mapping[str, Tensor] = field(default_factory=dict)
    only: tuple[str, ...] = ()  # the tensors that the mistake can reach; empty: all

    def move(self, name: str, x: Tensor) -> Tensor:
        return self.moved[name](x) if name in self.moved else x

    def undo(self, name: str, x: Tensor) -> Tensor:
        x = self.move(name, x.detach().double())
        return self.adjusted[name](x) if name in self.adjusted else x

    @property
    def plain(self) -> bool:
        """Whether it only changes the problem."""
        return not (self.moved or self.adjusted or self.exempt or self.only)


def divided_by(factor: float) -> Change:
    return lambda x: x / factor


def can_write_out(problem: Problem) -> bool:
    batch, heads, q_len, kv_len = problem.shape
    per_head = problem.alibi is not None or problem.mask is not None or problem.bias is not None
    return batch * q_len * kv_len * (heads if per_head else 1) <= MAX_PAIRS


def key_counts(problem: Problem) -> Tensor:
    """(B, 1, 1, 1)."""
    return torch.tensor([keys for _, keys in problem.lengths], device=problem.q.device).view(-1, 1, 1, 1)


def key_index(problem: Problem) -> Tensor:
    """(1, 1, 1, Sk)."""
    return torch.arange(problem.shape[3], device=problem.q.device).view(1, 1, 1, -1)


def reach(problem: Problem) -> tuple[float, float]:
    """How far left and right of its diagonal a query sees."""
    left, right = (math.inf if side == OPEN else side for side in problem.window)
    return left, right if problem.causal == "none" else 0


def hiding(problem: Problem, hidden: Tensor) -> Problem:
    return problem.replace(mask=~hidden if problem.mask is None else problem.mask & ~hidden, predicate=None)


def written_out(problem: Problem, band: tuple[float, float] | None = None, room: int = 0) -> Problem:
    """The same problem with all that depends on the diagonal in its mask and bias, so that lengths can change freely.

    `band` stands in for `reach`, and may be negative. `room` appends keys of zeros, which `kv_lens` keeps hidden.
    """
    _, _, q_len, kv_len = problem.shape
    device = problem.q.device
    offsets = [0 if problem.causal == "top_left" else keys - queries for queries, keys in problem.lengths]
    offset = torch.tensor(offsets if len(set(offsets)) > 1 else offsets[:1], device=device).view(-1, 1, 1, 1)
    diagonal, key = offset + torch.arange(q_len, device=device)[:, None], torch.arange(kv_len + room, device=device)

    def widened(x: Tensor | None, fill: float) -> Tensor | None:
        return x if x is None or not room else pad(x.expand(*x.shape[:3], kv_len), (0, room), value=fill)

    left, right = band or reach(problem)
    visible = (key >= diagonal - left) & (key <= diagonal + right)
    if problem.chunk:
        visible &= key // problem.chunk == diagonal // problem.chunk
    mask, bias = widened(problem.mask, True), widened(problem.bias, 0)
    if problem.alibi is not None:
        alibi = -torch.atleast_2d(problem.alibi)[..., None, None].double() * (diagonal - key).abs()
        bias = alibi if bias is None else bias + alibi
    k, v = (pad(x, (0, 0, 0, 0, 0, room)) for x in (problem.k, problem.v))
    return _without_diagonal(problem).replace(
        k=k,
        v=v,
        kv_lens=tuple(keys for _, keys in problem.lengths) if room else problem.kv_lens,
        mask=visible if mask is None else mask & visible,
        bias=bias,
        bias_grad=problem.bias_grad and problem.alibi is None and not room,
        keep=widened(problem.keep, True),
    )


def _without_diagonal(problem: Problem) -> Problem:
    return problem.replace(causal="none", window=(OPEN, OPEN), chunk=0, alibi=None, predicate=None)


def slab(problem: Problem, sequence: int, rows: slice) -> Problem:
    """A few queries of one sequence as a problem of their own, with the answers that they have in the whole."""
    chosen = slice(sequence, sequence + 1)
    block = ref.Block(problem, chosen, rows, slice(0, problem.shape[3]))
    part = problem.part(chosen, rows)
    bias, alibi = part.bias, block.alibi(torch.float64)
    if alibi is not None:
        bias = alibi if bias is None else bias + alibi
    return _without_diagonal(part).replace(mask=block.visible, bias=bias, bias_grad=False)


def with_filled_slots(problem: Problem, k_value: Tensor | float, v_value: Tensor | float) -> Problem:
    """The rows past each sequence's last key hold these values."""
    used = problem.used_keys()[..., None, None]
    k, v = (torch.where(used, x, fill).to(x.dtype) for x, fill in ((problem.k, k_value), (problem.v, v_value)))
    return problem.replace(k=k, v=v)
