"""Mistakes in the softcap: its formula, and its place among the scale, the added terms and the mask."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from attncheck.diagnose.evidence import TILES, Evidence
from attncheck.diagnose.excerpt import Excerpt, Prediction

AFTER_MASK = "the softcap applied after the mask: tanh turns a hidden key's -inf into the score -cap"


def forms(e: Evidence) -> Iterator[Prediction]:
    if (x := e.excerpt) is None or not (cap := e.problem.softcap):
        return
    t = x.terms
    variants = [
        ("softcap_form", "cap · tanh(s) as the softcap: the score is not divided by the cap", t.raw, cap, t.added),
        ("softcap_form", "tanh(s / cap) as the softcap: it is not multiplied by the cap", t.raw / cap, 1.0, t.added),
        ("softcap_form", "cap · tanh(s · cap) as the softcap", t.raw * cap, cap, t.added),
    ]
    if t.scale:
        text = "the softcap applied before the scale"
        variants.append(("softcap_order", text, t.raw / t.scale / cap, cap * t.scale, t.added))
    if t.added.any():
        text = "the softcap applied after the bias is added"
        variants.append(("softcap_order", text, (t.raw + t.added) / cap, cap, 0 * t.added))
    for cause, text, argument, factor, added in variants:
        tanh = argument.tanh()
        yield x.predict(cause, text, bent=factor * tanh, added=added, slope=1 - tanh.square())


def with_capped_keys(x: Excerpt, leaking: Tensor) -> Tensor:
    """Returns the scores with -cap at the hidden keys that are `leaking`."""
    return x.terms.scores.masked_fill(leaking & ~x.terms.visible, -x.problem.softcap)


def after_mask(e: Evidence) -> Iterator[Prediction]:
    """Yields kernels that visit every key, or the tiles up to the diagonal's. The last tile's padding may leak too."""
    if (x := e.excerpt) is None or not (cap := e.problem.softcap) or e.backward:
        return
    t, keys = x.terms, x.keys.stop
    visited = [torch.ones_like(t.visible)]
    if e.problem.reach[1] < math.inf:
        shift = e.problem.offsets[x.sequence] + e.problem.reach[1]
        for tile in TILES[1:]:
            end = (t.block.query[0] // tile + 1) * tile + shift
            visited.append(t.block.key[0] < (end / tile).ceil() * tile)
    for leaking in visited:
        scores = with_capped_keys(x, leaking)
        lse = t.replace(scores=scores).lse
        for padding in {0, *(-keys % tile for tile in TILES[1:])}:
            extra = (padding * leaking[..., -1:].double()).log() - cap
            yield x.predict("softcap_after_mask", AFTER_MASK, scores=scores, lse=lse.logaddexp(extra))
