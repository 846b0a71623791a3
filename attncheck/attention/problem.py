"""One attention problem in the internal convention, and the tensors that answer it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attncheck.cases.readers import OPEN

DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}

ALL = slice(None)

# (batch, head, query, key) index tensors that broadcast against each other, to True where the key is visible.
Predicate = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Problem:
    """Logical tensors and options: what is computed, with nothing on how it is stored.

    B is the batch, Sq and Sk the longest query and key sequence, H and Hk the query and KV heads. Query i of a
    sequence has its diagonal at key i + offset, where the offset is 0 if `causal` is "top_left" and otherwise that
    sequence's key count minus its query count.
    """

    q: Tensor  # (B, Sq, H, D); fp8 inputs are held dequantised, in float32
    k: Tensor  # (B, Sk, Hk, D); query head h reads KV head h // (H / Hk)
    v: Tensor  # (B, Sk, Hk, Dv)
    dtype: torch.dtype  # in which a backend receives q, k and v
    do: Tensor | None = None  # (B, Sq, H, Dv), the gradient of the output; None if there is no backward
    q_lens: tuple[int, ...] | None = None  # None: every sequence has Sq queries
    kv_lens: tuple[int, ...] | None = None
    causal: str = "none"  # or "top_left", "bottom_right": keys after the diagonal are hidden
    window: tuple[int, int] = (OPEN, OPEN)  # keys visible left and right of the diagonal, inclusive
    chunk: int = 0  # a query sees only the keys in its diagonal's block of this size
    mask: Tensor | None = None  # bool, 4-D, broadcasts to (B, H, Sq, Sk); True is visible
    predicate: Predicate | None = None  # the same mask as a function, where it came from one
    scale: float | None = None  # None: D ** -0.5
    softcap: float = 0.0
    bias: Tensor | None = None  # 4-D, broadcasts to (B, H, Sq, Sk); added after scale and softcap
    bias_grad: bool = False
    alibi: Tensor | None = None  # float32 slopes, (H,) or (B, H); adds -slope * |distance from the diagonal|
    sinks: Tensor | None = None  # float32 (H,): one more logit in each softmax's denominator
    dropout: float = 0.0
    keep: Tensor | None = None  # bool (B, H, Sq, Sk): the dropout mask, once it has been read from the kernel
    descales: tuple[Tensor, Tensor, Tensor] | None = None  # of q, k, v: float32 (1,) or (B, Hk); value = code * descale
    quantize: torch.dtype | None = None  # the kernel rounds q, k and v to this dtype itself
    ignore_rows: Tensor | None = None  # bool, broadcasts to (B, Sq, H): rows of the output that are not judged
    independent_rows: bool = False  # a promise that no rows nearly repeat, which makes the budget cheaper

    def replace(self, **changes: Any) -> Problem:
        return dataclasses.replace(self, **changes)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(B, H, Sq, Sk), the shape of the scores."""
        return self.q.shape[0], self.q.shape[2], self.q.shape[1], self.k.shape[1]

    @property
    def group(self) -> int:
        return self.q.shape[2] // self.k.shape[2]

    @property
    def softmax_scale(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.scale is None else self.scale

    @property
    def fp8(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.fp8 else self.dtype

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """(queries, keys) of each sequence."""
        batch, _, q_len, kv_len = self.shape
        return list(zip(self.q_lens or (q_len,) * batch, self.kv_lens or (kv_len,) * batch, strict=True))

    def part(self, batch: slice = ALL, rows: slice = ALL, keys: slice = ALL) -> Problem:
        """Some sequences, queries and keys as a problem of their own. The diagonal follows from the new lengths."""

        def matrix(x: Tensor | None) -> Tensor | None:
            wanted = (batch, ALL, rows, keys)
            return x if x is None else x[tuple(s if n > 1 else ALL for s, n in zip(wanted, x.shape, strict=True))]

        def lens(full: tuple[int, ...] | None, kept: slice, longest: int) -> tuple[int, ...] | None:
            start, stop, _ = kept.indices(longest)
            return full and tuple(max(min(n, stop) - start, 0) for n in full[batch])

        def per_sequence(x: Tensor) -> Tensor:
            return x[batch] if x.ndim == 2 else x

        ignored = self.ignore_rows
        return self.replace(
            q=self.q[batch, rows],
            k=self.k[batch, keys],
            v=self.v[batch, keys],
            do=None if self.do is None else self.do[batch, rows],
            q_lens=lens(self.q_lens, rows, self.shape[2]),
            kv_lens=lens(self.kv_lens, keys, self.shape[3]),
            mask=matrix(self.mask),
            predicate=None,
            bias=matrix(self.bias),
            keep=matrix(self.keep),
            alibi=None if self.alibi is None else per_sequence(self.alibi),
            descales=self.descales and tuple(map(per_sequence, self.descales)),
            ignore_rows=None if ignored is None else ignored.expand(self.q.shape[:3])[batch, rows],
        )

    def used_queries(self) -> Tensor:
        """bool (B, Sq)."""
        return _below(self.q_lens, self.q)

    def used_keys(self) -> Tensor:
        """bool (B, Sk)."""
        return _below(self.kv_lens, self.k)


def _below(lens: tuple[int, ...] | None, x: Tensor) -> Tensor:
    if lens is None:
        return torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
    return torch.arange(x.shape[1], device=x.device) < torch.tensor(lens, device=x.device)[:, None]


@dataclass
class Outputs:
    """What attention returns, or a figure for each element of that. Tensors that were not computed are None.

    From a backend, each has the shape of the input it belongs to in the `Call`, and the LSE is (B, H, Sq), or (H, T)
    for packed queries. Everywhere else they are shaped like the `Problem`, with zeros past each sequence's length.
    """

    out: Tensor
    lse: Tensor | None = None  # natural log
    dq: Tensor | None = None
    dk: Tensor | None = None
    dv: Tensor | None = None
    dbias: Tensor | None = None
    dsinks: Tensor | None = None
    keep: Tensor | None = None  # bool (B, H, Sq, Sk): the dropout mask, from a library that returns it
    state: Any = None  # whatever an adapter's `backward` needs from its `forward`

    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name in ("out", "lse", *GRADIENTS) if (x := getattr(self, name)) is not None}

    def replace(self, **changes: Any) -> Outputs:
        return dataclasses.replace(self, **changes)


GRADIENTS = ("dq", "dk", "dv", "dbias", "dsinks")
