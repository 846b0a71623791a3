"""Stand-ins for the libraries that need a GPU. They record their arguments, and return tensors of the right shapes."""

import sys
import types

import torch
from torch.nn.attention import varlen

from attncheck.backends.spec import entries
from attncheck.loading import load_object


def _results(q, v):
    return q[..., :1] + v.sum(tuple(range(v.ndim - 1))), q.float().sum(-1).mT


def _flash_attn_2(q, k, v, *sequences, return_attn_probs, **options):
    out, lse = _results(q, v)
    return (out, lse, q.new_ones(1, 1, 1, 1)) if return_attn_probs else out


def _varlen_attn(q, k, v, *sequences, return_aux=None, **options):
    return _results(q, v) if return_aux else _results(q, v)[0]


def _output(q, k, v, *sequences, **options):
    return _results(q, v)[0]


def _output_and_lse(q, k, v, *sequences, **options):
    return _results(q, v)


_FLASH = ("flash_attn_func", "flash_attn_varlen_func")
# Backend to its library's module, the functions there and what they return.
LIBRARIES = {
    "torch-flash": (torch.ops.aten, ["_flash_attention_forward"], _output_and_lse),
    "torch-varlen": (varlen, ["varlen_attn"], _varlen_attn),
    "flash-attn-2": ("flash_attn.flash_attn_interface", _FLASH, _flash_attn_2),
    "flash-attn-3": ("flash_attn_interface", _FLASH, _output),
    "flash-attn-4": ("flash_attn.cute.interface", _FLASH, _output_and_lse),
    "sage": ("sageattention", ["sageattn", "sageattn_varlen"], _output),
}


def _module(name, monkeypatch):
    module = types.ModuleType(name)
    monkeypatch.setitem(sys.modules, name, module)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(_module(parent, monkeypatch), child, module)
    return module


def stand_in(name, monkeypatch):
    """Returns the adapter, on a CPU, and the list that receives each (function, arguments, keywords) of its library."""
    module, functions, answer = LIBRARIES[name]
    library, calls = _module(module, monkeypatch) if isinstance(module, str) else module, []

    def recorded(function):
        def record(*args, enable_gqa="not given", **options):  # `torch-varlen` looks for this parameter
            calls.append((function, args, options | {"enable_gqa": enable_gqa}))
            return answer(*args, **options)

        return record

    for function in functions:
        monkeypatch.setattr(library, function, recorded(function), raising=False)
    backend = load_object(entries()[name].target)()
    backend.device, backend.library, backend._library = torch.device("cpu"), library, library
    if name.startswith("torch"):
        backend.setup()
    return backend, calls


def described(calls):
    """Returns the calls in a form that can be compared. A keyword that is None counts as left out."""

    def describe(x):
        if not isinstance(x, torch.Tensor):
            return x
        return x.dtype, x.shape, x.stride(), None if x.is_floating_point() else x.tolist()

    return [
        (function, [describe(x) for x in args], {key: describe(x) for key, x in options.items() if x is not None})
        for function, args, options in calls
    ]
