"""What probing found, as text: it goes into reports, and comes back from them so that probing can be skipped."""

from __future__ import annotations

import re
from collections.abc import Mapping

from attncheck.attention import layouts
from attncheck.backends.function.roles import MATRIX_ROLES, ROLES
from attncheck.cases import Case, Selector
from attncheck.errors import UsageError

CRASHED = "crashed"  # as the value of "probe": probing killed or hung a worker

# How a tensor over queries and keys is read: True is visible; it is added; by its dtype; 1.0 is visible; True is
# hidden. "none": the parameter takes something else, and is left alone.
_MATRIX_KINDS = ("bool", "additive", "both", "ones", "hidden", "none")
# 4-D with axes of size one; else the axes that it has, at full size.
MATRIX_SHAPES = ("broadcast", "bhqk", "bqk", "qk", "hqk", "bk")

# The values of each convention. The first holds until another is found.
WORDS: dict[str, tuple[str, ...]] = {
    "causal": ("top_left", "bottom_right", "square"),  # "square": it refuses lengths that differ
    "always_causal": ("no", "yes"),
    "prescaled_q": ("no", "yes"),  # it applies no scale, since its callers scale q
    "head_groups": ("consecutive", "round_robin"),  # query head h reads KV head h // group, or h % kv_heads
    # "pair_of_none": an open side is None, not -1. "width": both sides and the diagonal.
    "window": ("pair", "pair_of_none", "left", "keys", "width", "none"),
    "window_zero": ("window", "off"),  # what a side of 0 means
    "window_reach": ("causal", "diagonal", "symmetric", "open"),  # to the right, of a window that is one number
    **dict.fromkeys(MATRIX_ROLES, _MATRIX_KINDS),
    **{f"{role}_shape": MATRIX_SHAPES for role in MATRIX_ROLES},
    **{f"idle_{name}": role.idle for name, role in ROLES.items() if role.idle},
    "padded_end": ("tensor", "mask"),  # where a bottom-right diagonal ends, if a padding mask hides the last keys
    "padded_queries": ("kept", "hidden"),  # whether a mask of the keys also hides the queries at their positions
    "dropout": ("rate", "none"),
    "alibi_shape": ("any", "head", "batch"),
    # Which inputs it takes in fp8: all with their descales; only the cache; or all, with q's descale in the scale.
    "fp8": ("all", "cache", "folded", "none"),
    "descale_shape": ("any", "head", "tensor"),
    "listed_keys": ("all", "prefix"),  # those that its lengths and lists of pages count
    "starts": ("batch", "with_end"),  # whether the end of the last sequence follows them
    "offsets_of": ("both", "keys"),  # "keys": its one set of offsets is for the keys, and each sequence has one query
    "index_dtype": ("int32", "int64"),
    "q_offset": ("number", "tensor"),
    # How K and V share a tensor: on an axis after the tokens, the first or the second; side by side in each row; as
    # alternating heads; not at all, as a tuple; or with V a part of K.
    "kv_join": ("tokens", "first", "second", "channels", "heads", "pair", "shared"),
    "latent_sizes": ("deepseek", "any", "whole"),  # at which it shares K and V. `whole`: V is all of K
    # What an entry of an index list names: a key or block of its sequence, a slot of the pool, or a page's worth.
    "list_unit": ("keys", "slots", "pages", "none"),
    "list_layout": ("(bs)d", "(bs)hd", "h(bs)d", "bshd", "bhsd", "bsd"),  # `d` runs along a list
    "sink_in_lse": ("yes", "no"),
    "sink_dtype": ("fp32", "input"),  # "input": it raises on float32 sinks beside half-precision inputs
    "k_words": ("no", "yes"),  # K's channels lie in words of 16 bytes: (pages, Hk, D / x, page, x)
    "arrays": ("torch", "numpy", "jax"),
    "as_cuda": ("no", "yes"),  # it runs on a CPU only if its tensors say that they are on a GPU
    "precision": ("eager", "eager+tf32"),
    "lse_base": ("e", "2"),
    "dead_output": ("zero", "any"),
    "backward": ("custom", "autograd", "separate", "none"),  # "custom": it has an `autograd.Function` of its own
    "interpreted": ("no", "yes"),
    "fit": ("exact", "closest"),
}
_STORAGE = re.compile(r"^(packed_paged|packed|paged)_")
_DETAIL = re.compile(
    r"idle_\w+|\w+_(shape|item)|always_causal|window_(reach|zero)|fp8|listed_keys|starts|offsets_of|index_dtype"
    r"|padded_(end|queries)|latent_sizes|sink_(in_lse|dtype)|q_offset|kv_join|k_words|arrays|as_cuda|precision|prescaled_q|head_groups"
)
BIND = "bind "  # starts the key for a parameter with a near name; the value is its role, or "none"
_ITEM = re.compile(r"|\[\d{1,2}\]|\['\w+'\]|\.[A-Za-z]\w*")  # where a tensor is in what the function returns
_DEFAULTS = {
    "layout": "bhsd",
    "lse_layout": "none",
    "out_item": "",
    "lse_item": "[1]",
    "dead_lse": "any",
    "probe": "",
    "unconfirmed": "",  # roles that their parameters turned out not to have
    "sizes": "",  # a selector for the sizes that it asserts
    "refused": "",  # the storages in which it could not be called
    "bias": "additive",
    "padding_mask_shape": "bk",
}


def form_of(storage: str) -> str:
    """Returns the storage whose layouts this one has: a cache with a row for each sequence is a dense tensor."""
    return "dense" if storage in ("padded", "indexed", "left_padded") else storage


def storage_key(key: str, storage: str) -> str:
    return key if form_of(storage) == "dense" else f"{storage}_{key}"


class Conventions:
    def __init__(self, known: Mapping[str, str]) -> None:
        self.known = dict(known)

    @classmethod
    def read(cls, found: Mapping[str, str]) -> Conventions:
        """Values become part of source that is run, and may come from a file, so none is taken on trust."""
        for key, value in found.items():
            if not _is_valid(key, value):
                raise UsageError(f"the recorded convention {key}={value!r} is not one that a function can have")
        return cls(found)

    def __getitem__(self, key: str) -> str:
        if key in self.known:
            return self.known[key]
        return _DEFAULTS[key] if key in _DEFAULTS else WORDS[key][0]

    def __or__(self, changes: Mapping[str, str]) -> Conventions:
        return Conventions({**self.known, **changes})

    def without_role(self, role: str) -> Conventions:
        return self | {"unconfirmed": " ".join([*self["unconfirmed"].split(), role])}

    def layout(self, tensor: str, storage: str) -> str:
        """Of "q", "kv", "out" or "lse"; "none" if there is no LSE."""
        own = self.known.get(storage_key("layout" if tensor == "q" else f"{tensor}_layout", storage))
        if own:
            return own
        if tensor == "lse":
            return "none"
        if tensor != "q":
            return "bshd" if tensor == "kv" and "paged" in storage else self.layout("q", storage)
        return "(bs)hd" if "packed" in storage else self["layout"]

    def brief(self) -> dict[str, str]:
        """Layouts first, and without the details that are as usual."""
        kept = {}
        for key, value in self.known.items():
            if key.endswith("kv_layout"):
                others = Conventions({other: text for other, text in self.known.items() if other != key})
                usual = others.layout("kv", key.removesuffix("kv_layout").rstrip("_") or "dense")
            else:
                usual = Conventions({})[key] if _DETAIL.fullmatch(key) and key in WORDS | _DEFAULTS else ""
            if value != usual:
                kept[key] = value
        return dict(sorted(kept.items(), key=lambda item: ("layout" not in item[0], item[0] == "probe", item[0])))

    @property
    def names(self) -> dict[str, str | None]:
        """The roles of the parameters that have near names."""
        bound = {key.removeprefix(BIND): role for key, role in self.known.items() if key.startswith(BIND)}
        return {name: None if role == "none" else role for name, role in bound.items()}

    @property
    def dead_lse(self) -> tuple[float, ...]:
        return () if self["dead_lse"] == "any" else tuple(map(float, self["dead_lse"].split(" or ")))


def _is_valid(key: str, value: str) -> bool:
    if key in WORDS:  # reports of format 1 have a wide number for an idle window
        return value in WORDS[key] or (key.startswith("idle_") and "window" in key and value.isdigit())
    plain = _STORAGE.sub("", key)
    try:
        if plain == "lse_layout":
            return value == "none" or layouts.with_all_axes(value, layouts.LSE_AXES) == value
        if plain.endswith("layout"):
            return layouts.with_all_axes(value) == value
        if key == "dead_lse":
            return value == "any" or bool(Conventions({key: value}).dead_lse)
        if key.startswith(BIND):
            return value == "none" or value in ROLES
        if key == "unconfirmed":
            return set(value.split()) <= ROLES.keys()
        if key == "sizes":
            return bool(Selector(value))
        if key == "probe":
            return value == CRASHED or bool(Case.parse(value))
    except ValueError:
        return False
    # A key that this version does not know is never read.
    return not key.endswith("_item") or bool(_ITEM.fullmatch(value))
