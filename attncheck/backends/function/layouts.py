"""Tensor layouts as text, and the source that goes to and from them.

A layout names the axes in order: batch, sequence, head, dim. Parentheses join axes into one, as in `(bh)sd`; `k` and
`g` are the KV head and the place in its group, instead of `h`; `1` is an axis of size one. A packed tensor is a batch
of one, and a pool of pages a batch of pages, so the same layouts describe them.
"""

import math
import re
from collections.abc import Mapping

from torch import Tensor

from attncheck.errors import UsageError

TENSOR_AXES = "bshd"  # as `Call` has them
LSE_AXES = "bhs"
# What people call some layouts.
_OTHER_NAMES = {
    "thd": "(bs)hd",
    "shd": "(bs)hd",
    "bhd": "(bs)hd",
    "bsd": "(bh)sd",
    "hsd": "(bh)sd",
    "sd": "(bhs)d",
    "ht": "h(bs)",
    "th": "(bs)h",
    "bh": "(bs)h",
}

OUTPUTS = (
    *("bhsd", "bshd", "sbhd", "bs(hd)", "sb(hd)", "(bh)sd", "(bs)hd", "(bs)(hd)", "s(bh)d", "(bhs)d"),
    *("bskgd", "bkgsd"),
)
LSES = ("bhs", "bsh", "(bh)s", "h(bs)", "(bs)h", "sbh", "hbs", "bkgs", "bskg", "(bhs)", "(bsh)")


def parse(text: str, axes: str = TENSOR_AXES) -> str:
    layout = re.sub(r"[\s,*]", "", str(text).lower())
    layout = _OTHER_NAMES.get(layout, layout)
    letters = sorted(_letters(layout))
    if not re.fullmatch(r"(\w|\(\w+\))+", layout) or letters not in (sorted(axes), sorted(axes.replace("h", "kg"))):
        examples = "bshd, bhsd, sbhd, (bh)sd or thd" if axes == TENSOR_AXES else "bhs, bsh, (bh)s or ht"
        raise UsageError(f"unknown layout {text!r}; name each of the axes {', '.join(axes)} once, as in {examples}")
    return layout


def groups(layout: str) -> list[str]:
    """The letters of each of the tensor's axes."""
    return [group.strip("()") for group in re.findall(r"\(\w+\)|\w", layout)]


def _letters(layout: str) -> str:
    return re.sub(r"[()1]", "", layout)


def memory_order(layout: str) -> str:
    """The order, among those that `inputs.store` knows, in which a tensor in this layout is contiguous."""
    order = _letters(layout).replace("k", "h").replace("g", "")
    return order if order in ("bhsd", "sbhd") else "bshd"


def shape(layout: str, sizes: Mapping[str, str]) -> str:
    """Source for the sizes of the axes, given source for the size of each letter."""
    return ", ".join(" * ".join(sizes.get(letter, letter) for letter in group) for group in groups(layout))


def _permuted(source: str, before: str, after: str) -> str:
    order = [before.index(letter) for letter in after]
    moved = [axis for axis, origin in enumerate(order) if axis != origin]
    if len(moved) == 2:
        return f"{source}.transpose({moved[0]}, {moved[1]})"
    return f"{source}.permute({', '.join(map(str, order))})" if moved else source


def into(layout: str, source: str, *, keys: bool = False) -> str:
    """Source for a (B, S, H, D) tensor in the layout. Keys and values are repeated over a group, as views."""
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
    """Source that turns a tensor in the layout into one with `axes`."""
    letters = _letters(layout)
    if letters != layout:
        source += f".reshape({shape(letters, sizes)})"
    if "g" not in layout:
        return _permuted(source, letters, axes)
    head = axes.index("h")
    return _permuted(source, letters, axes.replace("h", "kg")) + f".flatten({head}, {head + 1})"


def read(x: Tensor, layout: str, sizes: Mapping[str, int], axes: str = TENSOR_AXES) -> Tensor | None:
    """What the source from `out_of` computes; None if the tensor does not have the layout's shape."""
    if x.shape != tuple(math.prod(sizes.get(letter, 1) for letter in group) for group in groups(layout)):
        return None
    letters, wanted = _letters(layout), axes.replace("h", "kg") if "g" in layout else axes
    x = x.reshape([sizes[letter] for letter in letters]).permute([letters.index(letter) for letter in wanted])
    return x.reshape([sizes[letter] for letter in axes])
