"""Mistakes that take data from the wrong place: another sequence, head, row or channel."""

from collections.abc import Iterator
from itertools import islice, product
from typing import NamedTuple

import torch
from torch import Tensor

from attncheck.diagnose.evidence import TILES, Evidence
from attncheck.diagnose.excerpt import Excerpt, Prediction
from attncheck.diagnose.hypothesis import Hypothesis, input_name
from attncheck.inputs import store

_MAX_SOURCES = 16  # other heads and sequences that are tried
_MAX_PAGES = 128
_MAX_COMPARED = 2**24  # pairs of a wrong row and a true one, times their channels
_NOUNS = {"b": "sequence", "h": "head", "q": "query", "k": "key"}
_STRIDES = ("sequences", "rows", "heads")


class _Index(NamedTuple):
    """Where the rows of an excerpt are taken from. The parts broadcast to (heads, rows)."""

    sequence: Tensor | int
    row: Tensor
    head: Tensor | int


def _own_index(x: Excerpt, *, by_key: bool) -> _Index:
    device, rows = x.problem.q.device, x.keys if by_key else x.rows
    heads = slice(x.kv_head, x.kv_head + 1) if by_key else x.heads
    row, head = (torch.arange(part.start, part.stop, device=device) for part in (rows, heads))
    return _Index(x.sequence, row[None], head[:, None])


def _other_heads(x: Excerpt, own: _Index, heads: int) -> Iterator[tuple[str, _Index]]:
    assert isinstance(own.head, Tensor)
    first, count = int(own.head[0]), len(own.head)
    places = product(range(x.problem.shape[0]), range(heads - count + 1))
    # An index that is dropped gives 0, and one that is computed wrongly is seldom far off.
    nearest = sorted(places, key=lambda at: min(at[0], abs(at[0] - x.sequence)) + min(at[1], abs(at[1] - first)))
    for sequence, head in islice((at for at in nearest if at != (x.sequence, first)), _MAX_SOURCES):
        words = [f"head {head} instead of {first}"] if head != first else []
        words += [f"sequence {sequence} instead of {x.sequence}"] if sequence != x.sequence else []
        yield f"from {', and '.join(words)}", _Index(sequence, own.row, own.head - first + head)
    for head in sorted({0, first}) if count > 1 else ():
        yield f"from head {head} for the whole group", own._replace(head=torch.full_like(own.head, head))


def _other_rows(e: Evidence, own: _Index, length: int) -> Iterator[tuple[str, _Index]]:
    rows = {
        "one row too late": (own.row + 1) % length,
        "one row too early": (own.row - 1) % length,
        "from its first row throughout": 0 * own.row,
    }
    if e.case and e.case.paged and (page := e.case.page_size) > 1:
        rows["from the first slot of each page"] = own.row // page * page
        rows["from its first page throughout"] = own.row % page
    for tile in (tile for tile in TILES if tile < length):
        rows[f"from its first tile of {tile} rows throughout: the pointer does not advance"] = own.row % tile
    return ((how, own._replace(row=row)) for how, row in rows.items())


def _other_starts(x: Excerpt, own: _Index, used: Tensor) -> Iterator[tuple[str, _Index]]:
    """Yields the rows that a packed tensor has at the start of another sequence, or at the other side's offset."""
    packed, right = used.nonzero(), int(used[: x.sequence].sum())
    starts = {sum(lengths[:n]) for lengths in zip(*x.problem.lengths, strict=True) for n in range(len(lengths))}
    for start in sorted(starts - {right})[:_MAX_SOURCES]:
        if start + int(own.row.max()) < len(packed):
            sequence, row = packed[start + own.row].unbind(-1)
            yield f"from packed row {start} on, instead of {right}", _Index(sequence, row, own.head)


def _misread(x: Excerpt, how: str, inputs: dict[str, Tensor]) -> Iterator[Prediction]:
    cause, text = f"misread_{''.join(inputs)}", f"{' and '.join(map(input_name, inputs))} read {how}"
    yield x.predict(cause, text, **inputs)
    if "do" in inputs:  # Δ may come from the same rows
        yield x.predict(cause, text, **inputs, delta=(inputs["do"] * x.terms.out).sum(-1, keepdim=True))


def other_places(e: Evidence) -> Iterator[Prediction]:
    if (x := e.excerpt) is None:
        return
    p = e.problem
    for names in (("q",), ("k",), ("v",), ("k", "v"), *([("do",)] if e.backward else [])):
        by_key = names[0] in ("k", "v")
        own = _own_index(x, by_key=by_key)
        sources = [
            *_other_heads(x, own, getattr(p, names[0]).shape[2]),
            *_other_rows(e, own, p.lengths[x.sequence][by_key]),
        ]
        if p.q_lens is not None:
            sources += _other_starts(x, own, p.used_keys() if by_key else p.used_queries())
        for how, index in sources:
            yield from _misread(x, how, {name: getattr(p, name)[tuple(index)].double() for name in names})


def other_strides(e: Evidence) -> Iterator[Prediction]:
    x, case = e.excerpt, e.case
    if x is None or case is None or case.storage not in ("dense", "padded") or not e.is_stored_plainly:
        return
    call = store(e.problem, case, e.order, gradients=e.backward)
    stored = {name: t.detach() for name in ("q", "k", "v", "do") if (t := getattr(call, name)) is not None}
    for (name, tensor), axis in product(stored.items(), range(3)):
        others = {t.stride(axis): f"{input_name(other)}'s stride" for other, t in reversed(stored.items())}
        own = {tensor.stride(other): f"its stride between {_STRIDES[other]}" for other in range(3)}
        memory = tensor.new_empty(0).set_(tensor.untyped_storage())
        index = (*_own_index(x, by_key=name in ("k", "v")),)
        channels = torch.arange(tensor.shape[3], device=tensor.device) * tensor.stride(3)
        for stride, whose in (own | others).items():
            strides = [stride if other == axis else tensor.stride(other) for other in range(3)]
            rows = sum(i * step for i, step in zip(index, strides, strict=True)) + tensor.storage_offset()
            assert isinstance(rows, Tensor)
            if stride != tensor.stride(axis) and rows.max() + channels[-1] < len(memory):
                how = f"with {whose} as its stride between {_STRIDES[axis]}"
                yield from _misread(x, how, {name: memory[rows[..., None] + channels].double()})


def page_zero(e: Evidence) -> Iterator[Prediction]:
    """Yields page tables whose later entries, or whose higher page numbers, are lost and read as 0."""
    x, case, p = e.excerpt, e.case, e.problem
    if x is None or case is None or not case.paged or p.fp8 or case.cache != "none":
        return
    call = store(p, case.replace(layout="contiguous"))
    assert call.page_table is not None
    key = torch.arange(x.keys.stop, device=p.q.device)
    entry, slot = key // case.page_size, key % case.page_size
    page = call.page_table[x.sequence].long()[entry]
    k, v = (t[0, slot, x.kv_head].double() for t in (call.k, call.v))
    for numbers, what in ((entry, "entries of the page table"), (page, "page numbers")):
        for first in numbers.unique()[1:][-_MAX_PAGES:].tolist():
            lost = (numbers >= first)[:, None]
            text = f"page 0 read in place of the {what} from {first} on"
            yield x.predict("wrong_page", text, k=torch.where(lost, k, x.terms.k), v=torch.where(lost, v, x.terms.v))


def lost_channels(e: Evidence) -> Iterator[Prediction]:
    if (x := e.excerpt) is None:
        return
    t, dim = x.terms, e.problem.q.shape[3]
    ends = {dim - 1, dim // 2, *(tile for tile in TILES), *(dim // tile * tile for tile in TILES)}
    for end in sorted(end for end in ends if 0 < end < dim):
        text = f"scores from only the first {end} of {dim} channels"
        yield x.predict("lost_channels", text, raw=t.scale * t.q[..., :end] @ t.k[..., :end].mT)


def joined_sequences(e: Evidence) -> Iterator[Prediction]:
    x, p = e.excerpt, e.problem
    if x is None or e.backward or p.q_lens is None or p.modifiers or p.keep is not None or len(p.lengths) < 2:
        return
    k, v = (t[p.used_keys()][None, :, x.kv_head].double() for t in (p.k, p.v))
    row = _own_index(x, by_key=False).row[..., None] + sum(p.q_lens[: x.sequence])
    ahead = torch.arange(k.shape[1], device=k.device) - row
    if ahead.numel() <= _MAX_COMPARED:
        text = "attention over the keys of all packed sequences: their boundaries are ignored"
        yield x.predict("joined_sequences", text, k=k, v=v, visible=(ahead >= -p.reach[0]) & (ahead <= p.reach[1]))


def misread_options(e: Evidence) -> Iterator[Hypothesis]:
    p = e.problem
    for option in (option for option in p.options if option.kind == "tensor"):
        cause, value = f"misread_{option.name}", option.value
        for position, axis in enumerate(option.axes[-value.ndim :]):
            if value.shape[position] > 1 and axis in _NOUNS:
                text = f"{option.words} of the first {_NOUNS[axis]} used for every {_NOUNS[axis]}"
                yield Hypothesis(cause, text, p.replace(**{option.name: value.narrow(position, 0, 1).expand_as(value)}))
        if "h" in option.axes and p.group > 1:
            heads = torch.arange(p.shape[1], device=p.q.device)
            orders = {"the KV head": heads // p.group, "the head's place in its group": heads % p.group}
            for how, order in orders.items():
                text = f"{option.words} indexed by {how}, not by the query head"
                yield Hypothesis(cause, text, p.replace(**{option.name: option.with_heads(order)}))


def misplaced_results(e: Evidence) -> Iterator[Prediction]:
    """Finds, for each wrong row, the row of the truth that it equals."""
    if (x := e.excerpt) is None or e.flat:
        return
    results, text = {}, ""
    for name in x.names:
        truth, got = e.wrong[name].truth, x.got[name]
        wrong = x.wrong_rows[name][..., 0]
        if int(wrong.sum()) * truth.numel() > _MAX_COMPARED * truth.shape[-1] or not got[wrong].any(-1).all():
            return
        rows = truth.flatten(0, 2)
        nearest = torch.cdist(got[wrong], rows).argmin(-1)
        results[name] = (got - x.error[name]).index_put((wrong,), rows[nearest])
        if len(nearest) and not text:
            sequence, row, head = (int(i) for i in torch.unravel_index(nearest[0], truth.shape[:3]))
            at = int(wrong.nonzero()[0, 1]) + (0 if name in ("dk", "dv") else x.rows.start)
            # A row with one key is that key's V, and so equals many others.
            if x.terms.p.amax(-1).median() > 0.9:
                return
            text = f"right rows in wrong places: row {at} holds row {row} of head {head}, sequence {sequence}"
    yield Prediction("misplaced_result", text, results)
