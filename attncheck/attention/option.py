"""The interface of an option of attention. Each file in `masks/` and `modifiers/` defines one, and is found by itself.

An instance holds one option's value. `Problem` and `Call` hold that value as an attribute with the option's name, and
the case's axis of the same name says how it is generated. Everything else loops over a problem's options.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from attncheck.errors import UsageError

if TYPE_CHECKING:
    from attncheck.attention.block import Block
    from attncheck.attention.problem import Problem
    from attncheck.attention.random import Draw
    from attncheck.attention.units import Units
    from attncheck.cases import Case
    from attncheck.inputs import Call

Sequences = slice | list[int]  # some of a batch; a list may repeat them
NEVER_OFF = "never"  # in `Option.off_values`: the kernel cannot run without the option


@dataclass(frozen=True, eq=False)
class Option:
    value: Any

    name: ClassVar[str]
    words: ClassVar[str]  # in a sentence, as in "attention without the window"
    rank: ClassVar[int]  # options are applied in this order
    off: ClassVar[Any] = None  # the value that does nothing
    kind: ClassVar[Literal["number", "tensor", "function"]] = "number"
    axes: ClassVar[str] = ""  # of a tensor: some of b(atch), h(ead), q(uery) and k(ey). Leading ones may be missing
    keyword: ClassVar[str] = ""  # in `assert_attention_close` and in saved calls, if not its name
    off_values: ClassVar[tuple[str, ...]] = ("None",)  # source for the ways in which kernels are told "off"
    example: ClassVar[Any] = True  # a value of its axis that switches it on
    tight: ClassVar[float] = 0.0  # of a cap on the scores: a value that ordinary scores reach
    couples_queries: ClassVar[bool] = False  # a kernel cannot be given the later queries without the earlier ones
    by_query: ClassVar[bool] = False  # its tensor is (B, Sq, heads, ...), and its rows are stored as q's are

    @classmethod
    def from_case(cls, case: Case, draw: Draw) -> Any:
        """Returns the value that a case asks for."""
        return getattr(case, cls.name)

    @classmethod
    def from_user(cls, value: Any, problem: Problem) -> Any:
        """Returns the value for a user's own argument. Raises `UsageError` if it does not fit the problem."""
        if cls.kind != "tensor":
            return value
        sizes = dict(zip("bhqk", problem.shape, strict=True))
        shapes = dict.fromkeys(tuple(sizes[axis] for axis in axes) for axes in (cls.axes.lstrip("b"), cls.axes))
        if value.shape not in shapes:
            expected = " or ".join(map(str, shapes))
            raise UsageError(f"{cls.keyword or cls.name} has shape {tuple(value.shape)}; expected {expected}")
        return value.float() if value.is_floating_point() else value

    def as_axes(self, problem: Problem) -> dict[str, Any]:
        """Returns the axes of a case that asks a backend for the same kind of thing."""
        return {self.name: self.value if self.kind == "number" else self.example}

    def part(self, batch: Sequences, rows: slice, keys: slice) -> Any:
        """Returns the value for some sequences, queries and keys."""
        if self.kind == "function":
            return _shifted(self.value, batch, rows.start or 0, keys.start or 0)
        if self.kind != "tensor":
            return self.value
        wanted, x = {"b": batch, "h": slice(None), "q": rows, "k": keys}, self.value
        return x[tuple(wanted[axis] if size > 1 else slice(None) for axis, size in self._sized_axes())]

    def with_heads(self, order: Tensor) -> Any:
        """Returns the value for the query heads in another order."""
        if self.kind == "function":
            return lambda *args: self.value(*args[:-3], order[args[-3]], *args[-2:])
        for position, (axis, size) in enumerate(self._sized_axes() if self.kind == "tensor" else ()):
            if axis == "h" and size > 1:
                return self.value.index_select(position, order)
        return self.value

    def _sized_axes(self) -> list[tuple[str, int]]:
        return list(zip(self.axes[-self.value.ndim :], self.value.shape, strict=True))

    def neutral(self) -> Any:
        """Returns a value that hides the same keys, and that cannot make a visible key's weight underflow."""
        return self.value

    def visible(self, block: Block) -> Tensor | None:
        """Returns True for the keys that it leaves visible, broadcasting to (b, H, n, m); None if it hides none."""
        return None

    def source(self, call: Call) -> str | None:
        """Returns its statements in a reproducer's reference; None if it cannot be written out.

        They change `S`, the scores (H, n, m) of sequence `b`. They may read `i`, each query's diagonal (n, 1), `j`, the
        keys (m,), and the call's tensors. Unless the storage is dense, a tensor's keys go on past `len(K)`.
        """
        return None

    def _of_sequence(self, variable: str, call: Call) -> str:
        """Returns source for sequence b's part of a (B or 1, H, Sq, Sk) tensor."""
        which = "b" if len(self.value) > 1 else "0"
        cropped = "" if call.case.storage == "dense" else ", :, : len(Q), : len(K)"
        return f"{variable}[{which}{cropped}]"


def _shifted(function: Any, batch: Sequences, row: int, key: int) -> Any:
    """Returns a function of (..., batch, head, query, key) for these sequences, from this query and key on."""
    if isinstance(batch, slice) and not (batch.start or row or key):
        return function

    def sequence(index: Tensor) -> Tensor:
        return (
            index + (batch.start or 0) if isinstance(batch, slice) else torch.tensor(batch, device=index.device)[index]
        )

    return lambda *args: function(*args[:-4], sequence(args[-4]), args[-3], args[-2] + row, args[-1] + key)


class Mask(Option):
    """An option that hides keys. It is evaluated on positions, a block at a time, and never written out whole."""

    is_band: ClassVar[bool] = False  # `reach` says all that it does

    def visible(self, block: Block) -> Tensor:
        raise NotImplementedError

    @property
    def reach(self) -> tuple[float, float]:
        """How far left and right of its diagonal a query can see."""
        return math.inf, math.inf

    def key_range(self, block: Block) -> tuple[float, float]:
        """Returns the start and the end of the keys outside which the block's queries see nothing."""
        (left, right), (lowest, highest) = self.reach, block.diagonal_range
        return lowest - left, highest + right + 1


class Step(NamedTuple):
    """One modifier's work on one block of scores, in float64."""

    before: Tensor
    after: Tensor


class Modifier(Option):
    """An option that changes the scaled scores."""

    bends_scores: ClassVar[bool] = False  # its slope is not 1. These rank before the additive ones
    hides_keys: ClassVar[bool] = False  # it has a `visible`
    learned: ClassVar[bool] = False  # its tensor can have a gradient, named `d` and its name
    precision_extra: ClassVar[str] = ""  # the word of a precision class that matters only with this option

    def apply(self, block: Block, scores: Tensor) -> Tensor:
        """Returns the new scores, computed in their dtype."""
        return scores

    def slope(self, block: Block, step: Step) -> Tensor:
        """Returns the derivative of the new scores by the old ones, if it `bends_scores`."""
        raise NotImplementedError

    def variance(self, block: Block, step: Step, units: Units) -> Tensor | None:
        """Returns the variance that its own arithmetic adds to a score, in float32."""
        return None

    def slope_variance(self, block: Block, step: Step, units: Units, before: Tensor) -> Tensor:
        """Returns the variance of that slope. `before` is the variance of the old scores."""
        raise NotImplementedError


class Additive(Modifier):
    """A modifier that adds a term. The budget has the rounding of the sum, once for all of them."""

    def term(self, block: Block, dtype: torch.dtype) -> Tensor:
        """Returns what is added, broadcasting to (b, H, n, m)."""
        raise NotImplementedError

    def apply(self, block: Block, scores: Tensor) -> Tensor:
        return scores + self.term(block, torch.promote_types(scores.dtype, torch.float32)).to(scores.dtype)
