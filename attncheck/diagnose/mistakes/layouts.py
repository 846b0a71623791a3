"""Mistakes in the address of an element: axes, strides, head groups and pages."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from attncheck.diagnose.evidence import Evidence
from attncheck.diagnose.hypothesis import Change, Hypothesis, hiding, input_name, key_index
from attncheck.inputs import Problem, store
from attncheck.inputs.layouts import FILLER
from attncheck.inputs.storage import logical_rows

_AXES = "bshd"
_BORROWERS = {"v": "V read with K's", "k": "K read with V's", "kv": "K and V read with each other's"}


def reread(x: Tensor, stored: str, read: str) -> Tensor:
    """Returns what is seen of x (B, S, H, D) if it lies in memory in one order of axes and is read in another."""
    memory = x.permute([_AXES.index(axis) for axis in stored])
    seen = memory.reshape([x.shape[_AXES.index(axis)] for axis in read])
    return seen.permute([read.index(axis) for axis in _AXES])


def _when_packed(change: Change, used: Tensor) -> Change:
    """Returns the same change, applied to the used rows, taken as one long sequence."""

    def changed(x: Tensor) -> Tensor:
        result = x.clone()
        result[used] = change(x[used][None])[0]
        return result

    return changed


def transposed(e: Evidence) -> Iterator[Hypothesis]:
    p = e.problem
    for name, usual, flipped in product("vk", ("bhsd", "bshd"), ("bhds", "bdhs")):
        tensor = name.upper()
        directions = (
            (usual, flipped, f"{tensor} transposed: it is stored as (keys, dim) and read as (dim, keys)"),
            (flipped, usual, f"{tensor} transposed: it is stored as (dim, keys) and read as (keys, dim)"),
        )
        for stored, read, text in directions:
            change: Change = partial(reread, stored=stored, read=read)
            for each in (change,) if p.q_lens is None else (change, _when_packed(change, p.used_keys())):
                misread = p.replace(**{name: each(getattr(p, name))})
                yield Hypothesis(f"{name}_transposed", text, misread, moved={f"d{name}": each})


def swapped_axes(e: Evidence) -> Iterator[Hypothesis]:
    p = e.problem
    _, heads, q_len, kv_len = p.shape
    if heads == 1 and q_len == kv_len == 1:
        return
    names = ("out", "dq", "dk", "dv")
    for stored, read in (("bshd", "bhsd"), ("bhsd", "bshd")) if heads > 1 else ():
        change = partial(reread, stored=stored, read=read)
        misread = p.replace(q=change(p.q), k=change(p.k), v=change(p.v))
        text = f"the sequence and head axes swapped: {{}} in {stored.upper()} order taken for {read.upper()}"
        both = misread.replace(do=None if p.do is None else change(p.do))
        yield Hypothesis("axes_swapped", text.format("inputs and output"), both, moved=dict.fromkeys(names, change))
        yield Hypothesis("axes_swapped", text.format("inputs"), misread, moved=dict.fromkeys(names[1:], change))
        back = partial(reread, stored=read, read=stored)
        yield Hypothesis("axes_swapped", text.format("a result"), p, moved=dict.fromkeys(names, back), only=names)

    by_position = (*(o for o in p.options if o.kind != "number"), p.keep, p.q_lens, p.kv_lens, p.ignore_rows)
    if e.targets == ["out"] and q_len % kv_len == 0 and all(x is None for x in by_position):
        swap = partial(torch.transpose, dim0=1, dim1=2)
        text = "the sequence and head axes swapped: attention runs across the heads of each position"
        across = p.replace(q=swap(p.q), k=swap(p.k), v=swap(p.v), do=None)
        yield Hypothesis("axes_swapped", text, across, moved={"out": swap})


def round_robin(e: Evidence) -> Iterator[Hypothesis]:
    p = e.problem
    heads, kv_heads = p.shape[1], p.k.shape[2]
    if kv_heads in (1, heads):
        return
    # In this order of the query heads, the mistaken grouping is the right one.
    order = torch.arange(heads, device=p.q.device).view(-1, kv_heads).T.flatten()

    def along(axis: int) -> Change:
        return lambda x: x.index_select(axis, order) if x.shape[axis] == heads else x

    axes = {"q": 2, "do": 2, "ignore_rows": -1, "keep": 1}
    reordered = {name: along(axis)(x) for name, axis in axes.items() if (x := getattr(p, name)) is not None}
    reordered |= {option.name: option.with_heads(order) for option in p.options}
    moved = {name: along(axis) for name, axis in {"out": 2, "dq": 2, "lse": 1, "dbias": 1, "dsinks": 0}.items()}
    text = f"heads grouped round-robin: query head h reads KV head h % {kv_heads} instead of h // {p.group}"
    yield Hypothesis("round_robin_heads", text, p.replace(**reordered), moved=moved)


def ignored_strides(e: Evidence) -> Iterator[Hypothesis]:
    p, case = e.problem, e.case
    if case is None or case.storage != "dense" or not e.is_stored_plainly:
        return
    if case.layout in ("contiguous", "v_transposed") and case.do_layout == "contiguous":
        return
    stored = store(p, case, e.order, gradients=e.backward).tensors()
    usual = store(p, case.replace(layout="contiguous", do_layout="contiguous"), e.order, gradients=e.backward).tensors()
    # A transposed V that is read as if it were not has a cause of its own.
    inputs = () if case.layout == "v_transposed" else (("q", "k", "v"), ("k", "v"), ("q",), ("k",), ("v",))
    for names in (*inputs, ("do",)) if e.backward else inputs:
        misread = {name: _with_strides(stored[name], usual[name].stride()) for name in names}
        words = ", ".join(map(input_name, names))
        if all(x is not None for x in misread.values()):
            yield Hypothesis(
                "ignored_strides", f"{words} read as if contiguous: strides are ignored", p.replace(**misread)
            )


def borrowed_strides(e: Evidence) -> Iterator[Hypothesis]:
    """Yields K and V read with each other's strides: all of them, those that find a head, or those inside it."""
    p, case = e.problem, e.case
    if case is None or case.layout == "contiguous" or not e.is_stored_plainly or p.shared_kv:
        return
    call = store(p, case, e.order)
    stored = {"k": call.k, "v": call.v}
    if call.k.stride() == call.v.stride():
        return
    outer = "pages" if case.paged else "sequences"
    parts = {"": "bshd", f" between {outer} and heads": "bh", " inside a head": "sd"}
    for (names, whose), (where, axes) in product(_BORROWERS.items(), parts.items()):
        misread = {}
        for name in names:
            own, other = stored[name].stride(), stored["v" if name == "k" else "k"].stride()
            mixed = [b if axis in axes else a for axis, a, b in zip(_AXES[-len(own) :], own, other, strict=True)]
            if (x := _with_strides(stored[name], mixed)) is not None:
                misread[name] = logical_rows(name, x, call)
        if len(misread) == len(names) and not any(_is_filler(x, p) for x in misread.values()):
            yield Hypothesis("ignored_strides", f"{whose} strides{where}", p.replace(**misread))


def _is_filler(keys: Tensor, p: Problem) -> bool:
    """Returns whether keys or values hold only what lies between tensors. Any wrong address may read that."""
    return bool((keys[p.used_keys()] == FILLER).all())


def _with_strides(x: Tensor, strides: Sequence[int]) -> Tensor | None:
    """Returns x's memory under other strides, or None if that would read past its end."""
    last = x.storage_offset() + sum((size - 1) * step for size, step in zip(x.shape, strides, strict=True))
    inside = last * x.element_size() < x.untyped_storage().nbytes()
    return x.detach().as_strided(x.shape, strides) if inside else None


def ignored_page_table(e: Evidence) -> Iterator[Hypothesis]:
    p, case = e.problem, e.case
    if case is None or not case.paged:
        return
    call = store(p, case)
    table = call.page_table
    assert table is not None
    pools = {name: call.rows[1].scatter(x, FILLER).flatten(0, 1) for name, x in (("k", p.k), ("v", p.v))}
    sequence = torch.arange(len(table), device=table.device)
    needed = torch.tensor([-(-keys // case.page_size) for _, keys in p.lengths], device=table.device)
    first_pages = (
        ("from the start of the pool", 0 * sequence),
        ("from a fixed share of the pool for each sequence", sequence * table.shape[1]),
        ("one sequence after another", needed.cumsum(0) - needed),
        ("from each sequence's first page on", table[:, 0].long()),
    )
    for how, first in first_pages:
        rows = (first[:, None] * case.page_size + torch.arange(p.shape[3], device=table.device)) % len(pools["k"])
        text = f"pages read in order, {how}: the page table is ignored"
        if case.layout == "contiguous" or not _is_filler(pools["v"][rows], p):
            yield Hypothesis("ignored_page_table", text, p.replace(k=pools["k"][rows], v=pools["v"][rows]))
    rows = (sequence[:, None] * case.page_size + key_index(p)[0, 0]) % len(pools["k"])
    one_page = hiding(p.replace(k=pools["k"][rows], v=pools["v"][rows]), key_index(p) >= case.page_size)
    if case.layout == "contiguous" or not _is_filler(one_page.v, p):
        text = "page b as the whole cache of sequence b: the page table is ignored"
        yield Hypothesis("ignored_page_table", text, one_page)
