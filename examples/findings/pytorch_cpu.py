"""Faults in PyTorch's attention on a CPU."""

import torch
from common import error, main, qkv, reference
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention


def inputs(*sizes):
    return [x.cpu() for x in qkv(*sizes, dtype=torch.float32)]


def flash(q, k, v, **options):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        tensors = (x.transpose(1, 2) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*tensors, **options).transpose(1, 2)


def causal_negative_scale():
    """The flash kernel with is_causal and a negative scale."""
    q, k, v = inputs(1, 40, 40, 1, 64)
    for scale in (0.125, -0.125):
        got = flash(q, k, v, is_causal=True, scale=scale)
        print("scale", scale, error(got, reference(q, k, v, causal=True, scale=scale)))


def short_values():
    """The flash kernel accepts 40 keys with 21 values."""
    q, k, v = inputs(1, 8, 40, 1, 64)
    print("returned a tensor of shape", tuple(flash(q, k, v[:, :21]).shape))


def compiled_flex():
    """Compiled FlexAttention in fp32 at dim 16, with AVX2: on a newer CPU, set ATEN_CPU_CAPABILITY=avx2."""
    for length in (24, 32, 40):
        q, k, v = (x.transpose(1, 2).contiguous() for x in inputs(1, length, length, 2, 16))
        got = torch.compile(flex_attention, dynamic=False)(q, k, v)
        print("length", length, error(got.transpose(1, 2), reference(*(x.transpose(1, 2) for x in (q, k, v)))))


if __name__ == "__main__":
    main(causal_negative_scale, short_values, compiled_flex)
