"""The usual parameter names, and the value that each gets. docs/your-kernel.md lists them."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["data", "tensor", "flag", "number", "size"]


@dataclass(frozen=True)
class Role:
    """One meaning that a parameter can have. Values are Python source, in the variables that `source` defines."""

    kind: Kind
    names: str  # separated by spaces, in lower case
    value: str = ""
    option: str = ""  # the option of a call that makes it matter
    idle: tuple[str, ...] = ()  # ways to say "off" to a parameter whose default does not; probing chooses


NEVER_OFF = "never"  # in `Role.idle`: the kernel cannot run without the option
_WIDE_WINDOW = str(2**30)  # longer than any sequence, and still an int32 when a position is added
_ROWS = "max((n for n, _ in lengths), default=0)"
_KEYS = "max((n for _, n in lengths), default=0)"
_SEED = "int(torch.randint(2**31 - 1, ()))"

ROLES = {
    "q": Role("data", "q query queries query_states query_layer xq q_unpad"),
    "k": Role("data", "k key keys key_states key_layer xk k_unpad k_cache key_cache k_pages"),
    "v": Role("data", "v value values value_states value_layer xv v_unpad v_cache value_cache v_pages"),
    "qkv": Role("data", "qkv"),
    "kv": Role("data", "kv"),
    "module": Role("data", "module", "module"),
    "out": Role("data", "out o output out_buffer attn_output"),
    "lse": Role("data", "lse softmax_lse logsumexp lse_out out_lse l"),
    "do": Role("data", "do dout d_out grad_out grad_output grad_o doutput grad"),
    "dq": Role("data", "dq grad_q"),
    "dk": Role("data", "dk grad_k"),
    "dv": Role("data", "dv grad_v"),
    "causal": Role("flag", "causal is_causal use_causal causal_mask use_causal_mask", "True", "causal", ("False",)),
    "scale": Role(
        "number",
        "scale softmax_scale sm_scale scaling scale_factor attn_scale qk_scale",
        "scale",
        "scale",
        ("dim**-0.5",),
    ),
    "window": Role(
        "number", "window_size window local_window", "", "window", ("(-1, -1)", "None", "-1", "0", _WIDE_WINDOW)
    ),
    "sliding_window": Role(
        "number", "sliding_window sliding_window_size", "", "window", ("None", "(-1, -1)", "-1", "0", _WIDE_WINDOW)
    ),
    "window_left": Role(
        "number", "window_left window_size_left left_window", "window[0]", "window", ("-1", "None", _WIDE_WINDOW)
    ),
    "window_right": Role(
        "number", "window_right window_size_right right_window", "window[1]", "window", ("-1", "None", _WIDE_WINDOW)
    ),
    "chunk": Role("number", "attention_chunk attention_chunk_size", "chunk", "chunk", ("0", "None")),
    "softcap": Role(
        "number",
        "softcap soft_cap logits_soft_cap logit_softcap logit_cap attn_logit_softcapping",
        "softcap",
        "softcap",
        ("0.0", "None", NEVER_OFF),
    ),
    "dropout": Role(
        "number",
        "dropout_p dropout p_dropout dropout_rate dropout_prob attention_dropout attn_dropout",
        "dropout",
        "dropout",
        ("0.0",),
    ),
    "seed": Role("number", "seed dropout_seed philox_seed", _SEED, "dropout", ("0",)),
    "mask": Role(
        "tensor",
        "attn_mask mask attention_mask bool_mask",
        idle=("None", "q.new_ones(batch, heads, q_len, kv_len, dtype=torch.bool)", NEVER_OFF),
    ),
    "padding_mask": Role("tensor", "key_padding_mask padding_mask key_mask kv_mask", idle=("None", NEVER_OFF)),
    "bias": Role(
        "tensor",
        "bias attn_bias attention_bias additive_mask position_bias",
        idle=("None", "q.new_zeros(batch, heads, q_len, kv_len)"),
    ),
    "alibi": Role("tensor", "alibi_slopes alibi slopes", "alibi", "alibi", ("None", NEVER_OFF)),
    "sinks": Role("tensor", "sinks sink s_aux learnable_sink attention_sinks", "sinks", "sinks", ("None", NEVER_OFF)),
    "q_descale": Role("tensor", "q_descale descale_q", "q_descale", "descale", ("None", "q.new_ones(1).float()")),
    "k_descale": Role("tensor", "k_descale descale_k", "k_descale", "descale", ("None", "q.new_ones(1).float()")),
    "v_descale": Role("tensor", "v_descale descale_v", "v_descale", "descale", ("None", "q.new_ones(1).float()")),
    "cu_seqlens": Role("tensor", "cu_seqlens cu_seq_lens", "cu_seqlens_q", "packed_q"),
    "cu_seqlens_q": Role("tensor", "cu_seqlens_q cu_seq_q cu_seq_lens_q query_start_loc", "cu_seqlens_q", "packed_q"),
    "cu_seqlens_k": Role("tensor", "cu_seqlens_k cu_seqlens_kv cu_seq_k cu_seq_lens_k", "cu_seqlens_k", "packed_k"),
    "kv_lens": Role(
        "tensor",
        "seqused_k cache_seqlens kv_lens kv_seqlens k_lens kv_lengths key_lengths context_lens seq_lens seqlens_k",
        "kv_lens",
        "kv_lens",
    ),
    "page_table": Role("tensor", "block_table block_tables page_table page_tables", "page_table", "paged"),
    "max_q_len": Role("size", "max_seqlen_q max_q max_q_len max_query_len", _ROWS, "packed_q"),
    "max_kv_len": Role("size", "max_seqlen_k max_seqlen_kv max_k max_kv_len max_context_len", _KEYS, "ragged"),
    "max_len": Role("size", "max_seqlen max_seq_len max_s max_len", f"max({_ROWS}, {_KEYS})", "ragged"),
    "page_size": Role("size", "page_size page_block_size", "kv_len", "paged"),
    "batch": Role("size", "batch batch_size", "len(lengths)"),
    "q_len": Role("size", "q_len seqlen_q seq_len seqlen", _ROWS),
    "kv_len": Role("size", "kv_len seqlen_k", _KEYS),
    "heads": Role("size", "heads num_heads n_heads nheads n_head num_q_heads", "heads"),
    "kv_heads": Role("size", "kv_heads num_kv_heads n_kv_heads num_key_value_heads", "kv_heads"),
    "group": Role("size", "group n_rep num_key_value_groups num_queries_per_kv", "heads // kv_heads"),
    "dim": Role("size", "dim head_dim head_size headdim d_head dim_head d_k", "dim"),
    "enable_gqa": Role("flag", "enable_gqa", "True", "gqa", ("False",)),
    "deterministic": Role("flag", "deterministic", "True", "deterministic", ("False",)),
    "training": Role("flag", "training is_training", "True", "training", ("False",)),
    "splits": Role("number", "splits num_splits num_kv_splits n_splits kv_splits", "", "splits", ("1",)),
    "return_lse": Role(
        "flag",
        "return_lse return_softmax_lse return_logsumexp with_lse need_lse output_lse return_attn_probs",
        "True",
        "lse",
        ("False",),
    ),
}

ROLE_OF_NAME = {name: role for role, entry in ROLES.items() for name in entry.names.split()}
MATRIX_ROLES = ("mask", "bias", "padding_mask")  # a tensor over queries and keys
DESCALE_ROLES = ("q_descale", "k_descale", "v_descale")
BACKWARD_ROLES = ("do", "dq", "dk", "dv")
