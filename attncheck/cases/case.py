"""One point of the grid, and its id."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

from attncheck.cases.axes import AXES, DEFAULTS, axis_named, join_window, read_value, require_once
from attncheck.cases.readers import OPEN, write_value
from attncheck.errors import UsageError

MAX_ELEMENTS = 2**32  # in one input tensor: 8 GiB in half precision
_MODE_AXES = [name for name, axis in AXES.items() if axis.is_mode]
_DIAGONAL_AXES = [name for name, axis in AXES.items() if axis.has_diagonal]
_NEEDS = {name: axis.needs[0] for name, axis in AXES.items() if axis.needs}
_CONFLICTS = {name: axis.conflicts for name, axis in AXES.items() if axis.conflicts}
_DRAWN_MASKS = (
    "random",
    "scattered",
    "padding",
    "leading",
    "rows",
)  # the others are functions, and are not written out

_Class = TypeVar("_Class", bound=type)


def _with_a_field_for_each_axis(cls: _Class) -> _Class:
    cls.__annotations__ = {name: cls.__annotations__.get(name, Any) for name in AXES}
    for name, default in DEFAULTS.items():
        setattr(cls, name, default)
    return dataclass(frozen=True)(cls)  # type: ignore[return-value]


class InvalidCase(UsageError):
    """The axes contradict each other. Grids leave such combinations out."""


@_with_a_field_for_each_axis
class Case:
    """Everything that determines one attention problem and how it is handed to a backend.

    It has one field for each row of `AXES`. An axis that has no effect, such as `page_size` without
    pages, is reset to its default, so that one problem has one id.
    """

    dtype: str
    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    dim: int
    v_dim: int

    if TYPE_CHECKING:  # the other axes

        def __init__(self, *values: Any, **axes: Any) -> None: ...

        def __getattr__(self, axis: str) -> Any: ...

    def __post_init__(self) -> None:
        self.__dict__.update(_read_values(self.__dict__))
        self._settle()
        self.validated()

    @classmethod
    def draft(cls, values: dict[str, Any]) -> Case:
        """Returns a case that is not yet validated. It keeps `values`, and reads the other axes from the class.

        That makes it several times smaller and quicker to build than `Case(...)`, which a million cases need.
        """
        case = cls.unsettled(values)
        case._settle()
        return case

    @classmethod
    def unsettled(cls, values: dict[str, Any]) -> Case:
        """Returns a draft in which no axis has been reset or derived."""
        case = object.__new__(cls)
        object.__setattr__(case, "__dict__", join_window(values))
        return case

    def _settle(self) -> None:
        state = self.__dict__  # the dataclass is frozen, so attributes cannot be assigned
        state["kv_heads"] = self.kv_heads or self.heads
        state["v_dim"] = self.v_dim or self.dim
        for axis in _needing(*state):  # in order, since an axis may need one that is reset itself
            if not _NEEDS[axis](self):
                del state[axis]
        if self.causal == "true" and self.square:
            state["causal"] = "top_left"

    def validated(self) -> Case:
        state = self.__dict__
        for axis in _conflicting(*state):
            if state[axis] != DEFAULTS[axis]:
                for contradicts, reason in _CONFLICTS[axis]:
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
        """Returns the case with this id. Keys may come in any order and under their usual other names."""
        try:
            pairs = [_read_pair(pair) for pair in text.strip().lstrip("\ufeff").removesuffix(",").split(",")]
            require_once(axis for axis, _ in pairs)
            return cls.draft(dict(pairs)).validated()
        except UsageError as error:
            raise UsageError(f"case id {text[:200]!r}: {error}") from None

    @classmethod
    def restored(cls, id: str) -> Case:
        """Returns the case that gave this `id`. Nothing is checked again, which makes it far quicker than `parse`."""
        case = cls.unsettled(dict(map(_read_written_pair, id.split(","))))
        case.__dict__.update(kv_heads=case.kv_heads or case.heads, v_dim=case.v_dim or case.dim, id=id)
        return case

    @cached_property
    def id(self) -> str:
        axes, values_of = _shown(self.kv_heads != self.heads, self.v_dim != self.dim, *self.__dict__)
        return "".join(map(_write_pair, axes, values_of(self)))[1:]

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

    def changed(self, changes: dict[str, Any]) -> Case | None:
        """Returns the case with these changes, or None if there is no such case."""
        try:
            return self.replace(**changes)
        except UsageError:
            return None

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
    def has_diagonal(self) -> bool:
        """Whether a query's result depends on its position among the keys."""
        return any(getattr(self, axis) != DEFAULTS[axis] for axis in _DIAGONAL_AXES)

    @property
    def fp8(self) -> bool:
        return self.dtype.startswith(("e4m3", "e5m2"))

    @property
    def paged(self) -> bool:
        return self.storage in ("paged", "packed_paged")

    @property
    def packed_queries(self) -> bool:
        return self.storage in ("packed", "packed_paged")

    @property
    def rotated_channels(self) -> int:
        """The channels that RoPE turns: by default all, or all that are not a shared V."""
        return self.rope_dim or self.dim - (self.v_dim if self.shared_kv else 0)

    def layout_for(self, tensor: str) -> str:
        """Returns the layout of "q", "k", "v", "out", "mask" or "table"."""
        chosen = {"all": ("q", "k", "v"), "kv": ("k", "v")}.get(self.layout_of, (self.layout_of,))
        return self.layout if tensor in chosen else "contiguous"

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
        pairs = self.scores if self.mask in _DRAWN_MASKS or self.bias != "none" else 0
        entries = self.batch * self.q_len * self.kv_heads * self.topk if self.index_lists != "none" else 0
        return max(rows * max(self.dim, self.v_dim), pairs, entries)

    @cached_property
    def logical(self) -> Case:
        """The plainest case with the same values and the same answer. Such cases share one reference."""
        # Broadcast tensors are the exception among layouts: they repeat values.
        return self.replace(**{axis: DEFAULTS[axis] for axis in _MODE_AXES if getattr(self, axis) != "broadcast"})


# An id without these would tell a reader too little.
_ALWAYS_SHOWN = ("dtype", "q_len", "kv_len", "dim")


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


_read_written_pair = lru_cache(maxsize=2**14)(_read_pair)


@lru_cache(maxsize=2**10)
def _shown(kv_heads: bool, v_dim: bool, *given: str) -> tuple[list[str], Callable[[Case], tuple[Any, ...]]]:
    """Returns the axes that an id may show, in order, and a function that reads them from a case."""
    shown = dict.fromkeys((*given, *_ALWAYS_SHOWN), True) | {"kv_heads": kv_heads, "v_dim": v_dim}
    axes = [axis for axis in AXES if shown.get(axis)]
    return axes, attrgetter(*axes)


@lru_cache(maxsize=2**10)
def _conflicting(*names: str) -> list[str]:
    return [axis for axis in _CONFLICTS if axis in names]


@lru_cache(maxsize=2**10)
def _needing(*names: str) -> list[str]:
    return [axis for axis in _NEEDS if axis in names]


@lru_cache(maxsize=2**14, typed=True)
def _write_pair(axis: str, value: object) -> str:
    """Returns an axis's part of an id, with its leading comma."""
    if value == DEFAULTS[axis] and axis not in _ALWAYS_SHOWN:
        return ""
    return f",{axis}={write_value(value)}"
