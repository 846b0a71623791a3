"""Finds the limits that a Triton kernel has and does not check.

A run shows one such limit by itself. Several hide each other, since few cases are outside just one, and a kernel that
writes out of bounds spoils the cases after it too. A probe changes one thing at a time, with room around its tensors.
"""

from collections.abc import Iterator

from attncheck.backends.function import support
from attncheck.backends.function.conventions import Conventions
from attncheck.backends.function.declaration import Declaration
from attncheck.backends.function.prober import FITS, Failed, Prober
from attncheck.backends.refusal import Origin, origin_of
from attncheck.cases import Case, Selector

_DTYPES = ("fp32", "fp16", "bf16")
_TILES = (16, 32, 64)  # below the length of the probe, which is known to work
_ODD_LENGTH, _ODD_DIM = 19, 24
# What to assume, the cases that it leaves out, and changes to the probe that give such a case.
_LIMITS: tuple[tuple[str, str, tuple[dict[str, object], ...]], ...] = (
    ("q_len==kv_len", "unequal lengths", ({"kv_len": 256},)),
    ("group=1", "grouped heads", ({"heads": 4, "kv_heads": 2},)),
    ("dim=16|32|64|128|256", "a dim that is no power of two", ({"dim": _ODD_DIM, "v_dim": _ODD_DIM},)),
    ("dim==v_dim", "another dim for V", ({"v_dim": 16},)),
    ("layout=contiguous", "other strides", ({"layout": "sliced"}, {"layout": "strided"})),
)


def remarks(prober: Prober, conventions: Conventions, declaration: Declaration, probe: Case) -> list[str]:
    """Nothing is assumed on the user's behalf: a limit that was not meant is a fault."""
    if conventions["fit"] != "exact" or probe.storage != "dense":
        return []
    found = dict(_Limits(prober, conventions, declaration, probe).found())
    if len(found) < 2:
        return []
    return [
        f"IT HAS LIMITS THAT IT DOES NOT CHECK, and goes wrong on {'; '.join(found.values())}. If it is not meant for "
        f"those, run with --assume '{','.join(found)}'"
    ]


class _Limits:
    def __init__(self, prober: Prober, conventions: Conventions, declaration: Declaration, probe: Case) -> None:
        self.prober, self.conventions, self.declaration = prober, conventions, declaration
        self.probe = probe.replace(batch=1, heads=2, kv_heads=2)
        self.limited = support.limits(prober.binding, conventions, declaration)

    def found(self) -> Iterator[tuple[str, str]]:
        """Each selector to assume, with what it leaves out in words."""
        others = [dtype for dtype in _DTYPES if dtype != self.probe.dtype and not self.declaration.dtypes]
        if broken := [dtype for dtype in others if self._breaks(dtype=dtype)]:
            yield f"dtype!={'|'.join(broken)}", " and ".join(broken)
        if self._breaks(q_len=_ODD_LENGTH, kv_len=_ODD_LENGTH):
            # Three tiles are a whole number of no larger one.
            tile = next((t for t in _TILES if not self._breaks(q_len=3 * t, kv_len=3 * t)), self.probe.kv_len)
            yield f"q_len%{tile}=0,kv_len%{tile}=0", f"lengths that are no multiple of {tile}"
        for selector, words, changes in _LIMITS:
            if any(self._breaks(**change) for change in changes):
                yield selector, words

    def _breaks(self, **changes: object) -> bool:
        case = self.probe.replace(**changes)
        if not Selector(self.declaration.assume).matches(case):
            return False
        if support.declined(self.prober.binding, self.conventions, self.limited, case):
            return False
        if case.causal != "none":
            case = case.replace(causal=self.conventions["causal"].replace("square", "top_left"))
        try:
            return not self.prober.distance(self.conventions, case, self.prober.problem(case)) < FITS
        except Failed as failure:
            return origin_of(failure.error) not in (Origin.CHECK, Origin.NATIVE, Origin.MISMATCH)
