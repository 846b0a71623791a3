"""Mistakes that destroy whole rows. Each predicts which rows; all others must still conform."""

import math
from collections.abc import Callable, Iterator
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from attncheck import ref
from attncheck.attention.block import Block
from attncheck.diagnose.evidence import BY_KEY, BY_QUERY, TILES, Evidence, by_row
from attncheck.diagnose.hypothesis import Hypothesis
from attncheck.inputs import Problem

BLANK = "blank"  # competes with other hypotheses, but is only a symptom and is never named
EXP_OVERFLOWS = 88.8  # in float32
_EXP_UNDERFLOWS = -104.0  # to zero, subnormals included
_PRECISION_FADES = 4.0  # this far above the log of the smallest normal number, a row's small terms underflow


def over_rows(problem: Problem, measure: Callable[[Block, ref.Exact], Tensor]) -> Tensor:
    """Returns (B, H, Sq): the largest of a measure over each row's visible keys; -inf without any."""
    q, k, v, _ = ref.operands(problem, torch.float64)
    result = q.new_full(problem.shape[:3], -math.inf)
    for block in ref.blocks(problem):
        exact = ref.exact_forward(block, q, k, v)
        result[block.at_rows] = torch.where(exact.scores > -math.inf, measure(block, exact), -math.inf).amax(-1)
    return result


def row_maxima(problem: Problem) -> Tensor:
    return over_rows(problem, lambda block, exact: exact.scores)


def destroyed_rows(e: Evidence, *, zeros: bool = False) -> Tensor:
    """Returns bool (B, H, Sq): the rows of the first target that have no finite value or, if `zeros`, only zeros."""
    name = e.targets[0]
    if name not in BY_QUERY:
        return torch.zeros_like(e.expected.has_keys)
    value = by_row(name, e.wrong[name].value)
    lost = value.isnan() if name == "lse" and not zeros else ~value.isfinite()  # an infinite LSE says: no keys
    rows = lost.all(-1) | ((value == 0).all(-1) & zeros)
    return (rows & by_row(name, e.expected.judged(name)).any(-1)).transpose(1, 2)


def except_rows(e: Evidence, cause: str, text: str, rows: Tensor) -> Hypothesis:
    """Returns the hypothesis that only these rows (B, H, Sq) are wrong, and the sums that their NaN spreads to."""
    exempt = {name: rows if name == "lse" else rows.transpose(1, 2)[..., None] for name in BY_QUERY}
    groups = rows.unflatten(1, (-1, e.problem.group)).flatten(2).any(-1)[:, None, :, None]
    for name in set(e.targets) - set(BY_QUERY):
        exempt[name] = ~e.wrong[name].value.isfinite() & (groups if name in BY_KEY else True)
    return Hypothesis(cause, text, e.problem, exempt=exempt)


def blank(e: Evidence) -> Iterator[Hypothesis]:
    """Yields a rival for a result of only zeros and NaN, which would fit every mistake that destroys all rows."""
    values = [e.wrong[name].value for name in e.targets]
    if not any((value.isfinite() & (value != 0)).any() for value in values):
        exempt = {name: e.expected.judged(name) for name in e.targets}
        yield Hypothesis(BLANK, "a result that was never computed", e.problem, exempt=exempt)


def empty_rows(e: Evidence) -> Iterator[Hypothesis]:
    dead = ~e.expected.has_keys
    if dead.any() and (destroyed_rows(e) & dead).any():
        text = "right attention but for NaN in rows that have no keys, which should be zero: nothing guards 0 / 0"
        yield except_rows(e, "empty_rows", text, dead & destroyed_rows(e))


def hidden_first_block(e: Evidence) -> Iterator[Hypothesis]:
    has_keys, destroyed = e.expected.has_keys, destroyed_rows(e)
    if not (destroyed & has_keys).any():
        return

    def earliness(block: Block, exact: ref.Exact) -> Tensor:
        return -torch.arange(block.keys.start, block.keys.stop, device=has_keys.device).double()

    first_key = -over_rows(e.problem, earliness)  # infinite without any
    for tile, rows in product(TILES, (0, *TILES)):
        start: Tensor | int = 0
        if rows:  # the kernel skips the blocks in which none of these rows sees a key
            padded = pad(first_key, (0, -has_keys.shape[2] % rows), value=math.inf).unflatten(2, (-1, rows))
            start = padded.amin(-1).repeat_interleave(rows, 2)[..., : has_keys.shape[2]] // tile
        if torch.equal((first_key // tile > start) & has_keys, destroyed & has_keys):
            why = "the running maximum is still -inf there, and -inf - -inf is NaN"
            if (row_maxima(e.problem)[destroyed & has_keys] < _EXP_UNDERFLOWS).all():  # the usual guard fails here too
                why = "a guard sets the running maximum to 0 there, and their low scores underflow; or there is none"
            text = f"right attention but for NaN in the rows whose first block of keys is all hidden: {why}"
            yield except_rows(e, "hidden_first_block", text, destroyed)
            return


def hidden_last_split(e: Evidence) -> Iterator[Hypothesis]:
    """A running maximum is finite after its first key, so only a part that starts afresh makes NaN of later keys."""
    has_keys, destroyed = e.expected.has_keys, destroyed_rows(e)
    if e.backward or not (destroyed & has_keys).any():
        return
    last_key = over_rows(e.problem, lambda block, exact: torch.arange(block.keys.start, block.keys.stop).to(exact.raw))
    for (_, keys), last, lost, live in zip(e.problem.lengths, last_key, destroyed, has_keys, strict=True):
        if not (lost & live).any():
            continue
        start = int(last[lost & live].max()) + 1
        is_last_part = start % TILES[1] == 0 and keys / 2 <= start < keys
        if not is_last_part or not torch.equal(last[live] < start, lost[live]) or lost[live].all():
            return
    text = "right attention but for NaN in the rows that see no key of the last split: its part is 0 / 0, and is merged"
    yield except_rows(e, "hidden_split", text, destroyed)


def padding_in_the_backward(e: Evidence) -> Iterator[Hypothesis]:
    """Keys past the end are loaded as zeros, so they add nothing to dQ until their weight is infinite."""
    if e.targets[0] != "dq" or (lse := e.expected.truth.lse) is None:
        return
    destroyed, has_padding = destroyed_rows(e), any(keys % TILES[-1] for _, keys in e.problem.lengths)
    overflows = -lse > math.log(torch.finfo(e.problem.out_dtype).max) - _PRECISION_FADES
    if has_padding and destroyed.any() and (overflows & e.expected.has_keys)[destroyed].all():
        text = (
            "right gradients but for NaN in the rows whose scores are all far below 0: "
            "the keys that pad the last tile are not masked, and their weight exp(0 - LSE) overflows"
        )
        yield except_rows(e, "padding_keys", text, destroyed)


def maximum(e: Evidence) -> Iterator[Hypothesis]:
    has_keys, destroyed = e.expected.has_keys, destroyed_rows(e, zeros=True)
    if e.backward or not (destroyed & has_keys).any():
        return
    top, info = row_maxima(e.problem), torch.finfo(e.problem.out_dtype)
    low, faint = (top < _EXP_UNDERFLOWS) & has_keys, top < math.log(info.smallest_normal) + _PRECISION_FADES
    high, bright = top > EXP_OVERFLOWS, top > math.log(info.max) - _PRECISION_FADES
    start = "the running maximum starts at 0 instead of -inf" + ("" if high.any() else ", or is not subtracted")
    if e.problem.sinks is not None and e.targets == ["lse"]:  # the output is right, so there is a running maximum
        gap = e.problem.sinks.double()[:, None] - top
        if torch.equal((gap > EXP_OVERFLOWS) & has_keys, destroyed & has_keys):
            text = "exp(sink - maximum) overflowing in the rows whose scores are all far below the sink"
            yield except_rows(e, "maximum", f"{text}: the maximum leaves the sink out", destroyed)
            return
    variants = (
        (low, faint, f"exp underflowing in the rows whose scores are all far below 0: {start}"),
        (low | high, faint | bright, "exp out of range in the rows of extreme scores: the maximum is not subtracted"),
    )
    for certain, possible, text in variants:
        if certain.any() and destroyed[certain].all():
            yield except_rows(e, "maximum", text, possible)
