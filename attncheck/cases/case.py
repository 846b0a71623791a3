"""One point of the grid, and its id."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from attncheck.cases.axes import AXES, OPEN, axis_named, join_window, read_value, require_once, write_value
from attncheck.cases.constraints import IDLE_UNLESS, NONSENSE
from attncheck.errors import UsageError

MAX_ELEMENTS = 2**32  # in one input tensor: 8 GiB in half precision
# These change how a problem is stored or run, not its answer.
_MODE_AXES = ("bias_layout", "deterministic", "splits")
_MAY_BE_IDLE = {axis for axes, _, _ in IDLE_UNLESS for axis in axes}


class InvalidCase(UsageError):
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
        self.__dict__.update(_read_values(self.__dict__))
        self._settle()
        self.validated()

    @classmethod
    def draft(cls, values: dict[str, Any]) -> Case:
        """A case that is not yet validated. It keeps `values`, and reads the other axes from the class.

        That makes it several times smaller and quicker to build than `Case(...)`, which a million cases need.
        """
        case = object.__new__(cls)
        object.__setattr__(case, "__dict__", join_window(values))
        case._settle()
        return case

    def _settle(self) -> None:
        state = self.__dict__  # frozen for everybody else
        state["kv_heads"] = self.kv_heads or self.heads
        state["v_dim"] = self.v_dim or self.dim
        if not _MAY_BE_IDLE.isdisjoint(state):
            for axis in [axis for axes, has_effect, _ in IDLE_UNLESS if not has_effect(self) for axis in axes]:
                state.pop(axis, None)
        if self.causal == "true" and self.square:
            state["causal"] = "top_left"

    def validated(self) -> Case:
        state = self.__dict__
        for axis, rules in NONSENSE.items():
            if axis in state and state[axis] != DEFAULTS[axis]:
                for contradicts, reason in rules:
                    if contradicts(self):
                        raise InvalidCase(reason)
        if self.causal == "true":
            raise UsageError(
                "causal: true is ambiguous when queries and keys differ in length; say top_left or bottom_right"
            )
        if self.elements > MAX_ELEMENTS:
            raise UsageError(f"{self.id} needs a tensor of {self.elements:,} elements; the limit is {MAX_ELEMENTS:,}")
        return self

    @classmethod
    def parse(cls, text: str) -> Case:
        """The case with this id. Keys may come in any order and under their usual other names."""
        try:
            pairs = [_read_pair(pair) for pair in text.strip().lstrip("\ufeff").removesuffix(",").split(",")]
            require_once(axis for axis, _ in pairs)
            return cls.draft(dict(pairs)).validated()
        except UsageError as error:
            raise UsageError(f"case id {text[:200]!r}: {error}") from None

    @cached_property
    def id(self) -> str:
        given = _ALWAYS_SHOWN | self.__dict__
        if self.kv_heads == self.heads:
            del given["kv_heads"]
        if self.v_dim == self.dim:
            del given["v_dim"]
        return "".join([_write_pair(axis, given[axis]) for axis in _in_order(*given)])[1:]

    def __str__(self) -> str:
        return self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def replace(self, **changes: Any) -> Case:
        if unknown := changes.keys() - DEFAULTS.keys():
            raise TypeError(f"not axes of a case: {sorted(unknown)}")
        return Case.draft(
            {axis: x for axis, x in self.__dict__.items() if axis in DEFAULTS} | _read_values(changes)
        ).validated()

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
        keys = self.kv_len if self.kv_len > self.page_size or not self.paged else self.page_size
        rows = self.batch * max(self.q_len * self.heads, keys * self.kv_heads)
        pairs = self.scores if self.mask != "none" or self.bias != "none" else 0
        return max(rows * max(self.dim, self.v_dim), pairs)

    @cached_property
    def logical(self) -> Case:
        """The plainest case with the same values and the same answer. Such cases share one reference."""
        plain: dict[str, Any] = {axis: DEFAULTS[axis] for axis in _MODE_AXES}
        plain |= {axis: DEFAULTS[axis] for axis in ("layout", "do_layout") if getattr(self, axis) != "broadcast"}
        return self.replace(**plain)


DEFAULTS: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(Case)}
# An id without these would tell a reader too little.
_ALWAYS_SHOWN = {axis: DEFAULTS[axis] for axis in ("dtype", "q_len", "kv_len", "dim")}


def _read_values(values: dict[str, Any]) -> dict[str, Any]:
    """Reads Python values as a config's are read, so that `causal=False` means what it says."""
    return {
        axis: value if value == DEFAULTS[axis] and type(value) is type(DEFAULTS[axis]) else read_value(axis, value)
        for axis, value in values.items()
    }


def _read_pair(pair: str) -> tuple[str, Any]:
    name, equals, value = pair.partition("=")
    if not equals:
        raise UsageError(f"expected key=value, got {pair!r}")
    axis = axis_named(name)
    return axis, read_value(axis, value)


@lru_cache(maxsize=2**10)
def _in_order(*names: str) -> list[str]:
    return [axis for axis in AXES if axis in names]


@lru_cache(maxsize=2**14, typed=True)
def _write_pair(axis: str, value: object) -> str:
    """An axis's part of an id, with its leading comma."""
    if value == DEFAULTS[axis] and axis not in _ALWAYS_SHOWN:
        return ""
    return f",{axis}={write_value(value)}"
