"""Mask tensors, and the predicates that some of them come from."""

import torch
from torch import Tensor

from attncheck.attention.problem import Predicate
from attncheck.cases import Case
from attncheck.errors import UsageError
from attncheck.inputs.random import Draw
from attncheck.loading import load_object

PREDICATES: dict[str, Predicate] = {
    "prefix": lambda b, h, i, j: (j < 19) | (j <= i),  # a prefix that all see, then top-left causal
    "documents": lambda b, h, i, j: (i + 5 * b) // 45 == (j + 5 * b) // 45,
    "dilated": lambda b, h, i, j: (i + j) % (h % 3 + 2) == 0,
}


def make_mask(case: Case, draw: Draw) -> tuple[Tensor | None, Predicate | None]:
    """The case's mask, True where visible, broadcastable to (B, H, Sq, Sk); and its predicate if it has one."""
    batch, heads, q_len, kv_len = case.batch, case.heads, case.q_len, case.kv_len
    key = torch.arange(kv_len, device=draw.device)
    match case.mask:
        case "none":
            return None, None
        case "random":  # the first key stays, so that rows without keys are left to `rows`
            return (draw.uniform("mask", batch, heads, q_len, kv_len) < 0.7) | (key == 0), None
        case "padding":
            return key <= draw.integers("mask", kv_len, batch, 1, 1, 1), None
        case "leading":  # at least half of the keys, so that a row's first tiles are hidden whole
            return key >= kv_len // 2 + draw.integers("mask", kv_len - kv_len // 2, 1, 1, q_len, 1), None
        case "rows":
            hidden = torch.arange(q_len, device=draw.device)[:, None] % 3 == draw.integers("mask", 3, batch, 1, 1, 1)
            return (~hidden).repeat(1, 1, 1, kv_len), None
    predicate = PREDICATES.get(case.mask) or load_object(case.mask)
    return _evaluate(predicate, case, draw.device), predicate


def _evaluate(predicate: Predicate, case: Case, device: torch.device) -> Tensor:
    shape = case.batch, case.heads, case.q_len, case.kv_len
    b, h, i, j = (
        torch.arange(size, device=device).view([size if other == axis else 1 for other in range(4)])
        for axis, size in enumerate(shape)
    )
    try:
        mask = predicate(b, h, i, j)
        if mask.dtype != torch.bool:
            raise TypeError(f"it returned {mask.dtype}")
        mask.expand(shape)
    except Exception as error:
        raise UsageError(
            f"mask {case.mask} must turn index tensors (batch, head, query, key) into a bool tensor: {error}"
        ) from error
    return (mask & (i >= 0) & (j >= 0)).contiguous()
