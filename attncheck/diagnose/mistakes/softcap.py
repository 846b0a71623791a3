"""Mistakes in the softcap: its formula, and its place among the scale, the added terms and the mask."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from attncheck.diagnose.evidence import TILES, Evidence
from attncheck.diagnose.excerpt import Excerpt, Prediction
from attncheck.diagnose.hypothesis import Hypothesis
from attncheck.diagnose.mistakes.breakdowns import EXP_OVERFLOWS, destroyed_rows, except_rows, over_rows

_AFTER_MASK = "the softcap applied after the mask: tanh turns a hidden key's -inf into the score -cap"


def forms(e: Evidence) -> Iterator[Prediction]:
    if (x := e.excerpt) is None or not (cap := e.problem.softcap):
        return
    t = x.terms
    # The cause and its text, and the factors inside and outside tanh.
    variants = [
        ("softcap_form", "cap · tanh(s) as the softcap: the score is not divided by the cap", 1.0, cap),
        ("softcap_form", "tanh(s / cap) as the softcap: it is not multiplied by the cap", 1 / cap, 1.0),
        ("softcap_form", "cap · tanh(s · cap) as the softcap", cap, cap),
    ]
    if t.scale:
        variants.append(("softcap_order", "the softcap applied before the scale", 1 / t.scale / cap, cap * t.scale))
    for cause, text, inner, outer in variants:
        tanh = (inner * t.raw).tanh()
        for gain in dict.fromkeys((1.0, inner * outer)) if e.backward else (1.0,):  # the usual derivative, or its own
            yield x.predict(cause, text, bent=outer * tanh, slope=gain * (1 - tanh.square()))
    if t.added.any():
        tanh, text = ((t.raw + t.added) / cap).tanh(), "the softcap applied after the bias is added"
        yield x.predict("softcap_order", text, bent=cap * tanh, added=0.0, slope=1 - tanh.square())


def _with_capped_keys(x: Excerpt, leaking: Tensor) -> Tensor:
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
    for met in visited:
        scores = _with_capped_keys(x, met)
        lse = t.replace(scores=scores).lse
        for padding in {0, *(-keys % tile for tile in TILES[1:])}:
            extra = (padding * met[..., -1:].double()).log() - cap
            yield x.predict("softcap_after_mask", _AFTER_MASK, scores=scores, lse=lse.logaddexp(extra))


def leaking(x: Excerpt, seen: Tensor) -> Iterator[tuple[str, str, Tensor]]:
    """Yields the cause, its text and the output, if the hidden keys that were `seen` got in through the cap."""
    if x.problem.softcap:
        yield "softcap_after_mask", _AFTER_MASK, x.terms.replace(scores=_with_capped_keys(x, seen)).out


def overflow(e: Evidence) -> Iterator[Hypothesis]:
    has_keys, destroyed, cap = e.expected.has_keys, destroyed_rows(e), e.problem.softcap
    if not cap or not (destroyed & has_keys).any():
        return
    for sign in (1, -1):
        exponent = over_rows(e.problem, lambda block, exact, sign=sign: 2 * sign * exact.raw / cap)  # type: ignore[misc]
        if torch.equal(exponent > EXP_OVERFLOWS, destroyed & has_keys):
            text = (
                "right attention but for NaN in the rows of extreme scores: softcap's tanh, built from exp, overflows"
            )
            yield except_rows(e, "softcap_overflow", text, destroyed)
