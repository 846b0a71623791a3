"""Faults in SageAttention 1.0.6. Each control comes first."""

import importlib

import torch
import triton_shims
from common import DEVICE, error, main, qkv, reference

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


def scale_past_the_end():
    """A causal tile of 128 queries reads two of K's scales, even if the keys end within the first 64."""
    quantize = importlib.import_module("sageattention.quant_per_block").per_block_int8
    attend = importlib.import_module("sageattention.attn_qk_int8_per_block_causal").forward
    q, k, v = qkv(1, 150, 150, 1, 64)
    q8, q_scale, k8, k_scale = quantize(q, k, tensor_layout="NHD")
    for fill in (0.0, torch.nan):
        followed = torch.cat((k_scale.flatten(), k_scale.new_full((1,), fill)))[:-1].view(k_scale.shape)
        out = attend(q8, k8, v, q_scale, followed, tensor_layout="NHD")
        print(f"{fill} after the last scale:", error(out, reference(q, k, v, causal=True)))


def short_values():
    """K and V of unequal length are accepted."""
    q, k, v = qkv(1, 128, 128, 2, 64)
    print("a result of shape", tuple(sageattn(q, k, v[:, :65], tensor_layout="NHD").shape))


def offsets_overflow():
    """The quantiser's offsets are 32-bit, so a batch entry that starts 2^31 elements in is out of reach."""
    q, k, v = qkv(3, 64, 64, 2, 64)
    for stride in (2**20, 2**30):
        far = torch.empty_strided(q.shape, (stride, *q.stride()[1:]), dtype=q.dtype, device=DEVICE).copy_(q)
        print(
            f"batch stride {stride}:", error(sageattn(far, k, v, tensor_layout="NHD"), reference(q, k, v)), flush=True
        )


if __name__ == "__main__":
    main(padding_keys, overwrites_k, scale_past_the_end, short_values, fatal=(offsets_overflow,))
