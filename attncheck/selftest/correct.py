"""Correct kernels that round in different ways. A failed check on one of them is a false alarm."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from attncheck.selftest.kernel import Kernel, Partial, finite_or_zero
from attncheck.selftest.loading import rounded

LOG2_E = math.log2(math.e)
MMA_KEYS = 16  # a tensor core adds this many products to its accumulator at a time


def added_in(dtype: torch.dtype, acc: Tensor, p: Tensor, v: Tensor) -> Tensor:
    """Returns acc + p @ v from an accumulator of this dtype."""
    if dtype.itemsize > 2:
        return acc + p @ v
    for weights, values in zip(p.split(MMA_KEYS, -1), v.split(MMA_KEYS, -2), strict=True):
        acc = rounded(acc + weights @ values, dtype)
    return acc


class Flash(Kernel):
    """Takes tiles of 128 keys, with float32 scores and accumulators."""


class FlashFused(Kernel):
    """Computes as `Flash` does, and declares the tighter precision class `fused`."""

    precision = "fused"


class SmallTiles(FlashFused):
    """Takes tiles of 32 keys."""

    tile = 32


class LargeTiles(FlashFused):
    """Takes tiles of 512 keys."""

    tile = 512


class Reversed(FlashFused):
    """Walks the keys from last to first, 64 at a time."""

    tile = 64

    def tiles(self, span: range) -> Iterator[slice]:
        return reversed(list(super().tiles(span)))


class Exp2(FlashFused):
    """Takes exponentials in base 2."""

    def exp(self, x: Tensor) -> Tensor:
        return (x * LOG2_E).exp2()


class SplitK(Kernel):
    """Splits the keys in 4 unless told otherwise, and joins float32 partial results."""

    def splits(self) -> int:
        return self.call.case.splits or 4


class SplitKHalf(SplitK):
    """Rounds the partial outputs to the output dtype."""

    precision = "fused+half_splits"

    def sweep(self, span: range) -> Partial:
        out, lse = super().sweep(span)
        return Partial(rounded(out, self.dtype), lse)


class RoundedSum(Kernel):
    """Sums the denominator from P as rounded to the output dtype."""

    precision = "fused+half_sum"

    def add_weights(self, total: Tensor, decay: Tensor, p: Tensor, keys: slice) -> Tensor:
        return super().add_weights(total, decay, rounded(p, self.dtype), keys)


class HalfAcc(Kernel):
    """Accumulates the output in the output dtype."""

    precision = "fused+half_acc"

    def add_values(self, acc: Tensor, decay: Tensor, p: Tensor, v: Tensor) -> Tensor:
        return added_in(self.dtype, acc * decay, p, v)


class BatchInvariant(Kernel):
    """Promises batch invariance. It never splits, and sums in float64, so that torch's own order cannot show."""

    batch_invariant = True

    def splits(self) -> int:
        return 1

    def round_p(self, p: Tensor) -> Tensor:
        return super().round_p(p).double()

    def attend(self) -> Partial:
        self.q, self.k, self.v = self.q.double(), self.k.double(), self.v.double()
        out, lse = super().attend()
        return Partial(out.float(), lse.float())


class PrescaledQ(Kernel):
    """Multiplies Q by the scale and log2(e), and rounds it again."""

    def dot(self, keys: slice) -> Tensor:
        return rounded(self.q * (self.scale() * LOG2_E), self.dtype) @ self.k[:, :, keys].mT / LOG2_E


class Eager(Kernel):
    """Computes as plain PyTorch does, with Q scaled first. Every operation rounds, and autograd gives the gradients."""

    traceable = True

    def narrow(self, x: Tensor) -> Tensor:
        """Rounds the result of one operation. Autograd rounds its gradient too."""
        return rounded(x, self.dtype)

    def rope_product(self, x: Tensor) -> Tensor:
        return self.narrow(x)

    def stored(self, name: str) -> Tensor:
        return getattr(self.call, name) if torch.compiler.is_compiling() else super().stored(name)

    def dot(self, keys: slice) -> Tensor:
        return self.narrow(self.narrow(self.q * self.scale()) @ self.k.mT)

    def capped(self, scores: Tensor) -> Tensor:
        cap = self.softcap()
        return self.narrow(self.narrow(self.narrow(scores / cap).tanh()) * cap) if cap else scores

    def biased(self, scores: Tensor, keys: slice) -> Tensor:
        return self.narrow(super().biased(scores, keys))

    def modified(self, scores: Tensor, keys: slice) -> Tensor:
        return scores if self.call.score_mod is None else self.narrow(super().modified(scores, keys))

    def attend(self) -> Partial:
        everything = slice(self.keys)
        logits = self.scores(everything)
        if self.sinks is not None:
            logits = torch.cat((logits, self.sinks.expand(*logits.shape[:3], 1)), -1)
        lse = logits.detach().logsumexp(-1, keepdim=True)
        dead = lse == -math.inf
        p = self.narrow(logits.masked_fill(dead, 0).softmax(-1).masked_fill(dead, 0))[..., everything]
        if self.keep is not None:
            p = self.narrow(p * self.keep * self.rescale())
        return Partial(p @ self.v, lse)

    def gradients(self) -> dict[str, Tensor]:
        leaves = {"dq": self.q, "dk": self.k, "dv": self.v, "dbias": self.bias, "dsinks": self.sinks}
        wanted = {
            name: x for name, x in leaves.items() if x is not None and name in ("dv", *self.call.differentiable())
        }
        with torch.enable_grad():
            inputs = [x.requires_grad_() for x in wanted.values()]
            grads = torch.autograd.grad(self.attend().out, inputs, self.do)
        return {name: g.flatten() if name == "dsinks" else g for name, g in zip(wanted, grads, strict=True)}


class EagerScaleAfter(Eager):
    """Rounds the products and then scales them. fp16 products past 65,504 are scaled first."""

    def scaled(self, products: Tensor) -> Tensor:
        return products * self.scale()

    def dot(self, keys: slice) -> Tensor:
        products = self.q @ self.k.mT
        fits = products.abs() < torch.finfo(self.dtype).max
        return self.narrow(self.scaled(self.narrow(products).where(fits, products)))


class EagerDivide(EagerScaleAfter):
    """Divides the products by the square root of the head size."""

    def scaled(self, products: Tensor) -> Tensor:
        return products / math.sqrt(self.q.shape[-1]) if self.call.scale is None else super().scaled(products)


class EagerFloatSoftmax(Eager):
    """Widens the rounded products; softcap, bias and softmax are in float32."""

    def capped(self, scores: Tensor) -> Tensor:
        return Kernel.capped(self, scores)

    def biased(self, scores: Tensor, keys: slice) -> Tensor:
        return Kernel.biased(self, scores, keys)


class EagerAdditiveMask(Eager):
    """Adds a mask of zeros and -inf to the scores."""

    def hide(self, scores: Tensor, visible: Tensor) -> Tensor:
        return scores + visible.float().log()


class FloatInside(Eager):
    """Widens the inputs, and rounds only the results."""

    precision = "fused"

    def narrow(self, x: Tensor) -> Tensor:
        return x


class TwoPass(Kernel):
    """Finds each row's LSE first, and rounds P once it is normalised."""

    def sweep(self, span: range) -> Partial:
        out, lse = super().sweep(span)
        out, shift = torch.zeros_like(out), finite_or_zero(lse)
        for keys in self.tiles(span):
            out += self.round_p(self.dropped(self.exp(self.scores(keys) - shift), keys)) @ self.v[:, :, keys]
        return Partial(out * self.rescale(), lse)


KERNELS: tuple[type[Kernel], ...] = (
    Flash,
    FlashFused,
    SmallTiles,
    LargeTiles,
    Reversed,
    Exp2,
    SplitK,
    SplitKHalf,
    RoundedSum,
    HalfAcc,
    BatchInvariant,
    PrescaledQ,
    TwoPass,
    Eager,
    EagerScaleAfter,
    EagerDivide,
    EagerFloatSoftmax,
    EagerAdditiveMask,
    FloatInside,
)
