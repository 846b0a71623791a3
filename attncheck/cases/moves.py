"""Steps along the axes that hold sizes. Each function yields changes to a case, the boldest first."""

from collections.abc import Callable, Iterator
from typing import Any

from attncheck.cases.readers import OPEN

Changes = dict[str, Any]  # new values of some axes

_SMALL = 8  # every size up to this one is tried
# Narrower heads are no plainer: tensor cores need 16, and many kernels have another path below it.
_DIMS = (16, 24, 32, 40, 64, 96, 128, 256)
_USUAL_PAGE = 16


def landmarks(below: int) -> list[int]:
    """Returns the sizes at which faults begin: small ones, those around each power of two, and remainders."""
    sizes = {*range(1, _SMALL + 1)}
    for power in (2**n for n in range(3, below.bit_length() + 1)):
        sizes |= {power - 1, power, power + 1, power + power // 2, below % power, below % power + power}
    return [size for size in sorted(sizes) if 0 < size < below]


def lower(*axes: str) -> Callable[[Any], Iterator[Changes]]:
    """Returns the steps that lower these axes together: to a landmark, or to a threshold between two of them."""

    def steps(case: Any) -> Iterator[Changes]:
        now = getattr(case, axes[0])
        between = [now - (now >> shift) for shift in range(2, now.bit_length())]
        return (dict.fromkeys(axes, size) for size in dict.fromkeys([*landmarks(now), *between]))

    return steps


def fewer_queries(case: Any) -> Iterator[Changes]:
    if case.q_len == case.kv_len:
        yield from lower("q_len", "kv_len")(case)
    yield from lower("q_len")(case)


def fewer_keys(case: Any) -> Iterator[Changes]:
    yield from lower("kv_len")(case)
    shorter = min(case.q_len, case.kv_len)
    for size in landmarks(shorter):  # for faults that depend on the difference of the lengths
        yield {"q_len": case.q_len - shorter + size, "kv_len": case.kv_len - shorter + size}


def fewer_heads(case: Any) -> Iterator[Changes]:
    pairs = {(kv * group, kv) for kv in (1, 2, 3, case.kv_heads) for group in (1, 2, 3, case.group)}
    pairs |= {(kv * case.group, kv) for kv in landmarks(case.kv_heads)}
    for heads, kv_heads in sorted(pairs, key=lambda pair: (pair[0], -pair[1])):
        if (heads, -kv_heads) < (case.heads, -case.kv_heads):
            yield {"heads": heads, "kv_heads": kv_heads}


def narrower_heads(case: Any) -> Iterator[Changes]:
    axes = ("dim", "v_dim") if case.dim == case.v_dim else ("dim",)
    return (dict.fromkeys(axes, size) for size in _DIMS if size < case.dim)


def narrower_values(case: Any) -> Iterator[Changes]:
    if case.v_dim != case.dim:
        yield from ({"v_dim": size} for size in (case.dim, *(size for size in _DIMS if size < case.v_dim)))


def narrower_window(case: Any) -> Iterator[Changes]:
    left, right = case.window
    if left != OPEN:
        yield from ({"window": (size, right)} for size in (OPEN, 0, *landmarks(left)) if size != left)
    if right != OPEN:
        yield from ({"window": (left, size)} for size in (OPEN, 0, *landmarks(right)) if size != right)


def smaller_pages(case: Any) -> Iterator[Changes]:
    if case.paged and case.page_size > _USUAL_PAGE:
        yield from lower("page_size")(case)


def shorter_lists(case: Any) -> Iterator[Changes]:
    if case.index_lists != "none":
        yield from lower("topk")(case)
