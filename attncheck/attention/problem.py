"""One attention problem in the internal convention, and the tensors that answer it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attncheck.attention.formats.floats import FloatFormat
from attncheck.attention.option import Mask, Modifier, Option, Sequences
from attncheck.attention.options import OPTIONS, options_in
from attncheck.attention.rotary import Rotary
from attncheck.attention.tensors import uploaded

ALL = slice(None)


class Problem:
    """Logical tensors and options: what is computed, with nothing on how it is stored. It is never changed in place.

    B is the batch, Sq and Sk the longest query and key sequence, H and Hk the query and KV heads. Besides the
    attributes below, it has one for each option in `masks/` and `modifiers/`, such as `causal` and `bias`.
    """

    q: Tensor  # (B, Sq, H, D); fp8 inputs are held dequantised, in float32
    k: Tensor  # (B, Sk, Hk, D); query head h reads KV head h // (H / Hk)
    v: Tensor  # (B, Sk, Hk, Dv)
    dtype: torch.dtype  # in which a backend receives q, k and v
    do: Tensor | None = None  # (B, Sq, H, Dv), the gradient of the output; None if there is no backward
    q_lens: tuple[int, ...] | None = None  # None: every sequence has Sq queries
    kv_lens: tuple[int, ...] | None = None
    diagonals: tuple[int, ...] | None = None  # fixes `offsets`, so that they do not follow from the lengths
    scale: float | None = None  # None: D ** -0.5
    bias_grad: bool = False
    dropout: float = 0.0
    keep: Tensor | None = None  # bool (B, H, Sq, Sk): the dropout mask, once it has been read from the kernel
    descales: tuple[Tensor, Tensor, Tensor] | None = None  # of q, k, v: float32 (1,) or (B, Hk); value = code * descale
    quantize: torch.dtype | None = None  # the kernel rounds q, k and v to this dtype itself
    ignore_rows: Tensor | None = None  # bool, broadcasts to (B, Sq, H): rows of the output that are not judged
    rotary: Rotary | None = None  # the kernel applies this RoPE itself; q and k hold the results, in float64
    independent_rows: bool = False  # a promise that no rows nearly repeat, which makes the budget cheaper

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype, **more: Any) -> None:
        if unknown := more.keys() - _ATTRIBUTES:
            raise TypeError(f"not attributes of a problem: {sorted(unknown)}")
        self._given = {"q": q, "k": k, "v": v, "dtype": dtype, **more}
        vars(self).update(self._given)

    if TYPE_CHECKING:  # the options

        def __getattr__(self, option: str) -> Any: ...

    def replace(self, **changes: Any) -> Problem:
        return Problem(**self._given | changes)

    @cached_property
    def options(self) -> list[Option]:
        """The options that are on, in the order in which they are applied."""
        return options_in(self._given)

    @cached_property
    def masks(self) -> list[Mask]:
        return [option for option in self.options if isinstance(option, Mask)]

    @cached_property
    def modifiers(self) -> list[Modifier]:
        return [option for option in self.options if isinstance(option, Modifier)]

    def has_extra(self, word: str) -> bool:
        """Returns whether one of its modifiers has a use for this word of a precision class."""
        return any(modifier.precision_extra == word for modifier in self.modifiers)

    def without(self, *options: Option) -> Problem:
        return self.replace(**{option.name: option.off for option in options})

    def with_values(self, v: Tensor) -> Problem:
        """Returns the problem with another V. Where K and V are shared, K's leading channels change with it."""
        return self.replace(v=v, k=torch.cat((v, self.k[..., v.shape[-1] :]), -1) if self.shared_kv else self.k)

    def with_keys(self, k: Tensor) -> Problem:
        """Returns the problem with another K. Where K and V are shared, V changes with it."""
        return self.replace(k=k, v=k[..., : self.v.shape[-1]] if self.shared_kv else self.v)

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
        return FloatFormat(self.dtype).is_fp8

    @property
    def out_dtype(self) -> torch.dtype:
        return FloatFormat(self.dtype).out_dtype

    @cached_property
    def lengths(self) -> list[tuple[int, int]]:
        """The number of queries and of keys in each sequence."""
        batch, _, q_len, kv_len = self.shape
        return list(zip(self.q_lens or (q_len,) * batch, self.kv_lens or (kv_len,) * batch, strict=True))

    @cached_property
    def offsets(self) -> list[int]:
        """For each sequence, the key at which its first query stands: query i has its diagonal at key i + offset."""
        if self.diagonals is not None:
            return list(self.diagonals)
        return [0 if self.causal == "top_left" else keys - queries for queries, keys in self.lengths]

    @property
    def reach(self) -> tuple[float, float]:
        """How far left and right of its diagonal a query can see."""
        lefts, rights = zip((torch.inf, torch.inf), *(mask.reach for mask in self.masks), strict=True)
        return min(lefts), min(rights)

    @property
    def has_only_bands(self) -> bool:
        """Whether a query sees all the keys within `reach`."""
        return all(mask.is_band for mask in self.masks) and not any(each.hides_keys for each in self.modifiers)

    def part(self, batch: Sequences = ALL, rows: slice = ALL, keys: slice = ALL) -> Problem:
        """Returns some sequences, queries and keys as a problem of their own.

        Its diagonals follow from the new lengths, unless they are fixed.
        """

        def picked(numbers: tuple[int, ...]) -> Sequence[int]:
            return numbers[batch] if isinstance(batch, slice) else [numbers[b] for b in batch]

        def lens(full: tuple[int, ...] | None, kept: slice, longest: int) -> tuple[int, ...] | None:
            start, stop, _ = kept.indices(longest)
            return full and tuple(max(min(n, stop) - start, 0) for n in picked(full))

        ignored, shift = self.ignore_rows, (rows.start or 0) - (keys.start or 0)
        return self.replace(
            q=self.q[batch, rows],
            k=self.k[batch, keys],
            v=self.v[batch, keys],
            do=None if self.do is None else self.do[batch, rows],
            q_lens=lens(self.q_lens, rows, self.shape[2]),
            kv_lens=lens(self.kv_lens, keys, self.shape[3]),
            diagonals=self.diagonals and tuple(offset + shift for offset in picked(self.diagonals)),
            keep=None if self.keep is None else self.keep.expand(self.shape)[batch, :, rows, keys],
            descales=self.descales and tuple(x[batch] if x.ndim == 2 else x for x in self.descales),
            rotary=self.rotary and self.rotary.part(batch, rows, keys),
            ignore_rows=None if ignored is None else ignored.expand(self.q.shape[:3])[batch, rows],
            **{option.name: option.part(batch, rows, keys) for option in self.options},
        )

    def used_queries(self) -> Tensor:
        """Returns bool (B, Sq): the rows within their sequence's length."""
        return within(self.q_lens, self.q)

    def used_keys(self) -> Tensor:
        """Returns bool (B, Sk): the rows within their sequence's length."""
        return within(self.kv_lens, self.k)


for _name, _option in OPTIONS.items():
    setattr(Problem, _name, _option.off)
_ATTRIBUTES = {*Problem.__annotations__, *OPTIONS}


def within(lens: tuple[int, ...] | None, x: Tensor) -> Tensor:
    """Returns bool (B, S): the rows of x (B, S, ...) that lie within these lengths."""
    if lens is None:
        return torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
    return torch.arange(x.shape[1], device=x.device) < uploaded(lens, x.device)[:, None]


@dataclass
class Outputs:
    """What attention returns, or a figure for each element of that. Tensors that were not computed are None.

    From a backend, each has the shape of the input it belongs to in the `Call`, and the LSE is (B, H, Sq), or (H, T)
    for packed queries. Everywhere else they are shaped like the `Problem`, with zeros past each sequence's length.
    """

    out: Tensor
    lse: Tensor | None = None  # natural log
    dq: Tensor | None = None
    dk: Tensor | None = None  # where K and V are shared, this is dK + dV and there is no `dv`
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
