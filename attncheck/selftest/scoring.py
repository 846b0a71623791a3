"""The emulated kernel's scores: scale, softcap, bias, ALiBi and masks, for one tile of keys at a time."""

import math

import torch
from torch import Tensor

from attncheck.cases.readers import OPEN
from attncheck.selftest.appending import Appender


def tile_of(matrix: Tensor, keys: slice) -> Tensor:
    """Returns a mask or bias at these keys, or all of it if it is broadcast over the keys."""
    return matrix if matrix.shape[-1] == 1 else matrix[..., keys]


class Scorer(Appender):
    """Computes scores in steps, each of which returns a tensor that broadcasts to (B, H, R, keys of the tile)."""

    q: Tensor
    k: Tensor
    bias: Tensor | None
    listed: Tensor | None  # (B, H, R, K): how often a row's index list names a key

    def scale(self) -> float:
        return self.call.softmax_scale

    def softcap(self) -> float:
        return self.call.softcap

    def window(self) -> tuple[int, int]:
        return self.call.window

    def is_causal(self) -> bool:
        return self.call.is_causal

    def diagonal(self) -> Tensor:
        """Returns the key on each row's diagonal."""
        return self.row if self.call.causal == "top_left" else self.row + (self.kv_len - self.q_len)

    def distance(self, keys: slice) -> Tensor:
        """Returns how far each key is to the right of the diagonal."""
        return self.key[keys] - self.diagonal()

    def in_chunk(self, keys: slice) -> Tensor:
        return self.key[keys] // self.call.chunk == self.diagonal() // self.call.chunk

    def mask(self) -> Tensor | None:
        return self.call.mask

    def tree(self) -> Tensor:
        return self.stored("tree")

    def draft(self, keys: slice) -> Tensor:
        """Returns which draft each key is, and a negative number for the keys before the drafts."""
        return self.key[keys] - (self.kv_len - self.q_len)

    def in_tree(self, keys: slice) -> Tensor:
        draft = self.draft(keys).expand(-1, -1, self.rows, -1)
        return (draft < 0) | self.tree()[:, None].gather(-1, draft.clamp(0, self.rows - 1))

    def list_entries(self) -> Tensor:
        """Returns the index lists as (B, H, R, topk)."""
        lists = self.stored("index_lists")
        lists = (lists if (index := self.index("q")) is None else lists[index]).transpose(1, 2).long()
        return lists[:, self.list_of_head(lists.shape[1])].where(self.row < self.q_len, -1)

    def list_of_head(self, lists: int) -> Tensor:
        return self.arange(self.heads) * lists // self.heads

    def list_counts(self) -> Tensor:
        entries, blocks = self.list_entries(), self.key // self.call.list_block
        ordered = entries.sort().values.contiguous()
        blocks = blocks.expand(*entries.shape[:3], -1).contiguous()
        return torch.searchsorted(ordered, blocks, right=True) - torch.searchsorted(ordered, blocks)

    def visible(self, keys: slice) -> Tensor:
        seen = self.key[keys] < self.kv_len
        if self.call.cu_seqlens_q is not None:
            seen = seen & (self.row < self.q_len)
        left, right = self.window()
        if self.is_causal():
            right = 0
        if left != OPEN:
            seen = seen & (self.distance(keys) >= -left)
        if right != OPEN:
            seen = seen & (self.distance(keys) <= right)
        if self.call.chunk:
            seen = seen & self.in_chunk(keys)
        if self.listed is not None:
            seen = seen & (self.listed[..., keys] > 0)
        if self.call.tree is not None:
            seen = seen & self.in_tree(keys)
        mask = self.mask()
        return seen if mask is None else seen & tile_of(mask, keys)

    def dot(self, keys: slice) -> Tensor:
        """Returns the scaled products of queries and keys."""
        return (self.q @ self.k[:, :, keys].mT) * self.scale()

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh()

    def capped(self, scores: Tensor) -> Tensor:
        cap = self.softcap()
        return self.tanh(scores / cap) * cap if cap else scores

    def positions(self, keys: slice) -> tuple[Tensor, ...]:
        """Returns the batch, head, query and key index that a score function takes."""
        batch, head = self.arange(self.batch).view(-1, 1, 1, 1), self.arange(self.heads).view(1, -1, 1, 1)
        return batch, head, self.row[None, None], self.key[None, None, None, keys]

    def modified(self, scores: Tensor, keys: slice) -> Tensor:
        return scores if self.call.score_mod is None else self.call.score_mod(scores, *self.positions(keys)).float()

    def slopes(self, alibi: Tensor) -> Tensor:
        return alibi.view(-1, self.heads, 1, 1) if alibi.numel() else alibi[..., None, None]

    def alibi(self, slopes: Tensor, keys: slice) -> Tensor:
        return -slopes * self.distance(keys).abs()

    def biased(self, scores: Tensor, keys: slice) -> Tensor:
        if self.bias is not None:
            scores = scores + tile_of(self.bias, keys)
        if self.call.alibi is not None:
            scores = scores + self.alibi(self.slopes(self.call.alibi), keys)
        if self.listed is not None:
            scores = scores + self.listed[..., keys].clamp(min=1).log()
        return scores

    def hide(self, scores: Tensor, visible: Tensor) -> Tensor:
        return scores.where(visible, -math.inf)

    def scores(self, keys: slice) -> Tensor:
        return self.hide(self.biased(self.modified(self.capped(self.dot(keys)), keys), keys), self.visible(keys))
