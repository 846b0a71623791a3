"""From a case to its problem. The id alone determines every bit."""

import math

import torch
from torch import Tensor

from attncheck.attention.problem import DTYPES, Problem
from attncheck.cases import Case
from attncheck.cases.checks import has_gradients
from attncheck.cases.rng import Rng
from attncheck.inputs import quantize
from attncheck.inputs.masks import make_mask
from attncheck.inputs.random import Draw
from attncheck.inputs.values import Values, draw_values, rows_are_independent


def build_problem(case: Case, device: torch.device | str = "cpu", source: type[Draw] = Draw) -> Problem:
    draw = source(case.seed, torch.device(device))
    dtype = DTYPES[case.dtype]
    out_dtype = torch.bfloat16 if case.fp8 else dtype
    values = draw_values(case, draw)
    _repeat_what_storage_shares(values)
    (q, k, v), descales = _round(values, dtype)
    q_lens, kv_lens = _lengths(case)
    mask, predicate = make_mask(case, draw)
    return Problem(
        q=q,
        k=k,
        v=v,
        dtype=dtype,
        do=values.do.to(out_dtype) if has_gradients(case) else None,
        q_lens=q_lens,
        kv_lens=kv_lens,
        causal=case.causal,
        window=case.window,
        chunk=case.chunk,
        mask=mask,
        predicate=predicate,
        scale=case.scale,
        softcap=case.softcap,
        bias=None if case.bias == "none" else _bias(case, draw, out_dtype),
        bias_grad=case.bias_grad,
        alibi=None if case.alibi == "none" else _slopes(case, draw),
        sinks=draw.normal("sinks", case.heads) * 2 + 1 if case.sinks else None,
        dropout=case.dropout,
        descales=descales,
        quantize=DTYPES.get(case.quantize),
        independent_rows=rows_are_independent(case),
    )


def shared_pages(case: Case) -> int:
    """How many leading pages all sequences have in common."""
    return -(-(case.kv_len // case.page_size) // 2) if case.paged and case.pages == "shared" else 0


def _repeat_what_storage_shares(x: Values) -> None:
    case = x.case
    if case.layout == "broadcast":
        x.k, x.v = (t[:, :, :1].expand_as(t).clone() for t in (x.k, x.v))
    if case.do_layout == "broadcast":  # one number for all, as the gradient of a sum is
        x.do = torch.full_like(x.do, 0.75)
    if prefix := shared_pages(case) * case.page_size:
        x.k[1:, :prefix], x.v[1:, :prefix] = x.k[:1, :prefix], x.v[:1, :prefix]


def _round(x: Values, dtype: torch.dtype) -> tuple[list[Tensor], tuple[Tensor, Tensor, Tensor] | None]:
    """q, k and v as a backend will see them, and their descales."""
    case, tensors = x.case, [x.q, x.k, x.v]
    if case.cache != "none" and not case.empty:
        tensors[1:] = [quantize.round_to_cache(t, case.cache) for t in tensors[1:]]
    if not case.fp8:
        return [t.to(dtype) for t in tensors], None
    if case.descale == "none":
        return [quantize.round_to_fp8(t, None, dtype) for t in tensors], None
    for_q, for_k, for_v = (
        quantize.make_descale(case.descale, name, t, case.kv_heads, dtype, x.draw)
        for name, t in zip("qkv", tensors, strict=True)
    )
    descales = for_q, for_k, for_v
    return [quantize.round_to_fp8(t, d, dtype) for t, d in zip(tensors, descales, strict=True)], descales


def _lengths(case: Case) -> tuple[tuple[int, ...] | None, tuple[int, ...] | None]:
    """Each sequence's query and key count. `q_len` and `kv_len` are the longest, and one sequence has both."""
    if case.storage == "dense":
        return None, None
    rng = Rng(case.seed, "lengths", case.batch, case.q_len, case.kv_len)

    def up_to(longest: int) -> list[int]:
        return [longest if case.lengths == "full" or not b else 1 + rng.below(longest) for b in range(case.batch)]

    keys = up_to(case.kv_len)
    queries = list(keys) if case.square else up_to(case.q_len)
    if case.lengths == "empty":
        keys[1] = 0
        if case.batch > 2:
            queries[2] = 0
        if case.batch > 3:
            queries[3] = keys[3] = 0
    order = rng.shuffled(range(case.batch))
    return tuple(queries[b] for b in order) if case.packed_queries else None, tuple(keys[b] for b in order)


def _bias(case: Case, draw: Draw, input_dtype: torch.dtype) -> Tensor:
    sizes = case.batch, case.heads, case.q_len, case.kv_len
    shape = [1 if letter == "1" else size for letter, size in zip(case.bias, sizes, strict=True)]
    bias = draw.normal("bias", *shape) * 2
    if case.bias_inf:  # scattered keys, and the leading half of every third row
        row, key = (torch.arange(size, device=draw.device) for size in shape[2:])
        leading = (row[:, None] % 3 == 0) & (key < case.kv_len // 2)
        scattered = (draw.uniform("bias_inf", *shape) < 0.2) & (key < case.kv_len - 1)
        bias.masked_fill_(leading | scattered, -math.inf)
    return bias if case.bias_dtype == "fp32" else bias.to(input_dtype)


def _slopes(case: Case, draw: Draw) -> Tensor:
    """Between 2^-8 and 1/2, the range that models use."""
    shape = (case.heads,) if case.alibi == "head" else (case.batch, case.heads)
    octaves = torch.tensor([2.0**-n for n in range(2, 9)], dtype=torch.float32, device=draw.device)
    return octaves[draw.integers("alibi_octave", len(octaves), *shape)] * (1 + draw.uniform("alibi", *shape))
