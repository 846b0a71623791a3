"""A `Hypothesis` is the problem that a mistaken kernel would have solved. The functions here build such problems."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from attncheck.attention.block import Block
from attncheck.attention.option import Additive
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
    # By tensor, the elements that are not compared. The function that yields the hypothesis has checked them.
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


def input_name(name: str) -> str:
    return "dO" if name == "do" else name.upper()


def divided_by(factor: float) -> Change:
    return lambda x: x / factor


def can_write_out(problem: Problem) -> bool:
    batch, heads, q_len, kv_len = problem.shape
    per_head = any(option.kind != "number" for option in problem.options)
    return batch * q_len * kv_len * (heads if per_head else 1) <= MAX_PAIRS


def key_counts(problem: Problem) -> Tensor:
    """Returns each sequence's number of keys, as (B, 1, 1, 1)."""
    return torch.tensor([keys for _, keys in problem.lengths], device=problem.q.device).view(-1, 1, 1, 1)


def key_index(problem: Problem) -> Tensor:
    """Returns each key's position, as (1, 1, 1, Sk)."""
    return torch.arange(problem.shape[3], device=problem.q.device).view(1, 1, 1, -1)


def hiding(problem: Problem, hidden: Tensor) -> Problem:
    return problem.replace(mask=~hidden if problem.mask is None else problem.mask & ~hidden)


def given_mask(problem: Problem) -> Tensor | None:
    """Returns the mask that a kernel is handed as a tensor, unless it is too large to write out."""
    if problem.predicate is None or not can_write_out(problem):
        return problem.mask
    others = (option for option in problem.options if option.name not in ("mask", "predicate"))
    return Block.whole(problem.without(*others)).allowed


def written_out(problem: Problem, band: tuple[float, float] | None = None, room: int = 0) -> Problem:
    """Returns the same problem with its masks in one tensor and its added terms in another, so lengths can change.

    `band` stands in for the masks' reach, and may be negative. `room` appends keys of zeros, which `kv_lens` hides.
    """
    kv_len = problem.shape[3]

    def widened(x: Tensor | None, fill: float) -> Tensor | None:
        return x if x is None or not room else pad(x.expand(*x.shape[:3], kv_len), (0, room), value=fill)

    k, v = (pad(x, (0, 0, 0, 0, 0, room)) for x in (problem.k, problem.v))
    wide = problem.replace(
        k=k,
        v=v,
        kv_lens=tuple(keys for _, keys in problem.lengths) if room else problem.kv_lens,
        diagonals=tuple(problem.offsets),
        mask=widened(problem.mask, True),
        bias=widened(problem.bias, 0),
        bias_grad=problem.bias_grad and not room,
        keep=widened(problem.keep, True),
    )
    block, (left, right) = Block.whole(wide), band or problem.reach
    visible = (block.key >= block.diagonal - left) & (block.key <= block.diagonal + right)
    for mask in wide.masks:
        visible = visible if mask.is_band else visible & mask.visible(block)
    return _as_tensors(wide, block, visible)


def slab(problem: Problem, sequence: int, rows: slice) -> Problem:
    """Returns a few queries of one sequence as a problem of their own, with the answers that they have in the whole."""
    chosen = slice(sequence, sequence + 1)
    block = Block(problem, chosen, rows, slice(0, problem.shape[3]))
    return _as_tensors(problem.part(chosen, rows), block, block.visible).replace(bias_grad=False)


def _as_tensors(target: Problem, block: Block, visible: Tensor) -> Problem:
    """Returns the target with this mask for all its masks, and with the block's added terms as its bias."""
    additive = [modifier for modifier in block.problem.modifiers if isinstance(modifier, Additive)]
    result = target.without(*target.masks).replace(mask=visible, diagonals=None)
    if all(modifier.name == "bias" for modifier in additive):
        return result
    bias = sum(modifier.term(block, torch.float64) for modifier in additive)
    return result.without(*additive).replace(bias=bias, bias_grad=False)


def with_filled_slots(problem: Problem, k_value: Tensor | float, v_value: Tensor | float) -> Problem:
    """Returns the problem with these values in the rows past each sequence's last key."""
    used = problem.used_keys()[..., None, None]
    k, v = (torch.where(used, x, fill).to(x.dtype) for x, fill in ((problem.k, k_value), (problem.v, v_value)))
    return problem.replace(k=k, v=v)
