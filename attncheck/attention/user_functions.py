"""Makes a user's mask or score function callable on index tensors that broadcast against each other.

FlexAttention calls such a function on single numbers. Most work unchanged on whole blocks, which is far quicker. One
that does not, say because it takes a dot product of rows, is mapped over the block.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from attncheck.errors import UsageError

Function = Callable[..., Tensor]
_MAPPED_AT_ONCE = 2**20  # calls


@dataclass(frozen=True)
class Mapped:
    """Calls a function of single numbers on each element of a block."""

    function: Function

    def __call__(self, *arguments: Tensor) -> Tensor:
        wide = torch.broadcast_tensors(*arguments)
        if not wide[0].ndim:
            return self.function(*arguments)
        return torch.vmap(self.function, chunk_size=_MAPPED_AT_ONCE)(*(x.flatten() for x in wide)).view(wide[0].shape)


def on_blocks(function: Function, label: str, device: torch.device, *, of_scores: bool) -> Function:
    """Returns the function in a form that takes blocks. Raises `UsageError` if it is not of the kind asked for."""
    zero = torch.zeros((), dtype=torch.int64, device=device)
    single = [zero.double() + 1] * of_scores + [zero] * 4
    block = [x.expand(2, 2, 2, 2) for x in single]

    def answer(form: Function, arguments: list[Tensor]) -> Tensor:
        result = form(*arguments)
        if not (result.is_floating_point() if of_scores else result.dtype == torch.bool):
            raise TypeError(f"it returned {result.dtype}")
        return result.expand(arguments[0].shape).double()

    wanted = None
    with suppress(Exception):  # a function that was written for blocks alone has no answer here
        wanted = answer(function, single)
    with suppress(Exception):
        found = answer(function, block)
        if wanted is None or torch.allclose(found, wanted, equal_nan=True):
            return function
    try:
        answer(Mapped(function), block)
    except Exception as error:
        kind = "tensors (score, batch, head, query, key) into new scores"
        kind = kind if of_scores else "index tensors (batch, head, query, key) into a bool tensor"
        raise UsageError(f"{label} must turn {kind}: {error}") from error
    return Mapped(function)
