"""Faults in code that only some combination of options reaches."""

import math

from torch import Tensor

from attncheck.selftest.correct import Flash, SplitK
from attncheck.selftest.faults.fault import FaultClass
from attncheck.selftest.faults.memory import reread
from attncheck.selftest.kernel import Partial, with_logit
from attncheck.selftest.loading import Index

fault = FaultClass("Special paths")


@fault("q_len=1,group>1,kv_heads>1")
class DecodeGroupsRoundRobin(Flash):
    """With a single query, heads are dealt to the KV heads in turn."""

    def kv_head(self) -> Tensor:
        return self.arange(self.heads) % self.kv_heads if self.rows == 1 else super().kv_head()


@fault("q_len=1,group>1,alibi!=none")
class DecodeGroupSharesSlope(Flash):
    """Grouped decode folds a group's heads into rows, and they all get one head's ALiBi slope."""

    def slopes(self, alibi: Tensor) -> Tensor:
        slopes = super().slopes(alibi)
        return slopes[:, self.kv_head() * self.group] if self.rows == 1 else slopes


@fault("q_len=1,group>1,sinks=true", report="sgl-project/sgl-kernel-xpu/pull/254")
class DecodeGroupSharesSink(Flash):
    """Grouped decode gives a whole group its first head's sink."""

    def add_sinks(self, part: Partial, sinks: Tensor) -> Partial:
        return super().add_sinks(part, sinks[:, self.kv_head() * self.group] if self.rows == 1 else sinks)


@fault("group>16,kv_heads>1", report="vllm-project/vllm/pull/40792")
class LargeGroupBleeds(Flash):
    """Heads are taken 16 at a time with one KV head, which is wrong for a larger group that 16 does not divide."""

    def kv_head(self) -> Tensor:
        return super().kv_head() if self.group <= 16 else self.arange(self.heads) // 16 * 16 // self.group


@fault("group>2,group%2==1", needs="backward")
class OddGroupLosesHead(Flash):
    """dK and dV are summed over a group in pairs, which loses the last head of an odd group."""

    def over_group(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.kv_heads, self.group))[:, :, : max(self.group // 2 * 2, 1)].sum(2)


@fault("layout=broadcast,q_len%32==1,q_len>1")
class LeftoverRowWithBroadcastKv(Flash):
    """One leftover query row takes the decode path for broadcast K and V, which gives every head the first's query."""

    def prepare(self) -> None:
        super().prepare()
        if self.call.k.stride(-2) == 0 and self.rows % 32 == 1 and self.rows > 1:
            self.q = self.q.clone()
            self.q[:, 1:, -1] = self.q[:, :1, -1]


@fault("layout=broadcast,kv_len%32==1,mask!=none", report="pytorch/pytorch/issues/191937")
class LeftoverKeyWithBroadcastKv(Flash):
    """With broadcast K and V and a mask, one leftover key is lost to all heads but the first."""

    def visible(self, keys: slice) -> Tensor:
        if self.call.k.stride(-2) or self.keys % 32 != 1 or self.call.mask is None:
            return super().visible(keys)
        return super().visible(keys) & (
            (self.key[keys] < self.keys - 1) | (self.arange(self.heads) == 0)[:, None, None]
        )


@fault("storage=paged|packed_paged,v_dim!=dim")
class PagedVWithKPageStride(Flash):
    """V's pages are taken to be as large as K's, which fails when `v_dim` is not `dim`."""

    def stored(self, name: str) -> Tensor:
        x, k = super().stored(name), self.call.k
        if name != "v" or self.call.page_table is None or x.shape == k.shape:
            return x
        return reread(x, (k.stride(0), *x.stride()[1:]))


@fault("storage=paged|packed_paged")
class PageSizeAssumedPowerOfTwo(Flash):
    """The slot in a page is found with a bit mask."""

    def page_slots(self, table: Tensor, size: int) -> Index:
        return table[:, self.key // size], self.key & (size - 1)


@fault("storage=paged|packed_paged,page_size<16")
class SmallPagesAssumedAdjacent(Flash):
    """One page number is read for every 16 keys; smaller pages are taken to follow each other."""

    def page_slots(self, table: Tensor, size: int) -> Index:
        if size >= 16:
            return super().page_slots(table, size)
        first = self.key // 16 * 16 // size
        return (table[:, first] + self.key // size - first) % len(self.call.k), self.key % size


@fault("sinks=true", report="ROCm/rocm-libraries/issues/12227")
class SinkCountedTwice(SplitK):
    """Where the first split has no key for a row and a later one has, both add the sink."""

    def join(self, parts: list[Partial]) -> Partial:
        whole = super().join(parts)
        if self.sinks is None:
            return whole
        twice = (parts[0].lse == -math.inf) & (whole.lse > -math.inf)
        return with_logit(whole, self.sinks.where(twice, -math.inf))


@fault("descale=head,storage=packed|packed_paged", report="ROCm/rocm-libraries/pull/10474")
class PackedDescaleOfFirstSequence(Flash):
    """In a packed batch, every sequence gets the first one's descales."""

    def descale(self, name: str) -> Tensor | None:
        descale = super().descale(name)
        return descale if descale is None or self.call.cu_seqlens_q is None else descale[:1]


@fault("cache=int4_g8")
class Int4GroupsShareShift(Flash):
    """Every group of an int4 row gets the first group's scale and shift."""

    def decode_int4(self, words: Tensor, groups: int) -> Tensor:
        words = words.clone()
        words[..., 1:groups] = words[..., :1]
        return super().decode_int4(words, groups)


@fault("cache=fp8,storage=paged|packed_paged")
class PagedFp8VWithKScale(Flash):
    """A paged fp8 cache dequantises V with K's scales."""

    def cache_scale(self, name: str) -> Tensor | None:
        return super().cache_scale("k" if name == "v" and self.call.page_table is not None else name)


@fault("scale=default,dim%16!=0")
class ScaleFromPaddedDim(Flash):
    """The default scale comes from the head size after padding to a multiple of 16."""

    def scale(self) -> float:
        return (-(-self.call.q.shape[-1] // 16) * 16) ** -0.5 if self.call.scale is None else super().scale()


@fault("dtype=fp32,page_size>128", report="vllm-project/vllm/issues/438")
class PageWiderThanWarp(Flash):
    """One warp loads 512 bytes of each channel of a page of V, which in float32 is only 128 keys."""

    def load(self, name: str) -> Tensor:
        x, case = super().load(name), self.call.case
        return x * (self.key % case.page_size < 128)[:, None] if name == "v" and case.dtype == "fp32" else x


@fault("sinks=true,storage=paged,q_len>1", report="NVIDIA/TensorRT-LLM/issues/15739")
class SinkForFirstDraftOnly(Flash):
    """The kernel for a few queries over pages, without a window, gives the sink only to the first query."""

    def add_sinks(self, part: Partial, sinks: Tensor) -> Partial:
        case = self.call.case
        is_draft = case.storage == "paged" and self.rows <= 16 and not case.windowed
        return super().add_sinks(part, sinks.where(self.row == 0, -math.inf) if is_draft else sinks)


@fault("mask!=none,q_len>1,q_len<=8")
class FewQueriesShareMaskRow(Flash):
    """The kernel for up to 8 queries reads the mask's first row for all of them."""

    def mask(self) -> Tensor | None:
        mask = super().mask()
        return mask[:, :, :1] if mask is not None and self.rows <= 8 else mask
