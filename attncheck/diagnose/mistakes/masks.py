"""Mistakes in which keys a query sees."""

import math
from collections.abc import Iterator

import torch
from torch.nn.functional import pad

from attncheck import ref
from attncheck.attention.block import Block
from attncheck.attention.formats.floats import spread
from attncheck.cases.axes import AXES
from attncheck.cases.readers import OPEN
from attncheck.diagnose.evidence import TILES, Evidence, by_row
from attncheck.diagnose.hypothesis import (
    Hypothesis,
    can_write_out,
    given_mask,
    hiding,
    key_counts,
    key_index,
    slab,
    with_filled_slots,
    written_out,
)
from attncheck.diagnose.mistakes.breakdowns import row_maxima
from attncheck.inputs import Problem
from attncheck.inputs.layouts import FILLER
from attncheck.text import count

_CORNERS = {"top_left": "top-left", "bottom_right": "bottom-right"}


def causality(e: Evidence) -> Iterator[Hypothesis]:
    p = e.problem
    square = all(queries == keys for queries, keys in p.lengths)
    if p.causal == "none":
        for corner in ("top_left",) if square else _CORNERS:
            which = "" if square else f"{_CORNERS[corner]} "
            yield Hypothesis("causal_added", f"a {which}causal mask that was not asked for", p.replace(causal=corner))
        if not square and any(AXES[o.name].has_diagonal for o in p.options if o.name in AXES):
            text = "positions counted from the top-left corner, where bottom-right was asked for"
            yield Hypothesis("causal_alignment", text, p.replace(diagonals=(0,) * len(p.lengths)))
        return
    if not square:
        other = "top_left" if p.causal == "bottom_right" else "bottom_right"
        text = f"a causal mask aligned {_CORNERS[other]}, where {_CORNERS[p.causal]} was asked for"
        yield Hypothesis("causal_alignment", text, p.replace(causal=other))


def off_by_one(e: Evidence) -> Iterator[Hypothesis]:
    p = e.problem
    left, right = p.reach
    if not can_write_out(p):
        return
    sides = {"on the left": (1, 0)} if left < math.inf else {}
    if p.causal == "none" and right < math.inf:
        sides |= {"on the right": (0, 1)} | ({"on both sides": (1, 1)} if sides else {})
    for step, size in ((-1, "short"), (1, "too long")):
        for side, (at_left, at_right) in sides.items():
            band = left + step * at_left, right + step * at_right
            yield Hypothesis("window_off_by_one", f"a window that is one key {size} {side}", written_out(p, band))
    if p.causal != "none":
        for step, effect in ((-1, "misses the key on its diagonal"), (1, "sees one key past its diagonal")):
            for band in dict.fromkeys(((left, step), (left - step, step))):
                text = f"a causal mask that is off by one: each query {effect}"
                yield Hypothesis("diagonal_off_by_one", text, written_out(p, band))


def ignored_masks(e: Evidence) -> Iterator[Hypothesis]:
    p = e.problem
    for mask in p.masks:
        cause = "ignored_mask" if mask.name == "predicate" else f"ignored_{mask.name}"
        yield Hypothesis(cause, f"attention without {mask.words}: it is ignored", p.without(mask))
    if OPEN not in p.window and p.causal == "none":
        for side, window in (("left", (OPEN, p.window[1])), ("right", (p.window[0], OPEN))):
            yield Hypothesis("ignored_window", f"a window whose {side} side is ignored", p.replace(window=window))


def inverted(e: Evidence) -> Iterator[Hypothesis]:
    if (mask := given_mask(e.problem)) is not None:
        text = "the inverted mask: True is taken to hide a key"
        yield Hypothesis("inverted_mask", text, e.problem.replace(mask=~mask, predicate=None))


def lost_padding(e: Evidence) -> Iterator[Hypothesis]:
    """Splits a mask into its padding, the keys that no query sees, and a pattern. A kernel may keep only one."""
    p = e.problem
    if p.mask is None or p.mask.shape[2] == 1 or (used := p.mask.any(2, keepdim=True)).all():
        return
    ahead = key_index(p) - Block.whole(p).query
    for pattern in (ahead <= 0, ahead <= p.shape[3] - p.shape[2], p.mask.any(0, keepdim=True)):
        if not pattern.all() and ((pattern & used) == p.mask).all() and (pattern & ~used).any():
            text = "the mask without its padding: keys that are hidden from every query are seen, and the rest holds"
            yield Hypothesis("ignored_padding", text, p.replace(mask=pattern))
            text = "the mask's padding alone: what it hides from only some queries is seen"
            yield Hypothesis("ignored_mask", text, p.replace(mask=used))
            return


def lost_ends(e: Evidence) -> Iterator[Hypothesis]:
    p = e.problem
    keys, key = key_counts(p), key_index(p)
    yield Hypothesis("lost_keys", "attention without the last key", hiding(p, key == keys - 1))
    yield Hypothesis("lost_keys", "attention without the first key", hiding(p, key == 0))
    for tile in (tile for tile in _distinct_tiles(p, down=True) if tile < p.shape[3]):
        lost = _the_same([n % tile for _, n in p.lengths], "key") or "keys"
        text = f"attention without the last {lost}, past the last whole tile of {tile}: the partial tile is lost"
        yield Hypothesis("lost_keys", text, hiding(p, key >= keys // tile * tile))


def _distinct_tiles(problem: Problem, *, down: bool = False) -> list[int]:
    """Returns the tile sizes that leave a partial tile. Of those that round alike, it keeps the one nearest 64.

    The smallest is left out: its few keys of padding would equal other small sums by chance.
    """
    found: dict[tuple[int, ...], int] = {}
    for tile in sorted(TILES[1:], key=lambda tile: abs(math.log2(tile / 64))):
        found.setdefault(tuple((keys if down else -keys) % tile for _, keys in problem.lengths), tile)
    return [tile for rests, tile in found.items() if any(rests)]


def _the_same(numbers: list[int], noun: str) -> str:
    return count(numbers[0], noun) if len(set(numbers)) == 1 else ""


def _to_whole_tiles(
    problem: Problem, tile: int, k_value: torch.Tensor | float, v_value: torch.Tensor | float
) -> Problem:
    """Returns the problem with each sequence's keys padded to whole tiles. The diagonal stays where it was."""
    wide = written_out(problem, room=-problem.shape[3] % tile)
    return with_filled_slots(wide, k_value, v_value).replace(kv_lens=tuple(n + -n % tile for _, n in problem.lengths))


def _means_of_k(problem: Problem) -> Iterator[torch.Tensor]:
    """Yields the mean of each sequence's keys, and that of all the sequences' keys together."""
    used = problem.used_keys()[..., None, None]
    for axes in ((1,), (0, 1)):
        total = problem.k.float().where(used, 0).sum(axes, keepdim=True)
        yield (total / used.sum(axes, keepdim=True).clamp(min=1)).to(problem.k.dtype)


def padding_keys(e: Evidence) -> Iterator[Hypothesis]:
    p = e.problem
    if not can_write_out(p):
        return
    reasons = {tile: f"the last tile's padding is not masked (tiles of {tile})" for tile in _distinct_tiles(p)}
    if p.causal == "top_left" and p.shape[2] > p.shape[3]:
        reasons.setdefault(p.shape[2], "the causal loop runs past the last key, and nothing masks those after it")
    for tile, reason in reasons.items():
        extra = _the_same([-n % tile for _, n in p.lengths], "extra key") or "extra keys"
        text = f"attention over {extra} of score 0: {reason}"
        padded = _to_whole_tiles(p, tile, 0.0, 0.0)
        yield Hypothesis("padding_keys", text, padded)
        for mean in _means_of_k(p) if e.precision.int8_scores else ():  # such kernels centre K before they round it
            centred = f"attention over {extra} like K's mean: {reason}"
            yield Hypothesis("padding_keys", centred, _to_whole_tiles(p, tile, mean, 0.0))
        if p.masks or p.alibi is not None:  # the padding may escape the other masks too
            assert padded.mask is not None
            padding = key_index(padded) >= key_counts(p)
            bias = None if padded.bias is None else torch.where(padding, 0, padded.bias)
            yield Hypothesis("padding_keys", text, padded.replace(mask=padded.mask | padding, bias=bias))


def _with_zero_keys(problem: Problem, number: float) -> Problem:
    """Returns the problem with this many more keys of score 0 and value 0 in every row, written as one sink."""
    logit = torch.full((problem.shape[1],), math.log(number), device=problem.q.device)
    return problem.replace(sinks=logit if problem.sinks is None else torch.logaddexp(problem.sinks, logit))


def one_padding_key(e: Evidence) -> Iterator[Hypothesis]:
    text = "attention over 1 extra key of score 0: the bound on the keys lets one key of padding in"
    yield Hypothesis("padding_keys", text, _with_zero_keys(e.problem, 1))


def fitted_extra_keys(e: Evidence) -> Iterator[Hypothesis]:
    """Finds what must be added to the worst row's denominator. Where rows are alike, this rivals a constant factor."""
    if e.backward or e.flat:
        return
    name, (sequence, row, head, _) = e.targets[0], e.worst
    got, truth = (by_row(name, x)[sequence, row, head] for x in (e.wrong[name].value, e.wrong[name].truth))
    growth = (got - truth).exp() if name == "lse" else (truth @ truth) / (got @ truth)
    assert e.expected.truth.lse is not None
    number = float((growth - 1) * e.expected.truth.lse[sequence, head, row].exp())
    if 0 < number < math.inf:
        text = f"a softmax whose denominator is too large by {number:.3g}, as with that many extra keys of score 0"
        yield Hypothesis("denominator", text, _with_zero_keys(e.problem, number))

    # The same excess, added after the maximum was subtracted. `total` is each row's running sum, (B, H, Sq).
    total = (e.expected.truth.lse - row_maxima(e.problem)).exp().nan_to_num(math.inf)
    epsilon = float((growth - 1) * total[sequence, head, row])
    if 0 < epsilon < 1:
        factor = 1 + epsilon / total
        adjusted = {"out": by_row("lse", factor).mul, "lse": (-factor.log()).add}
        text = f"a softmax with {epsilon:.3g} added to each row's sum of exp(score - max)"
        yield Hypothesis("epsilon", text, e.problem, adjusted=adjusted, only=("out", "lse"))


def unused_slots(e: Evidence) -> Iterator[Hypothesis]:
    p = e.problem
    if p.kv_lens is None or not can_write_out(p) or (e.case and e.case.storage == "packed"):
        return
    k_value, v_value = (
        FILLER if p.descales is None else FILLER * spread(p.descales[i], x) for i, x in ((1, p.k), (2, p.v))
    )
    # A user's own tensors hold in their unused rows what the kernel saw there.
    whole = with_filled_slots(p, k_value, v_value) if e.case else p
    text = "attention over the whole cache, unused slots included: the key counts are ignored"
    yield Hypothesis("unused_slots", text, whole.replace(kv_lens=None))
    yield Hypothesis("unused_slots", text, whole.replace(kv_lens=None, diagonals=tuple(p.offsets)))
    if e.case:
        for tile in (e.case.page_size,) if e.case.paged else _distinct_tiles(p):
            text = f"attention over unused cache slots, to the end of the last {'page' if e.case.paged else 'tile'}"
            filled = _to_whole_tiles(p, tile, k_value, v_value)
            yield Hypothesis("unused_slots", text, filled)
            if p.mask is None and p.bias is None and p.keep is None:  # the diagonal may move to the new end
                yield Hypothesis("unused_slots", text, p.replace(k=filled.k, v=filled.v, kv_lens=filled.kv_lens))


def attending_empty_rows(e: Evidence) -> Iterator[Hypothesis]:
    """Yields masks made of a large finite number, which have no effect on a row whose keys are all hidden."""
    p = e.problem
    dead = ~e.expected.has_keys & p.used_queries()[:, None]  # (B, H, Sq)
    if not dead.any() or not can_write_out(p):
        return
    whole = written_out(p)
    assert whole.mask is not None
    bias = None if whole.bias is None else torch.where(dead[..., None], 0, whole.bias)
    opened = whole.replace(mask=whole.mask | dead[..., None], bias=bias, bias_grad=False)
    rows = dead.transpose(1, 2)[..., None]
    for what, q in (("the mean of V", p.q.masked_fill(rows, 0)), ("attention over the hidden keys", p.q)):
        text = f"{what} in rows with no keys, which should be zero: the mask is a finite number, not -inf"
        yield Hypothesis("empty_rows", text, opened.replace(q=q), exempt={"dq": rows} if q is not p.q else {})


def fitted_lost_keys(e: Evidence) -> Iterator[Hypothesis]:
    """Finds the key, or the tile of keys, whose loss best explains the worst row."""
    p = e.problem
    if e.targets != ["out"] or p.v.shape[-1] < TILES[0]:
        return
    sequence, row, head, _ = e.worst
    one = slab(p, sequence, slice(row, row + 1))
    q, k, v, _ = ref.operands(one, torch.float64)
    exact = ref.exact_forward(Block.whole(one), q, k, v)
    weights, terms = exact.p[0, head, 0, :, None], exact.pz[0, head, 0, :, None] * v[0, head // p.group]  # (Sk, ...)
    candidates = []
    for width in (1, *TILES):
        weight, term = (pad(x, (0, 0, 0, -len(x) % width)).unflatten(0, (-1, width)).sum(1) for x in (weights, terms))
        without = (exact.out[0, head, 0] - term) / (1 - weight)
        distance = (without - e.got.out[sequence, row, head].detach()).norm(dim=-1).nan_to_num(math.inf)
        candidates.append((float(distance.min()), int(distance.argmin()) * width, width))
    for _, first, width in sorted(candidates)[:3]:
        last = min(first + width, p.shape[3]) - 1
        text = f"attention without key {first}" if first == last else f"attention without keys {first} to {last}"
        yield Hypothesis("lost_keys", text, hiding(p, (key_index(p) >= first) & (key_index(p) <= last)))
