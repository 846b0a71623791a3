"""Faults of kernels that read lists of keys, or of blocks of keys."""

import torch
from torch import Tensor

from attncheck.selftest.correct import Flash
from attncheck.selftest.faults.fault import FaultClass
from attncheck.selftest.kernel import Partial

fault = FaultClass("Index lists")
LISTS = "index_lists!=none"
LIST_TILE = 16  # entries


@fault(LISTS, report="vllm-project/vllm/pull/45324")
class ListHoleIsFirstKey(Flash):
    """Holes are clamped to key 0 for the load, and their scores are not masked."""

    def list_entries(self) -> Tensor:
        return super().list_entries().clamp(min=0)


@fault(LISTS)
class ListHoleLoadsSlotZero(Flash):
    """A hole loads slot 0 of V with a weight of 0, and 0 times NaN is NaN."""

    def attend(self) -> Partial:
        out, lse = super().attend()
        if self.listed is None:
            return Partial(out, lse)
        first = self.decode("v", self.stored("v")).flatten(0, -3)[0, self.kv_head(), None]
        return Partial(out + (first * 0).where((self.list_entries() < 0).any(-1, keepdim=True), 0), lse)


@fault(LISTS)
class ListStopsAtFirstHole(Flash):
    """The first hole is taken for the end of the list."""

    def list_entries(self) -> Tensor:
        entries = super().list_entries()
        return entries.where((entries < 0).cumsum(-1) == 0, -1)


@fault("list_invalid=past")
class ListPastPoolClamped(Flash):
    """Only negative entries count as holes; those past the pool are clamped to the last key."""

    def list_entries(self) -> Tensor:
        return super().list_entries().minimum((self.kv_len - 1) // self.call.list_block)


@fault("list_order=repeats")
class ListRepeatCountsOnce(Flash):
    """The list is turned into a boolean mask, so that a repeated entry counts once."""

    def list_counts(self) -> Tensor:
        return super().list_counts().clamp(max=1)


@fault(f"{LISTS},topk%{LIST_TILE}!=0")
class ListTailLost(Flash):
    """The entries past the last whole tile of 16 are not read."""

    def list_entries(self) -> Tensor:
        entries = super().list_entries()
        return entries[..., : entries.shape[-1] // LIST_TILE * LIST_TILE or None]


@fault("index_lists=kv_head")
class ListOfFirstKvHead(Flash):
    """Every head reads the lists of the first KV head."""

    def list_of_head(self, lists: int) -> Tensor:
        return torch.zeros_like(super().list_of_head(lists))


@fault(f"{LISTS},causal=true")
class ListedBlocksNotCausal(Flash):
    """A listed block is taken whole, with the keys after the query's diagonal."""

    def is_causal(self) -> bool:
        return super().is_causal() and self.call.index_lists is None


@fault(f"{LISTS},causal=true")
class ListAssumedSorted(Flash):
    """The causal test is made only on the list's last entry, as if that were always the query's own block."""

    def distance(self, keys: slice) -> Tensor:
        distance = super().distance(keys)
        if self.listed is None or not self.is_causal():
            return distance
        entries = self.list_entries()
        last = entries.gather(-1, (entries >= 0).cumsum(-1).argmax(-1, keepdim=True))
        return distance.where(self.key[keys] // self.call.list_block == last, distance.clamp(max=0))


@fault(LISTS)
class UnlistedValuesLoaded(Flash):
    """All of V is loaded, and the keys that no list names get a weight of 0."""

    def unless_listed(self, name: str, x: Tensor, listed: Tensor) -> Tensor:
        return x if name == "v" else super().unless_listed(name, x, listed)
