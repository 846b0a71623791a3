"""A mask that is given as a function of positions, as FlexAttention's `mask_mod` is."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from attncheck.attention.block import Block
from attncheck.attention.option import Mask
from attncheck.attention.random import Draw
from attncheck.attention.user_functions import on_blocks
from attncheck.cases import Case
from attncheck.cases.axes import names_file
from attncheck.loading import load_object

if TYPE_CHECKING:
    from attncheck.attention.problem import Problem
    from attncheck.inputs import Call

# Takes (batch, head, query, key) index tensors that broadcast against each other, and is True where a key is visible.
MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_DOCUMENT = 45  # tokens
_RANGE_STEP = 4096  # a range of keys grows to a multiple of this: narrowing it further would save nothing

PREDICATES: dict[str, MaskFunction] = {
    "prefix": lambda b, h, i, j: (j < 19) | (j <= i),  # a prefix that all see, then top-left causal
    "documents": lambda b, h, i, j: (i + 5 * b) // _DOCUMENT == (j + 5 * b) // _DOCUMENT,
    "dilated": lambda b, h, i, j: (i + j) % (h % 3 + 2) == 0,
}


class Predicate(Mask):
    """A `MaskFunction`. It comes from the `mask` axis, and a backend is offered it as a tensor too."""

    name, words, rank = "predicate", "the mask", 54
    kind, keyword = "function", "mask_mod"

    @classmethod
    def from_case(cls, case: Case, draw: Draw) -> MaskFunction | None:
        if not names_file("mask", case.mask):
            return PREDICATES.get(case.mask)
        return on_blocks(load_object(case.mask), f"mask {case.mask}", draw.device, of_scores=False)

    @classmethod
    def from_user(cls, value: Any, problem: "Problem") -> MaskFunction:
        return on_blocks(value, cls.keyword, problem.q.device, of_scores=False)

    def as_axes(self, problem: "Problem") -> dict[str, Any]:
        return {"mask": "random"}

    def key_range(self, block: Block) -> tuple[float, float]:
        if self.value is not PREDICATES["documents"]:
            return -math.inf, math.inf
        start, end = block.rows.start - _DOCUMENT, block.rows.stop + _DOCUMENT
        return start - start % _RANGE_STEP, end + -end % _RANGE_STEP

    def visible(self, block: Block) -> Tensor:
        return self.value(*block.indices)

    def source(self, call: "Call") -> str:
        return ""  # the call's `mask` holds the same
