"""Faults of integers that are too narrow."""

import torch
from torch import Tensor

from attncheck.selftest.correct import Flash
from attncheck.selftest.faults.fault import FaultClass
from attncheck.selftest.faults.memory import reread_terms
from attncheck.selftest.loading import Index, rounded

fault = FaultClass("Index overflow")
FAR = "layout=huge_batch|huge_seq|huge_head"


def _with_int32(x: Tensor, narrow_axis: int) -> Tensor:
    """Reads x with index times stride wrapped to 32 bits along one axis, which is counted from the end."""
    return reread_terms(x, lambda axis, part: part.int().long() if axis - x.ndim == narrow_axis else part)


@fault(FAR, report="thu-ml/SageAttention/issues/386")
class RowOffsetInt32(Flash):
    """The batch and head offsets are 64-bit; the row offset is not."""

    def stored(self, name: str) -> Tensor:
        x = super().stored(name)
        return _with_int32(x, -3) if name in ("q", "k") else x


@fault(FAR, report="Dao-AILab/flash-attention/issues/772")
class BatchOffsetInt32(Flash):
    """The offset of a sequence or page in K and V is 32-bit."""

    def stored(self, name: str) -> Tensor:
        x = super().stored(name)
        return _with_int32(x, -4) if name in ("k", "v") else x


@fault(FAR, needs="backward", report="xlite-dev/ffpa-attn/pull/299")
class BackwardHeadOffsetInt32(Flash):
    """In the backward alone, the head offset is 32-bit."""

    def stored(self, name: str) -> Tensor:
        x = super().stored(name)
        return _with_int32(x, -2) if self.in_backward and name in ("q", "k", "v") else x


@fault(f"{FAR},storage=paged|packed_paged", report="vllm-project/vllm/issues/4907")
class PageOffsetInt32(Flash):
    """The offset of a page is 32-bit, and that of a dense sequence is not."""

    def stored(self, name: str) -> Tensor:
        x = super().stored(name)
        return _with_int32(x, -4) if name in ("k", "v") and self.call.case.paged else x


@fault(f"{FAR},layout_of=mask")
class MaskOffsetInt32(Flash):
    """Offsets into the mask are 32-bit."""

    def mask(self) -> Tensor | None:
        mask = super().mask()
        return None if mask is None else reread_terms(mask, lambda axis, part: part.int().long())


@fault(f"{FAR},dim>64")
class WideHeadOffsetInt32(Flash):
    """The kernel for heads of over 64 channels has 32-bit offsets into V."""

    def stored(self, name: str) -> Tensor:
        x = super().stored(name)
        return reread_terms(x, lambda axis, part: part.int().long()) if name == "v" and self.call.case.dim > 64 else x


@fault("storage=paged|packed_paged,page_size<64,kv_len>64", report="sgl-project/sglang/issues/11985")
class PageListCutShort(Flash):
    """With pages of 32, 64 entries of the table are filled for every 4,096 keys, as if a page held 64."""

    def page_slots(self, table: Tensor, size: int) -> Index:
        filled = self.arange(table.shape[1]) < 64 * -(-self.keys // 4096)
        return super().page_slots(table * filled if size == 32 else table, size)


@fault("kv_len>=65536")
class KeyCountUint16(Flash):
    """The number of keys is kept in 16 bits."""

    def key_counts(self) -> Tensor:
        return super().key_counts() % 2**16


@fault("kv_len>32767; q_len>32767")
class DistanceInt16(Flash):
    """The distance from the diagonal is a signed 16-bit number."""

    def distance(self, keys: slice) -> Tensor:
        return super().distance(keys).short().long()


@fault("kv_len>2048; q_len>2048")
class PositionsInFp16(Flash):
    """The causal and window tests compare positions as fp16 numbers, which count exactly only to 2,048."""

    def distance(self, keys: slice) -> Tensor:
        key, diagonal = (rounded(x.clamp(max=65504), torch.float16) for x in (self.key[keys], self.diagonal()))
        return key - diagonal


@fault("storage=paged|packed_paged")
class PageNumberUint8(Flash):
    """Page numbers are staged as bytes."""

    def page_slots(self, table: Tensor, size: int) -> Index:
        return super().page_slots(table % 256, size)


@fault("storage=paged|packed_paged,kv_len>64")
class PageTableWraps(Flash):
    """Only the first 64 entries of a sequence's page table are staged, and later pages wrap around."""

    def page_slots(self, table: Tensor, size: int) -> Index:
        return super().page_slots(table[:, self.arange(table.shape[1]) % 64], size)
