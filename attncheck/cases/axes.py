"""The axes of a case, one row each: its values, its default, what it depends on, and how a search moves along it."""

import difflib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from attncheck.cases import moves
from attncheck.cases.moves import Changes
from attncheck.cases.readers import (
    FUNCTION,
    OPEN,
    PATH,
    Choice,
    as_word,
    choice,
    integer_reader,
    number_reader,
    or_off,
    read_flag,
    read_window,
    read_window_side,
)
from attncheck.errors import UsageError, suggest
from attncheck.names import spellings_of

Condition = Callable[[Any], bool]  # on a case


@dataclass(frozen=True)
class Axis:
    """One axis. Its default is part of every id, and never changes."""

    read: Callable[[object], Any]
    default: Any
    # What backends declare and reports count. None: one feature, named as the axis, which any other value has.
    features: Mapping[str, Condition] | None = field(default_factory=dict)
    needs: tuple[Condition, str] | None = None  # without this the axis has no effect, and is reset; and it in words
    conflicts: Sequence[tuple[Condition, str]] = ()  # what contradicts any value but the default, and why
    plainer: Sequence[Any] = ()  # values for shrinking to try, if it cannot return to the default
    smaller: Callable[[Any], Iterable[Changes]] | None = None  # further steps of shrinking, for a size
    is_size: bool = False  # shrinking makes it small, rather than returning it to its default
    is_mode: bool = False  # it changes how a problem is stored or run, and not the answer
    has_diagonal: bool = False  # with any other value, a query's result depends on its position among the keys
    changes_scores: bool = False  # it switches on a score modifier, and reports count it with the others

    def simpler(self, name: str, case: Any) -> Iterator[Changes]:
        """Yields the changes along this axis that make the case simpler, the boldest first."""
        for value in () if self.is_size else (self.default, *self.plainer):
            if getattr(case, name) == value:
                break
            yield {name: value}
        if self.smaller:
            yield from self.smaller(case)


_HALF = ("fp16", "bf16")
_FP32 = "float32 float f32 single"
_E4M3 = "fp8 float8 e4m3fn fp8_e4m3 float8_e4m3 float8_e4m3fn"
_STORAGES = ("dense", "packed", "padded", "gappy", "paged", "packed_paged", "indexed", "left_padded")
_CACHES = ("int4", "int4_g8", "fp8", "e4m3", "int8", "mxfp8", "nvfp4")
_CACHE_BLOCKS = {"mxfp8": 32, "nvfp4": 16}  # channels that share a scale
_WITH_BIAS: tuple[Condition, str] = (lambda c: c.bias != "none", "a bias")
_WITH_PAGES: tuple[Condition, str] = (lambda c: c.paged, "paged storage")
_WITH_LISTS: tuple[Condition, str] = (lambda c: c.index_lists != "none", "index lists")
_NOT_PARTITIONED = ("window", "chunk", "mask", "bias", "alibi", "sinks", "tree", "score_mod", "index_lists")


def _stored_as(storage: str) -> Condition:
    return lambda c: c.storage == storage


def _cached_as(family: str) -> Condition:
    return lambda c: c.cache.partition("_")[0] == family


def _matrix_features(axis: str) -> dict[str, Condition]:
    """Returns the features of a mask or a bias. Few kernels take one where sequences are not rows of a batch."""
    return {
        axis: lambda c: getattr(c, axis) != "none",
        f"ragged_{axis}": lambda c: getattr(c, axis) != "none" and c.storage not in ("dense", "padded"),
    }


# In the order of a case id and of the arguments of `Case`, so a new row goes last. docs/configs.md describes each.
AXES: dict[str, Axis] = {
    "dtype": Axis(
        choice(
            "fp32 fp16 bf16 e4m3 e5m2 e4m3fnuz e5m2fnuz fp64",
            fp32=_FP32,
            fp16="float16 half f16",
            bf16="bfloat16",
            e4m3=_E4M3,
            e4m3fnuz="fp8_e4m3fnuz float8_e4m3fnuz",
            e5m2fnuz="fp8_e5m2fnuz float8_e5m2fnuz",
            fp64="float64 double f64",
            e5m2="fp8_e5m2 float8_e5m2",
        ),
        "fp32",
        plainer=("fp16",),
    ),
    "batch": Axis(integer_reader(0), 1, is_size=True, smaller=moves.lower("batch")),
    "q_len": Axis(integer_reader(0), 128, is_size=True, smaller=moves.fewer_queries),
    "kv_len": Axis(integer_reader(0), 128, is_size=True, smaller=moves.fewer_keys),
    "heads": Axis(integer_reader(1), 1, is_size=True, smaller=moves.fewer_heads),
    "kv_heads": Axis(
        integer_reader(1),
        0,  # as `heads`
        {"gqa": lambda c: c.group > 1},
        conflicts=[(lambda c: c.heads % c.kv_heads != 0, "kv_heads must divide heads")],
        is_size=True,
    ),
    "dim": Axis(integer_reader(1, 4096), 32, is_size=True, smaller=moves.narrower_heads),
    "v_dim": Axis(
        integer_reader(1, 4096),
        0,  # as `dim`
        {"v_dim": lambda c: c.v_dim != c.dim, "empty": lambda c: c.empty},
        is_size=True,
        smaller=moves.narrower_values,
    ),
    "causal": Axis(
        # `true` is resolved by Case, which knows whether the lengths make the alignment matter.
        choice(
            "none top_left bottom_right true",
            none="0",
            top_left="upper_left",
            bottom_right="lower_right",
            true="yes on 1",
        ),
        "none",
        {
            "causal": lambda c: c.causal != "none",
            # The alignment matters only where lengths differ. Without `causal`, a diagonal is aligned bottom-right.
            "top_left": lambda c: not c.square and c.causal == "top_left",
            "bottom_right": lambda c: not c.square and c.causal != "top_left" and c.has_diagonal,
        },
        plainer=("top_left",),
        has_diagonal=True,
    ),
    "window": Axis(read_window, (OPEN, OPEN), None, smaller=moves.narrower_window, has_diagonal=True),
    "chunk": Axis(or_off(integer_reader(0), 0), 0, None, smaller=moves.lower("chunk"), has_diagonal=True),
    "mask": Axis(
        choice("none random scattered padding leading rows prefix documents dilated", file=FUNCTION),
        "none",
        _matrix_features("mask"),
    ),
    "scale": Axis(or_off(number_reader(), None), None, None),
    "bias": Axis(
        choice("none bhqk b1qk 1hqk 11qk b11k 1h1k", bhqk="full true yes on"),
        "none",
        _matrix_features("bias"),
        plainer=("11qk",),
        changes_scores=True,
    ),
    "bias_dtype": Axis(choice("input fp32", fp32=_FP32, input="same"), "input", needs=_WITH_BIAS),
    "bias_layout": Axis(choice("contiguous permuted"), "contiguous", needs=_WITH_BIAS, is_mode=True),
    "bias_inf": Axis(read_flag, False, needs=_WITH_BIAS),
    "bias_grad": Axis(read_flag, False, None, needs=_WITH_BIAS),
    "alibi": Axis(
        choice("none head batch", head="true yes on"),
        "none",
        None,
        plainer=("head",),
        has_diagonal=True,
        changes_scores=True,
    ),
    "softcap": Axis(or_off(number_reader(0), 0.0), 0.0, None, changes_scores=True),
    "sinks": Axis(read_flag, False, None, changes_scores=True),
    "storage": Axis(
        choice(" ".join(_STORAGES), packed="varlen"),
        "dense",
        {storage: _stored_as(storage) for storage in _STORAGES},
        conflicts=[
            (lambda c: c.empty, "only dense storage has empty tensors; lengths=empty empties sequences"),
            (lambda c: c.lengths == "empty" and c.batch < 2, "lengths=empty needs a batch of 2"),
            (lambda c: c.pages == "shared" and c.batch < 2, "pages=shared needs a batch of 2"),
            (lambda c: c.pages == "shared" and c.descale == "head", "shared pages share their descale"),
        ],
        plainer=("padded", "packed", "paged"),
    ),
    "lengths": Axis(
        choice("ragged full uneven empty extend"),
        "ragged",
        needs=(lambda c: c.storage != "dense", "a storage other than dense"),
        conflicts=[(lambda c: c.lengths == "extend" and c.q_len > c.kv_len, "lengths=extend needs q_len <= kv_len")],
    ),
    "page_size": Axis(integer_reader(1), 16, needs=_WITH_PAGES, smaller=moves.smaller_pages),
    "pages": Axis(choice("shuffled ordered shared"), "shuffled", needs=_WITH_PAGES),
    "cache": Axis(
        choice(" ".join(("none", *_CACHES))),
        "none",
        {f"{family}_cache": _cached_as(family) for family in (word.partition("_")[0] for word in _CACHES)},
        conflicts=[
            (lambda c: c.dtype not in _HALF, "a quantised cache needs fp16 or bf16 inputs"),
            (lambda c: c.storage == "packed", "a cache is not packed; use gappy storage"),
            (
                lambda c: (
                    c.cache.startswith("int4")
                    and (c.dim != c.v_dim or c.dim % (64 if c.cache == "int4_g8" else 8) != 0)
                ),
                "an int4 cache needs v_dim equal to dim, and whole words of 8 channels in each group",
            ),
            (
                lambda c: math.gcd(c.dim, c.v_dim) % _CACHE_BLOCKS.get(c.cache, 1) != 0,
                "dim and v_dim must be whole blocks: 32 channels for mxfp8, and 16 for nvfp4",
            ),
            (lambda c: c.layout not in ("contiguous", "bshd", "bhsd"), "a quantised cache is stored contiguously"),
        ],
    ),
    "descale": Axis(
        choice("tensor head amax none"),
        "tensor",
        {"descale": lambda c: c.fp8 and c.descale != "none"},
        needs=(lambda c: c.fp8, "an fp8 dtype"),
    ),
    "quantize": Axis(
        choice("none e4m3", e4m3=_E4M3),
        "none",
        None,
        conflicts=[
            (lambda c: c.dtype not in _HALF, "quantising inside the kernel needs fp16 or bf16 inputs"),
            (
                lambda c: c.cache != "none" or c.storage not in ("dense", "packed"),
                "quantising inside the kernel needs plain dense or packed keys",
            ),
        ],
    ),
    "layout": Axis(
        choice(
            "contiguous bshd bhsd sbhd 3d 5d qkv sliced broadcast v_transposed strided unaligned"
            " huge_batch huge_seq huge_head"
        ),
        "contiguous",
        conflicts=[
            (lambda c: c.layout == "broadcast" and c.kv_heads < 2, "layout=broadcast needs 2 KV heads"),
            (lambda c: c.layout == "broadcast" and c.descale == "head", "broadcast heads share their descale"),
            (lambda c: c.layout in ("3d", "5d") and c.storage != "dense", "the 3-D and 5-D forms are dense"),
            (lambda c: c.layout == "3d" and c.group > 1, "the 3-D form has no grouped heads"),
            (lambda c: c.layout == "qkv" and c.dim != c.v_dim, "layout=qkv needs v_dim equal to dim"),
            (lambda c: c.layout.startswith("huge") and c.empty, "an empty tensor has no offsets"),
        ],
        is_mode=True,
    ),
    "do_layout": Axis(choice("contiguous permuted strided broadcast"), "contiguous", is_mode=True),
    "values": Axis(
        choice(
            "normal normal3 uniform peaked outliers low negative large rising sink equal_keys repeated one_hot"
            " alternating huge",
            file=PATH + r"\.(safetensors|pt|npz)",
        ),
        "normal",
    ),
    "dropout": Axis(
        or_off(number_reader(0, 1), 0.0),
        0.0,
        None,
        conflicts=[
            (
                lambda c: c.paged or c.cache != "none" or c.storage in ("indexed", "left_padded"),
                "caches are for inference, dropout for training",
            )
        ],
    ),
    "deterministic": Axis(read_flag, False, is_mode=True),
    "splits": Axis(or_off(integer_reader(0, 1024), 0), 0, None, plainer=(2,), is_mode=True),
    "seed": Axis(integer_reader(0, 2**63 - 1), 0),
    "tree": Axis(
        choice("none random shared binary"),
        "none",
        None,
        conflicts=[(lambda c: c.causal == "top_left" and not c.square, "the drafts of a tree are the last keys")],
        has_diagonal=True,
    ),
    "score_mod": Axis(choice("none relative bent", file=FUNCTION), "none", None, changes_scores=True),
    "shared_kv": Axis(
        read_flag,
        False,
        None,
        conflicts=[
            (lambda c: c.v_dim > c.dim, "shared_kv takes V from K's channels, so v_dim is at most dim"),
            (lambda c: c.layout in ("qkv", "v_transposed"), "a shared V has no layout of its own"),
            (lambda c: c.cache.startswith(("int4", "nvfp4")), "a packed row cannot be cut into K and V"),
            (lambda c: c.dropout > 0, "shared K and V are not judged under dropout"),
        ],
    ),
    "index_lists": Axis(
        choice("none shared kv_head", shared="true yes on"),
        "none",
        None,
        conflicts=[
            (lambda c: c.empty, "an empty tensor has no index lists"),
            (lambda c: c.dropout > 0, "index lists are not judged under dropout"),
        ],
        plainer=("shared",),
    ),
    "topk": Axis(integer_reader(1), 16, needs=_WITH_LISTS, smaller=moves.shorter_lists),
    "list_block": Axis(integer_reader(1), 1, None, needs=_WITH_LISTS),
    "list_order": Axis(
        choice("shuffled sorted repeats future"),
        "shuffled",
        needs=_WITH_LISTS,
        conflicts=[(lambda c: c.list_order == "future" and c.causal == "none", "list_order=future needs causal")],
    ),
    "list_holes": Axis(choice("end anywhere rows"), "end", needs=_WITH_LISTS, plainer=("anywhere",)),
    "list_invalid": Axis(choice("negative past"), "negative", needs=_WITH_LISTS, is_mode=True),
    "append": Axis(
        read_flag,
        False,
        None,
        conflicts=[
            (lambda c: c.storage in ("dense", "packed"), "append needs a cache: padded, gappy or paged keys"),
            (
                lambda c: c.lengths not in ("extend", "full") or c.q_len > c.kv_len,
                "append needs a key for each query: lengths=extend or full, and q_len <= kv_len",
            ),
            (lambda c: c.causal == "top_left" and not c.square, "the queries of an append stand at the last keys"),
            (lambda c: c.pages == "shared" or c.layout == "broadcast", "shared memory is not written"),
            (lambda c: c.fp8 or c.cache != "none", "new keys are not quantised"),
            (lambda c: c.dropout > 0, "caches are for inference, dropout for training"),
        ],
    ),
    "rope": Axis(
        choice("none interleaved halves", interleaved="gptj", halves="neox"),
        "none",
        None,
        needs=(lambda c: c.append, "append"),
        conflicts=[
            (
                lambda c: c.rotated_channels % 2 or not 0 < c.rotated_channels <= c.dim - c.shared_kv * c.v_dim,
                "RoPE turns an even number of K's channels, and none of a shared V",
            ),
            (lambda c: c.tree != "none", "the positions of a tree's drafts are not in order"),
            (lambda c: c.storage == "left_padded", "libraries differ on whether padding counts in a position"),
        ],
    ),
    "rope_dim": Axis(integer_reader(0, 4096), 0, needs=(lambda c: c.rope != "none", "rope")),
    "partition": Axis(
        choice("none ring zigzag strided", strided="striped"),
        "none",
        None,
        conflicts=[
            (
                lambda c: c.storage != "dense" or c.kv_len < 2 * c.ranks or c.empty or c.dropout > 0,
                "a partition needs dense storage, two keys for each rank, and no dropout",
            ),
            (
                lambda c: c.causal != "none" and not (c.square or (c.q_len, c.causal) == (1, "bottom_right")),
                "a causal partition needs as many queries as keys, or one step of decode",
            ),
            (
                lambda c: any(getattr(c, axis) != DEFAULTS[axis] for axis in _NOT_PARTITIONED),
                "a partition takes no sink, and no option but the causal mask that depends on positions",
            ),
        ],
        is_mode=True,
    ),
    "ranks": Axis(integer_reader(2, 64), 4, needs=(lambda c: c.partition != "none", "a partition"), plainer=(2,)),
    "layout_of": Axis(
        choice("all q k v kv out mask table"),
        "all",
        {"out_buffer": lambda c: c.layout_of == "out"},
        needs=(lambda c: c.layout != "contiguous", "a layout"),
        conflicts=[
            (
                lambda c: c.layout in ("3d", "5d", "qkv", "broadcast", "v_transposed"),
                "this layout is not that of one tensor",
            ),
            (lambda c: c.shared_kv and c.layout_of in ("v", "kv"), "a shared V has no layout of its own"),
            (
                lambda c: c.layout_of == "mask" and (c.mask == c.bias == "none" or c.bias_layout != "contiguous"),
                "layout_of=mask needs a mask, or a bias without a layout of its own",
            ),
            (
                lambda c: c.layout_of == "table" and not (c.paged or c.index_lists != "none"),
                "layout_of=table needs a page table or index lists",
            ),
            (
                lambda c: c.layout_of == "table" and c.layout not in ("sliced", "strided", "unaligned"),
                "a table is sliced, strided or unaligned",
            ),
        ],
        is_mode=True,
    ),
}
DEFAULTS: dict[str, Any] = {name: axis.default for name, axis in AXES.items()}
# The axes whose value may be a user's file.
FILE_AXES = tuple(name for name, axis in AXES.items() if isinstance(axis.read, Choice) and axis.read.file)

# Configs and ids may give the sides of a window apart; `join_window` makes them one axis again.
WINDOW_SIDES = ("window_left", "window_right")
_READERS = {name: axis.read for name, axis in AXES.items()} | dict.fromkeys(WINDOW_SIDES, read_window_side)
BOTH_LENGTHS = ("seqlen", "seq_len", "seqlens", "seq_lens")  # in a grid: one length for queries and keys
_AXIS_OF = spellings_of(_READERS)


def find_axis(name: object) -> str | None:
    """Returns the axis, or side of a window, that `name` means under any of its usual spellings."""
    word = as_word(name)
    if word in BOTH_LENGTHS:
        return None
    singular = word.removesuffix("s") if len(word) > 3 else word  # `hs` is not the plural of `h`
    return _AXIS_OF.get(word) or _AXIS_OF.get(singular)


def nearest_axis(name: object, others: Iterable[str] = ()) -> str:
    """Returns the end of an error about an unknown axis. `others` are further names that are valid in its place."""
    if as_word(name) in BOTH_LENGTHS:
        return "give q_len and kv_len"
    nearest = difflib.get_close_matches(as_word(name), [*_AXIS_OF, *others], n=1)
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


def words_of(axis: str) -> tuple[str, ...]:
    """Returns the built-in values of an axis that takes words, and nothing for any other axis."""
    reader = _READERS[axis]
    return reader.words if isinstance(reader, Choice) else ()


def names_file(axis: str, value: object) -> bool:
    """Returns whether the value is a user's function or tensor file rather than a built-in word."""
    reader = _READERS[axis]
    return isinstance(reader, Choice) and value not in reader.words
