"""The emulated kernel's append: it rotates the queries and the new keys, and writes the new rows into the cache."""

import torch
from torch import Tensor

from attncheck.selftest.loading import Index, Loader, rounded


class Appender(Loader):
    def cached(self) -> Tensor:
        """Returns how many keys each sequence has before the call, as (B, 1)."""
        return (self.kv_len - self.q_len).view(-1, 1)

    def new_places(self) -> Tensor:
        """Returns where each sequence's new keys go among its keys, as (B, R)."""
        return self.cached() + self.row[:, 0]

    def key_positions(self) -> Tensor:
        return self.cached() + self.row[:, 0]

    def query_positions(self) -> Tensor:
        in_order = self.call.is_causal or self.call.case.windowed or self.call.chunk
        return self.cached() + self.row[:, 0] * bool(in_order)

    def interleaved(self) -> bool:
        return self.call.rotary_interleaved

    def rope_product(self, x: Tensor) -> Tensor:
        """Returns one product of a rotation as the kernel keeps it."""
        return x

    def rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        """Returns x (B, heads, R, D) rotated and rounded, or x itself if the call has no RoPE."""
        if self.call.rotary_cos is None:
            return x
        at = positions.clamp(max=len(self.call.rotary_cos) - 1)[:, None]
        cos, sin = (self.stored(name).float()[at] for name in ("rotary_cos", "rotary_sin"))
        width, pair_axis = 2 * cos.shape[-1], -1 if self.interleaved() else -2
        start = x.shape[-1] - width if self.call.shared_kv else 0
        before, turned, after = x.tensor_split((start, start + width), -1)
        a, b = turned.unflatten(-1, (-1, 2) if self.interleaved() else (2, -1)).unbind(pair_axis)
        a_cos, a_sin, b_cos, b_sin = map(self.rope_product, (a * cos, a * sin, b * cos, b * sin))
        turned = torch.stack((a_cos - b_sin, a_sin + b_cos), pair_axis).flatten(-2)
        return torch.cat((before, rounded(turned, self.dtype), after), -1)

    def new_rows(self, name: str) -> Tensor:
        """Returns the new rows of "k" or "v" as (B, Hk, R, D), ready to be written."""
        x, index = self.stored(f"{name}_new").float(), self.index("q")
        x = (x if index is None else x[index]).transpose(1, 2)
        return self.rotated(x, self.key_positions()) if name == "k" else x

    def new_slots(self) -> Index:
        """Returns the indices (B, R) of the new rows in the cache."""
        index = self.index("k") or (self.arange(self.batch)[:, None], self.key)
        places = self.new_places().clamp(0, self.keys - 1)
        return tuple(part.expand(self.batch, self.keys).gather(1, places) for part in index)

    def written(self, name: str) -> Tensor:
        """Returns the cache of "k" or "v", as the kernel addresses it for a store."""
        return getattr(self.call, name).detach()

    def write(self, name: str, slots: Index, rows: Tensor) -> None:
        is_new = self.used("q")[:, 0, :, 0]
        self.written(name)[tuple(part[is_new] for part in slots)] = rows.transpose(1, 2)[is_new].to(self.dtype)

    def append(self) -> None:
        for name in "k" if self.call.shared_kv else "kv":
            self.write(name, self.new_slots(), self.new_rows(name))
