"""Faults in PyTorch's attention on a GPU."""

import torch
from common import error, grad_errors, ints, main, qkv, reference
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

FLASH, EFFICIENT, CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION


def sdpa(kernel, q, k, v, **options):
    """Calls one SDPA kernel on tensors in (B, S, H, D)."""
    with sdpa_kernel(kernel):
        tensors = (x.transpose(1, 2) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*tensors, **options).transpose(1, 2)


def flash_op(q, k, v, offsets=(None, None), longest=(0, 0), **options):
    return torch.ops.aten._flash_attention_forward(q, k, v, *offsets, *longest, 0.0, False, False, **options)[0]


def negative_scale():
    """Flash and cuDNN give NaN for a negative scale; the efficient kernel is the control."""
    q, k, v = qkv(1, 40, 40, 1, 64)
    for kernel in (FLASH, CUDNN, EFFICIENT):
        print(kernel.name, error(sdpa(kernel, q, k, v, scale=-0.125), reference(q, k, v, scale=-0.125)))


def flash_right_window():
    """With 90 queries and 20 keys, a right window of 45 is cut to 20."""
    q, k, v = qkv(1, 90, 20, 1, 64)
    for right in (19, 45):
        got = flash_op(q, k, v, longest=(90, 20), window_size_left=8, window_size_right=right)
        print("right", right, error(got, reference(q, k, v, left=8, right=right)))


def flash_empty_sequence():
    """One query for each packed sequence, grouped heads, and one sequence with no query."""
    q, k, v = (x[0] for x in qkv(1, 2, 30, 4, 64, kv_heads=1))
    flash_op(q, k, v, (ints(0, 1, 1, 2), ints(0, 10, 20, 30)), (1, 10))


def efficient_broadcast():
    """K and V broadcast from one head, causal, 65 by 128, no gradient."""
    q, k, v = qkv(1, 65, 128, 4, 64, kv_heads=1)
    k, v = (x.expand(-1, -1, 4, -1) for x in (k, v))
    want = sdpa(SDPBackend.MATH, q.double(), k.double(), v.double(), is_causal=True)
    print("broadcast", error(sdpa(EFFICIENT, q, k, v, is_causal=True), want))
    print("copied", error(sdpa(EFFICIENT, q, k.contiguous(), v.contiguous(), is_causal=True), want))


def efficient_lower_right():
    """A bottom-right causal mask with 200 queries and 96 keys, judged only on the rows that have keys."""
    q, k, v = qkv(1, 200, 96, 2, 64)
    want = reference(q, k, v, causal=True)[:, 104:]
    for kernel in (EFFICIENT, FLASH):
        print(kernel.name, error(sdpa(kernel, q, k, v, attn_mask=causal_lower_right(200, 96))[:, 104:], want))


def efficient_nested_dropout():
    """The output is linear in V, so sum(out * dO) must equal sum(V * dV) under one mask."""
    for lengths in ((64, 64), (40, 64)):
        q, k, v = (
            x[0].detach().requires_grad_() for x in qkv(1, sum(lengths), sum(lengths), 4, 64, dtype=torch.float32)
        )
        offsets = ints(0, lengths[0], sum(lengths))
        nested = (torch.nested.nested_tensor_from_jagged(x, offsets, min_seqlen=40, max_seqlen=64) for x in (q, k, v))
        out = sdpa(EFFICIENT, *nested, dropout_p=0.5).values()
        (dv,) = torch.autograd.grad(out, v, out.detach())
        print(f"lengths {lengths}: {out.square().sum():.1f} against {(v * dv).sum():.1f}")


def cudnn_dq_nan():
    """dQ is NaN with a mask tensor, length 64 or 192, and logits near -128."""
    for length in (64, 128, 192):
        q, k, v = qkv(1, length, length, 2, 64, dtype=torch.bfloat16)
        q[..., 0], k[..., 0] = 32, -32
        mask = torch.ones(length, length, dtype=torch.bool, device="cuda").tril()
        out = sdpa(CUDNN, q.requires_grad_(), k, v, attn_mask=mask)
        print("length", length, "NaN in dq:", int(torch.autograd.grad(out, q, torch.randn_like(out))[0].isnan().sum()))


def cudnn_row_without_keys():
    """A row that a boolean mask hides whole should be 0."""
    q, k, v = qkv(1, 64, 64, 1, 64)
    mask = (torch.arange(64, device="cuda") > 0)[:, None].repeat(1, 64)
    for kernel in (CUDNN, EFFICIENT):
        print(kernel.name, f"{sdpa(kernel, q, k, v, attn_mask=mask)[0, 0].abs().max():.3g}")


def cudnn_float32_bias():
    """A float32 bias beside fp16 inputs."""
    q, k, v = qkv(1, 64, 64, 1, 64)
    bias = torch.randn(1, 1, 64, 64, device="cuda")
    want = sdpa(SDPBackend.MATH, q.double(), k.double(), v.double(), attn_mask=bias.double())
    for dtype in (torch.float16, torch.float32):
        q = q.clone().requires_grad_(dtype == torch.float32)  # another plan, since the bias's dtype is not in its key
        print(dtype, error(sdpa(CUDNN, q, k, v, attn_mask=bias.to(dtype)), want))


def cudnn_stale_strides():
    """The same dO in two memory orders, one call after the other."""
    inputs = qkv(2, 96, 96, 4, 64, grad=True)
    do = torch.randn_like(inputs[0])
    for name, each in (("first", do), ("second", do.transpose(1, 2).contiguous().transpose(1, 2))):
        print(name, grad_errors(sdpa(CUDNN, *inputs), reference(*inputs), inputs, each))


def cudnn_dropout_rows():
    """With Q = 0 and V the identity, the output is the dropout mask."""
    q, k, v = qkv(1, 128, 64, 1, 64)
    identity = torch.eye(64).to(v)[None, :, None]
    for kernel in (CUDNN, EFFICIENT):
        mask = sdpa(kernel, q * 0, k, identity, dropout_p=0.5)[0, :, 0] != 0
        print(kernel.name, len(mask.unique(dim=0)), "distinct rows of 128")


def cudnn_empty_batch():
    """What SDPA returns for a batch of 0."""
    q = torch.zeros(0, 2, 16, 64, dtype=torch.float16, device="cuda")
    with sdpa_kernel(CUDNN):
        print(torch.nn.functional.scaled_dot_product_attention(q, q, q))


def unaligned():
    """Inputs that start 2 bytes past an aligned address: cuDNN is wrong, and then flash crashes."""
    inputs = qkv(2, 64, 64, 3, 64)
    shifted = [x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x) for x in inputs]
    for kernel in (CUDNN, FLASH):
        print(kernel.name, error(sdpa(kernel, *shifted), reference(*inputs)), flush=True)


def cudnn_stride_overflow():
    """Two rows that are 2^30 elements apart are read rightly, and two that are 2^31 apart are not."""
    inputs = qkv(1, 2, 2, 1, 64)
    memory = inputs[0].new_zeros(2**31 + 4096)
    for stride in (2**30, 2**31):
        far = [memory.as_strided(x.shape, (64, stride, 64, 1), 64 * i).copy_(x) for i, x in enumerate(inputs)]
        print(stride, error(sdpa(CUDNN, *far), reference(*inputs)), flush=True)


def efficient_head_overflow():
    """Heads 2^30 elements apart: the forward is right, and the backward crashes."""
    inputs = qkv(1, 20, 20, 3, 64)
    memory = inputs[0].new_empty(2**31 + 4096)
    far = [memory.as_strided(x.shape, (1280, 64, 2**30, 1), 1280 * i).copy_(x) for i, x in enumerate(inputs)]
    far = [x.detach().requires_grad_() for x in far]
    out = sdpa(EFFICIENT, *far)
    print("out", error(out, reference(*inputs)), flush=True)
    print(grad_errors(out, reference(*far), far))


def efficient_key_overflow():
    """Keys 2^24 elements apart, so that the 129th lies 2^31 past the first: 128 keys are right, and 129 are not."""
    memory = torch.zeros(2**32 + 4096, dtype=torch.float16, device="cuda")  # an offset that wraps round stays inside
    for length in (128, 129):
        q, k, v = qkv(1, 16, length, 1, 64)
        far = [memory.as_strided(x.shape, (64, 2**24, 64, 1), 2**31 + 64 * i).copy_(x) for i, x in enumerate((k, v))]
        print(length, "keys", error(sdpa(EFFICIENT, q, *far), reference(q, k, v)), flush=True)


def flash_query_step_overflow():
    """The backward steps by 128 queries in 32 bits: 2^24 elements between queries are right, and 64 more are not."""
    memory = torch.zeros(2**32 + 2**31 + 2**15, dtype=torch.float16, device="cuda")  # room for a step that wraps round
    for stride in (2**24, 2**24 + 64):
        q, k, v = qkv(1, 129, 129, 1, 64)
        far = memory.as_strided(q.shape, (64, stride, 64, 1)).copy_(q.detach()).detach()
        inputs = [x.requires_grad_() for x in (far, k, v)]
        print(stride, grad_errors(sdpa(FLASH, *inputs), reference(*inputs), inputs), flush=True)


if __name__ == "__main__":
    main(
        *(negative_scale, flash_right_window, flash_empty_sequence),
        *(efficient_broadcast, efficient_lower_right, efficient_nested_dropout),
        *(cudnn_dq_nan, cudnn_row_without_keys, cudnn_float32_bias, cudnn_stale_strides, cudnn_dropout_rows),
        cudnn_empty_batch,
        fatal=(
            *(unaligned, cudnn_stride_overflow),
            *(efficient_head_overflow, efficient_key_overflow, flash_query_step_overflow),
        ),
    )
