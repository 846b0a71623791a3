"""What a parameter can mean, and the value that it then gets. `attncheck.names` has the names of each role."""

from dataclasses import dataclass
from typing import Literal

from attncheck.attention.option import NEVER_OFF
from attncheck.attention.options import OPTIONS
from attncheck.names import spellings_of

# A "setting" means nothing to attention, and gets the first of its `idle` values that the function accepts.
Kind = Literal["data", "tensor", "function", "flag", "number", "size", "setting"]


@dataclass(frozen=True)
class Role:
    """One meaning that a parameter can have. Values are Python source, in the variables that `source` defines."""

    kind: Kind
    value: str = ""
    option: str = ""  # the option of a call that makes it matter; without one, a value is always passed
    idle: tuple[str, ...] = ()  # ways to say "off" to a parameter whose default does not; probing chooses
    if_required: bool = False  # a parameter with a default keeps that instead


_ROWS = "max((n for n, _ in lengths), default=0)"
_KEYS = "max((n for _, n in lengths), default=0)"
_WIDE_WINDOW = f"2 * max({_ROWS}, {_KEYS}) + 1"
_SEED = "int(torch.randint(2**31 - 1, ()))"
ONE_TENSOR = "q.new_ones(1).float()"
_WORKSPACE_BYTES = 2**27  # as FlashInfer recommends
_SCRATCH = "torch.full((batch * q_len, heads, splits, {}), math.nan, device=q.device)"
# The options that every library takes in one form. Each is passed on as it is.
_SPECIAL_OPTIONS = ("causal", "window", "mask", "predicate", "bias", "shared_kv", "index_lists", "list_block")
PLAIN_OPTIONS = [name for name in OPTIONS if name not in _SPECIAL_OPTIONS]

ROLES = {
    **dict.fromkeys(("q", "k", "v", "qkv", "kv", "out", "lse", "do", "dq", "dk", "dv"), Role("data")),
    **dict.fromkeys(("k_new", "v_new", "q_nope", "q_pe", "ckv", "kpe", "qv"), Role("data")),
    "module": Role("data", "module"),
    # Options
    "causal": Role("flag", "True", "causal", ("False",)),
    "q_offset": Role("number", "0 if causal == 'top_left' else kv_len - q_len"),
    "scale": Role("number", "scale", "scale", ("dim**-0.5",)),
    "window": Role("number", "", "window", ("(-1, -1)", "None", "-1", "0", _WIDE_WINDOW)),
    "sliding_window": Role("number", "", "window", ("None", "(-1, -1)", "-1", "0", _WIDE_WINDOW)),
    "window_left": Role("number", "window[0]", "window", ("-1", "None", _WIDE_WINDOW)),
    "window_right": Role("number", "window[1]", "window", ("-1", "None", _WIDE_WINDOW)),
    **{name: Role(OPTIONS[name].kind, name, name, OPTIONS[name].off_values) for name in PLAIN_OPTIONS},
    "dropout": Role("number", "dropout", "dropout", ("0.0",)),
    "seed": Role("number", _SEED, "dropout", ("0",)),
    "mask": Role("tensor", idle=("None", "q.new_ones(batch, heads, q_len, kv_len, dtype=torch.bool)", NEVER_OFF)),
    "padding_mask": Role("tensor", idle=("None", NEVER_OFF)),
    "bias": Role("tensor", idle=("None", "q.new_zeros(batch, heads, q_len, kv_len)")),
    # Serving
    "mla_flag": Role("flag", "True", "shared_kv", ("False",)),
    "index_lists": Role("tensor", "arranged_lists", "index_lists", ("None",)),
    "list_block": Role("number", "list_block", "index_lists", ("1",)),
    "list_count": Role("size", "index_lists.shape[-1]", "index_lists"),
    "list_lens": Role("tensor", "list_lens", "index_lists", if_required=True),
    "flat_mask": Role("tensor", "flat_tree", "tree", ("None",)),
    "flat_mask_offsets": Role("tensor", "flat_tree_offsets", "tree", ("None",)),
    "tree_bias": Role("tensor", "tree[0].float().log()", "tree", ("None",)),
    "rotary_cos": Role("tensor", "rotary_cos", "rope", ("None",)),
    "rotary_sin": Role("tensor", "rotary_sin", "rope", ("None",)),
    "rotary_interleaved": Role("flag", "rotary_interleaved", "rope", ("False",)),
    # fp8
    **{f"{x}_descale": Role("number", f"{x}_descale", "descale", ("None", ONE_TENSOR, "1.0")) for x in "qkv"},
    "cache_dtype": Role("setting", "'fp8_e5m2' if 'e5m2' in str(k.dtype) else 'fp8'", "fp8", ("'auto'",)),
    "quant_mode": Role("flag", "1", "fp8", ("0",)),
    # Where the sequences lie
    "cu_seqlens": Role("tensor", "cu_seqlens", "packed_q"),
    "cu_seqlens_q": Role("tensor", "cu_seqlens_q", "packed_q"),
    "cu_seqlens_k": Role("tensor", "key_offsets", "packed_k"),
    "starts": Role("tensor", "cu_seqlens_q", "packed_q"),
    "packed_lens": Role("tensor", "cu_seqlens.diff()", "packed_q"),
    "q_lens": Role("tensor", "q_lens", if_required=True),
    "kv_lens": Role("tensor", "listed_keys", "kv_lens"),
    "prefix_lens": Role("tensor", "kv_lens - q_lens", if_required=True),
    "page_table": Role("tensor", "table", "paged"),
    "req_index": Role("tensor", "requests", "requests"),
    "leftpad": Role("tensor", "kv_leftpad", "left_padded", ("None",)),
    "kv_indices": Role("tensor", "kv_indices", "paged"),
    "last_page_len": Role("tensor", "((listed_keys - 1) % kv_len + 1) * (listed_keys > 0)", "paged"),
    # Sizes
    "max_q_len": Role("size", _ROWS, "packed_q"),
    "max_kv_len": Role("size", _KEYS, "ragged"),
    "max_len": Role("size", f"max({_ROWS}, {_KEYS})", "ragged"),
    "min_q_len": Role("size", "min((n for n, _ in lengths), default=0)", if_required=True),
    "tokens": Role("size", "batch * q_len", if_required=True),
    "page_size": Role("size", "kv_len", "paged"),
    "table_stride": Role("size", "table.stride(0)", "paged"),
    "batch": Role("size", "len(lengths)"),
    "q_len": Role("size", _ROWS),
    "kv_len": Role("size", _KEYS),
    "heads": Role("size", "heads"),
    "kv_heads": Role("size", "kv_heads"),
    "group": Role("size", "heads // kv_heads"),
    "dim": Role("size", "dim"),
    "v_dim": Role("size", "v_dim"),
    "width": Role("size", "heads * dim", if_required=True),
    "latent_dim": Role("size", "v_dim"),
    "pe_dim": Role("size", "dim - v_dim", if_required=True),
    "nope_dim": Role("size", "nope_dim", if_required=True),
    # Modes
    "enable_gqa": Role("flag", "True", "gqa", ("False",)),
    "deterministic": Role("flag", "True", "deterministic", ("False",)),
    "training": Role("flag", "True", "training", ("False",)),
    "return_lse": Role("flag", "True", "lse", ("False",)),
    # Split keys, and room for their partial results
    "splits": Role("number", "splits", "splits", ("1",)),
    "max_splits": Role("size", "splits", if_required=True),
    "split_out": Role("tensor", _SCRATCH.format("split_width"), if_required=True),
    "split_lse": Role("tensor", _SCRATCH.format(""), if_required=True),
    "workspace": Role("tensor", f"q.new_zeros({_WORKSPACE_BYTES}, dtype=torch.uint8)", if_required=True),
    # Settings
    "compute_type": Role("setting", idle=("triton_dtype", "out_dtype"), if_required=True),
    "out_dtype": Role("setting", idle=("out_dtype",), if_required=True),
    "device": Role("setting", idle=("q.device",), if_required=True),
    "layout_name": Role("setting", idle=("'NHD'", "'bshd'", "'thd'", "'BSND'"), if_required=True),
    "tile": Role("setting", idle=("64", "128", "32"), if_required=True),
    "warps": Role("setting", idle=("4",), if_required=True),
    "stages": Role("setting", idle=("2", "1"), if_required=True),
    "unknown": Role("setting", idle=("None",), if_required=True),
    "unknown_flag": Role("setting", idle=("False", "True"), if_required=True),
}

# Roles that the table of names knows under another name.
_RENAMED = {"seq_len": "q_len", "max_seqlen_q": "max_q_len", "max_seqlen_k": "max_kv_len", "max_seqlen": "max_len"}
# These words alone do not give the role: "b", for one, is more often a bias.
_AMBIGUOUS = {
    "b",
    "width",
    "leftpad",
    "list_count",
    "tokens",
    "block_size",
    "chunk",
    "tile",
    "warps",
    "stages",
    "unknown",
    "unknown_flag",
}
ROLE_OF_NAME = {
    spelling: _RENAMED.get(name, name)
    for spelling, name in spellings_of([*ROLES, *_RENAMED]).items()
    if spelling not in _AMBIGUOUS
}
UNKNOWN_ROLES = ("unknown", "unknown_flag")
REPEATABLE_ROLES = ("tile", *UNKNOWN_ROLES)  # several parameters may have these
_OFFSET_ROLES = ("cu_seqlens_q", "cu_seqlens_k", "cu_seqlens", "starts", "packed_lens")
ADDRESSING_ROLES = (*_OFFSET_ROLES, "page_table", "kv_indices", "q_lens", "kv_lens", "prefix_lens")
# Tensors of integers.
INDEX_ROLES = (*ADDRESSING_ROLES, "req_index", "last_page_len", "index_lists", "list_lens")
WINDOW_ROLES = ("window", "sliding_window", "window_left")
MATRIX_ROLES = ("mask", "bias", "padding_mask")  # a tensor over queries and keys
DESCALE_ROLES = ("q_descale", "k_descale", "v_descale")
BACKWARD_ROLES = ("do", "dq", "dk", "dv")
