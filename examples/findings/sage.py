"""Faults in SageAttention 1.0.6. Each control comes first."""

import importlib

import triton_shims
from common import error, main, qkv, reference

sageattn = importlib.import_module("sageattention").sageattn
triton_shims.allow_cpu()


def padding_keys():
    """Without a causal mask, the keys that pad the last tile of 64 take part with a score of 0."""
    for keys in (64, 70):
        q, k, v = qkv(1, 128, keys, 2, 64)
        want = reference(q, k, v)
        print(f"{keys} keys:", error(sageattn(q, k, v, tensor_layout="NHD"), want))


def overwrites_k():
    """`smooth_k`, which is on by default, subtracts the mean from the caller's K in place."""
    for smooth in (False, True):
        q, k, v = qkv(1, 128, 64, 2, 64)
        before = k.clone()
        sageattn(q, k, v, tensor_layout="NHD", smooth_k=smooth)
        print(f"smooth_k {smooth}: K changes by", error(k, before))


if __name__ == "__main__":
    main(padding_keys, overwrites_k)
