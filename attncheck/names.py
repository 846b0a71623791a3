"""The names under which people know each thing: in configs, as parameters of functions, and as keys in files."""

from collections.abc import Iterable

# Each name, with its other spellings in lower case. A name that has none needs no row.
SPELLINGS = {
    # Tensors
    "q": "query queries query_states query_layer xq q_unpad",
    "k": "key keys key_states key_layer xk k_unpad k_cache key_cache k_pages",
    "v": "value values value_states value_layer xv v_unpad v_cache value_cache v_pages",
    "out": "o output out_buffer attn_output attn_out result",
    "lse": "softmax_lse logsumexp lse_out out_lse l",
    "do": "dout d_out grad_out grad_output grad_o doutput grad out_grad",
    "dq": "grad_q q_grad grad_query",
    "dk": "grad_k k_grad grad_key",
    "dv": "grad_v v_grad grad_value",
    # Sizes
    "batch": "batch_size b bs",
    "q_len": "seqlen_q seq_len_q q_seqlen query_len qlen sq",
    "kv_len": "seqlen_k seqlen_kv seq_len_k seq_len_kv kv_seqlen k_len key_len kvlen sk",
    "seq_len": "seqlen",
    "heads": "nheads num_heads n_heads n_head num_q_heads nheads_q q_heads h",
    "kv_heads": "nheads_k nheads_kv num_kv_heads num_k_heads n_kv_heads num_key_value_heads",
    "group": "n_rep num_key_value_groups num_queries_per_kv",
    "dim": "head_dim headdim head_size d d_head dim_head d_k",
    "v_dim": "head_dim_v headdim_v v_head_dim dv",
    # Options
    "causal": "is_causal use_causal causal_mask use_causal_mask",
    "scale": "softmax_scale sm_scale scaling scale_factor attn_scale qk_scale",
    "window": "window_size local_window",
    "sliding_window": "sliding_window_size",
    "window_left": "window_size_left left_window",
    "window_right": "window_size_right right_window",
    "chunk": "attention_chunk attention_chunk_size",
    "softcap": "soft_cap logits_soft_cap logit_softcap logit_cap attn_logit_softcapping",
    "mask": "attn_mask attention_mask bool_mask",
    "padding_mask": "key_padding_mask key_mask kv_mask",
    "bias": "attn_bias attention_bias additive_mask position_bias",
    "alibi": "alibi_slopes slopes",
    "sinks": "sink s_aux learnable_sink attention_sinks",
    "dropout": "dropout_p p_dropout dropout_rate dropout_prob attention_dropout attn_dropout",
    "seed": "dropout_seed philox_seed",
    "q_descale": "descale_q",
    "k_descale": "descale_k",
    "v_descale": "descale_v",
    # Where sequences lie
    "cu_seqlens": "cu_seq_lens",
    "cu_seqlens_q": "cu_seq_q cu_seq_lens_q query_start_loc qo_indptr",
    "cu_seqlens_k": "cu_seqlens_kv cu_seq_k cu_seq_lens_k",
    "q_lens": "seqused_q",
    "kv_lens": "seqused_k cache_seqlens kv_seqlens k_lens kv_lengths key_lengths context_lens seq_lens seqlens_k",
    "page_table": "block_table block_tables page_tables",
    "page_size": "page_block_size block_size",
    "max_seqlen_q": "max_q max_q_len max_query_len",
    "max_seqlen_k": "max_seqlen_kv max_k max_kv_len max_context_len",
    "max_seqlen": "max_seq_len max_s max_len",
    # Modes
    "training": "is_training",
    "splits": "num_splits num_kv_splits n_splits kv_splits",
    "return_lse": "return_softmax_lse return_logsumexp with_lse need_lse output_lse return_attn_probs",
}


def spellings_of(names: Iterable[str]) -> dict[str, str]:
    """Returns a map from every spelling of these names to the name. A name is never another one's spelling."""
    names = list(names)
    return {other: name for name in names for other in SPELLINGS.get(name, "").split()} | {name: name for name in names}
