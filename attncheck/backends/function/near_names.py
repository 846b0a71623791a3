"""Finds a role for a parameter whose name is not in the table of names, from the words that it is made of."""

import re

_WORDS = {
    "q": "query queries qo",
    "k": "key keys",
    "v": "value values val",
    "out": "o output outputs",
    "len": "lens length lengths",
    "seq_len": "seqlen seqlens",
    "seq": "seqs sequence sequences",
    "idx": "index idxs indexs indexes indices indexing ids id",
    "table": "tables",
    "page": "pages",
    "pos": "position",
    "block": "blocks blocked",
    "token": "tokens",
    "start": "starts",
    "offset": "offsets",
    "loc": "locs",
    "head": "heads",
    "split": "splits",
    "sink": "sinks",
    "slope": "slopes",
    "logit": "logits",
    "req": "reqs request requests",
    "attn": "attention att",
    "context": "ctx",
    "num": "n",
    "cu": "cum cumulative",
    "cache": "cached caches",
    "buffer": "buf",
}
_USUAL_WORD = {other: word for word, others in _WORDS.items() for other in others.split()}
_NOISE = re.compile(r"^b_(?=\w\w)|_(ptr|tensor|gpu|device|i32|int32)$")
_ON_THE_HOST = re.compile(r"^(cpu|host)_|_(cpu|host|list)$")

_POOL = r"(cache|buffer|pool|page|block|data|past|prefix|paged)"
_NEW = r"(new|extend|ext|cur|current|append|fresh)"
_PLAIN = r"(in|input|states?|layer|flat|packed|unpad|ragged|varlen|mat|matrix|seq|all)"
_OFFSETS = r"(cu_(seq_)?len|indptr|offset|start(_loc)?|seq_start(_loc)?|cu_seq)"
_KV = r"(kv?)"
_LEN = r"(seq_)?len"


def _either_order(first: str, second: str) -> str:
    return f"{first}_{second}|{second}_{first}"


# The first pattern that matches all of a name gives its role.
_PATTERNS = {
    "q_nope": r"q_(nope|latent|absorbed)",
    "q_pe": r"q_(pe|rope|rot)",
    "ckv": rf"(ckv|kv_c|k_nope|compressed_kv|kv_latent)(_{_POOL})?",
    "kpe": rf"(kpe|k_pe|k_rope|k_rot)(_{_POOL})?",
    "latent_dim": r"kv_lora_rank|(head_dim_)?ckv_dim|latent_dim",
    "pe_dim": r"(qk?_)?(rope|pe)_(head_)?dim|d_(rope|pe)|head_dim_(kpe|rope|pe)",
    "nope_dim": r"(qk?_)?nope_(head_)?dim|d_nope|head_dim_nope",
    "v_dim": r"d_vo?|vo?_(head_)?(dim|size)|head_(dim|size)_vo?",
    "mla_flag": r"(is|has|use)_mla",
    "index_lists": r"(sparse|topk|top_k|selected|block)_(kv_|token_|block_)?idx|idx"
    r"|(token|topk|top_k|selected)_slots|(topk|top_k|selected)_block",
    "list_lens": r"(sparse_)?(topk|top_k|selected|idx|block_idx)_len",
    "list_count": r"block_counts?|top_?k",
    "flat_mask": r"custom_mask",
    "flat_mask_offsets": r"(custom_)?mask_(indptr|offset)",
    "tree_bias": r"qq_bias",
    "tree": r"(tree|draft)_(attn_)?mask",
    "mask": r"(attn|src|score)_masks?|masks|(allow(ed)?|visible|visibility)(_mask)?",
    "qv": r"q_v",
    "leftpad": r"(cache_)?left_?pad(_k)?",
    "q": _either_order("q", f"({_NEW}|{_PLAIN})"),
    **{x: _either_order(x, f"({_POOL}|{_NEW}|{_PLAIN})") + f"|paged_{x}_{_POOL}" for x in "kv"},
    "kv": rf"(paged_)?kv_({_POOL}|packed|states?)|{_POOL}_kv|cache|k_v",
    "out": _either_order("out", f"({_NEW}|{_PLAIN}|attn|buffer|final)"),
    "lse": _either_order("lse", f"({_NEW}|out|buffer|final)"),
    "split_lse": r"(attn|mid|part|partial|split|tmp)_(out_)?(lse|logexpsum|logsumexp)|lse_(partial|split|accum)",
    "split_out": r"attn_logit|(mid|part|partial|split|tmp)_out|out_(partial|split|accum)",
    "workspace": r"(float_)?workspace(_buffer)?",
    "max_splits": rf"max_(num_)?({_KV}_)?split",
    "splits": rf"(num_)?({_KV}_)?split(_{_KV})?",
    "req_index": r"req_(pool_)?idx|(cache_)?batch_idx",
    "page_table": r"req_to_(token|page|block)(_idx)?|loc|(kv_|paged_kv_)?(block|page|slot|token)_(table|map)",
    "kv_indices": rf"(paged_)?{_KV}_(page_|block_|token_|slot_)?idx|(page|slot)_idx",
    "last_page_len": r"(paged_)?(kv_)?last_(page|block)_len",
    "table_stride": _either_order("(page_|block_)?table", "stride") + r"|((page_|block_)?table_stride|stride_"
    r"(page_|block_)?table)_?(b|batch|0)",
    "page_size": r"(kv_|cache_)(block|page)_size|token_per_(block|page)",
    "q_offset": r"start_(q|pos)|q_(start_)?pos|(causal|pos)_offset",
    "cu_seqlens_q": _either_order(f"(q|{_NEW})", _OFFSETS) + r"|cu_q(_(seq_)?len)?|start_loc_q",
    "cu_seqlens_k": _either_order(f"(paged_)?{_KV}(_page)?", _OFFSETS) + rf"|cu_{_KV}(_{_LEN})?",
    "cu_seqlens": r"cu_(seq_)?len|(seq_)?(indptr|offset)",
    "starts": r"(seq_)?start(_loc)?",
    "prefix_lens": rf"(prefix|context|prompt_cache|past|history|ready_cache)_({_KV}_)?{_LEN}|{_LEN}_prefix",
    "q_lens": _either_order(f"(q|{_NEW})", _LEN),
    "kv_lens": _either_order(f"({_KV}|cache|total|(valid|actual|real|used)(_kv)?)", _LEN) + f"|{_LEN}",
    "max_q_len": rf"max_({_either_order(f'(q|input|{_NEW})', _LEN)})",
    "max_kv_len": rf"max_({_either_order(f'({_KV}|context|cache)', _LEN)})",
    "max_len": rf"max_(seq|{_LEN}(_in_batch|_pad|_padded)?)",
    "min_q_len": rf"min_({_either_order('q', _LEN)})",
    "tokens": r"(num|total)_(actual_|q_)?token|total_(token_num|q)",
    "batch": r"num_(seq|req)|bsz|batch_num",
    "q_len": rf"s_q|num_q|(avg|mean)_({_either_order('q', _LEN)})",  # a mean is a hint for tuning, and may be too large
    "kv_len": rf"(s|num)_{_KV}|(avg|mean)_({_either_order(_KV, _LEN)})",
    "kv_heads": rf"(num_)?({_KV}|k_v)_(num_)?head(_num)?|(num_)?(head_|h_?){_KV}|n?kvheads?",
    "heads": r"(num_)?(q|attn)_(num_)?head(_num)?|(num_)?head(_q|_num)?|h_?q",
    "group": r"(num_)?(kv_|gqa_)?groups?(_size|_num)?|gqa_ratio",
    "dim": r"(qk?_)?head_(dim|size)(_qk?)?|d_qk?|qk_dim",
    "width": r"(embed|hidden|model)_(dim|size)|d_model|num_embd",
    "causal": r"((is|use|apply|do)_)?(causal|autoregressive)(_mask|_attn|_masking)?|mask_future",
    "window_left": r"(\w+_)?window(_size)?_(left|q)|(left|lhs)_(\w+_)?window(_size)?|left_context",
    "window_right": r"(\w+_)?window(_size)?_(right|k)|(right|rhs)_(\w+_)?window(_size)?|right_context",
    "window": r"((local|sliding|attn|swa|local_attn)_)?window(_size|_len|_width)?|band_?width|kernel_size|swa_size",
    "softcap": r"((attn|logit|attn_logit|tanh|score)_)?(soft_?cap(ping)?|cap)(_val|_v)?",
    "scale": r"(softmax|sm|attn|qk|logit|score|bmm1)_(scale|scaling)(_factor)?|scale_(qk|softmax)|scaling_factor",
    "sinks": r"(attn_|learned_)?sink(_logit|_bias|_score)?",
    "alibi": r"alibi_(slope|bias_slope)",
    "dropout": r"(attn_)?drop(out)?_(p|prob|rate|ratio)|pdrop|attn_pdrop",
    "bias": r"(pos|rel|rel_pos|score|logit|qk|raw|additive)_bias|(attn_)?biases",
    "return_lse": r"(return|output|out|need|with|store|save)_(softmax_)?(lse|logsumexp|log_normali[sz]er)",
    "training": r"(is_)?train",
    **{f"{x}_descale": rf"{x}_(cache_)?(de)?scale|(de)?scale_{x}" for x in "qkv"},
    "cache_dtype": r"(kv_)?cache_d?type(_str)?|kv_dtype",
    "quant_mode": r"(kv_)?(cache_)?quant_mode|(use|is)_fp8(_kv)?(_cache)?",
    "compute_type": r"compute_d?type",
    "out_dtype": r"(out_)?dtype",
    "layout_name": r"(tensor_|input_|kv_|qkv_)?layout",
    "warps": r"num_warps",
    "stages": r"num_stages",
    "tile": r"block_(size_)?([mqk]|num|kv)|block_(size|seq)"
    r"|(q|k|kv)_(bucket|chunk|block|tile)_size|(bucket|tile)_size|b[rc]",
}
_COMPILED = {role: re.compile(pattern) for role, pattern in _PATTERNS.items()}


def normal_form(name: str) -> str:
    """Returns a name in lower case with underscores, each word in its usual spelling."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_").split("_")
    return _NOISE.sub("", "_".join(_USUAL_WORD.get(word, word) for word in words))


def near_role(name: str) -> str | None:
    normal = normal_form(name)
    return next((role for role, pattern in _COMPILED.items() if pattern.fullmatch(normal)), None)


def copied_name(name: str) -> str:
    """Returns the name of which this one is a copy on the host, as `seq_lens_cpu` is of `seq_lens`, or ""."""
    return _ON_THE_HOST.sub("", name) if _ON_THE_HOST.search(name) else ""


def names_a_cache(name: str) -> bool:
    return bool(re.search(rf"(^|_){_POOL}(_|$)", normal_form(name)))
