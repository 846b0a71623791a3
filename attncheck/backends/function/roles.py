"""The usual parameter names, and the value that each gets. docs/your-kernel.md lists them."""

from dataclasses import dataclass
from typing import Literal

from attncheck.attention.option import NEVER_OFF
from attncheck.attention.options import OPTIONS
from attncheck.names import spellings_of

Kind = Literal["data", "tensor", "function", "flag", "number", "size"]


@dataclass(frozen=True)
class Role:
    """One meaning that a parameter can have. Values are Python source, in the variables that `source` defines."""

    kind: Kind
    value: str = ""
    option: str = ""  # the option of a call that makes it matter
    idle: tuple[str, ...] = ()  # ways to say "off" to a parameter whose default does not; probing chooses


_WIDE_WINDOW = str(2**30)  # longer than any sequence, and still an int32 when a position is added
_ROWS = "max((n for n, _ in lengths), default=0)"
_KEYS = "max((n for _, n in lengths), default=0)"
_SEED = "int(torch.randint(2**31 - 1, ()))"
# The options that every library takes in one form. Each is passed on as it is.
PLAIN_OPTIONS = [name for name in OPTIONS if name not in ("causal", "window", "mask", "predicate", "bias")]

ROLES = {
    **dict.fromkeys(("q", "k", "v", "qkv", "kv", "out", "lse", "do", "dq", "dk", "dv"), Role("data")),
    "module": Role("data", "module"),
    "causal": Role("flag", "True", "causal", ("False",)),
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
    **{f"{x}_descale": Role("tensor", f"{x}_descale", "descale", ("None", "q.new_ones(1).float()")) for x in "qkv"},
    "cu_seqlens": Role("tensor", "cu_seqlens_q", "packed_q"),
    "cu_seqlens_q": Role("tensor", "cu_seqlens_q", "packed_q"),
    "cu_seqlens_k": Role("tensor", "cu_seqlens_k", "packed_k"),
    "kv_lens": Role("tensor", "kv_lens", "kv_lens"),
    "page_table": Role("tensor", "page_table", "paged"),
    "max_q_len": Role("size", _ROWS, "packed_q"),
    "max_kv_len": Role("size", _KEYS, "ragged"),
    "max_len": Role("size", f"max({_ROWS}, {_KEYS})", "ragged"),
    "page_size": Role("size", "kv_len", "paged"),
    "batch": Role("size", "len(lengths)"),
    "q_len": Role("size", _ROWS),
    "kv_len": Role("size", _KEYS),
    "heads": Role("size", "heads"),
    "kv_heads": Role("size", "kv_heads"),
    "group": Role("size", "heads // kv_heads"),
    "dim": Role("size", "dim"),
    "enable_gqa": Role("flag", "True", "gqa", ("False",)),
    "deterministic": Role("flag", "True", "deterministic", ("False",)),
    "training": Role("flag", "True", "training", ("False",)),
    "splits": Role("number", "", "splits", ("1",)),
    "return_lse": Role("flag", "True", "lse", ("False",)),
}

# Roles that the table of names knows under another name.
_RENAMED = {"seq_len": "q_len", "max_seqlen_q": "max_q_len", "max_seqlen_k": "max_kv_len", "max_seqlen": "max_len"}
_AMBIGUOUS = ("b", "block_size", "chunk")  # more often a bias and the sizes of tiles
ROLE_OF_NAME = {
    spelling: _RENAMED.get(name, name)
    for spelling, name in spellings_of([*ROLES, *_RENAMED]).items()
    if spelling not in _AMBIGUOUS
}
MATRIX_ROLES = ("mask", "bias", "padding_mask")  # a tensor over queries and keys
DESCALE_ROLES = ("q_descale", "k_descale", "v_descale")
BACKWARD_ROLES = ("do", "dq", "dk", "dv")
