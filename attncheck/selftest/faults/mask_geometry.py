"""Faults in which keys a query sees."""

import torch
from torch import Tensor

from attncheck.cases.readers import OPEN
from attncheck.selftest.correct import Flash
from attncheck.selftest.faults.fault import FaultClass

fault = FaultClass("Mask geometry")


@fault("window_left>=0", report="zml/zml/pull/763")
class WindowOneLong(Flash):
    """The window reaches one key too far to the left."""

    def window(self) -> tuple[int, int]:
        left, right = super().window()
        return left + (left != OPEN), right


@fault("window_left>0,q_len=1")
class DecodeWindowOneShort(Flash):
    """With a single query, the window is one key short."""

    def window(self) -> tuple[int, int]:
        left, right = super().window()
        return left - (left > 0 and self.rows == 1), right


@fault("window_left>=128", needs="backward")
class BackwardWideWindowOneShort(Flash):
    """In the backward, a window that spans more than a tile is one key short."""

    def window(self) -> tuple[int, int]:
        left, right = super().window()
        return left - (left >= self.tile and self.in_backward), right


@fault("window_right>0,causal=none")
class WideRightWindowOpen(Flash):
    """A right window of at least `kv_len` is taken as open, which is wrong where queries outnumber keys."""

    def window(self) -> tuple[int, int]:
        left, right = super().window()
        return left, OPEN if right >= self.keys else right


@fault("window_left=0")
class ZeroWindowOpen(Flash):
    """A left window of 0 is taken for no window."""

    def window(self) -> tuple[int, int]:
        left, right = super().window()
        return left or OPEN, right


@fault("window_left>=0,q_len>1,q_len<=32", report="flashinfer-ai/flashinfer/pull/4229")
class FewQueriesLoseWindow(Flash):
    """The path for a few speculative queries, up to 32 rows for each KV head, has no left window."""

    def window(self) -> tuple[int, int]:
        left, right = super().window()
        return OPEN if self.rows > 1 and self.rows * self.group <= 32 else left, right


@fault("causal=bottom_right", needs="backward")
class BackwardOtherAlignment(Flash):
    """The backward aligns every causal mask top-left."""

    def diagonal(self) -> Tensor:
        return self.row if self.in_backward and self.is_causal() else super().diagonal()


@fault("storage=packed|packed_paged,causal=bottom_right")
class PackedDiagonalFromLongest(Flash):
    """In a packed batch, the causal diagonal comes from the longest lengths and not from each sequence's own."""

    def diagonal(self) -> Tensor:
        if self.call.cu_seqlens_q is None or self.call.causal != "bottom_right":
            return super().diagonal()
        return self.row + (self.keys - self.rows)


@fault("causal=bottom_right,kv_len>64", report="Tencent/hpc-ops/pull/66")
class CausalSkipByTileCounts(Flash):
    """Tiles past the diagonal are skipped by the difference of the tile counts, which can be one too few."""

    def visible(self, keys: slice) -> Tensor:
        if self.call.causal != "bottom_right":
            return super().visible(keys)
        last_tile = self.row // 64 + (self.kv_len + 63) // 64 - (self.q_len + 63) // 64
        return super().visible(keys) & (self.key[keys] // 64 <= last_tile.clamp(min=0))


@fault("window_left>=64")
class WindowSkipRoundsUp(Flash):
    """For a window of 64 keys or more, the first tile to visit is rounded up and not down."""

    def visible(self, keys: slice) -> Tensor:
        left, _ = self.window()
        if left < 64:
            return super().visible(keys)
        reach = self.diagonal() - self.row % 64 - left  # of the first row in each tile of rows
        return super().visible(keys) & (self.key[keys] >= (reach + 63) // 64 * 64)


@fault("chunk>0")
class ChunksIgnoreOffset(Flash):
    """A query's chunk comes from its row, and not from its place among the keys."""

    def in_chunk(self, keys: slice) -> Tensor:
        return self.key[keys] // self.call.chunk == self.row // self.call.chunk


@fault("alibi!=none,causal=none")
class AlibiIgnoresOffset(Flash):
    """Without a causal mask, ALiBi measures distance from the top-left diagonal."""

    def alibi(self, slopes: Tensor, keys: slice) -> Tensor:
        return super().alibi(slopes, keys) if self.is_causal() else -slopes * (self.key[keys] - self.row).abs()


@fault("alibi!=none,causal=none")
class AlibiSigned(Flash):
    """ALiBi takes the signed distance, which is right only under a causal mask."""

    def alibi(self, slopes: Tensor, keys: slice) -> Tensor:
        return slopes * self.distance(keys)


@fault("mask!=none")
class MaskTileByEnds(Flash):
    """A row's run of 32 keys counts as all visible if its first and last key are."""

    def mask(self) -> Tensor | None:
        if (mask := super().mask()) is None or mask.shape[-1] == 1:
            return mask
        first = self.key // 32 * 32
        return mask | (mask[..., first] & mask[..., torch.clamp(first + 31, max=self.keys - 1)])


@fault("causal=bottom_right")
class FullTileOneKeyEarly(Flash):
    """A tile of 64 by 64 goes without the causal mask if its first row sees all but its last key."""

    def distance(self, keys: slice) -> Tensor:
        distance = super().distance(keys)
        if self.call.causal != "bottom_right":
            return distance
        is_corner = (distance == 1) & (self.row % 64 == 0) & (self.key[keys] % 64 == 63)
        return distance.masked_fill(is_corner, 0)
