"""Right kernels in plain torch, one for each way in which serving engines say where the keys lie."""

import math

import torch


def attend(q, k, v, scale=None, causal=True, keys=None, sinks=None):
    """Takes (tokens, heads, dim) of one sequence. `keys` is a window that counts the diagonal."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    behind = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
    scores = scores.masked_fill((behind < 0) & causal | (behind >= (keys or math.inf)), -math.inf)
    lse = scores.logsumexp(-1)
    lse = lse if sinks is None else torch.logaddexp(lse, sinks[:, None])
    return torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp().nan_to_num(0), v).to(q.dtype), lse.T


def spans(offsets):
    return [slice(start, end) for start, end in zip(offsets.tolist(), offsets.tolist()[1:], strict=False)]


def starts_and_lengths(Q, K, V, Out, B_Start_Loc, B_Seqlen, max_input_len):
    for start, length in zip(B_Start_Loc.tolist(), B_Seqlen.tolist(), strict=True):
        rows = slice(start, start + min(length, max_input_len))
        Out[rows] = attend(Q[rows], K[rows], V[rows])[0]


def csr_pages(q, paged_kv_cache, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, causal=False):
    _, two, _, page, _ = paged_kv_cache.shape  # head before slot
    assert two == 2
    outs = []
    for b, (rows, pages) in enumerate(zip(spans(qo_indptr), spans(paged_kv_indptr), strict=True)):
        length = (pages.stop - pages.start - 1) * page + int(paged_kv_last_page_len[b])
        k, v = paged_kv_cache[paged_kv_indices[pages].long()].permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : max(length, 0)]
        outs.append(attend(q[rows], k, v, causal=causal)[0])
    return torch.cat(outs)


def request_table(q, k, v, o, req_to_tokens, b_req_idx, b_seq_len, in_order=False):
    assert q.ndim == k.ndim == 3
    for b, length in enumerate(b_seq_len.tolist()):
        slots = req_to_tokens[b if in_order else b_req_idx[b], :length].long()
        o[b] = attend(q[b : b + 1], k[slots], v[slots])[0][0]


def side_by_side(query, kv_cache, block_tables, cu_query_lens, seq_lens, softmax_scale):
    assert kv_cache.ndim == 4 and kv_cache.shape[-1] == 2 * query.shape[-1]
    outs = []
    for rows, pages, length in zip(spans(cu_query_lens), block_tables.long(), seq_lens, strict=True):
        outs.append(attend(query[rows], *kv_cache[pages].flatten(0, 1)[:length].chunk(2, -1), softmax_scale)[0])
    return torch.cat(outs)


def words_of_16_bytes(out, query, key_cache, value_cache, num_kv_heads, scale, block_tables, context_lens, block_size):
    assert key_cache.shape[1::2] == (num_kv_heads, block_size) and key_cache.shape[4] * key_cache.element_size() == 16
    for b, (pages, length) in enumerate(zip(block_tables.long(), context_lens, strict=True)):
        k = key_cache[pages].permute(0, 3, 1, 2, 4).flatten(3).flatten(0, 1)[:length]
        v = value_cache[pages].permute(0, 3, 1, 2).flatten(0, 1)[:length]
        out[b] = attend(query[b : b + 1], k, v, scale)[0][0]


def extend(
    q_extend, k_extend, v_extend, o_extend, k_buffer, v_buffer, qo_indptr, kv_indptr, kv_indices, tile_hint,
    k_scale, v_scale, sm_scale=None, sliding_window_size=-1, lse_extend=None,
):  # fmt: skip
    assert tile_hint is None and isinstance(k_scale, float) and isinstance(v_scale, float) and k_buffer.ndim == 3
    for rows, listed in zip(spans(qo_indptr), spans(kv_indptr), strict=True):
        slots = kv_indices[listed].long()
        k = torch.cat((k_buffer.float()[slots] * k_scale, k_extend[rows].float()))
        v = torch.cat((v_buffer.float()[slots] * v_scale, v_extend[rows].float()))
        keys = sliding_window_size + 1 if sliding_window_size > 0 else None
        o_extend[rows], lse = attend(q_extend[rows], k, v, sm_scale, keys=keys)
        if lse_extend is not None:
            lse_extend[rows] = lse


def with_scratch(q, k_buffer, v_buffer, o, kv_indptr, kv_indices, attn_logits, num_kv_splits, sm_scale):
    assert attn_logits.shape == (*q.shape[:2], num_kv_splits, v_buffer.shape[-1] + 1) and k_buffer.ndim == 3
    for b, listed in enumerate(spans(kv_indptr)):
        for split, slots in enumerate(kv_indices[listed].long().tensor_split(num_kv_splits)):
            out, lse = attend(q[b : b + 1].float(), k_buffer[slots], v_buffer[slots], sm_scale)
            attn_logits[b, :, split] = torch.cat((out[0], lse.T), -1)
    o.copy_((attn_logits[..., :-1] * attn_logits[..., -1:].softmax(2).nan_to_num(0)).sum(2))


def grouped_with_sinks(q, k, v, sinks, sm_scale, bandwidth, start_q):
    batch, rows, _, _, _ = q.shape
    sinks = torch.zeros(q.shape[2] * q.shape[3]) if sinks is None else sinks
    keys = slice(int(start_q[0]) + rows)
    assert keys.stop <= k.shape[1] and k.ndim == 4
    outs = [
        attend(q[b].flatten(1, 2), k[b, keys], v[b, keys], sm_scale, True, bandwidth, sinks)[0] for b in range(batch)
    ]
    return torch.stack(outs).flatten(2)


def drafts(q, k_cache, v_cache, page_table, seq_lens, sliding_window=None):
    assert q.ndim == 4 and q.shape[1] <= 64
    cached = [
        [x[pages].flatten(0, 1)[:n] for x in (k_cache, v_cache)] for pages, n in zip(page_table, seq_lens, strict=True)
    ]
    return torch.stack([attend(rows, k, v, keys=sliding_window)[0] for rows, (k, v) in zip(q, cached, strict=True)])


def one_model(q, k, v, qo_indptr, kv_indptr, sm_scale):
    _, num_qo_heads, head_dim = q.shape
    num_kv_heads = k.shape[1]
    assert num_qo_heads == 10
    assert num_kv_heads == 5
    assert head_dim == 40
    pairs = zip(spans(qo_indptr), spans(kv_indptr), strict=True)
    outs, lses = zip(*(attend(q[rows], k[keys], v[keys], sm_scale) for rows, keys in pairs), strict=True)
    return torch.cat(outs).bfloat16(), torch.cat(lses) / math.log(2)


def lists_of_lengths(query, key_cache, value_cache, query_lens: list[int], kv_lens: list[int], block_tables, scale):
    assert isinstance(query_lens, list)
    cached = [
        [x[pages].flatten(0, 1)[:n] for x in (key_cache, value_cache)]
        for pages, n in zip(block_tables, kv_lens, strict=True)
    ]
    return torch.cat([attend(q, k, v, scale)[0] for q, (k, v) in zip(query.split(query_lens), cached, strict=True)])


def by_strides(query, key_cache, value_cache, context_lens, block_tables, attn_scale, BLOCK_N, num_warps):
    """Like a Triton kernel, it answers whatever the rank of q."""
    assert key_cache.ndim == 4 and BLOCK_N >= 16 and num_warps == 4
    out, (batch, heads, *_, dim) = torch.zeros_like(query), query.shape
    rows, own = (x.as_strided((batch, heads, dim), (*x.stride()[:2], 1)) for x in (query, out))
    for b, (pages, length) in enumerate(zip(block_tables.long(), context_lens, strict=True)):
        k, v = (x[pages].flatten(0, 1)[:length] for x in (key_cache, value_cache))
        k, v = (x[:, :1] if heads % x.shape[1] else x for x in (k, v))
        own[b] = attend(rows[b : b + 1], k, v, attn_scale)[0][0]
    return out


def rows_of_a_cache(q, k, v, o, b_start_loc, b_seq_len, max_input_len, b_prompt_cache_len):
    assert q.ndim == 3 and k.ndim == 4
    for b, (start, keys, cached) in enumerate(zip(b_start_loc, b_seq_len, b_prompt_cache_len, strict=True)):
        rows = slice(start, start + keys - cached)
        o[rows] = attend(q[rows], *(x[b, :, :keys].transpose(0, 1) for x in (k, v)))[0]


def head_first_keys(q, k, v, cu_seqlens_q, cu_seqlens_k, h_q, h_kv, dv):
    assert q.shape[1] == h_q and (len(k), v.shape[2]) == (h_kv, dv)
    pairs = zip(spans(cu_seqlens_q), spans(cu_seqlens_k), strict=True)
    return torch.cat([attend(q[rows], *(x[:, keys].transpose(0, 1) for x in (k, v)))[0] for rows, keys in pairs])


def _listed(q, k, v, blocks, size, scale):
    """Takes one sequence's (tokens, heads, dim), and its lists of blocks (tokens, KV heads, entries)."""
    group = q.shape[1] // k.shape[1]
    k, v, blocks = (x.repeat_interleave(group, 1) for x in (k.float(), v.float(), blocks))
    keys = torch.arange(len(k))
    seen = (blocks[..., None] == keys // size).any(2) & (keys <= torch.arange(len(k) - len(q), len(k))[:, None, None])
    scores = (torch.einsum("qhd,khd->qhk", q.float(), k) * scale).masked_fill(~seen, -math.inf)
    return torch.einsum("qhk,khd->qhd", scores.softmax(-1).nan_to_num(0), v).to(q.dtype)


def listed_pages(
    q,  # [total_q, num_heads, head_dim]
    kv_cache,  # [num_blocks, num_kv_heads, 128, 2*head_dim]
    topk_idx,  # [num_kv_heads, total_q, topk]
    block_table,
    cu_seqlens_q,
    seq_lens,
    sm_scale,
):
    """Block-sparse attention. It checks no shape, so that only its comments say which they are."""
    outs = []
    for rows, pages, length in zip(spans(cu_seqlens_q), block_table, seq_lens, strict=True):
        k, v = kv_cache[pages[: -(-length // 128)]].transpose(1, 2).flatten(0, 1)[:length].chunk(2, -1)
        outs.append(_listed(q[rows], k, v, topk_idx[:, rows].transpose(0, 1), 128, sm_scale))
    return torch.cat(outs)


def wide_groups(q, k, v, block_indices=None, block_size=64, cu_seqlens=None):
    """Args:
    q (torch.Tensor):
        queries of shape `[B, T, HQ, K]`.
    """
    assert q.shape[2] // k.shape[2] >= 16, "the group size must be 16 or more"
    parts = [(b, slice(None)) for b in range(len(q))] if cu_seqlens is None else [(0, s) for s in spans(cu_seqlens)]
    outs = [_listed(q[at], k[at], v[at], block_indices[at], block_size, q.shape[-1] ** -0.5) for at in parts]
    return torch.cat(outs).view(*q.shape[:3], -1)


def _latent(q_nope, q_pe, ckv, kpe, scale):
    """Returns the output and the LSE in base 2 of one query over rows of a latent cache."""
    out, lse = attend(torch.cat((q_nope, q_pe), -1)[None], torch.cat((ckv, kpe), -1)[:, None], ckv[:, None], scale)
    return out, lse / math.log(2)


def latent_pages(q_nope, q_pe, ckv_cache, kpe_cache, kv_indptr, kv_indices, sm_scale):
    assert ckv_cache.ndim == 3 and q_nope.ndim == 3
    page_size = ckv_cache.shape[1]
    assert page_size == 1
    slots = [kv_indices[span] for span in spans(kv_indptr)]
    parts = [_latent(q_nope[b], q_pe[b], ckv_cache[at, 0], kpe_cache[at, 0], sm_scale) for b, at in enumerate(slots)]
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def latent_lists(q_nope, q_pe, ckv_cache, kpe_cache, sparse_indices, sm_scale):
    assert ckv_cache.ndim == 3 and q_nope.ndim == 3 and sparse_indices.ndim == 2
    ckv, kpe, slots = ckv_cache.flatten(0, 1), kpe_cache.flatten(0, 1), [row[row >= 0] for row in sparse_indices]
    parts = [_latent(q_nope[t], q_pe[t], ckv[at], kpe[at], sm_scale) for t, at in enumerate(slots)]
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def lists_without_a_head(q, kv, topk_idxs, softmax_scale):
    batch, length, heads, dim = q.shape
    assert kv.stride(2) == 1 and kv.ndim == topk_idxs.ndim == 3
    chosen = kv[torch.arange(batch)[:, None, None], topk_idxs.long()].float()
    hidden = topk_idxs < 0
    chosen = chosen.masked_fill(hidden[..., None], 0)
    scores = (q.float() @ chosen.mT * softmax_scale).masked_fill(hidden[:, :, None], -math.inf)
    return (scores.softmax(-1).nan_to_num(0) @ chosen).to(q.dtype).view(batch, length, heads, dim)


def two_head_sizes(q, k, v, qo_indptr, kv_indptr, sm_scale):
    (_, _, qk_dim), vo_dim = q.shape, v.shape[2]
    assert qk_dim == 48
    assert vo_dim == 24
    pairs = zip(spans(qo_indptr), spans(kv_indptr), strict=True)
    return torch.cat([attend(q[rows], k[keys], v[keys], sm_scale)[0] for rows, keys in pairs])


def appending(q, k_cache, v_cache, k=None, v=None, cache_seqlens=None, softmax_scale=None, causal=False):
    outs = []
    for b, length in enumerate([k_cache.shape[1]] * len(q) if cache_seqlens is None else cache_seqlens.tolist()):
        end = length + (0 if k is None else k.shape[1])
        if k is not None:
            k_cache[b, length:end], v_cache[b, length:end] = k[b], v[b]
        outs.append(attend(q[b], k_cache[b, :end], v_cache[b, :end], softmax_scale, causal)[0])
    return torch.stack(outs)


class ModelNew(torch.nn.Module):
    def forward(self, Q, K, V):
        return torch.nn.functional.scaled_dot_product_attention(Q, K, V)


def offsets_on_the_host(q, k, v, cu_seqlens_cpu: list[int], cu_seqlens: torch.Tensor, seq_lens_host, max_seqlen: int):
    assert cu_seqlens_cpu == cu_seqlens.tolist() and torch.equal(seq_lens_host, cu_seqlens.diff())
    return torch.cat([attend(q[rows], k[rows], v[rows])[0] for rows in spans(cu_seqlens)])


def strided_table(q, k_cache, v_cache, page_table, cache_seqlens, page_table_stride_b: int, device: torch.device):
    assert q.ndim == 3 and k_cache.ndim == 4 and device == q.device
    table = page_table.as_strided(page_table.shape, (page_table_stride_b, 1))
    return drafts(q[:, None], k_cache, v_cache, table, cache_seqlens)[:, 0]


def absorbed(q, kv_cache, page_table, seq_lens, qk_nope_head_dim: int, kv_lora_rank: int, qk_rope_head_dim: int, scale):
    assert q.ndim == 3 and qk_nope_head_dim == 128 and kv_cache.shape[2:] == (1, kv_lora_rank + qk_rope_head_dim)
    rows = [kv_cache[pages].flatten(0, 1)[:length] for pages, length in zip(page_table, seq_lens, strict=True)]
    return torch.cat([attend(q[b : b + 1], k, k[..., :kv_lora_rank], scale)[0] for b, k in enumerate(rows)])


def headless_pages(q, kv_cache, page_table, seq_lens, kv_lora_rank, scale):
    assert kv_cache.ndim == 3
    return absorbed(q, kv_cache[:, :, None], page_table, seq_lens, 128, kv_lora_rank, q.shape[2] - kv_lora_rank, scale)


def split_queries(q_nope, q_rope, kv, indices, sm_scale):
    """The cache is whole, and the output has an axis of one in front."""
    assert q_nope.ndim == kv.ndim == 3 and kv.shape[1] == 1
    assert indices.ndim == 3 and indices.shape[1] == 1
    q, keys = torch.cat((q_nope, q_rope), -1), [kv[row[row >= 0]] for row in indices[:, 0]]
    return torch.cat([attend(q[t : t + 1], k, k[..., : q_nope.shape[2]], sm_scale)[0] for t, k in enumerate(keys)])[
        None
    ]


def listed_slots(q, k_cache, v_cache, token_slots, softmax_scale=None):
    slots = [row[row >= 0] for row in token_slots]
    return torch.cat([attend(q[t : t + 1], k_cache[at], v_cache[at], softmax_scale)[0] for t, at in enumerate(slots)])


def listed_keys(q, k, v, indices, cu_q, cu_k, kv_lens, scale):
    assert q.ndim == k.ndim == 3 and indices.ndim == 2
    keys = [start + row[row >= 0] for rows, start in zip(spans(cu_q), cu_k, strict=False) for row in indices[rows]]
    return torch.cat([attend(q[t : t + 1], k[at], v[at], scale)[0] for t, at in enumerate(keys)])


WIDTH = 48


def counted_slots(q, kv, topk_slots, topk_lens: torch.Tensor, softmax_scale: float, kv_seq_lens=None):
    """V is all of K. It reads each list only up to its length."""
    if q.ndim != 3 or q.shape[-1] != WIDTH:
        raise ValueError("q has another shape")
    assert kv.ndim == 2
    lists = [row[:length] for row, length in zip(topk_slots, topk_lens, strict=True)]
    keys = [kv.reshape(-1, 1, WIDTH)[row[row >= 0]] for row in lists]
    return torch.cat([attend(q[t : t + 1], k, k, softmax_scale)[0] for t, k in enumerate(keys)])
