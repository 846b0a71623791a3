"""Draws a value for any axis that is an option. Only a number with a range of its own needs an entry here."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attncheck.cases.axes import AXES, DEFAULTS, words_of
from attncheck.cases.readers import OPEN
from attncheck.cases.rng import Rng
from attncheck.fuzz.sizes import percent, size, spread

Axes = Mapping[str, Any]  # those of a case that is being drawn
_LARGEST = 100  # of any other number


def _extent(rng: Rng, axes: Axes) -> int:
    """Returns a number of keys that may coincide with either length, their difference or a page."""
    q_len, kv_len = axes["q_len"], axes["kv_len"]
    others = q_len, kv_len, abs(kv_len - q_len), axes.get("page_size", 0)
    return size(rng, rng.choice((kv_len, kv_len, max(q_len, kv_len))) + 2, others)


def _window(rng: Rng, axes: Axes) -> tuple[int, int]:
    left, right = (_extent(rng, axes) - percent(rng, 30) for _ in "lr")  # a side does not count the query's own key
    if axes["causal"] != "none":
        return left, rng.choice((0, 0, 0, 0, OPEN, right))
    return rng.choice([(left, 0), (left, left), (left, right), (left, right), (left, OPEN), (OPEN, right)])


def _scale(rng: Rng, axes: Axes) -> float:
    """Returns from an eighth of the default to four times it. Zero and negative ones come only from a config."""
    return float(f"{(1 + rng.below(32)) / 8 / axes['dim'] ** 0.5:.2g}")


_NUMBERS: dict[str, Callable[[Rng, Axes], Any]] = {
    "window": _window,
    "chunk": _extent,
    "scale": _scale,
    "dropout": lambda rng, axes: (5 + rng.below(86)) / 100,
    "splits": lambda rng, axes: spread(rng, 128),
    "topk": lambda rng, axes: min(_extent(rng, axes), 2048),
    "list_block": lambda rng, axes: rng.choice((2, 16, 16, 32, 64, 64, 128, size(rng, 128))),
    "rope_dim": lambda rng, axes: 2 * size(rng, max(axes["dim"] // 2, 1)),
    "ranks": lambda rng, axes: 1 + spread(rng, 7),
}


def value_of(rng: Rng, axis: str, axes: Axes, in_suite: Sequence[Any] = ()) -> Any:
    """Returns a value that turns an option on. `in_suite` are the config's, which may name a user's files."""
    if in_suite and percent(rng, 8):
        return rng.choice(in_suite)
    if axis in _NUMBERS:
        return _NUMBERS[axis](rng, axes)
    if isinstance(AXES[axis].default, bool):
        return True
    if isinstance(default := AXES[axis].default, int | float):
        return type(default)(spread(rng, _LARGEST))
    return rng.choice([word for word in words_of(axis) if word != DEFAULTS[axis]])
