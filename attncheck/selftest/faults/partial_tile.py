"""Faults at the ragged end of a sequence or a head."""

from torch import Tensor

from attncheck.selftest.correct import Flash, SplitK
from attncheck.selftest.faults.fault import FaultClass
from attncheck.selftest.kernel import Partial, with_logit

fault = FaultClass("Partial last tile")


@fault("causal=none", report="hw-native-sys/simpler/pull/72")
class PaddingKeysScoreZero(Flash):
    """Without a causal mask, the keys that pad the last tile of 64 join the softmax with score 0."""

    def padding(self) -> Tensor:
        return -self.kv_len % 64

    def attend(self) -> Partial:
        whole = super().attend()
        return whole if self.is_causal() else with_logit(whole, self.padding().log())


@fault("causal=none")
class OnePaddingKey(PaddingKeysScoreZero):
    """The bound is `<=` for `<`, so that one padding key joins the softmax."""

    def padding(self) -> Tensor:
        return super().padding().clamp(max=1)


@fault("kv_len%128==1,kv_len>1; storage!=dense,kv_len>128")
class LoneLastKeyLost(Flash):
    """Tiles are counted from the last key's index, which loses a key that is alone in a tile of 128."""

    def visible(self, keys: slice) -> Tensor:
        tiles = ((self.kv_len - 1 + 127) // 128).clamp(min=1)
        return super().visible(keys) & (self.key[keys] < tiles * 128)


@fault("q_len%64==1,q_len>1; storage=packed|packed_paged,q_len>64")
class LoneLastRowLost(Flash):
    """A query that is alone in the last tile of 64 rows is never computed."""

    def visible(self, keys: slice) -> Tensor:
        return super().visible(keys) & (self.row < ((self.q_len - 1 + 63) // 64).clamp(min=1) * 64)


@fault("kv_len>2048")
class OneKeyInThousands(Flash):
    """Long sequences are cut into partitions of 2,048 keys, and each but the first starts one key late."""

    def visible(self, keys: slice) -> Tensor:
        key = self.key[keys]
        return super().visible(keys) & ((key % 2048 != 0) | (key == 0))


@fault(needs="backward")
class PaddingOverflowsBackward(Flash):
    """The backward counts on zeroed padding keys to cancel exp(0 - LSE), which overflows below an LSE of -88."""

    def first_dq(self) -> Tensor:
        lse = self.result.lse.nan_to_num(neginf=0)
        return super().first_dq() + ((-lse).exp() * 0).where(self.kv_len % 64 != 0, 0)


@fault("q_len>64", needs="backward")
class DkSkipsPartialRows(Flash):
    """After its whole tiles of 64 rows, the loop for dK leaves out the rest."""

    def tile_dk(self, ds: Tensor, keys: slice) -> Tensor:
        return super().tile_dk(ds * (self.row < (self.q_len // 64).clamp(min=1) * 64), keys)


@fault("heads>1,kv_len%64!=0,storage=dense", needs="backward", report="flagos-ai/FlagGems/pull/898")
class DvSpillsIntoNextHead(Flash):
    """The padding rows of one head's dV are stored over the first rows of the next head's."""

    def gradients(self) -> dict[str, Tensor]:
        grads = super().gradients()
        if self.call.case.storage == "dense":
            grads["dv"][:, 1:, : -self.keys % 64] = 0
        return grads


@fault("dim%16!=0,dim>16")
class ChannelTailLost(Flash):
    """The dot product takes 16 channels at a time and leaves out the rest."""

    def dot(self, keys: slice) -> Tensor:
        whole = max(self.q.shape[-1] // 16, 1) * 16
        return (self.q[..., :whole] @ self.k[:, :, keys, :whole].mT) * self.scale()


@fault("kv_len>=512")
class SplitRemainderLost(SplitK):
    """From 512 keys on, the size of a split is rounded down, which loses the last few keys."""

    def spans(self) -> list[range]:
        size = self.keys // self.splits()
        return super().spans() if self.keys < 512 else [range(i * size, (i + 1) * size) for i in range(self.splits())]


@fault("storage=paged|packed_paged")
class FullLastPageLost(Flash):
    """The last page's length is taken modulo the page size, so that a full one counts as empty."""

    def key_counts(self) -> Tensor:
        counts, size = super().key_counts(), self.call.k.shape[1]
        if self.call.page_table is None or size == 1:
            return counts
        return ((counts - 1) // size).clamp(min=0) * size + counts % size
