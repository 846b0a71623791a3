"""The arguments of one attention call as a user has them: their names, and how each value is read."""

import difflib
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attncheck.attention.options import OPTIONS
from attncheck.attention.tensors import plain_tensor
from attncheck.cases.axes import read_value
from attncheck.errors import UsageError
from attncheck.inputs import DTYPES
from attncheck.inputs.tensor_files import from_array
from attncheck.judge.layouts import read_layout
from attncheck.names import spellings_of

Arguments = dict[str, Any]  # under the names below; what was not given is absent

RESULTS = ("out", "lse", "dq", "dk", "dv", "dbias", "dsinks")
KEYWORDS = {option.keyword or option.name: option for option in OPTIONS.values()}
DESCALES = ("q_descale", "k_descale", "v_descale")
# Only `assert_attention_close` takes these, since a saved call does not say whether its cache was already written.
APPEND = ("k_new", "v_new", "rotary_cos", "rotary_sin", "k_after", "v_after")
_FLOATS = ("q", "k", "v", "do", *RESULTS, *APPEND)
_INDICES = ("cu_seqlens_q", "cu_seqlens_k", "q_lens", "kv_lens", "page_table")
_OTHER_TENSORS = ("keep", "ignore_rows", *DESCALES)
_DTYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool}
_DTYPES |= {torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64}

_VAGUE_NAMES = ("l", "grad", "causal_mask")  # a signature tells what these are, and a file does not
# Names of things that change the answer, in a form that no argument has.
_NEAREST = dict.fromkeys(("sliding_window", "window_left", "window_right"), "window") | {"padding_mask": "mask"}
_MISSPELT = 0.8  # the similarity of "casual" to "causal" is 0.83, and of "shape" to "scale" 0.6
_SHARED_NAMES = {"cu_seqlens": ("cu_seqlens_q", "cu_seqlens_k"), "max_seqlen": ("max_seqlen_q", "max_seqlen_k")}


def as_tensor(name: str, value: Any) -> Tensor:
    """Returns a tensor or array as a plain tensor, whatever its dtype."""
    if not isinstance(value, Tensor):
        value = _converted(name, value)
    if value.is_nested or value.layout != torch.strided or value.is_meta:
        raise UsageError(f"{name} is a nested, sparse or meta tensor; pass plain values (packed, with cu_seqlens)")
    return plain_tensor(value)


def _tensor(name: str, value: Any) -> Tensor:
    value = as_tensor(name, value)
    if value.dtype not in _DTYPES and not (name in ("q", "k", "v", "out") and value.dtype in DTYPES.values()):
        fp8 = "; only q, k and v may be fp8" * (value.is_floating_point() and value.dtype.itemsize == 1)
        raise UsageError(f"{name} has dtype {value.dtype}, which cannot be judged{fp8}")
    # The baseline's gradients come from autograd, which refuses tensors made in inference mode.
    return value.clone() if value.is_inference() and not torch.is_inference_mode_enabled() else value.detach()


def _converted(name: str, value: Any) -> Tensor:
    if not isinstance(value, str | Mapping):
        with suppress(ValueError, TypeError, RuntimeError):
            return from_array(np.asarray(value))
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
    if x.is_floating_point() or x.dtype == torch.bool:
        raise UsageError(f"{name} has dtype {x.dtype}; expected integers")
    return x.long()


def _function(name: str, value: Any) -> Any:
    if not callable(value):
        raise UsageError(f"{name} must be a function, got a {type(value).__name__}")
    return value


def _plain(name: str, value: Any) -> Any:
    """Files hold options as tensors of one or two elements."""
    if not isinstance(value, Tensor | np.ndarray):
        return value
    if math.prod(value.shape) > 2:
        raise UsageError(f"{name}: expected one value, got a tensor of shape {tuple(value.shape)}")
    return (_tensor(name, value) if isinstance(value, Tensor) else value).squeeze().tolist()


def _axis(axis: str, name: str, value: Any) -> Any:
    value = _plain(name, value)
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
    "rotary_interleaved": partial(_axis, "append"),
    **{a: partial(_axis, a) for a in ("scale", "dropout", "dtype", "quantize")},
    **{keyword: partial(_axis, option.name) for keyword, option in KEYWORDS.items() if option.kind == "number"},
    **{keyword: _tensor for keyword, option in KEYWORDS.items() if option.kind == "tensor"},
    **{keyword: _function for keyword, option in KEYWORDS.items() if option.kind == "function"},
}
_KEYWORD_OF = {option.name: keyword for keyword, option in KEYWORDS.items()}
_NAME_OF = {
    spelling: _KEYWORD_OF.get(name, name)
    for spelling, name in spellings_of([*_KEYWORD_OF, *(name for name in _READERS if name not in KEYWORDS)]).items()
    if spelling not in _VAGUE_NAMES and name not in (*APPEND, "rotary_interleaved")
} | {keyword: keyword for keyword in KEYWORDS}


def read_arguments(given: Mapping[str, Any]) -> Arguments:
    """Each value checked and in its one form. None means not given."""
    return {name: _READERS[name](name, value) for name, value in given.items() if value is not None}


def name_of(key: str) -> str | None:
    """The argument that a key in a file, or a function's parameter, stands for."""
    return _NAME_OF.get(key.lower())


def resembled(key: str) -> str | None:
    """The argument that a key of no known name was probably meant to be."""
    word = re.split(r"[./]", key.lower())[-1]
    if name_of(word):  # it is spelt rightly, and was left out for where it lies
        return None
    nearest = difflib.get_close_matches(word, _NAME_OF, n=1, cutoff=_MISSPELT)
    return _NEAREST.get(spellings_of(_NEAREST).get(word, "")) or (_NAME_OF[nearest[0]] if nearest else None)


def recognise(entries: Mapping[str, Any]) -> tuple[Arguments, dict[str, Any]]:
    """The entries that have one of the usual names, as arguments; and the rest."""
    keys: dict[str, str] = {}
    for key in (key for key, value in entries.items() if value is not None):
        for name in filter(None, _SHARED_NAMES.get(key.lower(), (name_of(key),))):
            if keys.setdefault(name, key) != key:
                raise UsageError(f"both {keys[name]!r} and {key!r} stand for {name}")
    rest = {key: value for key, value in entries.items() if key not in keys.values() and value is not None}
    return read_arguments({name: entries[key] for name, key in keys.items()}), rest
