"""The classes of input that a kernel may fairly leave out. docs/contract.md lists them.

A kernel that accepts such a class and goes wrong on the whole of it has an unchecked limit. Any other fault is a bug.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from attncheck.cases.axes import words_of
from attncheck.cases.case import Case
from attncheck.cases.moves import Changes
from attncheck.cases.selector import Selector

_TILES = (128, 64, 32, 16, 8)
_POWERS_OF_TWO = "8|16|32|64|128|256|512"
_LARGEST_HEADS = (64, 128, 256)


@dataclass(frozen=True)
class FairClass:
    family: str  # the limits of one family are one finding
    words: str  # for the cases in the class
    text: str  # their selector
    # Changes that put a passing case in the class. The first is shared with the rest of the family where it can be,
    # so that one pass clears them all, and the second is as unlike the first as the class allows.
    samples: Sequence[Changes] | Callable[[Case], Sequence[Changes]]
    leave: Callable[[Case], Changes]  # the nearest way out of the class
    is_option: bool = False  # leaving keeps an option on. If that goes wrong too, the option itself has a bug
    every_mode: bool = False  # it must show in every mode, and not only where a causal mask leaves rows empty
    in_part: bool = False  # which of its cases go wrong depends on addresses, so any that is mended by leaving counts
    cause: str = ""  # which such a case must have, so that no other fault is taken for the limit
    shown_by: str = ""  # a selector for one of its faults. The other samples lie in a narrower class too
    broader: "FairClass | None" = None  # which holds this one, and takes its place if the same cause shows there too

    @cached_property
    def selector(self) -> Selector:
        return Selector(self.text)

    def changes(self, base: Case) -> Sequence[Changes]:
        return self.samples(base) if callable(self.samples) else self.samples


def _to(**changes: object) -> Callable[[Case], Changes]:
    return lambda case: changes


def _each(axis: str, *values: object) -> list[Changes]:
    return [{axis: value} for value in values]


def _lengths(*pairs: tuple[int, int]) -> list[Changes]:
    return [{"q_len": q_len, "kv_len": kv_len} for q_len, kv_len in pairs]


def _dims(*dims: int) -> list[Changes]:
    return [{"dim": dim, "v_dim": dim} for dim in dims]


def _squared(case: Case) -> Changes:
    return {"q_len": max(case.q_len, case.kv_len), "kv_len": max(case.q_len, case.kv_len), "lengths": "full"}


def filled(case: Case) -> Changes:
    """Returns the changes after which no tensor is empty and every query sees a key."""
    lengths = {"q_len": case.q_len or 1, "kv_len": max(case.q_len, case.kv_len, 1), "lengths": "full"}
    return (
        lengths
        | {"list_holes": "end"}
        | {"batch": case.batch or 1, "mask": "none" if case.mask == "none" else "padding", "bias_inf": False}
    )


_MORE_QUERIES = _lengths((256, 128), (128, 64), (2, 1), (129, 128), (40, 12))


def _unequal_lengths() -> Iterator[FairClass]:
    unequal = [*_lengths((128, 256), (64, 32), (64, 128), (127, 128)), *_MORE_QUERIES]
    yield FairClass("lengths", "several queries", "q_len>1", _each("q_len", 128, 2, 17), _to(q_len=1))
    yield FairClass("lengths", "unequal lengths", "queries!=keys", [*unequal, *_lengths((1, 128))], _squared)
    yield FairClass("lengths", "unequal lengths, but for one query", "queries!=keys,q_len>1", unequal, _squared)
    yield FairClass("lengths", "more queries than keys", "queries>keys", _MORE_QUERIES, _squared, every_mode=True)


def _emptiness() -> Iterator[FairClass]:
    """Yields the classes with rows that see no key. Under a causal mask, more queries than keys make such rows."""
    no_keys: Changes = {"lengths": "empty", "batch": 2}
    masked: list[Changes] = [{"mask": "rows"}, {"mask": "rows", "q_len": 40, "kv_len": 40}]
    windowed = [lengths | {"window": (16, 16)} for lengths in _MORE_QUERIES[:2]]
    above = [*_MORE_QUERIES[:2], *windowed, *_MORE_QUERIES[2:]]
    mixed = [above[0], masked[0], *above[1:], masked[1]]
    words = "rows without keys"
    every = FairClass("empty", words, "empty_rows=true", [*mixed[:2], no_keys, *mixed[2:]], filled)
    some = partial(FairClass, "empty", words, leave=filled, broader=every)
    yield every
    yield some("empty_rows=true,keys>0", mixed)
    yield some("empty_rows=true,mask!=none", masked)
    yield some("empty_rows=true,queries>keys", above)
    yield FairClass("lengths", "more queries than keys", "queries>keys", _MORE_QUERIES, _squared)
    # A tile of queries without any key is often skipped, and right by chance.
    odd = [*_lengths((2, 1), (40, 12)), _lengths((160, 96))[0] | {"window": (3, -1)}]
    yield some("empty_rows=true,queries>keys", odd, in_part=True, cause="empty_rows")
    yield FairClass("empty", words, "list_holes=rows", _each("list_holes", "rows"), _to(list_holes="anywhere"))
    yield FairClass("empty", "empty sequences", "lengths=empty", [no_keys, no_keys | {"batch": 4}], filled)
    for axis in ("kv_len", "q_len", "batch"):
        yield FairClass("empty", "empty tensors", f"{axis}=0", _each(axis, 0), filled)


def _broadcasts() -> Iterator[FairClass]:
    """Yields the classes in which a mask or a bias has size one along an axis. The first kinds hide no whole row."""
    lacking = (
        ("heads", "heads", "scattered|padding|prefix|leading|rows|documents", "b1qk|11qk|b11k"),
        ("batch", "sequences", "prefix|dilated|leading", "1hqk|11qk|1h1k"),
        ("q_len", "queries", "padding", "b11k|1h1k"),
    )
    for size, axis, *kinds in lacking:
        for option, full, own in zip(("mask", "bias"), ("random", "bhqk"), kinds, strict=True):
            samples = [each | {"batch": 2} for each in _each(option, *own.split("|")[:2])]
            words, text = f"a mask or bias that is broadcast over {axis}", f"{option}={own},{size}>1"
            yield FairClass("broadcast", words, text, samples, _to(**{option: full}), is_option=True)


def _partial_tiles(field: str, axis: str, tile: int) -> FairClass:
    def whole(case: Case) -> Changes:
        return {name: -(-getattr(case, name) // tile) * tile for name in ("q_len", "kv_len")} | {"lengths": "full"}

    # One key of padding hardly shows on normal values. On low scores it takes most of the weight.
    sizes = [(size, "normal") for size in (129, tile // 2, tile + tile // 2, 5, 2 * tile + 3)] + [(tile - 1, "low")]
    alone: list[Changes] = [{axis: size, "values": values} for size, values in sizes]
    both: list[Changes] = [{"q_len": size, "kv_len": size, "values": values} for size, values in sizes]
    samples = [alone[0], both[1], *alone[1:], both[0], *both[2:]]
    return FairClass("tiles", f"a partial tile of {field}", f"{field}%{tile}!=0", samples, whole)


def _head_sizes() -> Iterator[FairClass]:
    usual = _to(dim=64, v_dim=64)
    odd = "a head size that is no"
    yield FairClass("head size", f"{odd} power of two", f"dim!={_POWERS_OF_TWO}", _dims(72, 48, 96, 24, 7), usual)
    yield FairClass("head size", f"{odd} multiple of 16", "dim%16!=0", _dims(72, 24, 40, 7), usual)
    yield FairClass("head size", f"{odd} multiple of 8", "dim%8!=0", _dims(7, 36, 20, 63), usual)
    yield FairClass("head size", "a head size under 16", "dim<16", _dims(7, 8, 12), usual)
    for most in _LARGEST_HEADS:
        samples = _dims(*dict.fromkeys((max(2 * most, 256), most + 16, 2 * most)))
        yield FairClass("head size", f"a head size over {most}", f"dim>{most}", samples, usual)


def _other_v_dims(base: Case) -> list[Changes]:
    return _each("v_dim", base.dim // 2 or 3, 2 * base.dim)


def _layouts() -> Iterator[FairClass]:
    plain = _to(layout="contiguous")
    not_contiguous = partial(FairClass, "strides", leave=plain, shown_by="layout!=strided")
    # One of the two orders is the kernel's own, in which a tensor is contiguous.
    for own, others in (("", ("bshd", "bhsd")), ("|bshd", ("bhsd",)), ("|bhsd", ("bshd",))):
        # With one sequence, a kernel that takes its batch as tokens gets a view of these, and not a copy.
        samples = [each | {"batch": 1} for each in _each("layout", "sliced", *others, "strided")]
        yield not_contiguous("tensors that are not contiguous", f"layout!=contiguous|unaligned{own}", samples)
    # A cache of one head is contiguous in either order, so the classes above pass if only q's strides are followed.
    samples = [each | {"shared_kv": True, "layout": "sliced"} for each in _each("layout_of", "k", "all")]
    text = "shared_kv=true,layout=sliced|sbhd,layout_of=all|kv|k|v"
    yield not_contiguous("a latent cache that is not contiguous", text, samples)
    for layout in ("strided", "v_transposed"):
        yield FairClass("strides", "a last stride other than 1", f"layout={layout}", [{"layout": layout}], plain)
    for tensor, words in (("out", "an output buffer"), ("mask", "a mask"), ("table", "a table")):
        chosen: Changes = {"layout_of": tensor} | ({"mask": "random"} if tensor == "mask" else {})
        sliced, strided = (chosen | {"layout": layout} for layout in ("sliced", "strided"))
        yield not_contiguous(f"{words} that is not contiguous", f"layout_of={tensor}", [sliced, strided])
        text = f"layout=strided,layout_of={tensor}"
        yield FairClass("strides", "a last stride other than 1", text, [strided], plain)
    unaligned = _each("layout", "unaligned")
    yield FairClass("alignment", "unaligned tensors", "layout=unaligned", unaligned, plain, in_part=True)
    for layout in ("huge_batch", "huge_seq", "huge_head"):
        # From three on, a stride fits in 32 bits and only its product with the index overflows.
        far: Changes = {"layout": layout, "batch": 3}
        samples = [far, far | {"q_len": 20, "kv_len": 20}, far | {"q_len": 1, "kv_len": 40}, {"layout": layout}]
        samples.append({"layout": layout, "batch": 1, "q_len": 129, "kv_len": 129})
        yield FairClass("offsets", "offsets past 2^31", f"layout={layout}", samples, plain, in_part=True)


def _options() -> Iterator[FairClass]:
    for text, scales in (("scale<0", (-0.3, -1.0)), ("scale=0", (0.0,))):
        words = "a scale that is not positive"
        yield FairClass("scale", words, text, _each("scale", *scales), _to(scale=0.3), is_option=True)
    windows = _each("window", (16, 0), (9, 9), (3, -1), (20, 9), (-1, 5))
    words = "a window without a causal mask"
    yield FairClass("window", words, "window!=none,causal=none", windows, _to(causal="bottom_right"), is_option=True)
    slopes: list[Changes] = [{"alibi": "head"}, {"alibi": "head", "q_len": 40, "kv_len": 40}]
    words = "ALiBi without a causal mask"
    yield FairClass("alibi", words, "alibi!=none,causal=none", slopes, _to(causal="bottom_right"), is_option=True)
    slopes = [{"alibi": "batch", "batch": batch} for batch in (2, 3)]
    yield FairClass("alibi", "slopes for each sequence", "alibi=batch", slopes, _to(alibi="head"), is_option=True)
    descales = [heads | {"dtype": "e4m3", "descale": "head"} for heads in (_GROUPS[0], {"heads": 3, "kv_heads": 3})]
    words = "a descale for each head"
    yield FairClass("descale", words, "descale=head", descales, _to(descale="tensor"), is_option=True)


def _page_sizes() -> Iterator[FairClass]:
    usual, powers = _to(page_size=16), f"page_size!=1|2|4|{_POWERS_OF_TWO}|1024"
    several = [{"page_size": size, "kv_len": 128} for size in (48, 24, 80, 5)]  # one page alone hides the size
    yield FairClass("page size", "pages that are no power of two", powers, several, usual)
    yield FairClass("page size", "pages of under 16 keys", "page_size<16", _each("page_size", 1, 8, 4), usual)


def _listing(*samples: Changes) -> Callable[[Case], Sequence[Changes]]:
    """Returns the samples around a case, with index lists switched on if it has none."""
    return lambda base: [
        ({"index_lists": "shared", "topk": 32} if base.index_lists == "none" else {}) | s for s in samples
    ]


def _index_lists() -> Iterator[FairClass]:
    lists = partial(FairClass, "lists", is_option=True)
    holes = _listing({"list_holes": "anywhere"})
    yield lists("holes before the end of a list", "list_holes=anywhere|rows", holes, _to(list_holes="end"))
    short = _listing({"list_invalid": "past", "q_len": 1, "kv_len": 3})  # so that the lists have holes
    yield lists("holes that are an index past the pool", "list_invalid=past", short, _to(list_invalid="negative"))
    for order, words in (("repeats", "repeated entries"), ("future", "entries past the causal diagonal")):
        yield lists(words, f"list_order={order}", _listing({"list_order": order}), _to(list_order="shuffled"))


def _latent_heads() -> FairClass:
    samples: list[Changes] = [{"shared_kv": True, "heads": h, "kv_heads": kv} for h, kv in ((4, 2), (3, 3), (32, 2))]
    words = "shared K and V in several heads"
    return FairClass("latent", words, "shared_kv=true,kv_heads>1", samples, _to(kv_heads=1), is_option=True)


_GROUPS = [{"heads": heads, "kv_heads": kv_heads} for heads, kv_heads in ((4, 2), (4, 1), (6, 2), (2, 1))]

# In the order in which they are examined: within a family from broad to narrow, and lengths before what uses them.
FAIR_CLASSES: tuple[FairClass, ...] = (
    *(
        FairClass("dtype", dtype, f"dtype={dtype}", _each("dtype", dtype), _to(dtype="fp16"))
        for dtype in words_of("dtype")
    ),
    *_unequal_lengths(),
    *(
        _partial_tiles(field, axis, tile)
        for field, axis in (("keys", "kv_len"), ("queries", "q_len"))
        for tile in _TILES
    ),
    *_broadcasts(),
    *_emptiness(),
    FairClass("groups", "grouped heads", "group>1", _GROUPS, lambda case: {"kv_heads": case.heads}),
    _latent_heads(),
    *_head_sizes(),
    FairClass("v_dim", "another head size for V", "v_dim!=dim", _other_v_dims, lambda case: {"v_dim": case.dim}),
    *_page_sizes(),
    *_options(),
    *_index_lists(),
    *_layouts(),
)
