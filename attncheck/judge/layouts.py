"""Reads the layouts of a user's tensors, and views the tensors as (B, S, H, D)."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from attncheck.attention.layouts import one_letter_an_axis, parse, spelled
from attncheck.errors import UsageError, within

_ORDER = "bskhd"  # with `h` for the place in a group, where there are groups
USUAL = {2: ("sd",), 3: ("bsd", "shd", "hsd", "thd", "htd"), 4: ("bshd", "bhsd", "sbhd"), 5: ("bskgd", "bkgsd")}


def read_layout(name: str, value: Any) -> str:
    with within(name):
        return one_letter_an_axis(parse(value))


def arranged(name: str, x: Tensor, layout: str) -> Tensor:
    """Returns x as (B, S, H, D). That is a view, unless it has groups that cannot be merged with its heads."""
    if x.ndim != len(layout):
        raise UsageError(f"{name} has shape {tuple(x.shape)}, but layout {layout} is {spelled(layout)}")
    letters = layout.replace("t", "s").replace("g", "h")
    missing = "".join(letter for letter in _ORDER if letter not in letters)
    x = x[(..., *[None] * len(missing))].permute([(letters + missing).index(letter) for letter in _ORDER])
    return x.flatten(2, 3) if "k" in letters else x[:, :, 0]


@dataclass(frozen=True)
class Layouts:
    """The layout of each tensor of a call."""

    q: str
    kv: str
    out: str

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "Layouts":
        q = arguments.get("layout", "bshd")
        if q == "bshd" and "cu_seqlens_q" in arguments and arguments["q"].ndim == 3:
            q = "thd"
        kv = q
        if "cu_seqlens_k" in arguments and arguments["k"].ndim == 3 and "t" not in q:
            kv = q if q in ("shd", "hsd") else "thd"
        elif arguments["k"].ndim == 4 and len(q) < 4 and ("t" in q or "s" not in q):  # a cache, padded or paged
            kv = "bshd"
        return cls(q, arguments.get("kv_layout", kv), arguments.get("out_layout", q))

    def arrange(self, name: str, x: Tensor, heads: int = 0) -> Tensor:
        """Returns x as (B, S, H, D). Given `heads`, an output may have its heads merged into its last axis."""
        layout = self.q if name in ("q", "dq") else self.out if name in ("out", "do") else self.kv
        if heads and name in ("out", "do") and x.ndim == len(layout) - 1 > 1 and not x.shape[-1] % heads:
            merged = layout.replace("h", "").replace("d", "hd")
            return arranged(name, x.unflatten(-1, (heads, -1)), merged if "h" in layout else layout)
        return arranged(name, x, layout)

    def scores(self, name: str, x: Tensor, q: Tensor) -> Tensor:
        """Returns a mask or bias as (B, H, Sq, Sk). As given, its batch and head axes are those of `q`."""
        if "g" in self.q and x.ndim > 2:
            groups = tuple(q.shape[self.q.index(letter)] for letter in "kg")
            x = x[(None,) * (5 - x.ndim)]
            if x.shape[1:3] == (1, 1) or all(n in (1, m) for n, m in zip(x.shape[1:3], groups, strict=True)):
                x = (x if x.shape[1:3] == (1, 1) else x.expand(-1, *groups, -1, -1)).flatten(1, 2)
        elif "h" not in self.q and x.ndim == 3:
            x = x[:, None]
        if x.ndim > 4:
            raise UsageError(f"{name} has shape {tuple(x.shape)}; expected (batch, head, query, key)")
        return x[(None,) * (4 - x.ndim)]
