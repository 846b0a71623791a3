"""Source that translates for a function which departs from usual attention on purpose.

Each departure is also a common bug, so it is never probed for: the author declares it.
"""

from collections.abc import Collection

from attncheck.backends.function.conventions import Conventions

# With one KV head, or one query head for each, this is a view that keeps the strides.
_REGROUPED = (
    "regrouped = lambda x, axis, first: x if x.shape[axis] != heads else "
    "x.unflatten(axis, (first, heads // first)).transpose(axis, axis + 1).flatten(axis, axis + 1)"
)
_HEAD_AXES = {"mask": "1", "bias": "1", "alibi": "alibi.ndim - 1", "sinks": "0"}


def prescales(conventions: Conventions) -> bool:
    return conventions["prescaled_q"] == "yes"


def _regroups(conventions: Conventions) -> bool:
    return conventions["head_groups"] == "round_robin"


def limits(conventions: Conventions) -> dict[str, str]:
    """Returns a map from selector to reason."""
    found = {}
    if prescales(conventions):
        found["dtype=e4m3|e5m2"] = "an fp8 q cannot be scaled beforehand"
    if _regroups(conventions):
        found["kv_heads>1,group>1,score_mod!=none"] = "its heads are numbered round-robin"
    return found


def inputs(conventions: Conventions, options: Collection[str], *, backward: bool) -> list[str]:
    """Returns lines that turn q, and all else that has a query head's axis, into what the function expects."""
    lines = []
    if prescales(conventions):
        lines += [f"q_factor, scale = {'scale' if 'scale' in options else 'dim**-0.5'}, 1.0", "q = q * q_factor"]
    if _regroups(conventions):
        axes = {"q": "2"} | {name: axis for name, axis in _HEAD_AXES.items() if name in options}
        lines += [_REGROUPED, *(f"{name} = regrouped({name}, {axis}, kv_heads)" for name, axis in axes.items())]
        lines += ["do = regrouped(do, do.ndim - 2, kv_heads)"] * backward
    return lines


def result(conventions: Conventions, name: str, source: str) -> str:
    """Returns source for `out`, `lse` or a gradient as attncheck reads it, given source for it with a batch axis."""
    if _regroups(conventions) and name in ("out", "lse", "dq"):
        source = f"regrouped({source}, {1 if name == 'lse' else 2}, group)"
    return f"({source} * q_factor)" if prescales(conventions) and name == "dq" else source
