"""Faults of tree masks, of masks over packed or paged keys, and of score functions."""

import torch
from torch import Tensor

from attncheck.selftest.correct import Flash
from attncheck.selftest.faults.fault import FaultClass
from attncheck.selftest.faults.memory import read

fault = FaultClass("Trees and functions")
TREE = "tree!=none"
RAGGED_MASK = "mask!=none,storage!=dense|padded"


@fault(TREE)
class TreeSeesSiblings(Flash):
    """The drafts get the causal mask, so that each sees the branches before its own."""

    def tree(self) -> Tensor:
        return torch.ones_like(super().tree()).tril()


@fault("tree=random,batch>1")
class TreeOfFirstSequence(Flash):
    """Every sequence gets the first one's tree."""

    def tree(self) -> Tensor:
        return super().tree()[:1].expand(self.batch, -1, -1)


@fault(f"{TREE},storage=packed|packed_paged")
class TreeStartsByLongestDraft(Flash):
    """The drafts are taken to start as far from the end as those of the sequence that has most."""

    def draft(self, keys: slice) -> Tensor:
        return self.key[keys] - (self.kv_len - self.rows)


@fault(f"{TREE},q_len>32")
class TreeInOneWord(Flash):
    """A row of the tree is packed into 32 bits, and later drafts wrap around."""

    def tree(self) -> Tensor:
        return super().tree()[..., self.arange(self.rows) % 32]


@fault(f"{TREE},q_len>16", report="PaddlePaddle/FastDeploy/pull/3514")
class TreeOnlyNearDiagonal(Flash):
    """As under a causal mask, tiles of 16 that lie wholly below the diagonal are not masked."""

    def in_tree(self, keys: slice) -> Tensor:
        return super().in_tree(keys) | (self.draft(keys) // 16 < self.row // 16)


@fault(RAGGED_MASK)
class RaggedMaskRowStride(Flash):
    """The rows of a sequence's mask are taken to be as long as its keys."""

    def mask(self) -> Tensor | None:
        mask = super().mask()
        if mask is None or self.call.case.storage in ("dense", "padded") or mask.shape[2] == 1:
            return mask
        sequence, head = self.arange(len(mask)).view(-1, 1, 1, 1), self.arange(mask.shape[1]).view(-1, 1, 1)
        return read(mask, sequence * mask.stride(0) + head * mask.stride(1) + self.row * self.kv_len + self.key)


@fault(RAGGED_MASK)
class RaggedMaskSkipsPrefix(Flash):
    """The mask is read only for the keys that the queries stand at, and not for the cached ones before them."""

    def mask(self) -> Tensor | None:
        mask = super().mask()
        if mask is None or self.call.case.storage in ("dense", "padded"):
            return mask
        return mask | (self.draft(slice(None)) < 0)


@fault("score_mod!=none")
class ScoreModKeyWithinTile(Flash):
    """The score function gets each key's place in its tile."""

    def positions(self, keys: slice) -> tuple[Tensor, ...]:
        *others, key = super().positions(keys)
        return *others, key % self.tile


@fault("score_mod!=none,group>1")
class ScoreModGetsKvHead(Flash):
    """The score function gets the KV head in place of the query head."""

    def positions(self, keys: slice) -> tuple[Tensor, ...]:
        batch, head, *others = super().positions(keys)
        return batch, head // self.group, *others


@fault("score_mod!=none", needs="backward")
class ScoreModSlopeLost(Flash):
    """The backward takes the score function's slope to be 1."""

    def through_score_mod(self, ds: Tensor, keys: slice) -> Tensor:
        return ds
