"""`assert_attention_close`."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from attncheck.checks.append import cache_fault
from attncheck.errors import UsageError
from attncheck.judge.arguments import DESCALES, KEYWORDS, read_arguments
from attncheck.judge.judgement import Judge, Judgement, describe, on_device
from attncheck.judge.mistakes import read
from attncheck.judge.scales import dequantised

Array = Any  # a torch tensor, or anything that numpy.asarray reads


def assert_attention_close(
    out: Array,
    q: Array,
    k: Array,
    v: Array,
    *,
    layout: str = "bshd",
    kv_layout: str | None = None,
    out_layout: str | None = None,
    causal: bool | str = False,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    chunk: int | None = None,
    mask: Array | None = None,
    bias: Array | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    lse: Array | None = None,
    do: Array | None = None,
    dq: Array | None = None,
    dk: Array | None = None,
    dv: Array | None = None,
    dbias: Array | None = None,
    dsinks: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    kv_lens: Array | None = None,
    page_table: Array | None = None,
    descales: Sequence[Array | None] | None = None,
    ignore_rows: Array | None = None,
    dtype: torch.dtype | str | None = None,
    precision: str = "eager",
    rule: str = "default",
    k_new: Array | None = None,
    v_new: Array | None = None,
    k_after: Array | None = None,
    v_after: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    rotary_interleaved: bool | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    **options: Any,
) -> None:
    """Asserts that `out` is the attention of `q`, `k` and `v` up to legitimate rounding. There is no tolerance to pick.

    Args:
        layout: one letter an axis, as in "bshd", "bhsd", "thd" (packed) or "bsd". `kv_layout` and `out_layout` are
            for keys and values, and for `out` and `do`, where those differ from the queries'.
        causal: "top_left" or "bottom_right"; True where queries and keys are equal in number.
        window: how many keys are visible (left, right) of the diagonal, with -1 for all.
        mask: True where a key is visible; like `bias`, it broadcasts to (batch, head, query, key).
        lse: the natural-log sum of exponentials, (batch, head, query). It is judged too, as are the gradients `dq`,
            `dk`, `dv`, `dbias` and `dsinks` under the output's gradient `do`.
        kv_lens: each sequence's used keys, in a padded cache or in the pages that `page_table` lists.
        descales: of fp8 q, k and v; each is one number or (batch, KV head).
        ignore_rows: True for each query whose output is not judged, (batch, query).
        dtype: in which the kernel ran, if the tensors were widened since.
        precision: the roundings that the kernel is entitled to, such as "fused" or "eager+tf32".
        rule: "default", or another suite's rule such as "flash-attn".
        k_new: with `v_new`, the rows that the kernel appends, one for each query. `k` and `v` are then the cache before
            the call, and `kv_lens` counts the new keys too. `k_after` and `v_after` are the written cache, to judge.
        rotary_cos: with `rotary_sin` and `rotary_interleaved`, the RoPE that the kernel applies to `q` and `k_new`.
        k_scale: with `v_scale`, the scales of a cache of codes: one number, one for each token and head, or one for
            each block of channels. Codes are fp8, int8, or uint8 that holds two e2m1 with the low half first.
        options: the further options of docs/serving.md. `mask_mod` and `score_mod` are FlexAttention's functions.
            `tree` is True where a draft token sees another, (batch, query, query). `shared_kv=True` says that `v` is
            the leading channels of `k`, and that `dk` is the sum of both gradients. `index_lists` names the keys of
            each query, or its blocks of `list_block` keys, as (batch, query, entry) or (batch, query, KV head, entry).

    Raises:
        AssertionError: a tensor is further from the float64 truth than rounding explains.
        UsageError: the arguments contradict each other.

    A pass that proves nothing gives a `UserWarning`.
    """
    arguments = dict(locals())
    arguments |= arguments.pop("options")
    if unknown := options.keys() - KEYWORDS.keys():
        raise TypeError(f"assert_attention_close() got an unexpected keyword argument {min(unknown)!r}")
    __tracebackhide__ = True
    try:
        judgement = _judge(arguments)
    except UsageError as error:
        raise UsageError(str(error)) from None
    if not judgement.ok:
        raise AssertionError(str(judgement))
    for warning in judgement.warnings:
        warnings.warn(f"assert_attention_close: {warning}", stacklevel=2)


@torch.inference_mode(False)
def _judge(arguments: dict[str, Any]) -> Judgement:
    if (descales := arguments.pop("descales")) is not None:
        if not isinstance(descales, tuple | list) or len(descales) != len(DESCALES):
            raise UsageError("descales is (q_descale, k_descale, v_descale); each may be None")
        arguments |= zip(DESCALES, descales, strict=True)
    for name in "kv":
        if (scale := arguments.pop(f"{name}_scale")) is not None:
            arguments[name] = dequantised(name, arguments[name], scale)
    given = read_arguments(arguments)
    gpus = (x.device for x in given.values() if isinstance(x, torch.Tensor) and x.is_cuda)
    given = on_device(given, next(gpus, torch.device("cpu")))  # the reference needs float64, which not all devices have
    reading = read(given)
    judgement = Judge(reading).judgement(f"attention  {describe(reading.problem)}", reading.outputs(), given)
    for name in (name for name in "kv" if f"{name}_after" in given):
        caches = reading.stored[name], reading.written_cache(name)
        if fault := cache_fault(name, *caches, reading.keys, reading.problem):
            judgement.verdict.failures[f"{name}_after"] = fault
            judgement.lines.append(("cache", fault))
    return judgement
