"""Translates the arguments of SDPA, FlexAttention, FlashAttention and users' functions into attncheck's."""

import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from torch import Tensor

from attncheck.cases.axes import WINDOW_SIDES
from attncheck.cases.readers import OPEN
from attncheck.errors import UsageError
from attncheck.judge.arguments import name_of
from attncheck.judge.capturing import flex
from attncheck.judge.capturing.invocation import Entries, Translation, under_autocast
from attncheck.judge.layouts import Layouts
from attncheck.names import spellings_of
from attncheck.text import one_line

SDPA_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
FLEX_PARAMETERS = ("query", "key", "value", "score_mod", "block_mask", "scale", "kernel_options")
_SDPA_LAYOUTS = {2: "sd", 3: "hsd", 4: "bhsd", 5: "bkgsd"}
_WINDOWS = spellings_of(("window", "sliding_window", *WINDOW_SIDES))

# Parameters that give a size, or that choose how the result is computed or returned, and not what it is.
_SIZES = spellings_of(("batch", "q_len", "kv_len", "seq_len", "heads", "kv_heads", "group", "dim", "v_dim"))
_TUNING = re.compile(
    r"block|tile|warp|stage|split|margin|kernel|backend|impl|gqa|determin|debug|verbose|device|stream|workspace"
    r"|layer|seed|train|^return|^output|^need|^max_"
)
_OPTION = re.compile(r"window|mask|causal|cap|scale|bias|alibi|sink|local|direction|prefix|spars|norm")


def sdpa(entries: Entries) -> Translation:
    q = entries["query"]
    entries = entries | {"layout": _SDPA_LAYOUTS.get(q.ndim, "bhsd")}
    entries["is_causal"] = "top_left" if entries.get("is_causal") else "none"
    if (variant := getattr(entries.get("attn_mask"), "variant", None)) is not None:  # torch's CausalBias
        entries |= {"attn_mask": None, "is_causal": variant.name}
    return Translation(under_autocast(entries, q))


def flex_attention(entries: Entries) -> Translation:
    """Translates a call of the operator behind `flex_attention`, which is reached however that was imported."""
    entries = under_autocast({name: entries[name] for name in FLEX_PARAMETERS[:-1]}, entries["query"])
    return Translation(_with_tensors_for_functions(entries | {"layout": "bhsd"}))


def flash_attention(entries: Entries) -> Translation:
    entries = entries | {"causal": "bottom_right" if entries.get("causal") else "none"}
    if isinstance(used := entries.get("cache_seqlens"), int):
        entries["cache_seqlens"] = [used] * len(entries["q"])
    return own_function({}, entries)


def own_function(layouts: Mapping[str, str], entries: Entries) -> Translation:
    entries = _with_tensors_for_functions(entries | dict(layouts))
    keys = {_WINDOWS[key.lower()]: key for key, x in entries.items() if key.lower() in _WINDOWS and x is not None}
    if keys.keys() & set(WINDOW_SIDES):
        entries["window"] = [entries.pop(keys[side]) if side in keys else OPEN for side in WINDOW_SIDES]
    for key in (keys[name] for name in ("window", "sliding_window") if name in keys):
        size = entries.pop(key)
        if not isinstance(size, Integral):
            entries["window"] = size
        elif int(size) > 0:
            entries["window"], *others = _windows_of_size(int(size))
            return Translation(entries, alternatives=[{"window": other} for other in others])
    return Translation(entries)


def _windows_of_size(size: int) -> list[tuple[int, int]]:
    """Returns what libraries mean by a window of one number: it counts the query's own key or not, on either side."""
    return [(size - 1, size - 1), (size, size), (size - 1, OPEN), (size, OPEN), (size // 2, size // 2)]


def _with_tensors_for_functions(entries: Entries) -> Entries:
    if all(entries.get(name) is None for name in ("block_mask", "mask_mod", "score_mod")):
        return entries
    given = {name_of(key) or key: x for key, x in entries.items() if x is not None}
    if "cu_seqlens_q" in given or "page_table" in given:
        raise UsageError("mask and score functions over packed or paged sequences are not written out as tensors")
    layouts = Layouts.of(given)
    q, k = (layouts.arrange(name, given[name]) for name in "qk")
    return flex.written_out(entries, (q.shape[0], q.shape[2], q.shape[1], k.shape[1]), q.device)


def unread_arguments(rest: Entries) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the unknown arguments that may change the result, and the unknown switches, each with its value."""
    decisive: dict[str, str] = {}
    switches: dict[str, str] = {}
    for name, x in rest.items():
        word, is_data = name.lower(), isinstance(x, Tensor) or callable(x)
        if not is_data and (_is_off(x) or word in _SIZES or (_TUNING.search(word) and not _OPTION.search(word))):
            continue
        (switches if x is True and not _OPTION.search(word) else decisive)[name] = _shown(x)
    return decisive, switches


def _is_off(x: Any) -> bool:
    if isinstance(x, dict | list | tuple | str):
        return not x
    return isinstance(x, int | float) and x in (0, -1)


def _shown(x: Any) -> str:
    if isinstance(x, Tensor):
        return f"a tensor of shape {tuple(x.shape)}"
    return one_line(repr(x), 40) if isinstance(x, int | float | str) else f"a {type(x).__name__}"
