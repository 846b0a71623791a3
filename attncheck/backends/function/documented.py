"""Reads the shapes that a function's comments, docstring and code give its parameters, which guide probing."""

import re
from collections.abc import Iterator

from attncheck.backends.function.binding import Binding

HEADS = re.compile(r"h|h_?[qk]\w*|[nq]_?h|\w*heads?(_(?!dim|size)\w+)?", re.IGNORECASE)
_BATCH = re.compile(r"b|bsz?|batch(_size)?", re.IGNORECASE)
_SHAPE = re.compile(r"[\[(]([\w *+/]+(?:,[\w *+/]+){2,4})[\])]")
_NEXT_ENTRY = re.compile(r"\n\s*\w+(?: \(.*\))?:")
_UNPACKING = re.compile(r"^\s*\(?\s*\w+, *(\w+), *(\w+), *\w+\s*\)? *= *\w+\.(?:shape|size\(\))\s*$", re.MULTILINE)
_BLOCK_SPARSE = re.compile(r"block.spars|selected blocks", re.IGNORECASE)
# By the number of axes, and the place of the heads among them.
_LAYOUTS = {(4, 1): "bhsd", (4, 2): "bshd", (3, 0): "h(bs)d", (3, 1): "(bs)hd"}


def _shapes(binding: Binding, role: str) -> Iterator[list[str]]:
    """Yields the axes of each shape that follows the parameter's name, as in `q: Tensor,  # [B, S, H, D]`."""
    source = binding.target.source
    if role not in binding:
        return
    for name in re.finditer(rf"^[ \t#*-]*`?{binding[role].name}`?(?=\s*[:(,])", source, re.MULTILINE):
        entry = _NEXT_ENTRY.split(source[name.end() :], 1)[0].split("\n")[:2]
        for shape in _SHAPE.findall(entry[0] if entry[0].rstrip()[-1:] != ":" else " ".join(entry)):
            yield [axis.strip() for axis in shape.split(",")]


def _axes(binding: Binding, role: str) -> list[str]:
    """Returns the first of its shapes that has an axis for the heads."""
    return next((axes for axes in _shapes(binding, role) if any(map(HEADS.fullmatch, axes))), [])


def layout_of(binding: Binding, role: str) -> str:
    """Returns the documented layout of a tensor, or ""."""
    axes = [axis for axis in _axes(binding, role) if axis != "2"]
    heads = next((place for place, axis in enumerate(axes) if HEADS.fullmatch(axis)), -1)
    return _LAYOUTS.get((len(axes), heads), "")


def kv_join(binding: Binding) -> str:
    """Returns how K and V are documented to share their tensor, as a value of the convention `kv_join`, or ""."""
    axes = _axes(binding, "kv")
    if "2" in axes[:3]:
        return ("first", "second", "tokens")[axes.index("2")]
    return "channels" if axes and re.search(r"\b2 ?\*|\* ?2\b", axes[-1]) else ""


def lists_blocks(binding: Binding) -> bool:
    """Returns whether the entries of the index lists are said to be blocks of keys."""
    return "block" in binding["index_lists"].name or bool(_BLOCK_SPARSE.search(binding.target.source))


def layout_in_source(binding: Binding) -> str:
    """Returns the layout that the names in a line such as `B, H, S, D = q.shape` spell out, or ""."""
    for second, third in _UNPACKING.findall(binding.target.source):
        if bool(HEADS.fullmatch(second)) != bool(HEADS.fullmatch(third)):
            return "bhsd" if HEADS.fullmatch(second) else "bshd"
    return ""


def indexed_rank(binding: Binding, role: str) -> int:
    """Returns the fewest axes that a tensor can have, from calls such as `q.stride(2)` in the function's source."""
    name = binding[role].name
    indexed = re.findall(rf"\b{name}\.(?:stride\(|size\(|shape\[)(\d)", binding.target.source)
    return 1 + max(map(int, indexed), default=-1)


def keywords_read(binding: Binding) -> list[str]:
    """Returns the options that the function takes out of its `**kwargs`, and that nobody has given or declared."""
    catch_all = next((p.name for p in binding.target.parameters if p.kind == p.VAR_KEYWORD), None)
    read = re.findall(rf"""\b{catch_all}(?:\.get\(|\.pop\(|\[)\s*["'](\w+)["']""", binding.target.source)
    return [name for name in dict.fromkeys(read) if all(slot.name != name for slot in binding.slots)]


def has_headless_kv(binding: Binding) -> bool:
    """Returns whether index lists choose among keys (B, S, D), which have no axis for their one head."""
    if not ("kv" in binding and "q" in binding and binding.requires("index_lists")):
        return False
    is_said = any(len(axes) == 3 and _BATCH.fullmatch(axes[0]) for axes in _shapes(binding, "kv"))
    return is_said or (indexed_rank(binding, "kv") == 3 and bool(layout_in_source(binding)))
