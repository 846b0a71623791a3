"""Attention as strangers write it. `core` is the arithmetic, and every other function is one interface to it."""

import math

import torch


def core(q, k, v, causal=False, scale=None, *, visible=None, bias=None, window=(-1, -1), top_left=False, softcap=0.0):
    """(B, H, S, D) in, and the output and natural-log LSE out. Rows without keys give 0 and -inf."""
    dtype, group = q.dtype, q.shape[1] // k.shape[1]
    q, k, v = q.float(), k.float().repeat_interleave(group, 1), v.float().repeat_interleave(group, 1)
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    rows, keys = scores.shape[-2:]
    ahead = torch.arange(keys) - torch.arange(rows)[:, None] - (0 if top_left else keys - rows)
    left, right = window[0], 0 if causal else window[1]
    seen = (scores > -math.inf) & ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    seen = seen if visible is None else seen & visible
    has_keys = seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen, -math.inf).masked_fill(~has_keys, 0)
    out = (scores.softmax(-1) * has_keys) @ v
    return out.to(dtype), scores.logsumexp(-1).masked_fill(~has_keys[..., 0], -math.inf)


def t(*tensors):
    return [x.transpose(1, 2) for x in tensors]


def bhsd(q, k, v, is_causal=False, scale=None):
    return core(q, k, v, is_causal, scale, top_left=True)[0]


def flash(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, return_lse=False):
    out, lse = core(*t(q, k, v), causal, softmax_scale, window=window_size, softcap=softcap)
    return (out.transpose(1, 2), lse) if return_lse else out.transpose(1, 2)


def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False):
    assert max_seqlen_q == cu_seqlens_q.diff().max() and max_seqlen_k == cu_seqlens_k.diff().max()
    queries, keys, values = (
        q.split(cu_seqlens_q.diff().tolist()),
        *(x.split(cu_seqlens_k.diff().tolist()) for x in (k, v)),
    )
    parts = [core(*t(*(x[None] for x in qkv)), causal) for qkv in zip(queries, keys, values, strict=True)]
    return torch.cat([out[0].transpose(0, 1) for out, _ in parts]), torch.cat([lse[0] for _, lse in parts], 1)


@torch.no_grad()
def serving(q, k, v, out, cu_seqlens_q, seqused_k, softmax_scale, causal, window_size, block_table, softcap, k_descale):
    assert causal, "only causal attention is supported"
    assert k_descale is None
    for start, stop, keys, pages in zip(cu_seqlens_q, cu_seqlens_q[1:], seqused_k, block_table, strict=False):
        inputs = t(q[None, start:stop], *(x[pages].flatten(0, 1)[None, :keys] for x in (k, v)))
        out[start:stop] = core(*inputs, True, softmax_scale, window=window_size, softcap=softcap)[0][0].transpose(0, 1)


def decode(query, key_cache, value_cache, block_tables, context_lens, scale):
    batch, _, _ = query.shape
    k, v = (x[block_tables].transpose(1, 2).flatten(2, 3) for x in (key_cache, value_cache))  # (pages, Hk, page, D)
    visible = torch.arange(k.shape[2]) < context_lens.view(batch, 1, 1, 1)
    return core(query[:, :, None], k, v, False, scale, visible=visible)[0][:, :, 0]


def cached(q, k_cache, v_cache, k=None, v=None, cache_seqlens=None, block_table=None):
    if block_table is not None:
        k_cache, v_cache = (x[block_table].flatten(1, 2) for x in (k_cache, v_cache))
    visible = None if cache_seqlens is None else torch.arange(k_cache.shape[1]) < cache_seqlens.view(-1, 1, 1, 1)
    return core(*t(q, k_cache, v_cache), visible=visible)[0].transpose(1, 2)


class Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, causal, sm_scale, warp_specialize=True):
        assert q.shape[-1] in {16, 32, 64, 128}
        ctx.save_for_backward(q, k, v)
        ctx.options = causal, sm_scale
        return core(q, k, v, causal, sm_scale)[0]

    @staticmethod
    def backward(ctx, do):
        return *gradients(do, *ctx.saved_tensors, *ctx.options), None, None, None


def gradients(do, q, k, v, causal=False, scale=None):
    with torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(core(*inputs, causal, scale)[0], inputs, do)


class Layer(torch.nn.Module):
    def __init__(self, causal=False, softmax_scale=None):
        super().__init__()
        self.causal, self.softmax_scale = causal, softmax_scale

    def forward(self, query, key, value, mask=None):
        return core(query, key, value, self.causal, self.softmax_scale, visible=mask)[0]
