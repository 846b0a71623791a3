"""Describes where the wrong elements are, and the pattern that they form."""

from collections.abc import Iterator

import torch
from torch import Tensor

from attncheck.diagnose.evidence import BY_KEY, BY_QUERY, TILES, Evidence, by_row

_MAX_SPANS = 3
_MAX_COSINES = 8
_FILLED = 0.5  # a pattern is named if all wrong rows lie in it, and at least this share of its rows is wrong


def locate(e: Evidence) -> str:
    """Describes the first wrong tensor in full, and the others briefly."""
    first, *others = e.wrong
    return "; ".join([_describe(e, first) + _cosines(e, first), *(_describe(e, name, brief=True) for name in others)])


def spans(chosen: Tensor, labels: list[int] | None = None) -> str:
    """Returns the True places of a vector, as in `0-3, 7`."""
    runs: list[list[int]] = []
    for index in chosen.nonzero()[:, 0].tolist():
        place = index if labels is None else labels[index]
        if runs and runs[-1][1] == place - 1:
            runs[-1][1] = place
        else:
            runs.append([place, place])
    if len(runs) > _MAX_SPANS:
        return f"{runs[0][0]}-{runs[-1][1]} ({int(chosen.sum()):,} of them)"
    return ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs) or "none"


def _describe(e: Evidence, name: str, *, brief: bool = False) -> str:
    wrong, value = by_row(name, e.excess[name] > 1), by_row(name, e.wrong[name].value)
    share = float(wrong.double().mean())
    part = f"{share:.0%}" if share >= 0.01 and wrong.sum() > 1 else f"{int(wrong.sum()):,}"
    text = f"{name}: {part} of its elements{_kind(value[wrong])}"
    text = f"{name}: its one element{_kind(value[wrong])}" if wrong.numel() == 1 else text
    if name not in (*BY_QUERY, *BY_KEY):
        return text
    nouns = ("sequence", "key" if name in BY_KEY else "row", "head", "channel")
    places = []
    for axis, noun in enumerate(nouns):
        hit = wrong.movedim(axis, 0).flatten(1).any(1)
        if not hit.all():
            places.append(f"{noun}{'s' if hit.sum() > 1 else ''} {spans(hit)}")
    rows = wrong.any(-1)
    pattern = [words for words in (_first_match(rows, _row_patterns(e, name)), _head_pattern(e, name, rows)) if words]
    if brief and pattern:
        return f"{text}, in {' and '.join(pattern)}"
    where = f"in {' / '.join(places)}" if places else "all over"
    return f"{text}, {where}" + (f" ({' and '.join(pattern)})" if pattern else "")


def _kind(values: Tensor) -> str:
    kinds = {"NaN": values.isnan(), "not finite": ~values.isfinite(), "zero": values == 0}
    return next((f" {'is' if len(values) == 1 else 'are'} {word}" for word, found in kinds.items() if found.all()), "")


def _first_match(rows: Tensor, patterns: Iterator[tuple[str, Tensor]]) -> str:
    """Returns the narrowest pattern that holds all wrong rows (B, S, H), is mostly wrong, and leaves some rows out."""
    # Other sequences and heads may be right for reasons of their own.
    scope = rows.any(1, keepdim=True)
    matches: list[tuple[int, int, str]] = []
    for words, pattern in patterns:
        inside = pattern & scope
        if ~(rows & ~inside).any() & (rows.sum() >= _FILLED * inside.sum()) & (scope & ~pattern).any():
            matches.append((int(inside.sum()), len(matches), words))
    return min(matches)[2] if matches else ""


def _row_patterns(e: Evidence, name: str) -> Iterator[tuple[str, Tensor]]:
    problem, by_key = e.problem, name in BY_KEY
    device, noun = problem.q.device, "key" if by_key else "row"
    lengths = torch.tensor([pair[by_key] for pair in problem.lengths], device=device).view(-1, 1, 1)
    position = torch.arange(problem.shape[2 + by_key], device=device).view(1, -1, 1)
    used = position < lengths
    if not by_key:
        yield "rows with no keys", ~e.expected.has_keys.transpose(1, 2) & used
    yield f"the last {noun}", position == lengths - 1
    yield f"the first {noun}", position == 0
    for tile in sorted(TILES, key=lambda tile: abs(tile - 64)):
        if lengths.max() > tile:
            yield f"the last partial tile of {tile}", (position >= lengths // tile * tile) & used
            yield f"the first tile of {tile}", position < tile
            yield f"all but the first tile of {tile}", (position >= tile) & used
        if lengths.max() > 2 * tile:
            yield f"the first {noun} of each tile of {tile}", (position % tile == 0) & used
            yield f"the last {noun} of each tile of {tile}", (position % tile == tile - 1) & used


def _head_pattern(e: Evidence, name: str, rows: Tensor) -> str:
    group = e.problem.group
    if name in BY_KEY or group == 1:
        return ""
    hit = rows.any(0).any(0).view(-1, group)
    if len(hit) > 1 and (hit == hit[0]).all() and hit[0].sum() == 1:
        return f"head {int(hit[0].nonzero())} of each group"
    return "all but the first head of each group" if hit[:, 1:].all() and not hit[:, 0].any() else ""


def _cosines(e: Evidence, name: str) -> str:
    comparison = e.wrong[name]
    if name not in ("out", "dq", *BY_KEY) or not comparison.value.isfinite().all():
        return ""
    value, truth = (x.movedim(2, 0).flatten(1) for x in (comparison.value, comparison.truth))
    cosines = (value * truth).sum(1) / (value.norm(dim=1) * truth.norm(dim=1))
    if cosines.isnan().all():
        return ""
    if len(cosines) <= _MAX_COSINES:
        figures = " ".join("-" if c != c else f"{c:.4f}" for c in cosines.tolist())
        return f", cosine {'by head ' if len(cosines) > 1 else ''}{figures}"
    low, high = cosines.nan_to_num(2), cosines.nan_to_num(-2)
    return f", cosine by head from {low.min():.4f} (head {int(low.argmin())}) to {high.max():.4f}"
