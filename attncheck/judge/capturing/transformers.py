"""Intercepts the attention functions of Hugging Face transformers, and translates their arguments.

All of them take (module, query, key, value, attention_mask, **options) with inputs in (B, H, S, D), and return an
output in (B, S, H, D). A call is described as the model meant it, whatever the function then does with its options.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from attncheck.attention.block import Block
from attncheck.cases.readers import OPEN, read_window
from attncheck.errors import UsageError
from attncheck.inputs import Problem
from attncheck.judge.capturing import flex
from attncheck.judge.capturing.invocation import Entries, Function, Translation, under_autocast
from attncheck.judge.fitting import FINITE_MASK

PARAMETERS = ("module", "query", "key", "value", "attention_mask")
# Models pass these on to every attention function. Those that matter to one are read before they are dropped.
_PASSED_ON = (
    *("position_ids", "cache_position", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "use_cache"),
    *("num_items_in_batch", "logits_to_keep", "labels", "shift_labels", "token_type_ids"),
)
_NO_WINDOW = (OPEN, OPEN)


def _registry() -> Any:
    """Returns the class of transformers' registries, or None if the program does not use transformers."""
    if sys.modules.get("transformers") is None:
        return None
    return getattr(importlib.import_module("transformers.modeling_utils"), "AttentionInterface", None)


def is_registered(function: Function) -> bool:
    return _registry() is not None and function in sys.modules[_registry().__module__].ALL_ATTENTION_FUNCTIONS.values()


@contextmanager
def watched_registry(watch: Callable[[Function, str], Function]) -> Iterator[None]:
    """Makes the registries give `watch(function, implementation)` in place of each function."""
    with ExitStack() as stack:
        if (registry := _registry()) is not None:
            item, interface = registry.__getitem__, getattr(registry, "get_interface", None)
            stack.enter_context(patch.object(registry, "__getitem__", lambda self, key: watch(item(self, key), key)))
            if interface:  # before version 5, eager functions bypass the registry and may read options off the module

                def get_interface(self: Any, attn_implementation: str, default: Function) -> Function:
                    return interface(self, attn_implementation, watch(default, "eager"))

                stack.enter_context(patch.object(registry, "get_interface", get_interface))
        yield


def has_its_signature(entries: Entries) -> bool:
    return isinstance(entries.get("module"), nn.Module) and entries.keys() >= set(PARAMETERS[1:])


def translate(implementation: str | None, entries: Entries) -> Translation:
    """Translates a call. Without an `implementation`, it is the one that the module's config names."""
    entries = {name: x for name, x in entries.items() if x is not None}
    module, mask, q, k = entries.pop("module"), entries.pop("attention_mask", None), entries["query"], entries["key"]
    if q.ndim != 4 or k.ndim != 4:
        raise UsageError(f"{type(module).__name__} passes a query or key that is not (batch, head, sequence, dim)")
    implementation = implementation or getattr(getattr(module, "config", None), "_attn_implementation", None) or ""
    builder = _mask_builder(implementation)
    is_causal, window = entries.pop("is_causal", getattr(module, "is_causal", None)), _window(entries)
    scores = Problem(q.transpose(1, 2), k.transpose(1, 2), k.transpose(1, 2), q.dtype)  # for its shape and device
    if flex.is_block_mask(mask):
        options = _simplest(flex.visible_under(mask, scores.shape, q.device), scores, window)
    elif isinstance(mask, Tensor) and mask.ndim > 2:
        options = _from_tensor(mask[..., : k.shape[2]], scores, window)
    elif mask is None or isinstance(mask, Tensor):
        options = {"causal": _causal(module, is_causal, builder, q.shape[2]), "window": window}
        band = scores.replace(**options)
        is_unpadded = mask is not None or builder in ("flash_attention_mask", "")
        if is_unpadded and (documents := _documents(mask, entries, band)) is not None:
            options = _simplest(_within(documents, band), scores, window)
    else:
        raise UsageError(f"attention_mask is a {type(mask).__name__}, which capture cannot read")

    if isinstance(sinks := entries.get("sinks"), Tensor) and sinks.shape != q.shape[1:2]:
        entries["sinks for each query"] = entries.pop("sinks")
    entries = {name: x for name, x in entries.items() if name not in _PASSED_ON}
    entries |= under_autocast({name: entries[name] for name in ("query", "key", "value")}, q)
    notes = []
    if implementation and not builder:
        notes.append(f"{implementation!r} is not in AttentionMaskInterface, so transformers gives it no padding mask")
    entries |= options | {"layout": "bhsd", "out_layout": "bshd"}
    return Translation(entries, notes, keyless_rows_are_padding=True)


def _mask_builder(implementation: str) -> str:
    """Returns the name of the function that builds this implementation's masks, which decides what None means."""
    builders = getattr(sys.modules.get("transformers.masking_utils"), "ALL_MASK_ATTENTION_FUNCTIONS", {})
    return getattr(builders[implementation], "__name__", "own") if implementation in builders else ""


def _window(entries: Entries) -> tuple[int, int]:
    """Takes `sliding_window` out of the entries. One number counts the query's own key."""
    size = entries.pop("sliding_window", 0)
    if isinstance(size, int):
        return (size - 1, size - 1) if size > 0 else _NO_WINDOW
    return read_window(size)


def _causal(module: nn.Module, is_causal: bool | None, builder: str, q_len: int) -> str:
    """Returns the causal mask that a call without a full mask implies."""
    if q_len == 1 or builder in ("eager_mask", "flex_attention_mask"):  # these two always write a causal mask out
        return "none"
    if builder.startswith("sdpa_mask"):
        return "top_left" if is_causal or is_causal is None else "none"
    if is_causal is None:
        raise UsageError(f"{type(module).__name__} has neither a mask nor is_causal, so its mask is unknown")
    return "bottom_right" if is_causal else "none"


def _from_tensor(mask: Tensor, scores: Problem, window: tuple[int, int]) -> Entries:
    if mask.is_floating_point() and not ((mask == 0) | (mask <= FINITE_MASK)).all():
        return {"mask": mask}  # it holds a bias too
    return _simplest(mask == 0 if mask.is_floating_point() else mask.bool(), scores, window)


def _simplest(visible: Tensor, scores: Problem, window: tuple[int, int]) -> Entries:
    """Returns a mask as a causal alignment and a window, if it is no more: causes are then named in those terms."""
    if all(size in (1, full) for size, full in zip(visible.shape[::-1], scores.shape[::-1], strict=False)):
        for sides in dict.fromkeys((_NO_WINDOW, window)):
            for causal in ("none", "top_left", "bottom_right"):
                if (Block.whole(scores.replace(causal=causal, window=sides)).visible == visible).all():
                    return {"causal": causal, "window": sides}
    return {"mask": visible}


def _documents(padding: Tensor | None, entries: Entries, scores: Problem) -> tuple[Tensor, Tensor] | None:
    """Returns the sequence, from 1, of each query (B, Sq) and key (B, Sk), with 0 for padding; None if all are one."""
    batch, _, q_len, kv_len = scores.shape
    if padding is not None:
        used = padding.bool().long()[:, :kv_len]
        is_self = q_len == used.shape[1] or (q_len < used.shape[1] and scores.causal != "none")
        queries = used[:, -q_len:] if is_self else used.new_ones(len(used), q_len)
        return queries, pad(used, (0, kv_len - used.shape[1]))
    if "cu_seq_lens_q" in entries and "cu_seq_lens_k" in entries:
        queries, keys = (
            torch.bucketize(torch.arange(batch * length, device=offsets.device), offsets, right=True).view(batch, -1)
            for length, offsets in ((q_len, entries["cu_seq_lens_q"]), (kv_len, entries["cu_seq_lens_k"]))
        )
        return queries, keys
    positions = entries.get("position_ids")
    if positions is None or positions.shape != (1, q_len) or (batch, kv_len) != (1, q_len):
        return None
    starts = positions == positions.min()
    return (starts.cumsum(1) + 1,) * 2 if starts.sum() > 1 else None


def _within(documents: tuple[Tensor, Tensor], band: Problem) -> Tensor:
    """Returns the mask (B, 1, Sq, Sk) of FlashAttention on the unpadded sequences, each aligned bottom-right."""
    queries, keys = documents[0][:, :, None], documents[1][:, None, :]
    same = (queries == keys) & (keys > 0)
    later_keys = same.flip(2).cumsum(2).flip(2) - 1
    later_queries = (queries == queries.mT).triu(1).sum(2, keepdim=True)
    behind = later_keys - later_queries  # how far the key lies before the query's diagonal
    left, right = band.reach
    return (same & (behind <= left) & (-behind <= right))[:, None]
