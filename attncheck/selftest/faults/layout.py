"""Faults of address arithmetic, and input that should have been refused."""

import torch
from torch import Tensor

from attncheck.selftest.correct import Flash
from attncheck.selftest.faults.fault import FaultClass
from attncheck.selftest.faults.memory import dense_strides, reread

fault = FaultClass("Layout")
STRIDED = "layout!=contiguous"


@fault("do_layout!=contiguous", needs="backward", report="Dao-AILab/flash-attention/issues/355")
class DoAssumedContiguous(Flash):
    """dO is read as if it were contiguous."""

    def stored(self, name: str) -> Tensor:
        x = super().stored(name)
        return reread(x, dense_strides(x)) if name == "do" else x


@fault("do_layout=strided|broadcast", needs="backward", report="facebookresearch/xformers/pull/282")
class DoChannelsAssumedAdjacent(Flash):
    """dO's last stride is taken to be 1, which the gradient of a sum does not have."""

    def stored(self, name: str) -> Tensor:
        x = super().stored(name)
        return reread(x, (*x.stride()[:-1], 1)) if name == "do" else x


@fault(STRIDED)
class VWithKStrides(Flash):
    """Where V has K's shape, it is read with K's strides."""

    def stored(self, name: str) -> Tensor:
        x = super().stored(name)
        return reread(x, self.call.k.stride()) if name == "v" and x.shape == self.call.k.shape else x


@fault("layout=strided")
class ChannelsAssumedAdjacent(Flash):
    """Q's last stride is taken to be 1."""

    def stored(self, name: str) -> Tensor:
        x = super().stored(name)
        return reread(x, (*x.stride()[:-1], 1)) if name == "q" else x


@fault(STRIDED)
class BaseAssumedAligned(Flash):
    """Vector loads round K's address down to 16 bytes."""

    def stored(self, name: str) -> Tensor:
        x = super().stored(name)
        return reread(x, x.stride(), shift=-(int(x.storage_offset()) % (16 // x.element_size()))) if name == "k" else x


@fault(STRIDED)
class BatchStrideDerived(Flash):
    """Where K's heads are adjacent, its batch stride is taken as length times row stride; a slice has a larger one."""

    def stored(self, name: str) -> Tensor:
        x = super().stored(name)
        if name != "k" or x.ndim != 4 or x.stride(1) < x.stride(2):
            return x
        return reread(x, (x.shape[1] * x.stride(1), *x.stride()[1:]))


@fault(STRIDED, needs="backward", report="pytorch/pytorch/issues/146377")
class DkWithKStrides(Flash):
    """dK is allocated without K's gaps, and addressed with K's strides."""

    def backward(self) -> dict[str, Tensor]:
        grads, k = super().backward(), self.call.k
        return grads | {"dk": reread(torch.empty_like(k, dtype=self.dtype).copy_(grads["dk"]), k.stride())}


@fault("mask!=none,batch>1; mask!=none,heads>1")
class BroadcastMaskOverRead(Flash):
    """A mask that is shared by the heads is indexed by head all the same."""

    def mask(self) -> Tensor | None:
        if (mask := super().mask()) is None or mask.shape[1] > 1:
            return mask
        shape = (mask.shape[0], self.heads, *mask.shape[2:])
        return reread(mask, dense_strides(mask), shape=shape)


@fault("bias_layout=permuted")
class BiasAssumedContiguous(Flash):
    """The bias is read as if it were contiguous."""

    def stored(self, name: str) -> Tensor:
        x = super().stored(name)
        return reread(x, dense_strides(x)) if name == "bias" else x


@fault("bias_grad=true,batch>1", needs="backward")
class SharedDbiasOverwritten(Flash):
    """Where the sequences share a bias, each stores its dBias over the one before."""

    def add_dbias(self, dbias: Tensor, ds: Tensor) -> None:
        super().add_dbias(dbias, ds[-1:] if len(dbias) == 1 else ds)


@fault(STRIDED)
class ContiguousPathChosenByQ(Flash):
    """If Q is contiguous, so is K taken to be."""

    def stored(self, name: str) -> Tensor:
        x = super().stored(name)
        return reread(x, dense_strides(x)) if name == "k" and self.call.q.is_contiguous() else x


@fault("layout_of=out")
class OutAssumedContiguous(Flash):
    """The caller's buffer for the output is written as if it were contiguous."""

    def out_buffer(self, buffer: Tensor, out: Tensor) -> Tensor:
        buffer.as_strided(buffer.shape, dense_strides(buffer)).copy_(out)
        return buffer


@fault("layout_of=mask")
class MaskAssumedContiguous(Flash):
    """The mask's rows are taken to be as far apart as they are long."""

    def mask(self) -> Tensor | None:
        mask = super().mask()
        return None if mask is None else reread(mask, dense_strides(mask))


@fault("layout_of=table")
class TableAssumedContiguous(Flash):
    """The rows of the page table and of the index lists are taken to be as far apart as they are long."""

    def stored(self, name: str) -> Tensor:
        x = super().stored(name)
        return reread(x, dense_strides(x)) if name in ("page_table", "index_lists") else x


@fault("storage=gappy")
class GapsIgnored(Flash):
    """Only the first of the key starts is read; the other sequences are taken to follow without gaps."""

    def key_starts(self) -> Tensor | None:
        if self.call.kv_starts is None:
            return super().key_starts()
        counts = self.key_counts()
        return self.call.kv_starts[0] + counts.cumsum(0) - counts


@fault(needs="refusal", report="facebookresearch/xformers/issues/1122")
class ShortVAccepted(Flash):
    """V's length is never checked; K's is used for both."""

    def validate(self) -> None:
        call = self.call
        if call.v.shape[:-1] != call.k.shape[:-1]:
            self.call = call.replace(v=reread(call.v, call.v.stride(), shape=(*call.k.shape[:-1], call.v.shape[-1])))
        super().validate()


@fault(needs="refusal")
class WideKReinterpreted(Flash):
    """K's dtype is never checked; its bytes are read as Q's dtype."""

    def validate(self) -> None:
        call = self.call
        if call.k.element_size() > call.q.element_size() and call.case.cache == "none":
            narrow = call.k.contiguous().view(call.q.dtype)
            self.call = call.replace(k=reread(narrow, dense_strides(call.k), shape=call.k.shape))
        super().validate()


@fault(needs="corrupt")
class MetadataUnchecked(Flash):
    """Page numbers are clamped into the pool, and never checked."""

    def validate_metadata(self) -> None:
        if self.call.page_table is None:
            super().validate_metadata()


@fault(needs="corrupt")
class UnusedTableEntriesFetched(Flash):
    """The pages of every entry of the table are fetched, and one outside the pool spoils the sequence."""

    def load(self, name: str) -> Tensor:
        x, table = super().load(name), self.call.page_table
        if name != "v" or table is None:
            return x
        return x.masked_fill((table != self.page_table()).any(1).view(-1, 1, 1, 1), torch.nan)
