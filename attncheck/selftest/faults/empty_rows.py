"""Faults where a row, a tile, a split or a sequence has no key."""

import math

import torch
from torch import Tensor

from attncheck.selftest.correct import Flash, SplitK
from attncheck.selftest.faults.fault import FaultClass
from attncheck.selftest.faults.memory import uninitialised
from attncheck.selftest.kernel import Partial

fault = FaultClass("Empty rows")

# The cases in which a query can be without keys.
HIDING = "causal=bottom_right; window!=none; chunk>0; mask!=none; bias_inf=true; storage!=dense; kv_len=0"


@fault(HIDING)
class HiddenFirstTileNan(Flash):
    """A row whose first tile is all hidden computes -inf less -inf. Rows with no key at all are handled."""

    def shift(self, top: Tensor) -> Tensor:
        return top

    def normalise(self, acc: Tensor, total: Tensor, top: Tensor) -> Partial:
        dead = top == -math.inf
        return super().normalise(acc.masked_fill(dead, 0), total.masked_fill(dead, 0), top)


@fault("storage!=dense; kv_len=0")
class EmptySequenceNan(Flash):
    """A sequence without keys skips the guard and divides 0 by 0."""

    def attend(self) -> Partial:
        out, lse = super().attend()
        return Partial(out / (self.kv_len > 0), lse)


@fault("storage!=dense; kv_len=0", needs="lse", report="Dao-AILab/flash-attention/pull/978")
class EmptySequenceLsePositive(Flash):
    """The early exit for a sequence without keys writes an LSE of +inf, where other empty rows get -inf."""

    def returned_lse(self) -> Tensor:
        return super().returned_lse().masked_fill(self.kv_len == 0, math.inf)


@fault(HIDING, report="NVIDIA-NeMo/Automodel/pull/2826")
class HiddenRowNan(Flash):
    """A row whose keys are all hidden divides 0 by 0."""

    def attend(self) -> Partial:
        out, lse = super().attend()
        return Partial(out / ((lse != -math.inf) | (self.kv_len == 0) | (self.row >= self.q_len)), lse)


@fault(HIDING)
class HiddenRowAveragesV(Flash):
    """Keys are hidden with a large finite number, so that a row without keys gives the mean of V."""

    def hide(self, scores: Tensor, visible: Tensor) -> Tensor:
        return scores.where(visible, -1e30)


@fault(needs="merge", report="vllm-project/vllm/pull/39148")
class MergeOfEmptyPartsNan(Flash):
    """The public merge joins two parts at a time, and two empty ones give NaN."""

    @staticmethod
    def merge(parts: list[Partial]) -> Partial:
        whole, *rest = parts
        for part in rest:
            lse = torch.logaddexp(whole.lse, part.lse)
            whole = Partial(whole.out * (whole.lse - lse).exp() + part.out * (part.lse - lse).exp(), lse)
        return whole


@fault("storage!=dense")
class EmptySplitLseZero(SplitK):
    """A split that starts past its sequence's end leaves the 0 with which its LSE buffer was cleared."""

    def sweep(self, span: range) -> Partial:
        out, lse = super().sweep(span)
        return Partial(out, lse.masked_fill((self.kv_len > 0) & (self.kv_len <= span.start), 0) if span else lse)


@fault(HIDING, needs="backward")
class HiddenRowBackwardNan(Flash):
    """The backward subtracts an LSE of -inf from hidden scores."""

    def probabilities(self, keys: slice) -> Tensor:
        return self.exp(self.scores(keys) - self.result.lse.where(self.row < self.q_len, 0))


@fault("deterministic=true,q_len>=128", needs="backward")
class DeterministicDqInEmptyTiles(Flash):
    """In deterministic mode, a tile of 128 rows that sees no key returns the workspace, which still holds dO."""

    def gradients(self) -> dict[str, Tensor]:
        grads = super().gradients()
        if self.call.case.deterministic:
            for start in range(0, self.rows - 127, 128):
                rows = slice(start, start + 128)
                skipped = (self.result.lse[:, :, rows] == -math.inf).all(2, keepdim=True)
                grads["dq"][:, :, rows] += self.do[:, :, rows, :1] * skipped
        return grads


@fault("storage=packed", needs="backward")
class NoQueriesDkUnwritten(Flash):
    """For a sequence with keys and no queries, the backward exits before it clears dK."""

    def gradients(self) -> dict[str, Tensor]:
        grads = super().gradients()
        if self.call.cu_seqlens_q is not None:
            grads["dk"] = grads["dk"].where(self.q_len > 0, uninitialised(grads["dk"]))
        return grads


@fault("sinks=true", needs="lse")
class SinkOnlyRowLse(Flash):
    """A row that has nothing but its sink reports an LSE of -inf."""

    def returned_lse(self) -> Tensor:
        return super().returned_lse().masked_fill(self.sweep(range(self.keys)).lse == -math.inf, -math.inf)
