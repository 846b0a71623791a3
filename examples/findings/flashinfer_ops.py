"""Faults in FlashInfer 0.7.8. Each control comes first."""

import flashinfer
import torch
from common import DEVICE, error, ints, main, qkv, reference

WORKSPACE = torch.zeros(2**28, dtype=torch.uint8, device=DEVICE)


def inputs(queries, keys):
    return qkv(1, queries, keys, 2, 64, dtype=torch.bfloat16)


def prefill(kernels, q, k, v, **options):
    """One sequence through the ragged wrapper."""
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(WORKSPACE, backend=kernels)
    wrapper.plan(ints(0, q.shape[1]), ints(0, k.shape[1]), 2, 2, 64, q_data_type=q.dtype, **options)
    return wrapper.run(q[0], k[0], v[0])[None]


def decode(q, k, v):
    """One query over one page."""
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(WORKSPACE, backend="fa2")
    wrapper.plan(ints(0, 1), ints(0), ints(k.shape[1]), 2, 2, 64, k.shape[1], q_data_type=q.dtype)
    return wrapper.run(q[0], (k, v))[None]


def causal_more_queries():
    """With more queries than keys, an unsigned difference wraps round, and whole tiles lose the causal mask."""
    q, k, v = inputs(192, 128)
    want = reference(q, k, v, causal=True)
    for kernels in ("fa3", "fa2"):
        print(f"{kernels}, in the rows with keys:", error(prefill(kernels, q, k, v, causal=True)[:, 64:], want[:, 64:]))


def window_without_causal():
    """Without a causal mask, a split over the keys covers only the window's length past each tile's first key."""
    q, k, v = inputs(512, 512)
    for causal in (True, False):
        out = prefill("fa2", q, k, v, causal=causal, window_left=20)
        print(f"causal {causal}:", error(out, reference(q, k, v, causal=causal, left=20)))


def negative_scale():
    """A zero or negative scale gives NaN."""
    q, k, v = inputs(20, 40)
    for scale in (0.125, 0.0, -0.125):
        outs = {kernels: prefill(kernels, q, k, v, sm_scale=scale) for kernels in ("fa2", "fa3")}
        outs["single"] = flashinfer.single_prefill_with_kv_cache(q[0], k[0], v[0], sm_scale=scale, backend="fa2")
        print(f"scale {scale}:", *(f"{name} {error(x, reference(q, k, v, scale=scale))}" for name, x in outs.items()))


def last_stride():
    """The stride of the last axis is taken to be 1, and not checked."""
    q, k, v = inputs(1, 48)
    for name, each in (("contiguous", q), ("strided", q.repeat_interleave(2, -1)[..., ::2])):
        outs = {"fa2": prefill("fa2", each, k, v), "fa3": prefill("fa3", each, k, v), "decode": decode(each, k, v)}
        print(f"{name} Q:", *(f"{kernels} {error(out, reference(q, k, v))}" for kernels, out in outs.items()))


def short_values():
    """The decoder accepts pages of V that are shorter than those of K."""
    q, k, v = inputs(1, 48)
    print("a result of shape", tuple(decode(q, k, v[:, :25]).shape))


def unaligned():
    """A Q that starts 2 bytes past an aligned address crashes the kernel."""
    q, k, v = inputs(48, 48)
    shifted = torch.cat((q.new_zeros(1), q.flatten()))[1:].view(q.shape)
    print(error(prefill("fa2", shifted, k, v), reference(q, k, v)))


def keys_on_the_host():
    """A K in the host's memory is accepted, and crashes the kernel."""
    q, k, v = inputs(48, 48)
    print(error(prefill("fa2", q, k.cpu(), v), reference(q, k, v)))


if __name__ == "__main__":
    main(
        *(causal_more_queries, window_without_causal, negative_scale, last_stride, short_values),
        fatal=(unaligned, keys_on_the_host),
    )
