"""Finds mistakes in how a call was described, by reading the same tensors in other ways."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from attncheck.attention.layouts import spelled
from attncheck.errors import UsageError
from attncheck.inputs import DTYPES, Problem
from attncheck.judge.arguments import Arguments
from attncheck.judge.layouts import USUAL, Layouts
from attncheck.judge.reading import Reading

_CAUSAL = {
    "none": "no causal mask: every query sees every key",
    "top_left": "a top-left causal mask, as SDPA's is_causal=True has: the first query sees only the first key",
    "bottom_right": "a bottom-right causal mask, as FlashAttention has: the last query sees every key",
}


@dataclass(frozen=True)
class Rereading:
    changes: dict[str, str]
    meaning: str

    def __str__(self) -> str:
        return f"{', '.join(f'{name}={value!r}' for name, value in self.changes.items())}, that is {self.meaning}"


def read(given: Arguments, *, outputs: bool = True) -> Reading:
    """Reads a call. If its shapes contradict each other but fit another layout, the error names that layout."""
    try:
        return _complete(given, outputs)
    except UsageError as error:
        if set("qkv") <= set(given):
            fits = [other for other in _layouts(given) if try_reading(given | other.changes, outputs=outputs)]
            # Only the simplest are offered.
            fits = [other for other in fits if len(other.changes) == len(fits[0].changes)]
            if fits:
                raise UsageError(f"{error}\nThe shapes fit {'; or '.join(map(str, fits))}") from None
        raise


def _complete(given: Arguments, outputs: bool) -> Reading:
    reading = Reading(given)
    if outputs:
        reading.outputs()
    return reading


def try_reading(given: Arguments, *, outputs: bool = True) -> Reading | None:
    try:
        return _complete(given, outputs)
    except UsageError:
        return None


def _layouts(given: Arguments) -> Iterator[Rereading]:
    ours = Layouts.of(given)
    usual = [layout for layout in USUAL.get(given["q"].ndim, ()) if ("t" in layout) == ("cu_seqlens_q" in given)]
    for layout in usual:
        if layout != ours.q:
            yield Rereading({"layout": layout}, spelled(layout))
    for layout in usual:
        if layout != ours.out:
            yield Rereading({"out_layout": layout}, f"an output in {spelled(layout)}")
    if "page_table" in given and ours.kv != "bhsd":
        yield Rereading({"kv_layout": "bhsd"}, "a cache in (page, head, slot, dim)")
    if given["q"].ndim == 4 and ours.q != "bhsd":  # as transformers' attention functions have it
        meaning = f"inputs in {spelled('bhsd')} and an output in {spelled('bshd')}"
        yield Rereading({"layout": "bhsd", "out_layout": "bshd"}, meaning)


def rereadings(given: Arguments, problem: Problem) -> Iterator[Rereading]:
    """Yields other descriptions of the same tensors, the likeliest first."""
    square = all(queries == keys for queries, keys in problem.lengths)
    alignments = [c for c in _CAUSAL if c != problem.causal and not (square and "none" not in (c, problem.causal))]
    for causal in sorted(alignments, key=lambda c: c == "none"):
        yield Rereading({"causal": causal}, "a causal mask" if square and causal != "none" else _CAUSAL[causal])
    yield from _layouts(given)
    for name in ("fp16", "bf16") if problem.dtype == torch.float32 and "out" in given else ():
        tensors = [given[each].double().nan_to_num() for each in ("q", "k", "v", "out")]
        if all(torch.equal(x.to(DTYPES[name]).to(x.dtype), x) for x in tensors):
            yield Rereading({"dtype": name}, f"{name} tensors that were widened afterwards")
