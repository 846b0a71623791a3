"""Which combinations of axes mean something."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attncheck.cases.case import Case

_HALF = ("fp16", "bf16")

# Axes that have an effect only where a condition on one other axis holds, and that condition in words.
IDLE_UNLESS: list[tuple[tuple[str, ...], Callable[[Case], bool], str]] = [
    (("bias_dtype", "bias_layout", "bias_inf", "bias_grad"), lambda c: c.bias != "none", "a bias"),
    (("lengths",), lambda c: c.storage != "dense", "a storage other than dense"),
    (("page_size", "pages"), lambda c: c.paged, "paged storage"),
    (("descale",), lambda c: c.fp8, "an fp8 dtype"),
]

# For an axis, what contradicts any value but its default. Plain cases thus pass few rules, which planning needs.
NONSENSE: dict[str, list[tuple[Callable[[Case], bool], str]]] = {
    "kv_heads": [(lambda c: c.heads % c.kv_heads != 0, "kv_heads must divide heads")],
    "storage": [
        (
            lambda c: c.storage != "padded" and (c.mask != "none" or c.bias != "none"),
            "a mask or bias tensor needs dense or padded storage",
        ),
        (lambda c: c.empty, "only dense storage has empty tensors; lengths=empty empties sequences"),
        (lambda c: c.lengths == "empty" and c.batch < 2, "lengths=empty needs a batch of 2"),
        (lambda c: c.pages == "shared" and c.batch < 2, "pages=shared needs a batch of 2"),
        (lambda c: c.pages == "shared" and c.descale == "head", "shared pages share their descale"),
    ],
    "cache": [
        (lambda c: c.dtype not in _HALF, "a quantised cache needs fp16 or bf16 inputs"),
        (lambda c: c.storage == "packed", "a cache is not packed; use gappy storage"),
        (
            lambda c: c.cache != "fp8" and (c.dim != c.v_dim or c.dim % (64 if c.cache == "int4_g8" else 8) != 0),
            "an int4 cache needs v_dim equal to dim, and whole words of 8 channels in each group",
        ),
        (lambda c: c.layout not in ("contiguous", "bshd", "bhsd"), "a quantised cache is stored contiguously"),
    ],
    "quantize": [
        (lambda c: c.dtype not in _HALF, "quantising inside the kernel needs fp16 or bf16 inputs"),
        (
            lambda c: c.cache != "none" or c.storage not in ("dense", "packed"),
            "quantising inside the kernel needs plain dense or packed keys",
        ),
    ],
    "dropout": [(lambda c: c.paged or c.cache != "none", "caches are for inference, dropout for training")],
    "layout": [
        (lambda c: c.layout == "broadcast" and c.kv_heads < 2, "layout=broadcast needs 2 KV heads"),
        (lambda c: c.layout == "broadcast" and c.descale == "head", "broadcast heads share their descale"),
        (lambda c: c.layout in ("3d", "5d") and c.storage != "dense", "the 3-D and 5-D forms are dense"),
        (lambda c: c.layout == "3d" and c.group > 1, "the 3-D form has no grouped heads"),
        (lambda c: c.layout == "qkv" and c.dim != c.v_dim, "layout=qkv needs v_dim equal to dim"),
        (lambda c: c.layout.startswith("huge") and c.empty, "an empty tensor has no offsets"),
    ],
}
