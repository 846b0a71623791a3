"""Faults that read unwritten memory, or write where they should not."""

import math

from torch import Tensor

from attncheck.inputs import Outputs
from attncheck.selftest.correct import Flash, SplitK
from attncheck.selftest.faults.fault import FaultClass
from attncheck.selftest.faults.memory import reread, uninitialised
from attncheck.selftest.kernel import Partial

fault = FaultClass("Stale memory")


@fault("storage=paged|packed_paged", report="vllm-project/vllm/pull/47305")
class UnusedPageSlotsInV(Flash):
    """The unused end of a page of V gets a weight of 0, and 0 times NaN is NaN."""

    def clear_unused(self, name: str, x: Tensor) -> Tensor:
        return x if name == "v" and self.call.page_table is not None else super().clear_unused(name, x)


@fault("storage=padded", report="Dao-AILab/flash-attention/issues/1745")
class PaddedSlotsInV(Flash):
    """A padded cache's V is loaded whole, past each sequence's length."""

    def clear_unused(self, name: str, x: Tensor) -> Tensor:
        return x if name == "v" and self.call.case.storage == "padded" else super().clear_unused(name, x)


@fault("storage!=dense", report="deepbeepmeep/Wan2GP/pull/1628")
class UnusedKeysMaskedByAdding(Flash):
    """Unused slots of K are hidden by adding -inf, which does not hide NaN."""

    def clear_unused(self, name: str, x: Tensor) -> Tensor:
        return x if name == "k" and not self.in_backward else super().clear_unused(name, x)

    def hide(self, scores: Tensor, visible: Tensor) -> Tensor:
        return scores + visible.float().log()


@fault("storage=dense,kv_len%64!=0")
class VReadPastItsEnd(Flash):
    """The last tile of V is loaded without a bound, and whatever follows gets a weight of 0."""

    def attend(self) -> Partial:
        out, lse = super().attend()
        v = self.stored("v")
        if self.call.case.storage != "dense" or not v.is_floating_point():
            return Partial(out, lse)
        beyond = reread(v, v.stride(), shift=self.keys * v.stride(1), shape=(len(v), -self.keys % 64, *v.shape[2:]))
        return Partial(out + (beyond.float() * 0).sum(1)[:, self.kv_head(), None], lse)


@fault("storage=dense,dim%32!=0")
class KReadPastItsChannels(Flash):
    """The head is padded to 32 channels; Q's padding is zeroed and K's is whatever follows."""

    def dot(self, keys: slice) -> Tensor:
        k = self.stored("k")
        if self.call.case.storage != "dense" or not k.is_floating_point():
            return super().dot(keys)
        k, dim = k[:, keys], k.shape[-1]
        beyond = reread(k, k.stride(), shift=dim * k.stride(-1), shape=(*k.shape[:3], -dim % 32))
        return super().dot(keys) + (beyond.float() * 0).sum(-1).mT[:, self.kv_head(), None]


@fault("group>1,q_len=1", needs="lse")
class LseOfFirstHeadOnly(Flash):
    """In grouped decode, the LSE is written only for each group's first head."""

    def returned_lse(self) -> Tensor:
        lse = super().returned_lse()
        written = self.arange(self.heads)[:, None, None] % self.group == 0
        return lse.where(written, uninitialised(lse)) if self.rows == 1 else lse


@fault(needs="backward")
class DqAccumulatorNotCleared(Flash):
    """dQ is added to a buffer that nobody cleared."""

    def first_dq(self) -> Tensor:
        return uninitialised(self.q)


@fault("causal=top_left; window!=none", needs="backward")
class UnseenKeysDvUnwritten(Flash):
    """Under a causal mask or window, dV is never written for a tile of keys that no query sees."""

    def tile_dv(self, p: Tensor, keys: slice) -> Tensor:
        dv = super().tile_dv(p, keys)
        skips = self.call.causal == "top_left" or self.call.case.windowed
        return dv.where(self.visible(keys).any(), uninitialised(dv)) if skips else dv


@fault()
class EmptySplitUnwritten(SplitK):
    """A split without keys leaves its output buffer as it was, and the join gives that a weight of 0."""

    def sweep(self, span: range) -> Partial:
        out, lse = super().sweep(span)
        return Partial(out.where(lse > -math.inf, uninitialised(out)), lse)


@fault("q_len=1,v_dim>128", report="fla-org/flash-linear-attention/issues/1028")
class ValueTilesShareOneOutput(Flash):
    """In decode, every tile of 128 value channels is stored at offset 0."""

    def attend(self) -> Partial:
        out, lse = super().attend()
        if self.rows != 1 or out.shape[-1] <= 128:
            return Partial(out, lse)
        written = uninitialised(out)
        for tile in out.split(128, -1):
            written[..., : tile.shape[-1]] = tile
        return Partial(written, lse)


@fault("scale!=default,dtype!=e4m3|e5m2")
class QScaledInPlace(Flash):
    """In inference, a custom scale is applied to the caller's Q in place. The output is right."""

    def forward(self) -> Outputs:
        outputs, q = super().forward(), self.call.q
        if self.call.scale is not None and self.call.do is None and q.element_size() > 1:
            q.mul_(self.call.scale)
        return outputs
