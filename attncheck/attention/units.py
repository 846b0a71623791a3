"""The sizes of the roundings that the budget is made of. docs/verdict.md derives them."""

from dataclasses import dataclass

from torch import Tensor

U32 = 2.0**-24  # float32's unit roundoff
DOT32 = 16 * U32  # a float32 dot product over the head dimension, or an approximate exp or log


@dataclass(frozen=True)
class Units:
    """The size of each rounding, for one problem and precision class."""

    p: float  # P and dS, before they enter a product
    p_tiny: float  # the same, absolute, where they underflow
    ds_tiny: float  # dS may be rounded after it is scaled, which makes it underflow sooner
    out: float  # the results
    out_tiny: float
    dot: float  # inside a dot product
    score: float  # scores and dP
    operand: float  # Q, K, V and dO, where the kernel rounds them again
    tanh: float
    total: float  # a float32 sum over a sequence; tensor cores truncate, so this grows linearly
    denominator: float  # each term of the softmax's sum
    lse: float

    def stored(self, x: Tensor) -> Tensor:
        """Returns the variance of rounding a result."""
        return (self.out * x).square_().add_(self.out_tiny**2)
