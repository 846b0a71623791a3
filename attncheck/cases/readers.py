"""Reads the value of an axis from a config or an id, and writes it back."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from attncheck.errors import UsageError, suggest

OPEN = -1  # a side of a window that hides nothing
MAX_SIZE = 2**31 - 1  # sizes reach kernels as int32
_OFF = ("none", "off", "no", "false", "null", "~")
_ON = ("true", "yes", "on")


def as_word(value: object) -> str:
    return str(value).strip().lower().replace("-", "_")


def integer_reader(low: int, high: int = MAX_SIZE) -> Callable[[object], int]:
    def read(value: object) -> int:
        text = str(value).strip()
        if re.fullmatch(r"[+-]?\d{1,15}(\.\d{0,15})?([eE]\+?\d{1,2})?", text, re.ASCII) and float(text).is_integer():
            text = str(int(float(text)))  # 64.0 and 1e3
        if not re.fullmatch(r"[+-]?\d[\d_]{0,24}", text, re.ASCII):
            raise UsageError(f"expected a whole number, got {value!r}")
        number = int(text.replace("_", ""))
        if not low <= number <= high:
            raise UsageError(f"{number} is outside {low} to {high}")
        return number

    return read


def number_reader(low: float = -math.inf, below: float = math.inf) -> Callable[[object], float]:
    def read(value: object) -> float:
        try:
            number = float(str(value))
        except ValueError:
            raise UsageError(f"expected a number, got {value!r}") from None
        if not (math.isfinite(number) and low <= number < below):
            limits = "" if low == -math.inf else f" in [{low:g}, {below:g})"
            raise UsageError(f"{value!r} is not a finite number{limits}")
        return number + 0.0  # -0.0 and 0.0 are one case

    return read


def or_off(read: Callable[[object], Any], off: object) -> Callable[[object], Any]:
    return lambda value: off if as_word(value) in (*_OFF, "default", "auto") else read(value)


def means_true(value: object) -> bool:
    return as_word(value) in (*_ON, "1")


def read_flag(value: object) -> bool:
    if as_word(value) not in (*_ON, *_OFF, "0", "1"):
        raise UsageError(f"expected true or false, got {value!r}")
    return means_true(value)


read_window_side = or_off(integer_reader(OPEN), OPEN)


def read_window(value: object) -> tuple[int, int]:
    if as_word(value) in _OFF or str(value).strip() == "-1":
        return OPEN, OPEN
    sides = value if isinstance(value, list | tuple) else re.split("[:,]", str(value).strip(" ()[]"))
    if len(sides) != 2:
        raise UsageError(f"expected both sides, as in '64:0' or [64, 0], with -1 for an open side; got {value!r}")
    left, right = map(read_window_side, sides)
    return left, right


@dataclass(frozen=True)
class Choice:
    """Reads one of a few words. Text that matches `file` names a user's file and is kept as it is."""

    words: tuple[str, ...]
    spellings: Mapping[str, str] = field(default_factory=dict)
    file: str | None = None

    def __call__(self, value: object) -> str:
        if self.file and re.fullmatch(self.file, str(value).strip()):
            return str(value).strip()
        word = as_word(value).removeprefix("torch.")
        word = "none" if word in _OFF and "none" in self.words else self.spellings.get(word, word)
        if word not in self.words:
            raise UsageError(f"unknown value {value!r}; {suggest(word, self.words)}")
        return word


def choice(words: str, file: str | None = None, **spellings: str) -> Choice:
    """Returns a reader of these words. `spellings` gives, for a word, the other ways in which people write it."""
    others = {other: word for word, text in spellings.items() for other in text.split()}
    return Choice(tuple(words.split()), others, file)


PATH = r"[^,=|;<>!\x00-\x1f]+"  # the grammar of ids and selectors owns these characters
FUNCTION = PATH + r":[A-Za-z_]\w*"  # file.py:name or module:name


def write_value(value: object) -> str:
    """Returns the text of a value in an id or selector. Its axis's reader inverts this."""
    match value:
        case None:
            return "default"
        case bool():
            return str(value).lower()
        case float():
            return repr(value).removesuffix(".0")
        case (left, right):
            return "none" if (left, right) == (OPEN, OPEN) else f"{left}:{right}"
    return str(value)
