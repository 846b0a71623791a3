"""The options of one attention call, the sizes that they imply, and what makes them valid."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

HALF = (torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
MAX_DIM, MAX_V_DIM = 576, 512  # multi-head latent attention
MAX_LENGTH = 2**29  # so that a position plus a window fits in 32 bits
CODES_PER_WORD = 8  # int4 codes in an int32
_PLAIN_KINDS = frozenset((type(None), bool, int, float, str))
_MAX_REMEMBERED = 1024
_valid: set[object] = set()  # what `check` has read of calls without tensor options


class Options(NamedTuple):
    """The keyword arguments of `attention`, flat, in the order in which the custom ops take them."""

    bias: Tensor | None = None
    sinks: Tensor | None = None
    mask: Tensor | None = None
    alibi_slopes: Tensor | None = None
    seed: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    kv_lens: Tensor | None = None
    kv_starts: Tensor | None = None
    page_table: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    kv_leftpad: Tensor | None = None
    index_lists: Tensor | None = None
    tree: Tensor | None = None
    causal: str | None = None
    left: int = -1
    right: int = -1
    chunk: int = 0
    scale: float | None = None
    softcap: float = 0.0
    dropout: float = 0.0
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    quantize: str | None = None
    splits: int = 0
    list_block: int = 1
    shared_kv: bool = False


TENSOR_OPTIONS = Options._fields.index("causal")  # how many of the leading fields are tensors


class Sizes(NamedTuple):
    """Holds the sizes of one call. `q_len` and `kv_len` are upper bounds on the longest sequence."""

    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    dim: int
    v_dim: int


def measure(q: Tensor, k: Tensor, v: Tensor, o: Options) -> Sizes:
    batch = q.shape[0] if o.cu_seqlens_q is None else o.cu_seqlens_q.shape[0] - 1
    q_len, kv_len = q.shape[-3], kv_capacity(k, o)
    if q.dim() == 3 and o.max_seqlen_q is not None:
        q_len = min(q_len, o.max_seqlen_q)
    if k.dim() == 3 and o.max_seqlen_k is not None:
        kv_len = min(kv_len, o.max_seqlen_k)
    v_dim = q.shape[-1] if v.dtype == torch.int32 else v.shape[-1]
    return Sizes(batch, q_len, kv_len, q.shape[-2], k.shape[-2], q.shape[-1], v_dim)


def kv_capacity(k: Tensor, o: Options) -> int:
    """Returns the number of key slots that a sequence can address."""
    return k.shape[-3] if o.page_table is None else k.shape[1] * o.page_table.shape[1]


def needs_decode_kernel(o: Options) -> bool:
    return o.shared_kv or o.index_lists is not None or o.tree is not None


def output_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype in FP8 else q.dtype


def lse_shape(q: Tensor) -> tuple[int, ...]:
    return (*q.shape[:-3], q.shape[-2], q.shape[-3])


def check(q: Tensor, k: Tensor, v: Tensor, o: Options) -> None:
    """Raise unless the call is valid. Reads no tensor's values, so it neither synchronises nor breaks a trace."""
    kinds = () if torch.compiler.is_compiling() else (type(q), type(k), type(v), *map(type, o))
    if kinds[:3] != (Tensor, Tensor, Tensor) or not _PLAIN_KINDS.issuperset(kinds[3:]):
        return _check(q, k, v, o)
    # Checking takes much of a small call's time. The kinds are in the key because 1 == 1.0.
    key = (kinds, o, q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, q.device, k.device, v.device)
    if key not in _valid:
        _check(q, k, v, o)
        if len(_valid) >= _MAX_REMEMBERED:
            _valid.clear()
        _valid.add(key)
    return None


def _check(q: Tensor, k: Tensor, v: Tensor, o: Options) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x is None:
            raise TypeError(f"{name} must be a tensor, not NoneType")
    check_devices(q, [("q", q), ("k", k), ("v", v), *zip(Options._fields[:TENSOR_OPTIONS], o, strict=False)])
    _check_numbers(o)
    _check_storage(q, k, v, o)
    sizes = measure(q, k, v, o)
    _check_sizes(k, v, o, sizes)
    _check_dtypes(q, k, v, o, sizes)
    _check_scores(q, k, o, sizes)
    if needs_decode_kernel(o):
        _check_decode(q, k, o, sizes)


def check_backward(q: Tensor, k: Tensor, o: Options) -> None:
    if o.page_table is not None or k.dtype != q.dtype:
        raise ValueError("paged and quantised caches are forward only: they do not support a backward pass")
    if needs_decode_kernel(o) or o.kv_leftpad is not None:
        raise ValueError("shared_kv, index_lists, tree and kv_leftpad are forward only")


def check_offsets(q: Tensor, k: Tensor, o: Options, sizes: Sizes) -> None:
    """Check the values of the index tensors. Only for the CPU, where reading them costs nothing."""
    for name, offsets, tokens, longest in (
        ("q", o.cu_seqlens_q, q.shape[0], sizes.q_len),
        ("k", o.cu_seqlens_k, k.shape[0], sizes.kv_len),
    ):
        if offsets is not None:
            if offsets[0] != 0 or offsets[-1] != tokens or (offsets.diff() < 0).any():
                raise ValueError(f"cu_seqlens_{name} must rise from 0 to the token count, {tokens}")
            if (offsets.diff() > longest).any():
                raise ValueError(f"max_seqlen_{name} is {longest}, below the longest sequence")
    if o.kv_lens is None:
        return
    if ((o.kv_lens < 0) | (o.kv_lens > sizes.kv_len)).any():
        raise ValueError(f"kv_lens must lie between 0 and {sizes.kv_len}")
    if o.kv_starts is not None and ((o.kv_starts < 0) | (o.kv_starts + o.kv_lens > k.shape[0])).any():
        raise ValueError(f"kv_starts and kv_lens reach outside the {k.shape[0]} key slots")
    if o.kv_leftpad is not None and ((o.kv_leftpad < 0) | (o.kv_leftpad + o.kv_lens > k.shape[1])).any():
        raise ValueError(f"kv_leftpad and kv_lens reach outside a row of {k.shape[1]} key slots")
    if o.page_table is not None:
        pages = o.page_table[torch.arange(o.page_table.shape[1]) * k.shape[1] < o.kv_lens[:, None]]
        if ((pages < 0) | (pages >= k.shape[0])).any():
            raise ValueError(f"page_table names a page outside the pool of {k.shape[0]}")


def expect(name: str, x: Tensor | None, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> None:
    """Raises unless `x` is None, or has one of the dtypes and one of the shapes (any shape, if none is listed)."""
    if x is None:
        return
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}")
    if shapes and not any(x.shape == shape for shape in shapes):
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, not {tuple(x.shape)}")


def check_devices(q: Tensor, named: Iterable[tuple[str, Any]]) -> None:
    """Raises unless each value is None or a tensor on q's device."""
    for name, x in named:
        if x is None:
            continue
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
        if x.device != q.device:
            raise ValueError(f"{name} is on {x.device}, but q is on {q.device}")


def _check_numbers(o: Options) -> None:
    if o.causal not in (None, "top_left", "bottom_right"):
        raise ValueError(f"causal must be None, 'top_left' or 'bottom_right', not {o.causal!r}")
    if o.quantize not in (None, "e4m3"):
        raise ValueError(f"quantize must be None or 'e4m3', not {o.quantize!r}")
    for name, value, least in (
        ("the left window", o.left, -1),
        ("the right window", o.right, -1),
        ("chunk", o.chunk, 0),
        ("splits", o.splits, 0),
        ("list_block", o.list_block, 1),
        ("max_seqlen_q", 0 if o.max_seqlen_q is None else o.max_seqlen_q, 0),
        ("max_seqlen_k", 0 if o.max_seqlen_k is None else o.max_seqlen_k, 0),
    ):
        if not isinstance(value, (int, torch.SymInt)):
            raise TypeError(f"{name} must be an int, not {type(value).__name__}")
        if value < least:
            raise ValueError(f"{name} must be at least {least}, not {value}")
    if o.scale is not None and not -math.inf < o.scale < math.inf:
        raise ValueError(f"scale must be finite, not {o.scale}")
    if not 0 <= o.softcap < math.inf:
        raise ValueError(f"softcap must be finite and not negative, not {o.softcap}")
    if not 0 <= o.dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {o.dropout}")


def _check_storage(q: Tensor, k: Tensor, v: Tensor, o: Options) -> None:
    if (o.cu_seqlens_k is not None) + (o.kv_starts is not None) + (o.page_table is not None) > 1:
        raise ValueError("give at most one of cu_seqlens_k, kv_starts and page_table")
    if o.kv_lens is None and (o.kv_starts is not None or o.page_table is not None):
        raise ValueError("kv_starts and page_table need kv_lens")
    if o.kv_lens is not None and o.cu_seqlens_k is not None:
        raise ValueError("cu_seqlens_k already gives the key lengths: for keys with gaps, pass kv_starts and kv_lens")
    flat_keys = o.cu_seqlens_k is not None or o.kv_starts is not None
    for name, x, flat in (("q", q, o.cu_seqlens_q is not None), ("k", k, flat_keys), ("v", v, flat_keys)):
        if x.dim() != (3 if flat else 4):
            axes = "(tokens, heads, dim)" if flat else "(batch, tokens, heads, dim)"
            raise ValueError(f"{name} must be {axes} in this call, not {tuple(x.shape)}")
    if o.kv_leftpad is not None and (o.kv_lens is None or flat_keys or o.page_table is not None or o.quantize):
        raise ValueError("kv_leftpad needs padded keys with kv_lens, and does not go with quantize")
    if o.cu_seqlens_q is not None and (o.cu_seqlens_q.dim() != 1 or o.cu_seqlens_q.shape[0] == 0):
        raise ValueError(f"cu_seqlens_q must have shape (batch + 1,), not {tuple(o.cu_seqlens_q.shape)}")
    if o.page_table is not None and (o.page_table.dim() != 2 or k.shape[1] == 0):
        raise ValueError("page_table must be (batch, pages), and a page must hold at least one key")


def _check_sizes(k: Tensor, v: Tensor, o: Options, s: Sizes) -> None:
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"k and v must agree in all but their last size: got {tuple(k.shape)} and {tuple(v.shape)}")
    if k.dim() == 4 and o.page_table is None and k.shape[0] != s.batch:
        raise ValueError(f"q has batch {s.batch}, but k has batch {k.shape[0]}")
    if s.kv_heads == 0 or s.heads == 0 or s.heads % s.kv_heads:
        raise ValueError(f"the {s.heads} query heads must be a positive multiple of the {s.kv_heads} KV heads")
    if k.dtype != torch.int32 and k.shape[-1] != s.dim:
        raise ValueError(f"q has dim {s.dim}, but k has dim {k.shape[-1]}")
    if not (1 <= s.dim <= MAX_DIM and 1 <= s.v_dim <= MAX_V_DIM):
        raise ValueError(f"dim must be 1 to {MAX_DIM} and v_dim 1 to {MAX_V_DIM}, not {s.dim} and {s.v_dim}")
    if s.q_len * (s.heads // s.kv_heads) >= MAX_LENGTH or s.kv_len >= MAX_LENGTH:
        raise ValueError(f"a KV head must have fewer than {MAX_LENGTH} keys, and fewer query rows than that")
    index = (torch.int32,)
    expect("cu_seqlens_q", o.cu_seqlens_q, index)
    expect("cu_seqlens_k", o.cu_seqlens_k, index, (s.batch + 1,))
    expect("kv_lens", o.kv_lens, index, (s.batch,))
    expect("kv_leftpad", o.kv_leftpad, index, (s.batch,))
    expect("kv_starts", o.kv_starts, (torch.int32, torch.int64), (s.batch,))
    if o.page_table is not None:
        expect("page_table", o.page_table, index, (s.batch, o.page_table.shape[1]))


def _check_dtypes(q: Tensor, k: Tensor, v: Tensor, o: Options, s: Sizes) -> None:
    expect("q", q, (torch.float32, *HALF, *FP8))
    cache = q.dtype in HALF and k.dtype in (torch.int32, torch.float8_e4m3fn)
    if v.dtype != k.dtype or (k.dtype != q.dtype and not cache):
        raise TypeError(f"q, k and v must share a dtype, quantised caches aside: got {q.dtype}, {k.dtype}, {v.dtype}")
    if k.dtype == torch.int32:
        groups = k.shape[-1] - s.dim // CODES_PER_WORD
        if s.dim % CODES_PER_WORD or groups not in (1, 8) or v.shape[-1] != k.shape[-1]:
            raise ValueError(f"an int4 cache has last size dim/8 + 1 or dim/8 + 8, not {k.shape[-1]} for dim {s.dim}")
    for name, scale in (("k_scale", o.k_scale), ("v_scale", o.v_scale)):
        if (scale is not None) != (cache and k.dtype in FP8):
            raise TypeError(f"{name} goes with an fp8 cache (half-precision q, float8_e4m3fn k and v), which needs it")
        expect(name, scale, (torch.float32,), k.shape[:-1])
    for name, descale in (("q_descale", o.q_descale), ("k_descale", o.k_descale), ("v_descale", o.v_descale)):
        if descale is not None:
            if q.dtype not in FP8:
                raise TypeError(f"{name} is for fp8 inputs, but q is {q.dtype}")
            expect(name, descale, (torch.float32,), (), (1,), (1, 1), (s.batch, s.kv_heads))
    if o.quantize is not None:
        if q.dtype not in HALF or cache:
            raise TypeError(f"quantize needs float16 or bfloat16 q, k and v, not {q.dtype} and {k.dtype}")
        if o.kv_starts is not None or o.page_table is not None:
            raise ValueError("quantize supports dense, padded and packed keys only")


def _check_scores(q: Tensor, k: Tensor, o: Options, s: Sizes) -> None:
    expect("alibi_slopes", o.alibi_slopes, (torch.float32,), (s.heads,), (s.batch, s.heads))
    expect("sinks", o.sinks, (torch.float32,), (s.heads,))
    expect("seed", o.seed, (torch.int64,), (), (1,))
    expect("mask", o.mask, (torch.bool,))
    expect("bias", o.bias, (torch.float32, output_dtype(q)))
    full = (s.batch, s.heads, s.q_len, s.kv_len)
    for name, x in (("mask", o.mask), ("bias", o.bias)):
        if x is None:
            continue
        if q.dim() == 3 or k.dim() == 3 or o.page_table is not None:
            raise ValueError(f"{name} needs dense queries and dense or padded keys")
        if x.dim() > 4 or any(x.shape[axis] != 1 and x.shape[axis] != full[axis] for axis in range(-x.dim(), 0)):
            raise ValueError(f"{name} of shape {tuple(x.shape)} does not broadcast to {full}")


def _check_decode(q: Tensor, k: Tensor, o: Options, s: Sizes) -> None:
    if q.dtype in FP8 or k.dtype != q.dtype or o.quantize or o.dropout:
        raise ValueError("shared_kv, index_lists and tree do not support quantised inputs or dropout")
    if o.shared_kv and s.v_dim > s.dim:
        raise ValueError(f"shared_kv takes V from K's {s.dim} channels, so it cannot have {s.v_dim}")
    if (lists := o.index_lists) is not None:
        topk = lists.shape[-1] if lists.dim() else 0
        expect("index_lists", lists, (torch.int32,), (*q.shape[:-2], 1, topk), (*q.shape[:-2], s.kv_heads, topk))
        if max(topk, 1) * o.list_block >= MAX_LENGTH:
            raise ValueError(f"an index list must name fewer than {MAX_LENGTH} keys")
    if (tree := o.tree) is not None:
        expect("tree", tree, (torch.bool,))
        if tree.dim() != 3 or (len(tree) != 1 and len(tree) != s.batch) or min(tree.shape[1:]) < s.q_len:
            raise ValueError(
                f"tree must be (1 or {s.batch}, n, n), where n is at least {s.q_len} (Sq or max_seqlen_q), "
                f"not {tuple(tree.shape)}"
            )
