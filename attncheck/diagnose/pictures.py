"""Draws small maps of a failure, for the reports."""

import math

import torch
from torch import Tensor
from torch.nn.functional import adaptive_max_pool2d

from attncheck.diagnose.evidence import BY_KEY, BY_QUERY, Evidence, by_row
from attncheck.results.model import Picture

_MAX_CELLS = 64  # on each side
_ERROR_MARKS = "0123456789x"
_MASK_MARKS = "01-+"  # where a cell covers several elements, the later mark wins


def _cells(levels: Tensor, marks: str) -> list[str]:
    size = [min(side, _MAX_CELLS) for side in levels.shape]
    pooled = adaptive_max_pool2d(levels.float()[None], size)[0]
    return ["".join(marks[level] for level in row) for row in pooled.long().tolist()]


def error_pictures(e: Evidence) -> list[Picture]:
    """Returns maps of the first wrong tensor that has rows, by head and by channel, in its worst sequence."""
    name = next((name for name in e.wrong if name in (*BY_QUERY, *BY_KEY)), None)
    if name is None:
        return []
    excess = by_row(name, e.excess[name])
    sequence = int(excess.flatten(1).amax(1).argmax())
    levels = excess[sequence].log2().ceil().clamp(0, 9).masked_fill(excess[sequence] == math.inf, 10)  # (S, H, D)
    rows = "key" if name in BY_KEY else "query"
    views = {"head": levels.amax(2)} | ({} if name == "lse" else {"channel": levels.amax(1)})
    return [
        Picture("error", f"{name} by {axis}, sequence {sequence}", rows, axis, _shape(x), _cells(x, _ERROR_MARKS))
        for axis, x in views.items()
    ]


def mask_picture(seen: Tensor, asked: Tensor, title: str) -> Picture:
    """Returns a map of the keys seen against those asked for. Both are bool (queries, keys)."""
    levels = torch.where(seen == asked, asked.long(), 2 + seen.long())
    return Picture("mask", title, "query", "key", _shape(levels), _cells(levels, _MASK_MARKS))


def _shape(x: Tensor) -> tuple[int, int]:
    return x.shape[0], x.shape[1]
