"""Precision classes: which roundings a backend is entitled to."""

from __future__ import annotations

import dataclasses
import functools
import re
from dataclasses import dataclass

from attncheck.errors import UsageError, suggest


@dataclass(frozen=True)
class Precision:
    """A class and its declared extras, written `fused`, `eager` or, for example, `fused+tf32+half_splits`.

    `fused` keeps scores and accumulators in float32, and rounds P, dS and the results to the input dtype.
    """

    eager: bool = False  # scores and dP are rounded too, as in plain PyTorch; covers a prescaled Q
    tf32: bool = False  # float32 operands are cut to 10 fraction bits
    fp8: bool = False  # half-precision operands and P are always quantised to e4m3 inside
    int8_scores: bool = False  # Q and K are quantised to int8 inside
    fast_tanh: bool = False  # a cap on the scores uses the GPU's approximate tanh
    half_splits: bool = False  # partial outputs are rounded to the output dtype before they are joined
    half_grads: bool = False  # gradients are accumulated in the output dtype, a tile at a time
    half_sum: bool = False  # the denominator sums terms only as precise as P: rounded ones, or from a cheap exp
    half_lse: bool = False  # the LSE is rounded to the output dtype
    half_acc: bool = False  # the output is accumulated in the output dtype, 16 keys at a time
    half_dots: bool = False  # q · k is summed in the input dtype, as `tl.sum(q * k)` does

    @classmethod
    @functools.cache
    def parse(cls, text: str) -> Precision:
        words = {word for word in re.split(r"[+,\s]+", text.lower()) if word}
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := words - {"fused", *names}:
            raise UsageError(f"unknown precision {min(unknown)!r}; {suggest(min(unknown), ['fused', *names])}")
        return cls(**dict.fromkeys(words - {"fused"}, True) | {"eager": "fused" not in words or "eager" in words})

    def __str__(self) -> str:
        extras = [name for name, declared in vars(self).items() if declared and name != "eager"]
        return "+".join(["eager" if self.eager else "fused", *extras])

    @functools.cache  # noqa: B019 (there are only so many classes, and every verdict asks)
    def replace(self, **changes: bool) -> Precision:
        return dataclasses.replace(self, **changes)


FUSED = Precision()
EAGER = Precision(eager=True)
