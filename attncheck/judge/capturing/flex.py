"""Writes FlexAttention's functions out as tensors, since a saved call holds no code."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attncheck.attention.masks.predicate import MaskFunction
from attncheck.backends.refusal import describe
from attncheck.errors import UsageError
from attncheck.judge.capturing.invocation import Entries

Shape = tuple[int, int, int, int]  # (B, H, Sq, Sk)

_MAX_SCORES = 2**30  # of a function that is written out
_PROBES = (-300.0, -7.0, -0.3, 0.9, 20.0, 2000.0)  # scores at which a score_mod must equal a softcap plus a bias
_HUGE = 1e30  # a score at which any softcap has reached its limit
_CLOSE = 1e-6  # a score_mod may compute in float32


def is_block_mask(x: object) -> bool:
    module = sys.modules.get("torch.nn.attention.flex_attention")
    return module is not None and isinstance(x, module.BlockMask)


def written_out(entries: Entries, shape: Shape, device: torch.device) -> Entries:
    """Returns the entries with `block_mask` and `mask_mod` as a mask, and `score_mod` as a softcap and a bias."""
    entries = dict(entries)
    found: Entries = {}
    if is_block_mask(blocks := entries.get("block_mask")) or isinstance(blocks, tuple):
        found["mask"] = visible_under(entries.pop("block_mask"), shape, device)
    elif callable(entries.get("mask_mod")):
        found["mask"] = _on_positions("mask_mod", entries.pop("mask_mod"), shape, device)
    if callable(entries.get("score_mod")):
        found |= _softcap_and_bias(entries.pop("score_mod"), shape, device)
    if "mask" in found and found["mask"].all():
        del found["mask"]
    if twice := [name for name in found if isinstance(entries.get(name), Tensor) or entries.get(name)]:
        raise UsageError(f"{twice[0]} is given both directly and through a function")
    return entries | found


def visible_under(block_mask: Any, shape: Shape, device: torch.device) -> Tensor:
    """Returns a `BlockMask`, or its tuple, as a bool tensor.

    The compiled kernel obeys its lists of blocks and the eager one only its `mask_mod`, so the two must agree.
    """
    parts: Sequence[Any] = block_mask if isinstance(block_mask, tuple) else block_mask.as_tuple()
    visible = _on_positions("block_mask", parts[-1], shape, device)
    rows, keys = (torch.arange(size, device=device) // step for size, step in zip(shape[2:], parts[-3:-1], strict=True))

    def listed(counts: Tensor | None, indices: Tensor) -> Tensor:
        if counts is None:
            return visible.new_zeros(())
        used = torch.arange(indices.shape[-1], device=device) < counts[..., None]
        columns = torch.arange(int(keys.max()) + 1, device=device)
        return ((indices[..., None] == columns) & used[..., None]).any(-2)[..., rows, :][..., keys]

    partial, full = listed(*parts[2:4]), listed(*parts[4:6])
    if ((partial & visible | full) != visible).any():
        raise UsageError("the blocks that block_mask lists disagree with its mask_mod")
    return visible


def _on_positions(name: str, function: MaskFunction, shape: Shape, device: torch.device) -> Tensor:
    """Returns the function's value at every position, with size 1 along each axis on which it does not depend."""
    from torch.nn.attention.flex_attention import create_mask

    if math.prod(shape) > _MAX_SCORES:
        raise UsageError(f"{name} is too large to write out as a tensor")
    try:
        x = create_mask(function, *shape, device=device)
    except Exception as error:  # the user's code
        raise UsageError(f"{name} cannot be written out as a tensor ({describe(error)})") from None
    for axis in range(4):
        if x.shape[axis] and (x == x.narrow(axis, 0, 1)).all():
            x = x.narrow(axis, 0, 1)
    return x


def _softcap_and_bias(score_mod: Callable[..., Tensor], shape: Shape, device: torch.device) -> Entries:
    def at(score: float) -> Tensor:
        scalar = torch.tensor(score, dtype=torch.float64, device=device)
        return _on_positions("score_mod", lambda b, h, i, j: score_mod(scalar, b, h, i, j), shape, device).double()

    bias = at(0.0)
    limit = float((at(_HUGE) - bias).nan_to_num(0.0).max())
    softcap = limit if 0 < limit < _HUGE / 2 else 0.0
    for score in _PROBES:
        capped = softcap * math.tanh(score / softcap) if softcap else score
        if not torch.isclose(at(score), capped + bias, rtol=_CLOSE, atol=_CLOSE * abs(capped)).all():
            raise UsageError("score_mod is more than a softcap and a bias; assert_attention_close can judge it")
    found = {"softcap": softcap or None, "bias": bias.float() if bias.any() else None}
    return {name: x for name, x in found.items() if x is not None}
