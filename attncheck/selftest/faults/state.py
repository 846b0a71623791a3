"""Faults of caches, ordering and torch's machinery."""

import random
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor

from attncheck.inputs import Outputs
from attncheck.selftest.correct import Eager, Flash, SmallTiles, SplitK
from attncheck.selftest.faults.fault import FaultClass
from attncheck.selftest.faults.memory import reread
from attncheck.selftest.kernel import Kernel, Partial

fault = FaultClass("Races and state")
T = TypeVar("T")


def _scheduler(kernel: Kernel) -> random.Random:
    """Returns the generator that stands for the order of a GPU's blocks. The caller's seed does not affect it."""
    return kernel.memory.setdefault("scheduler", random.Random(0))


def _planned(kernel: Kernel, value: T) -> T:
    """Returns the value that was cached with the plan. One plan is kept until the shapes or the dtype change."""
    call = kernel.call
    key = call.q.shape, call.k.shape, call.v.shape, call.q.dtype
    if kernel.memory.get("key") != key:
        kernel.memory.update(key=key, plan=value)
    return kernel.memory["plan"]


@fault(report="flashinfer-ai/flashinfer/pull/4014")
class PlanKeepsScale(Flash):
    """A plan is cached by shape, and keeps the scale that it was made with."""

    def scale(self) -> float:
        return _planned(self, super().scale())


@fault(report="flashinfer-ai/flashinfer/pull/4146")
class PlanKeepsStrides(Flash):
    """A plan is cached by shape, and keeps K's strides."""

    def stored(self, name: str) -> Tensor:
        x = super().stored(name)
        return reread(x, _planned(self, x.stride())) if name == "k" else x


@fault("cache!=none")
class DequantisedCacheKept(Flash):
    """A dequantised V is kept for the next call of the same shape."""

    def load(self, name: str) -> Tensor:
        x = super().load(name)
        if name != "v" or self.call.case.cache == "none":
            return x
        kept = _planned(self, x)
        return kept if kept.shape == x.shape else x


@fault()
class SplitsJoinAsTheyFinish(SplitK):
    """Splits are added in the order in which they finish. Every result is within rounding, and they differ."""

    def join(self, parts: list[Partial]) -> Partial:
        return super().join(_scheduler(self).sample(parts, len(parts)))


@fault("deterministic=true,kv_len>64", needs="backward")
class DeterministicFlagIgnored(SmallTiles):
    """dQ is added up in any order, even in deterministic mode."""

    def tiles(self, span: range) -> Iterator[slice]:
        tiles = list(super().tiles(span))
        shuffled = self.in_backward and self.call.case.deterministic
        return iter(_scheduler(self).sample(tiles, len(tiles)) if shuffled else tiles)


@fault("kv_len>128", needs="backward")
class RareDqRace(Flash):
    """About one in 50 of the later tiles' updates to dQ loses one row."""

    def add_dq(self, dq: Tensor, ds: Tensor, keys: slice) -> Tensor:
        updated, scheduler = super().add_dq(dq, ds, keys), _scheduler(self)
        if keys.start and dq.numel() and scheduler.random() < 0.02:
            row = tuple(scheduler.randrange(size) for size in dq.shape[:3])
            updated[row] = dq[row]
        return updated


@fault(needs="compile")
class TracedPathScalesTwice(Eager):
    """Under torch.compile, the wrapper takes another path, which applies the scale twice."""

    def scale(self) -> float:
        return super().scale() ** 2 if torch.compiler.is_compiling() else super().scale()


@fault(report="Dao-AILab/flash-attention/pull/2505", gpu=True)
class DefaultStream(Flash):
    """The forward is launched on the default stream, whichever is current."""

    def forward(self) -> Outputs:
        with torch.cuda.stream(torch.cuda.default_stream() if self.call.q.is_cuda else None):
            return super().forward()
