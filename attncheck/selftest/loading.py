"""The emulated kernel's memory accesses: from a call's stored tensors to float32 (B, H, S, D), and back."""

from typing import Any

import torch
from torch import Tensor

from attncheck.errors import Unsupported
from attncheck.inputs import Call

Index = tuple[Tensor, ...]  # (B, S) indices into the leading axes of a stored tensor


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns x rounded to `dtype`, in float32."""
    return x.to(dtype).float()


class Loader:
    """Holds one launch's sizes, and loads and stores its tensors.

    R and K are the most queries and keys of a sequence.
    """

    def __init__(self, call: Call, memory: dict[Any, Any]) -> None:
        self.call = call
        self.memory = memory  # outlives the launch, like a library's caches
        self.validate()
        self.device = call.q.device
        self.dtype = torch.bfloat16 if call.q.element_size() == 1 else call.q.dtype  # of the results
        self.batch, self.heads, self.kv_heads = len(call.lengths), call.q.shape[-2], call.k.shape[-2]
        self.group = self.heads // self.kv_heads
        self.rows = call.q.shape[1] if call.cu_seqlens_q is None else call.max_q_len
        self.keys = call.k.shape[1] if call.case.storage in ("dense", "padded") else call.max_kv_len
        self.row, self.key = self.arange(self.rows)[:, None], self.arange(self.keys)  # (R, 1) and (K,)
        self.q_len, self.kv_len = self.query_counts().view(-1, 1, 1, 1), self.key_counts().view(-1, 1, 1, 1)
        if call.case.storage != "dense" and not torch.compiler.is_compiling():
            self.validate_metadata()

    def validate(self) -> None:
        q, k, v = self.call.q, self.call.k, self.call.v
        if k.shape[:-1] != v.shape[:-1]:
            raise Unsupported("K and V must have the same length and heads")
        if q.shape[-2] % k.shape[-2]:
            raise Unsupported("the KV heads must divide the query heads")
        if not q.device == k.device == v.device:
            raise Unsupported("Q, K and V must be on one device")
        if self.call.case.cache == "none" and not q.dtype == k.dtype == v.dtype:
            raise Unsupported("Q, K and V must have one dtype")

    def validate_metadata(self) -> None:
        call, keys = self.call, self.kv_len.flatten()
        if (self.q_len < 0).any() or (keys < 0).any():
            raise Unsupported("offsets must not fall")
        if call.page_table is not None:
            needed = self.arange(call.page_table.shape[1]) * call.k.shape[1] < keys[:, None]
            if ((call.page_table < 0) | (call.page_table >= len(call.k)))[needed].any():
                raise Unsupported("a page lies outside the pool")
            room = call.page_table.shape[1] * call.k.shape[1]
        else:
            starts, room = self.key_starts(), call.k.shape[-3]
            keys = keys + (self.left_padding() if starts is None else starts)
        if (keys > room).any():
            raise Unsupported("a sequence's keys lie outside their tensor")

    def arange(self, size: int) -> Tensor:
        return torch.arange(size, device=self.device)

    def query_counts(self) -> Tensor:
        offsets = self.call.cu_seqlens_q
        return torch.full((self.batch,), self.rows, device=self.device) if offsets is None else offsets.diff().long()

    def key_counts(self) -> Tensor:
        if self.call.cu_seqlens_k is not None:
            return self.call.cu_seqlens_k.diff().long()
        lens = self.call.kv_lens
        return torch.full((self.batch,), self.keys, device=self.device) if lens is None else lens.long()

    def key_starts(self) -> Tensor | None:
        return self.call.kv_starts if self.call.cu_seqlens_k is None else self.call.cu_seqlens_k[:-1]

    def cache_rows(self) -> Tensor:
        return self.arange(self.batch) if self.call.kv_rows is None else self.call.kv_rows.long()

    def left_padding(self) -> Tensor:
        return self.arange(self.batch) * 0 if self.call.kv_leftpad is None else self.call.kv_leftpad.long()

    def page_table(self) -> Tensor:
        return self.stored("page_table").long().clamp(0, len(self.call.k) - 1)

    def page_slots(self, table: Tensor, size: int) -> Index:
        return table[:, self.key // size], self.key % size

    def index(self, name: str) -> Index | None:
        """Returns the indices of each sequence's rows, or None if none are needed.

        Rows past its end get any valid slot.
        """
        call = self.call
        if name in ("k", "v") and call.page_table is not None:
            return self.page_slots(self.page_table(), call.k.shape[1])
        if name in ("k", "v") and call.case.storage in ("indexed", "left_padded"):
            return self.cache_rows()[:, None], self.left_padding()[:, None] + self.key
        if name in ("k", "v"):
            starts, position, tokens = self.key_starts(), self.key, len(call.k)
        else:
            starts = None if call.cu_seqlens_q is None else call.cu_seqlens_q[:-1]
            position, tokens = self.row[:, 0], len(call.q)
        return None if starts is None else ((starts[:, None] + position).clamp(max=tokens - 1),)

    def used(self, name: str) -> Tensor:
        """Returns which rows lie within their sequence, as bool (B, 1, S, 1)."""
        return self.key[:, None] < self.kv_len if name in ("k", "v") else self.row < self.q_len

    def stored(self, name: str) -> Tensor:
        """Returns a tensor of the call, as the kernel's address arithmetic finds it."""
        return getattr(self.call, name).detach()

    def decode(self, name: str, x: Tensor) -> Tensor:
        if x.dtype == torch.int32:
            return self.decode_int4(x, groups=x.shape[-1] - self.call.q.shape[-1] // 8)
        x, scale = self.decode_e2m1(x) if x.dtype == torch.uint8 else x.float(), self.cache_scale(name)
        if scale is None:
            return x
        return x * (
            scale[..., None] if scale.ndim < x.ndim else scale[..., self.block_of_channel(x.shape[-1], scale.shape[-1])]
        )

    def block_of_channel(self, channels: int, blocks: int) -> Tensor:
        return self.arange(channels) * blocks // channels

    def nibbles(self, pairs: Tensor) -> Tensor:
        return torch.stack((pairs % 16, pairs // 16), -1).flatten(-2).long()

    def decode_e2m1(self, pairs: Tensor) -> Tensor:
        codes = self.nibbles(pairs)
        sign, exponent, fraction = 1 - 2 * (codes >> 3), codes >> 1 & 3, codes & 1
        return sign * torch.where(exponent > 0, (1 + fraction / 2) * 2.0 ** (exponent - 1), fraction / 2)

    def cache_scale(self, name: str) -> Tensor | None:
        return getattr(self.call, f"{name}_scale", None)

    def decode_int4(self, words: Tensor, groups: int) -> Tensor:
        constants = words[..., :groups].contiguous().view(torch.float16).float().unflatten(-1, (groups, 2))
        codes = (words[..., groups:, None] >> 4 * self.arange(8)) & 15
        codes = codes.flatten(-2).unflatten(-1, (groups, -1))
        return (codes * constants[..., :1] + constants[..., 1:]).flatten(-2)

    def descale(self, name: str) -> Tensor | None:
        """Returns the tensor's descale as (B or 1, Hk or 1), or None."""
        descale = getattr(self.call, f"{name}_descale", None)
        return None if descale is None else torch.atleast_2d(descale)

    def clear_unused(self, name: str, x: Tensor) -> Tensor:
        return x if self.call.case.storage == "dense" else x.masked_fill(~self.used(name), 0)

    def kv_head(self) -> Tensor:
        """Returns the KV head that each query head reads, as (H,)."""
        return self.arange(self.heads) // self.group

    def load(self, name: str) -> Tensor:
        """Returns q, k, v or do as float32 (B, H, S, D), with zeros past each sequence's end."""
        x = self.decode(name, self.stored(name))
        if (index := self.index(name)) is not None:
            x = x[index]
        x = self.clear_unused(name, x.transpose(1, 2))
        if (descale := self.descale(name)) is not None:
            x = x * descale.repeat_interleave(x.shape[1] // descale.shape[1], 1)[..., None, None]
        if self.call.case.quantize != "none" and name != "do" and x.numel():
            x = _through_fp8(x)
        return (x[:, self.kv_head()] if name in ("k", "v") and self.group > 1 else x).contiguous()

    def store(self, name: str, x: Tensor) -> Tensor:
        """Returns x (B, heads, S, D), arranged like the call's tensor `name`."""
        x = x.transpose(1, 2)
        if (index := self.index(name)) is None:
            return x.contiguous()
        tokens = len(getattr(self.call, name))
        slots = index[0].masked_fill(~self.used(name)[:, 0, :, 0], tokens)  # unused rows go to one spare slot
        return x.new_zeros(tokens + 1, *x.shape[2:]).index_put_((slots,), x)[:tokens]


def _through_fp8(x: Tensor) -> Tensor:
    """Rounds x to e4m3 under a power-of-two scale for each head."""
    largest = x.abs().amax((2, 3), keepdim=True).clamp(min=2.0**-60)
    scale = (largest / torch.finfo(torch.float8_e4m3fn).max).log2().ceil().exp2()
    return rounded(x / scale, torch.float8_e4m3fn) * scale
