"""One point of the grid, and its id."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from attncheck.cases.axes import AXES, OPEN, axis_named, read_value, write_value
from attncheck.cases.sense import IDLE_UNLESS, NONSENSE
from attncheck.errors import UsageError

MAX_ELEMENTS = 2**32  # in one input tensor: 8 GiB in half precision
_ALWAYS_SHOWN = ("dtype", "q_len", "kv_len", "dim")  # an id without these would tell a reader too little
# These change how a problem is stored or run, not its answer.
_MODE_AXES = ("bias_layout", "deterministic", "splits")


class Nonsense(UsageError):
    """The axes contradict each other. Grids leave such combinations out."""


@dataclass(frozen=True)
class Case:
    """Everything that determines one attention problem and how it is handed to a backend.

    The defaults are part of every id and never change. An axis that has no effect, such as `page_size` without
    pages, is reset to its default, so that one problem has one id.
    """

    dtype: str = "fp32"
    batch: int = 1
    q_len: int = 128
    kv_len: int = 128
    heads: int = 1
    kv_heads: int = 0  # 0: as `heads`
    dim: int = 32
    v_dim: int = 0  # 0: as `dim`
    causal: str = "none"
    window: tuple[int, int] = (OPEN, OPEN)
    chunk: int = 0
    mask: str = "none"
    scale: float | None = None
    bias: str = "none"
    bias_dtype: str = "input"
    bias_layout: str = "contiguous"
    bias_inf: bool = False
    bias_grad: bool = False
    alibi: str = "none"
    softcap: float = 0.0
    sinks: bool = False
    storage: str = "dense"
    lengths: str = "ragged"
    page_size: int = 16
    pages: str = "shuffled"
    cache: str = "none"
    descale: str = "tensor"
    quantize: str = "none"
    layout: str = "contiguous"
    do_layout: str = "contiguous"
    values: str = "normal"
    dropout: float = 0.0
    deterministic: bool = False
    splits: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        state = self.__dict__  # frozen for everybody else
        state["kv_heads"] = self.kv_heads or self.heads
        state["v_dim"] = self.v_dim or self.dim
        for axes, has_effect in IDLE_UNLESS:
            if not has_effect(self):
                state.update((axis, DEFAULTS[axis]) for axis in axes)
        if self.causal == "true":
            if not self.square:
                raise UsageError(
                    "causal: true is ambiguous when queries and keys differ in length; say top_left or bottom_right"
                )
            state["causal"] = "top_left"
        for contradicts, reason in NONSENSE:
            if contradicts(self):
                raise Nonsense(reason)
        if self.elements > MAX_ELEMENTS:
            raise UsageError(f"{self.id} needs a tensor of {self.elements:,} elements; the limit is {MAX_ELEMENTS:,}")

    @classmethod
    def parse(cls, text: str) -> Case:
        """The case with this id. Keys may come in any order and under their usual other names."""
        values: dict[str, Any] = {}
        try:
            for pair in text.split(","):
                name, equals, value = pair.partition("=")
                if not equals:
                    raise UsageError(f"expected key=value, got {pair!r}")
                axis = axis_named(name)
                if axis in values:
                    raise UsageError(f"{axis} is given twice")
                values[axis] = read_value(axis, value)
            return cls(**values)
        except UsageError as error:
            raise UsageError(f"case id {text[:200]!r}: {error}") from None

    @cached_property
    def id(self) -> str:
        implied = DEFAULTS | {"kv_heads": self.heads, "v_dim": self.dim}
        state = self.__dict__
        shown = (axis for axis in AXES if state[axis] != implied[axis] or axis in _ALWAYS_SHOWN)
        return ",".join(f"{axis}={write_value(state[axis])}" for axis in shown)

    def __str__(self) -> str:
        return self.id

    def replace(self, **changes: Any) -> Case:
        return dataclasses.replace(self, **changes)

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.heads // self.kv_heads

    @property
    def window_left(self) -> int:
        return self.window[0]

    @property
    def window_right(self) -> int:
        return self.window[1]

    @property
    def windowed(self) -> bool:
        return self.window != (OPEN, OPEN)

    @property
    def fp8(self) -> bool:
        return self.dtype in ("e4m3", "e5m2")

    @property
    def paged(self) -> bool:
        return self.storage in ("paged", "packed_paged")

    @property
    def packed_queries(self) -> bool:
        return self.storage in ("packed", "packed_paged")

    @property
    def square(self) -> bool:
        """Whether every sequence has as many queries as keys, so that the two causal alignments agree."""
        uniform = self.storage == "dense" or self.lengths == "full"
        return self.q_len == self.kv_len and (uniform or (self.packed_queries and self.lengths == "ragged"))

    @property
    def empty(self) -> bool:
        return self.scores == 0

    @property
    def scores(self) -> int:
        """Query-key pairs over all heads: the measure of what a case costs."""
        return self.batch * self.heads * self.q_len * self.kv_len

    @property
    def elements(self) -> int:
        """Elements in the largest input tensor."""
        rows = self.batch * max(self.q_len * self.heads, self.kv_len * self.kv_heads)
        pairs = self.scores if self.mask != "none" or self.bias != "none" else 0
        return max(rows * max(self.dim, self.v_dim), pairs)

    @cached_property
    def logical(self) -> Case:
        """The plainest case with the same values and the same answer. Such cases share one reference."""
        plain: dict[str, Any] = {axis: DEFAULTS[axis] for axis in _MODE_AXES}
        plain |= {axis: DEFAULTS[axis] for axis in ("layout", "do_layout") if getattr(self, axis) != "broadcast"}
        return self.replace(**plain)


DEFAULTS: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(Case)}
