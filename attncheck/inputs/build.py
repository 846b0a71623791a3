"""Builds the problem of a case. The id alone determines every bit."""

import torch
from torch import Tensor

from attncheck.attention.formats import CACHES, DTYPES, FORMATS
from attncheck.attention.options import OPTIONS
from attncheck.attention.problem import Problem
from attncheck.attention.random import Draw
from attncheck.attention.rotary import draw_tables
from attncheck.cases import Case
from attncheck.cases.checks import has_gradients
from attncheck.cases.lengths import sequence_lengths
from attncheck.inputs.append import with_rope
from attncheck.inputs.placements.paged import shared_pages
from attncheck.inputs.values import Values, draw_values, rows_are_independent


def build_problem(case: Case, device: torch.device | str = "cpu", source: type[Draw] = Draw) -> Problem:
    draw, number_format = source(case.seed, torch.device(device)), FORMATS[case.dtype]
    values = draw_values(case, draw)
    _vary_scales(values)
    _repeat_what_storage_shares(values)
    (q, k, v), descales = _snap(values)
    lengths = sequence_lengths(case)
    problem = Problem(
        q,
        k,
        v,
        number_format.dtype,
        do=values.do.to(number_format.out_dtype) if has_gradients(case) else None,
        q_lens=tuple(queries for queries, _ in lengths) if case.packed_queries else None,
        kv_lens=None if case.storage == "dense" else tuple(keys for _, keys in lengths),
        scale=case.scale,
        bias_grad=case.bias_grad,
        dropout=case.dropout,
        descales=descales,
        quantize=DTYPES.get(case.quantize),
        **{name: option.from_case(case, draw) for name, option in OPTIONS.items()},
    )
    problem = problem.with_keys(k)
    if case.rope != "none":  # the tables reach past the end of any sequence's row or last page
        tables = draw_tables(draw, case.kv_len + case.page_size, case.rotated_channels, number_format.dtype)
        problem = with_rope(problem, *tables, interleaved=case.rope == "interleaved")
    # A modifier that bends the scores can bring rows together that were far apart.
    bends = any(modifier.bends_scores for modifier in problem.modifiers)
    return problem.replace(independent_rows=rows_are_independent(case) and not bends)


def _vary_scales(x: Values) -> None:
    """Halves or doubles groups of channels at random, where a kernel could otherwise read a wrong scale unnoticed."""
    cache = CACHES.get(x.case.cache)
    if cache is None or not cache.has_coarse_scales or x.case.values != "normal":
        return
    for name, tensor in (("k", x.k), ("v", x.v)):
        groups = tensor.unflatten(-1, (cache.groups_in(tensor.shape[-1]), -1))
        groups *= tensor.new_tensor((0.5, 1, 2))[x.draw.integers(f"{name}_gain", 3, *groups.shape[:-1], 1)]


def _repeat_what_storage_shares(x: Values) -> None:
    case = x.case
    if case.layout == "broadcast":
        x.k, x.v = (t[:, :, :1].expand_as(t).clone() for t in (x.k, x.v))
    if case.do_layout == "broadcast":  # one number for all, as the gradient of a sum is
        x.do = torch.full_like(x.do, 0.75)
    if prefix := shared_pages(case) * case.page_size:
        x.k[1:, :prefix], x.v[1:, :prefix] = x.k[:1, :prefix], x.v[:1, :prefix]


def _snap(x: Values) -> tuple[list[Tensor], tuple[Tensor, Tensor, Tensor] | None]:
    """Returns q, k and v as a backend will see them, and their descales."""
    case, tensors, number_format = x.case, [x.q, x.k, x.v], FORMATS[x.case.dtype]
    if case.cache != "none" and not case.empty:
        tensors[1:] = CACHES[case.cache].snap(x.k, "k"), CACHES[case.cache].snap(x.v, "v")
    if not case.fp8 or case.descale == "none":
        return [number_format.snap(t) for t in tensors], None
    for_q, for_k, for_v = (
        number_format.draw_descale(case.descale, name, t, case.kv_heads, x.draw)
        for name, t in zip("qkv", tensors, strict=True)
    )
    descales = for_q, for_k, for_k if case.shared_kv else for_v
    return [number_format.snap(t, d) for t, d in zip(tensors, descales, strict=True)], descales
