"""Faults of the dropout mask and its use."""

from torch import Tensor

from attncheck.selftest.correct import Flash
from attncheck.selftest.faults.fault import DROPOUT_CLASS, FaultClass

fault = FaultClass(DROPOUT_CLASS)
DROPOUT = "dropout>0"


@fault(DROPOUT, report="ooples/AiDotNet.Tensors/pull/732")
class ConstantSeed(Flash):
    """Every call draws the same mask."""

    def dropout_seed(self) -> int:
        return 42


@fault(DROPOUT, report="facebookresearch/xformers/issues/173")
class SeedIgnoresGenerator(Flash):
    """The seed does not come from torch's generator, so that a recomputed forward draws another mask."""

    def dropout_seed(self) -> int:
        self.memory["calls"] = self.memory.get("calls", 0) + 1
        return self.memory["calls"]


@fault("dropout>0,heads>1")
class HeadsShareMask(Flash):
    """The head is left out of the random counter."""

    def draws(self) -> Tensor:
        return super().draws()[:, :1]


@fault("dropout>0,group>1")
class GroupSharesMask(Flash):
    """The random counter takes the KV head for the query head."""

    def draws(self) -> Tensor:
        return super().draws()[:, self.kv_head()]


@fault("dropout>0,batch>1,storage=packed")
class PackedSequencesShareMask(Flash):
    """In a packed batch, the random counter restarts with each sequence."""

    def draws(self) -> Tensor:
        return super().draws() if self.call.cu_seqlens_q is None else super().draws()[:1]


@fault("dropout>0,kv_len>128")
class TilesShareMask(Flash):
    """The random counter restarts with each tile of keys."""

    def draws(self) -> Tensor:
        return super().draws()[..., self.key % self.tile]


@fault(DROPOUT)
class CounterAddsRowAndKey(Flash):
    """The random counter is row plus key, so that each row's mask is the last one's, shifted."""

    def draws(self) -> Tensor:
        return self.uniform(self.batch, self.heads, self.rows + self.keys)[..., self.row + self.key]


@fault("dropout>0,causal!=none,q_len>64", needs="backward")
class CausalBackwardOtherMask(Flash):
    """Under a causal mask, the backward counts only the tiles that it visits, and draws another mask past row 64."""

    def draws(self) -> Tensor:
        draws = super().draws()
        return draws.where(self.row < 64, draws.roll(64, -2)) if self.in_backward and self.is_causal() else draws


@fault(DROPOUT, report="Dao-AILab/flash-attention/pull/2439")
class KeepRateTooHigh(Flash):
    """Only one element in four gets a draw of its own; the others are kept."""

    def kept(self) -> Tensor:
        return super().kept() | ((self.row + self.key) % 4 != 0)


@fault(DROPOUT)
class CoarseThreshold(Flash):
    """The threshold has 5 bits and is rounded down."""

    def kept(self) -> Tensor:
        return self.draws() >= int(self.call.dropout * 32) / 32


@fault(DROPOUT, needs="backward", report="aws-neuron/nki-samples/pull/81")
class DpNotDropped(Flash):
    """The backward does not apply the mask to dP."""

    def dp(self, keys: slice) -> Tensor:
        return self.do @ self.v[:, :, keys].mT


@fault(DROPOUT, needs="backward")
class DvNotRescaled(Flash):
    """dV lacks the factor 1 / (1 - p)."""

    def tile_dv(self, p: Tensor, keys: slice) -> Tensor:
        return super().tile_dv(p, keys) / self.rescale()


@fault(DROPOUT)
class DenominatorAfterDropout(Flash):
    """The denominator sums the weights that were kept, rescaled. It is right on average."""

    def add_weights(self, total: Tensor, decay: Tensor, p: Tensor, keys: slice) -> Tensor:
        return super().add_weights(total, decay, self.dropped(p, keys) * self.rescale(), keys)
