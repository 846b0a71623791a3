"""What a backend is handed."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from attncheck.attention.problem import Predicate
from attncheck.cases import Case


@dataclass(eq=False)
class Call:
    """The stored tensors of one call. They are fresh copies, indexed (batch, sequence, head, dim) whatever their
    order in memory, so that an adapter needs only views such as `transpose` to reach its library's layout.

    | `case.storage` | q             | k and v              | with                                     |
    |----------------|---------------|----------------------|------------------------------------------|
    | dense          | (B, Sq, H, D) | (B, Sk, Hk, D)       |                                          |
    | padded         | (B, Sq, H, D) | (B, Sk, Hk, D)       | kv_lens                                  |
    | packed         | (Tq, H, D)    | (Tk, Hk, D)          | cu_seqlens_q, cu_seqlens_k               |
    | gappy          | (B, Sq, H, D) | (T, Hk, D)           | kv_starts, kv_lens                       |
    | paged          | (B, Sq, H, D) | (pages, page, Hk, D) | page_table, kv_lens                      |
    | packed_paged   | (Tq, H, D)    | (pages, page, Hk, D) | cu_seqlens_q, page_table, kv_lens        |

    An int4 cache is int32 with last size G + D / 8. The first G words hold each group's fp16 scale (low half) and
    shift (high half); every other word holds eight codes, lowest nibble first; value = code * scale + shift. An fp8
    cache is e4m3, and value = code * `k_scale` or `v_scale`. The options mean what they do in `Problem`.
    """

    case: Case  # for its modes (storage, layout, cache, deterministic, splits); sizes come from the tensors
    q: Tensor
    k: Tensor
    v: Tensor
    lengths: list[tuple[int, int]]  # (queries, keys) of each sequence, on the host
    do: Tensor | None = None  # set when gradients will be asked for; the inputs that get one then require grad
    return_lse: bool = False
    return_keep: bool = False  # asks for `Outputs.keep`, from a library that can give it
    causal: str = "none"
    window: tuple[int, int] = (-1, -1)
    chunk: int = 0
    mask: Tensor | None = None
    predicate: Predicate | None = None
    scale: float | None = None
    softcap: float = 0.0
    bias: Tensor | None = None
    alibi: Tensor | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0  # the mask is to come from torch's generator, which the harness seeds
    cu_seqlens_q: Tensor | None = None  # int32 (B + 1,)
    cu_seqlens_k: Tensor | None = None
    kv_lens: Tensor | None = None  # int32 (B,)
    kv_starts: Tensor | None = None  # int32 (B,), ascending
    page_table: Tensor | None = None  # int32 (B, pages of the longest sequence); unused entries name a spare page
    q_descale: Tensor | None = None  # float32 (1,) or (B, Hk), q's too
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    k_scale: Tensor | None = None  # float32, k.shape[:-1]
    v_scale: Tensor | None = None
    buffers: list[Tensor] = field(default_factory=list)  # the allocations behind the tensors, guard bands included
    slots: tuple[Tensor | None, Tensor | None] = (None, None)  # where each used query and key row went, if it moved

    def replace(self, **changes: Any) -> Call:
        return dataclasses.replace(self, **changes)

    @property
    def is_causal(self) -> bool:
        return self.causal not in ("none", False, None)

    @property
    def softmax_scale(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.scale is None else self.scale

    @property
    def max_q_len(self) -> int:
        return max([0, *[queries for queries, _ in self.lengths]])  # torch.compile cannot trace `default=`

    @property
    def max_kv_len(self) -> int:
        return max([0, *[keys for _, keys in self.lengths]])

    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}

    def differentiable(self) -> dict[str, Tensor]:
        """The inputs that get a gradient, under the gradient's name."""
        inputs = {"dq": self.q, "dk": self.k, "dv": self.v, "dbias": self.bias, "dsinks": self.sinks}
        return {name: x for name, x in inputs.items() if x is not None and x.requires_grad}
