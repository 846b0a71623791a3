"""The arguments of one attention call as a user has them: their names, and how each value is read."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attncheck.cases.axes import read_value
from attncheck.errors import UsageError
from attncheck.inputs.tensor_files import from_array
from attncheck.judge.axes import read_layout

Arguments = dict[str, Any]  # under the names below; what was not given is absent

RESULTS = ("out", "lse", "dq", "dk", "dv", "dbias", "dsinks")
DESCALES = ("q_descale", "k_descale", "v_descale")
_FLOATS = ("q", "k", "v", "do", *RESULTS)
_INDICES = ("cu_seqlens_q", "cu_seqlens_k", "q_lens", "kv_lens", "page_table")
_OTHER_TENSORS = ("mask", "bias", "keep", "ignore_rows", "alibi_slopes", "sinks", *DESCALES)

_OTHER_NAMES = {
    "q": "query queries query_states xq",
    "k": "key keys key_states xk k_cache key_cache",
    "v": "value values value_states xv v_cache value_cache",
    "out": "o output attn_output attn_out result",
    "lse": "softmax_lse logsumexp",
    "do": "dout d_out grad_out grad_output grad_o out_grad",
    "dq": "grad_q q_grad grad_query",
    "dk": "grad_k k_grad grad_key",
    "dv": "grad_v v_grad grad_value",
    "mask": "attn_mask attention_mask",
    "bias": "attn_bias",
    "alibi_slopes": "alibi",
    "sinks": "sink s_aux",
    "cu_seqlens_q": "cu_seq_q qo_indptr query_start_loc",
    "cu_seqlens_k": "cu_seqlens_kv cu_seq_k",
    "max_seqlen_k": "max_seqlen_kv",
    "q_lens": "seqused_q",
    "kv_lens": "seqused_k cache_seqlens seq_lens context_lens",
    "page_table": "block_table block_tables",
    "causal": "is_causal",
    "scale": "softmax_scale sm_scale scaling",
    "window": "window_size",
    "chunk": "attention_chunk",
    "softcap": "logit_cap logits_soft_cap",
    "dropout": "dropout_p",
}
_SHARED_NAMES = {"cu_seqlens": ("cu_seqlens_q", "cu_seqlens_k"), "max_seqlen": ("max_seqlen_q", "max_seqlen_k")}


def _tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        if value.is_nested or value.layout != torch.strided or value.is_meta:
            raise UsageError(f"{name} is a nested, sparse or meta tensor; pass plain values (packed, with cu_seqlens)")
        # The baseline's gradients come from autograd, which refuses tensors made in inference mode.
        return value.clone() if value.is_inference() and not torch.is_inference_mode_enabled() else value.detach()
    if not isinstance(value, str | Mapping):
        try:
            return from_array(np.asarray(value))
        except (ValueError, TypeError, RuntimeError):
            pass
    raise UsageError(f"{name} must be a tensor or an array of numbers, got a {type(value).__name__}")


def _floats(name: str, value: Any) -> Tensor:
    if isinstance(value, tuple):
        raise UsageError(f"{name} is a tuple; pass the tensor in it")
    x = _tensor(name, value)
    if not x.is_floating_point():
        raise UsageError(f"{name} has dtype {x.dtype}; expected floating point")
    return x


def _indices(name: str, value: Any) -> Tensor:
    if isinstance(value, str):
        words = value.strip("()[] ").replace(",", " ").split()
        if not words or not all(re.fullmatch(r"-?\d{1,18}", word) for word in words):
            raise UsageError(f"{name}: expected whole numbers, as in 0,16,48; got {value!r}")
        value = [int(word) for word in words]
    x = _tensor(name, value)
    if x.is_floating_point() or x.is_complex() or x.dtype == torch.bool:
        raise UsageError(f"{name} has dtype {x.dtype}; expected integers")
    return x.long()


def _plain(value: Any) -> Any:
    """Files hold options as tensors of one or two elements."""
    return value.squeeze().tolist() if isinstance(value, Tensor | np.ndarray) else value


def _axis(axis: str, name: str, value: Any) -> Any:
    value = _plain(value)
    if axis == "causal" and value in (0, 1, "0", "1"):
        value = bool(int(value))
    if axis == "window" and isinstance(value, str):
        value = value.strip("()[] ").replace(",", ":")
    try:
        return read_value(axis, value)
    except UsageError as error:
        raise UsageError(name + str(error).removeprefix(axis)) from None


_READERS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(_FLOATS, _floats),
    **dict.fromkeys(_INDICES, _indices),
    **dict.fromkeys(_OTHER_TENSORS, _tensor),
    **dict.fromkeys(("layout", "kv_layout", "out_layout"), read_layout),
    **dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), partial(_axis, "q_len")),
    **dict.fromkeys(("precision", "rule"), lambda name, value: str(value)),
    **{a: partial(_axis, a) for a in ("causal", "window", "chunk", "scale", "softcap", "dropout", "dtype", "quantize")},
}
_NAME_OF = {other: name for name, text in _OTHER_NAMES.items() for other in text.split()} | {n: n for n in _READERS}


def read_arguments(given: Mapping[str, Any]) -> Arguments:
    """Each value checked and in its one form. None means not given."""
    return {name: _READERS[name](name, value) for name, value in given.items() if value is not None}


def name_of(key: str) -> str | None:
    """The argument that a key in a file, or a function's parameter, stands for."""
    return _NAME_OF.get(key.lower())


def recognise(entries: Mapping[str, Any]) -> tuple[Arguments, dict[str, Any]]:
    """The entries that have one of the usual names, as arguments; and the rest."""
    keys: dict[str, str] = {}
    for key in (key for key, value in entries.items() if value is not None):
        for name in filter(None, _SHARED_NAMES.get(key.lower(), (name_of(key),))):
            if keys.setdefault(name, key) != key:
                raise UsageError(f"both {keys[name]!r} and {key!r} stand for {name}")
    rest = {key: value for key, value in entries.items() if key not in keys.values() and value is not None}
    return read_arguments({name: entries[key] for name, key in keys.items()}), rest
