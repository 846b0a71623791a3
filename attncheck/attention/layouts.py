"""Tensor layouts as text: the one parser for them, and the source that goes to and from them.

A layout names the axes in order: batch, sequence (or `t`, packed tokens), head and dim. Parentheses join axes into
one, as in `(bh)sd`, and `1` is an axis of size one. Grouped heads take two letters: `k` and `g` for the KV head and the
place in its group or, as xformers has it, `g` and `h` for the same two. A packed tensor is a batch of one, and a pool
of pages a batch of pages, so the same layouts describe them.
"""

import math
import re
from collections.abc import Mapping

from torch import Tensor

from attncheck.errors import UsageError

TENSOR_AXES = "bshd"  # as `Call` has them
LSE_AXES = "bhs"
# As xformers, FlashInfer and attncheck's own cases name some layouts.
_OTHER_NAMES = {"bmhk": "bshd", "bmghk": "bsghd", "bmk": "bsd", "nhd": "shd", "hnd": "hsd", "3d": "bsd"}
_OTHER_NAMES |= {"packed": "thd", "varlen": "thd"}
_WORDS = {"b": "batch", "s": "sequence", "t": "token", "k": "KV head", "g": "group", "h": "head", "d": "dim"}

OUTPUTS = (
    *("bhsd", "bshd", "sbhd", "bs(hd)", "sb(hd)", "(bh)sd", "(bs)hd", "(bs)(hd)", "s(bh)d", "(bhs)d"),
    *("bskgd", "bkgsd", "1(bs)hd"),
)
LSES = ("bhs", "bsh", "(bh)s", "h(bs)", "(bs)h", "sbh", "hbs", "bkgs", "bskg", "(bhs)", "(bsh)")


def parse(text: object, axes: str = TENSOR_AXES) -> str:
    """Returns a layout in its normal form, in which grouped heads are `k` and `g`. It may leave axes out."""
    layout = re.sub(r"[\s,*]", "", str(text).lower())
    layout = _OTHER_NAMES.get(layout, layout)
    if "g" in layout and "k" not in layout:
        layout = layout.translate(str.maketrans("gh", "kg")) if "h" in layout else layout.replace("g", "h")
    letters = _letters(layout).replace("t", "s")
    allowed = set(axes.replace("h", "kg") if "g" in letters else axes)
    is_valid = re.fullmatch(r"(\w|\(\w+\))+", layout) and len(set(letters)) == len(letters) and set(letters) <= allowed
    if not is_valid or ("d" in axes) != ("d" in letters):
        examples = "bshd, bhsd, thd or (bh)sd" if axes == TENSOR_AXES else "bhs, bsh, (bh)s or ht"
        raise UsageError(
            f"unknown layout {text!r}; give each axis a letter, as in {examples}:"
            " b(atch), s(equence), t(okens, packed), h(ead), g(roup of heads), d(im)"
        )
    return layout


def with_all_axes(text: object, axes: str = TENSOR_AXES) -> str:
    """Returns the layout with each axis that it leaves out joined to the one that then holds it too."""
    layout = parse(text, axes).replace("t", "s")
    missing = {axis for axis in "bsh" if axis not in layout and not (axis == "h" and "g" in layout)}
    holder, joined = {
        "b": ("h", "(bh)") if layout in ("hsd", "hs") and "t" not in parse(text, axes) else ("s", "(bs)"),
        "s": ("b", "(bs)"),
        "h": ("b", "(bh)"),
        "bh": ("s", "(bhs)"),
    }.get("".join(sorted(missing)), ("", ""))
    if missing and (not holder or "(" in layout):
        raise UsageError(f"the layout {text!r} leaves out too many axes; name each of {', '.join(axes)}")
    return layout.replace(holder, joined) if missing else layout


def one_letter_an_axis(layout: str) -> str:
    """Returns the layout with each joined axis read as one: heads of a batch as sequences, and sequences as tokens."""
    layout = re.sub(r"\(bh\)", "b", layout).replace("(bs)", "t").replace("(bhs)", "s")
    if not layout.isalpha():
        raise UsageError(f"the sizes of the axes in {layout} cannot be told from a tensor; reshape it first")
    return layout


def spelled(layout: str) -> str:
    return f"({', '.join(_WORDS[letter] for letter in layout)})"


def groups(layout: str) -> list[str]:
    """Returns the letters of each of the tensor's axes."""
    return [group.strip("()") for group in re.findall(r"\(\w+\)|\w", layout)]


def _letters(layout: str) -> str:
    return re.sub(r"[()1]", "", layout)


def memory_order(layout: str) -> str:
    """Returns the order, among those that `inputs.store` knows, in which a tensor in this layout is contiguous."""
    order = _letters(layout).replace("k", "h").replace("g", "")
    return order if order in ("bhsd", "sbhd") else "bshd"


def shape(layout: str, sizes: Mapping[str, str]) -> str:
    """Returns source for the sizes of the axes, given source for the size of each letter."""
    return ", ".join(" * ".join(sizes.get(letter, letter) for letter in group) for group in groups(layout))


def _permuted(source: str, before: str, after: str) -> str:
    order = [before.index(letter) for letter in after]
    moved = [axis for axis, origin in enumerate(order) if axis != origin]
    if len(moved) == 2:
        return f"{source}.transpose({moved[0]}, {moved[1]})"
    return f"{source}.permute({', '.join(map(str, order))})" if moved else source


def into(layout: str, source: str, *, keys: bool = False) -> str:
    """Returns source for a (B, S, H, D) tensor in the layout. Keys and values are repeated over a group, as views."""
    axes = TENSOR_AXES
    if "g" in layout:
        axes = "bskgd"
        source += "[:, :, :, None].expand(-1, -1, -1, group, -1)" if keys else ".unflatten(2, (kv_heads, group))"
    source = _permuted(source, axes, _letters(layout))
    for axis, group in enumerate(groups(layout)):
        if len(group) > 1:
            source += f".flatten({axis}, {axis + len(group) - 1})"
        elif group == "1":
            source += f".unsqueeze({axis})"
    return source


def out_of(layout: str, source: str, sizes: Mapping[str, str], axes: str = TENSOR_AXES) -> str:
    """Returns source that turns a tensor in the layout into one with `axes`."""
    letters = _letters(layout)
    if letters != layout:
        source += f".reshape({shape(letters, sizes)})"
    if "g" not in layout:
        return _permuted(source, letters, axes)
    head = axes.index("h")
    return _permuted(source, letters, axes.replace("h", "kg")) + f".flatten({head}, {head + 1})"


def read(x: Tensor, layout: str, sizes: Mapping[str, int], axes: str = TENSOR_AXES) -> Tensor | None:
    """Returns what the source from `out_of` computes; None if the tensor does not have the layout's shape."""
    if x.shape != tuple(math.prod(sizes.get(letter, 1) for letter in group) for group in groups(layout)):
        return None
    letters, wanted = _letters(layout), axes.replace("h", "kg") if "g" in layout else axes
    x = x.reshape([sizes[letter] for letter in letters]).permute([letters.index(letter) for letter in wanted])
    return x.reshape([sizes[letter] for letter in axes])
