"""Faults in FlashAttention 2, 3 and 4, whichever is installed. Only the first is in all three."""

import importlib
from importlib.util import find_spec

import torch
from common import error, ints, main, qkv, reference

MODULE = "flash_attn_interface" if find_spec("flash_attn_interface") else "flash_attn"
library = importlib.import_module(MODULE)
if not hasattr(library, "flash_attn_func"):
    library = importlib.import_module("flash_attn.cute")


def attention(*args, **options):
    out = library.flash_attn_func(*args, **options)
    return out[0] if isinstance(out, tuple) else out


def inputs(*sizes, **options):
    return qkv(*sizes, dtype=torch.bfloat16, **options)


def negative_scale():
    """A negative scale gives NaN."""
    q, k, v = inputs(1, 40, 40, 1, 64)
    for scale in (0.125, -0.125):
        print("scale", scale, error(attention(q, k, v, softmax_scale=scale), reference(q, k, v, scale=scale)))


def right_window():
    """Version 2: with 90 queries and 20 keys, a right window of 45 is cut to 20."""
    q, k, v = inputs(1, 90, 20, 1, 64)
    for right in (19, 45):
        print(
            "right", right, error(attention(q, k, v, window_size=(8, right)), reference(q, k, v, left=8, right=right))
        )


def empty_sequence():
    """Version 2: one query for each packed sequence, grouped heads, and one sequence with no query."""
    q, k, v = (x[0] for x in inputs(1, 2, 30, 4, 64, kv_heads=1))
    lengths = {"max_seqlen_q": 1, "max_seqlen_k": 10}
    library.flash_attn_varlen_func(q, k, v, cu_seqlens_q=ints(0, 1, 1, 2), cu_seqlens_k=ints(0, 10, 20, 30), **lengths)
    print("no exception")


def no_keys():
    """Version 2: the backward with no keys."""
    q, k, v = inputs(2, 16, 0, 1, 64, grad=True)
    print("largest dq", torch.autograd.grad(attention(q, k, v), q, torch.ones_like(q))[0].abs().max().item())


def unaligned():
    """Versions 2 and 3: inputs that start 2 bytes past an aligned address."""
    aligned = inputs(2, 64, 64, 3, 64)
    print(error(attention(*(x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x) for x in aligned)), reference(*aligned)))


if __name__ == "__main__":
    main(negative_scale, right_window, empty_sequence, no_keys, fatal=(unaligned,))
