"""The axes of a case: their names, and how a value is read from a config or an id and written back."""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from attncheck.errors import UsageError, suggest

OPEN = -1  # a side of a window that hides nothing
MAX_SIZE = 2**31 - 1  # sizes reach kernels as int32
_OFF = ("none", "off", "no", "false", "null", "~")
_ON = ("true", "yes", "on")


def _word(value: object) -> str:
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


def _or_off(read: Callable[[object], Any], off: object) -> Callable[[object], Any]:
    return lambda value: off if _word(value) in (*_OFF, "default", "auto") else read(value)


def means_true(value: object) -> bool:
    return _word(value) in (*_ON, "1")


def read_flag(value: object) -> bool:
    if _word(value) not in (*_ON, *_OFF, "0", "1"):
        raise UsageError(f"expected true or false, got {value!r}")
    return means_true(value)


_window_side = _or_off(integer_reader(OPEN), OPEN)


def _window(value: object) -> tuple[int, int]:
    if _word(value) in _OFF or str(value).strip() == "-1":
        return OPEN, OPEN
    sides = value if isinstance(value, list | tuple) else re.split("[:,]", str(value).strip(" ()[]"))
    if len(sides) != 2:
        raise UsageError(f"expected both sides, as in '64:0' or [64, 0], with -1 for an open side; got {value!r}")
    left, right = map(_window_side, sides)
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
        word = _word(value).removeprefix("torch.")
        word = "none" if word in _OFF and "none" in self.words else self.spellings.get(word, word)
        if word not in self.words:
            raise UsageError(f"unknown value {value!r}; {suggest(word, self.words)}")
        return word


def _choice(words: str, file: str | None = None, **spellings: str) -> Choice:
    """`spellings` gives, for a word, the other ways in which people write it."""
    others = {other: word for word, text in spellings.items() for other in text.split()}
    return Choice(tuple(words.split()), others, file)


PATH = r"[^,=|;<>!\x00-\x1f]+"  # the grammar of ids and selectors owns these characters
_FP8 = {"e4m3": "fp8 float8 e4m3fn fp8_e4m3 float8_e4m3 float8_e4m3fn", "e5m2": "fp8_e5m2 float8_e5m2"}
_FP32 = "float32 float f32 single"

# In the order of a case id. docs/configs.md describes each.
AXES: dict[str, Callable[[object], Any]] = {
    "dtype": _choice("fp32 fp16 bf16 e4m3 e5m2", fp32=_FP32, fp16="float16 half f16", bf16="bfloat16", **_FP8),
    "batch": integer_reader(0),
    "q_len": integer_reader(0),
    "kv_len": integer_reader(0),
    "heads": integer_reader(1),
    "kv_heads": integer_reader(1),
    "dim": integer_reader(1, 4096),
    "v_dim": integer_reader(1, 4096),
    # `true` is resolved by Case, which knows whether the lengths make the alignment matter.
    "causal": _choice(
        "none top_left bottom_right true", none="0", top_left="upper_left", bottom_right="lower_right", true="yes on 1"
    ),
    "window": _window,
    "chunk": _or_off(integer_reader(0), 0),
    "mask": _choice("none random padding leading rows prefix documents dilated", file=PATH + r":[A-Za-z_]\w*"),
    "scale": _or_off(number_reader(), None),
    "bias": _choice("none bhqk b1qk 1hqk 11qk b11k 1h1k", bhqk="full true yes on"),
    "bias_dtype": _choice("input fp32", fp32=_FP32, input="same"),
    "bias_layout": _choice("contiguous permuted"),
    "bias_inf": read_flag,
    "bias_grad": read_flag,
    "alibi": _choice("none head batch", head="true yes on"),
    "softcap": _or_off(number_reader(0), 0.0),
    "sinks": read_flag,
    "storage": _choice("dense packed padded gappy paged packed_paged", packed="varlen"),
    "lengths": _choice("ragged full uneven empty"),
    "page_size": integer_reader(1),
    "pages": _choice("shuffled ordered shared"),
    "cache": _choice("none int4 int4_g8 fp8"),
    "descale": _choice("tensor head amax none"),
    "quantize": _choice("none e4m3", e4m3=_FP8["e4m3"]),
    "layout": _choice(
        "contiguous bshd bhsd sbhd 3d 5d qkv sliced broadcast v_transposed strided unaligned"
        " huge_batch huge_seq huge_head"
    ),
    "do_layout": _choice("contiguous permuted strided broadcast"),
    "values": _choice(
        "normal normal3 uniform peaked outliers low negative large rising sink equal_keys repeated one_hot alternating",
        file=PATH + r"\.(safetensors|pt|npz)",
    ),
    "dropout": _or_off(number_reader(0, 1), 0.0),
    "deterministic": read_flag,
    "splits": _or_off(integer_reader(0, 1024), 0),
    "seed": integer_reader(0, 2**63 - 1),
}

# Configs and ids may give the sides of a window apart; `join_window` makes them one axis again.
WINDOW_SIDES = ("window_left", "window_right")
_READERS = AXES | dict.fromkeys(WINDOW_SIDES, _window_side)

_OTHER_NAMES = {
    "batch": "batch_size b bs",
    "q_len": "seqlen_q seq_len_q q_seqlen query_len qlen sq",
    "kv_len": "seqlen_k seqlen_kv seq_len_k seq_len_kv kv_seqlen k_len key_len kvlen sk",
    "heads": "nheads num_heads n_heads num_q_heads nheads_q q_heads h",
    "kv_heads": "nheads_k nheads_kv num_kv_heads num_k_heads n_kv_heads num_key_value_heads",
    "dim": "head_dim headdim head_size d",
    "v_dim": "head_dim_v headdim_v v_head_dim dv",
    "causal": "is_causal",
    "window": "window_size",
    "window_left": "window_size_left left_window",
    "window_right": "window_size_right right_window",
    "chunk": "attention_chunk",
    "scale": "softmax_scale sm_scale",
    "dropout": "dropout_p",
    "page_size": "block_size",
    "splits": "num_splits",
}
BOTH_LENGTHS = ("seqlen", "seq_len", "seqlens", "seq_lens")  # in a grid: one length for queries and keys
_AXIS_OF = {other: axis for axis, text in _OTHER_NAMES.items() for other in text.split()} | {a: a for a in _READERS}


def find_axis(name: object) -> str | None:
    """The axis, or side of a window, that `name` means under any of its usual spellings."""
    word = _word(name)
    singular = word.removesuffix("s") if len(word) > 3 else word  # `hs` is not the plural of `h`
    return _AXIS_OF.get(word) or _AXIS_OF.get(singular)


def nearest_axis(name: object, others: Iterable[str] = ()) -> str:
    """The end of an error about an unknown axis. `others` are further names that are valid in its place."""
    if _word(name) in BOTH_LENGTHS:
        return "give q_len and kv_len"
    nearest = difflib.get_close_matches(_word(name), [*_AXIS_OF, *others], n=1)
    return suggest(_AXIS_OF.get(nearest[0], nearest[0]) if nearest else "", [*_READERS, *others])


def axis_named(name: object, others: Iterable[str] = ()) -> str:
    axis = find_axis(name)
    if axis is None:
        raise UsageError(f"unknown axis {name!r}; {nearest_axis(name, others)}")
    return axis


def require_once(axes: Iterable[str]) -> None:
    seen: set[str] = set()
    for axis in axes:
        if axis in seen:
            raise UsageError(f"{axis} is given twice")
        seen.add(axis)
    if "window" in seen and seen.intersection(WINDOW_SIDES):
        raise UsageError("give either window, or window_left and window_right")


def join_window(values: dict[str, Any]) -> dict[str, Any]:
    """Replaces the sides of a window with the window, in place. A side that is not given is open."""
    if "window_left" in values or "window_right" in values:
        values["window"] = values.pop("window_left", OPEN), values.pop("window_right", OPEN)
    return values


def read_value(axis: str, value: object) -> Any:
    try:
        if isinstance(value, dict) or (isinstance(value, list | tuple) and axis != "window"):
            raise UsageError(f"expected one value, got a {type(value).__name__}")
        return _READERS[axis](value)
    except UsageError as error:
        raise UsageError(f"{axis}: {error}") from None


def write_value(value: object) -> str:
    """The text of a value in an id or selector; `read_value` inverts it."""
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


def names_file(axis: str, value: object) -> bool:
    """Whether the value is a user's predicate or tensor file rather than a built-in word."""
    reader = _READERS[axis]
    return isinstance(reader, Choice) and value not in reader.words
