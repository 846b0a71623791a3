"""Faults in the AMD Triton back end of flash-attn 2.8.3.post2, run without ROCm. Each control comes first."""

import importlib
import os

import torch
import triton_shims
from common import DEVICE, error, grad_errors, ints, main, qkv, reference

os.environ["FLASH_ATTENTION_TRITON_AMD_ENABLE"] = "TRUE"
triton_shims.allow_amd_kernels()
library = importlib.import_module("flash_attn.flash_attn_interface")
if DEVICE == "cpu":  # the custom ops are registered for GPUs only
    for op in (library._flash_attn_forward, library._flash_attn_backward):
        op.register_kernel("cpu", op._init_fn)
triton_shims.allow_cpu()
attend = library.flash_attn_func


def decode(q, k, v, keys=None, **options):
    return library.flash_attn_with_kvcache(q, k, v, cache_seqlens=ints(k.shape[1] if keys is None else keys), **options)


def window_ignored():
    """`window_size` is accepted and never reaches a kernel."""
    x = qkv(1, 48, 48, 2, 32)
    for function in (attend, decode):
        out = function(*x, window_size=(7, 0))
        control, wrong = error(out, reference(*x)), error(out, reference(*x, left=7, right=0))
        print(f"{function.__name__}: against no window {control}, against the window {wrong}")


def softcap_ignored():
    """`softcap` is accepted and never reaches a kernel."""
    x = qkv(1, 48, 48, 2, 32)
    for function in (attend, decode):
        out = function(*x, softcap=2.0)
        control, wrong = error(out, reference(*x)), error(out, reference(*x, softcap=2.0))
        print(f"{function.__name__}: against no softcap {control}, against the softcap {wrong}")


def dropout_repeats():
    """The seed and offset of dropout are constants, so every call drops the same probabilities."""
    x = qkv(1, 48, 48, 2, 32)
    for name, function in (("torch", lambda: torch.dropout(x[0], 0.5, True)), ("flash-attn", lambda: attend(*x, 0.5))):
        print(f"two calls of {name} are equal:", torch.equal(function(), function()))


def padding_in_dq():
    """Padding keys get the weight exp(0 - LSE) in the dQ loop, which overflows if every score is low."""
    for logit in (0, -16):
        q, k, v = qkv(1, 48, 48, 2, 32)
        q[..., 0], k[..., 0] = 16, logit * 32**0.5 / 16
        x = [each.requires_grad_() for each in (q, k, v)]
        print(f"scores near {logit}:", grad_errors(attend(*x), reference(*x), x))


def broadcast_backward():
    """dK and dV are stored with the head stride of K, which is 0 if K is broadcast from one head."""
    q, k, v = qkv(1, 48, 48, 2, 32, grad=True)
    views = [each.detach()[:, :, :1].expand_as(each) for each in (k, v)]
    for name, pair in (("copied", [each.contiguous() for each in views]), ("broadcast", views)):
        x = [q, *(each.requires_grad_() for each in pair)]
        print(f"{name} K and V:", grad_errors(attend(*x), reference(*x), x))


def decode_reads_past_the_cache():
    """The load masks leave out the tile's start, so the last tile reads whatever follows the cache."""
    q, k, v = qkv(1, 1, 128, 2, 32)
    want = reference(q, k[:, :70], v[:, :70])
    for fill in (0.0, torch.nan):
        v[:, 70:] = fill
        print(f"{fill} after the end of V:", error(decode(q, k[:, :70], v[:, :70]), want))


def decode_empty_cache():
    """Only the causal path guards its division by the sum of the weights, which is 0 for an empty cache."""
    x = qkv(1, 2, 48, 2, 32)
    for causal in (True, False):
        print(f"causal {causal}: the largest output is", decode(*x, keys=0, causal=causal).abs().max().item())


if __name__ == "__main__":
    main(
        *(window_ignored, softcap_ignored, dropout_repeats, padding_in_dq, broadcast_backward),
        *(decode_reads_past_the_cache, decode_empty_cache),
    )
