"""Faults that show only beside other sequences, or when partial results from several ranks are joined."""

import functools
import math
from collections.abc import Iterator

import torch

from attncheck.selftest.correct import BatchInvariant, Flash
from attncheck.selftest.faults.fault import FaultClass
from attncheck.selftest.kernel import Partial, joined

fault = FaultClass("Batches and ranks")


@fault("batch>32", report="flashinfer-ai/flashinfer/issues/2424")
class TileByBatchSize(BatchInvariant):
    """It promises batch invariance, yet takes smaller tiles past 32 sequences."""

    def tiles(self, span: range) -> Iterator[slice]:
        if self.batch <= 32:
            return super().tiles(span)
        return (slice(start, min(start + 32, span.stop)) for start in span[::32])


@fault(report="Dao-AILab/flash-attention/pull/2450")
class SplitsByLongestSequence(BatchInvariant):
    """It promises batch invariance, yet splits every sequence at the middle of the longest one."""

    def splits(self) -> int:
        return 2


@fault(needs="merge")
class MergeKeepsFirstLse(Flash):
    """Parts are folded in one at a time, and the running LSE is updated only at the end. Two parts join rightly."""

    @staticmethod
    def merge(parts: list[Partial]) -> Partial:
        def fold(first: Partial, second: Partial) -> Partial:
            return Partial(joined([first, second]).out, first.lse.where(first.lse > -math.inf, second.lse))

        return Partial(functools.reduce(fold, parts).out, joined(parts).lse)


@fault(needs="merge")
class MergeSkipsPartByFirstRow(Flash):
    """A part is skipped as empty if its first row is."""

    @staticmethod
    def merge(parts: list[Partial]) -> Partial:
        return joined([part for part in parts if (part.lse[:, :, 0] > -math.inf).any()] or parts)


@fault(needs="merge")
class RingBackwardOwnLseIfCausal(Flash):
    """The causal backward computes the LSE again from its own keys, and ignores the joined one that it is given."""

    def gradients(self) -> dict[str, torch.Tensor]:
        if self.is_causal():
            self.result = Partial(self.result.out, self.attend().lse)
        return super().gradients()
