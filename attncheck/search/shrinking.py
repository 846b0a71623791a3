"""The smallest, plainest case that still fails in the same way."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from attncheck.cases import Case
from attncheck.cases.axes import AXES, OPEN
from attncheck.cases.case import DEFAULTS
from attncheck.cases.checks import APPLIES
from attncheck.checks import Outcome, Trial, run_check
from attncheck.diagnose.follow_up import causes, on_case
from attncheck.errors import UsageError

_SIZES = ("batch", "q_len", "kv_len", "heads", "kv_heads", "dim", "v_dim")
_OPTIONS = tuple(axis for axis in AXES if axis not in _SIZES)
_MIN_DIM = 16  # narrower heads are no plainer: tensor cores need 16, and many kernels have another path below it
_SMALL = 8  # every size up to this one is tried
# Where an option cannot be dropped, these are plainer than its other values.
_PLAINER: dict[str, tuple[Any, ...]] = {
    "dtype": ("fp16",),
    "causal": ("top_left",),
    "storage": ("padded", "packed", "paged"),
    "bias": ("11qk",),
    "alibi": ("head",),
    "splits": (2,),
}


def shrink(trial: Trial, check: str, outcome: Outcome, *, seconds: float, cause: str = "") -> Case:
    """Drops options and lowers sizes until no single step keeps the failure, or the time is up."""
    if outcome.status not in ("fail", "error") or trial.tainted:
        return trial.case
    search = _Search(trial, check, _symptom(outcome), cause, time.monotonic() + seconds, trial.case)
    # The cause must stay as clear as it was, so that the smallest case tells it too.
    search.rivals = set(causes(trial, check, outcome)) if cause and seconds > 0 else set()
    while not search.out_of_time:
        before = search.best
        search.sweep()
        if search.best == before:
            break
    return search.best


def _symptom(outcome: Outcome) -> tuple[str, frozenset[str]]:
    """The status, with the tensors that fail or the type of the exception."""
    if outcome.status == "error":
        return outcome.status, frozenset([outcome.reason.partition(":")[0]])
    return outcome.status, frozenset(name for name, measured in outcome.measurements.items() if not measured.ok)


@dataclass
class _Search:
    trial: Trial
    check: str
    symptom: tuple[str, frozenset[str]]
    cause: str
    deadline: float
    best: Case
    rivals: set[str] = field(default_factory=set)
    tried: set[Case] = field(default_factory=set)

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline or self.trial.tainted

    def attempt(self, **changes: Any) -> bool:
        """Takes the step if the case that it leads to fails in the same way."""
        try:
            case = self.best.replace(**changes)
        except UsageError:
            return False
        if case == self.best or case in self.tried or self.out_of_time or not APPLIES[self.check](case):
            return False
        self.tried.add(case)
        trial = on_case(self.trial, case)
        outcome = run_check(trial, self.check)
        self.trial.tainted |= trial.tainted
        if _symptom(outcome) != self.symptom:
            return False
        if self.cause:
            found = set(causes(trial, self.check, outcome))
            if self.cause not in found or not found <= self.rivals | {self.cause}:
                return False
            self.rivals = found
        self.best = case
        return True

    def sweep(self) -> None:
        """The steps that save most time come first, since they make all later ones cheaper."""
        self.lower("batch")
        self.lower_heads()
        for axis in _OPTIONS:
            self.drop(axis)
        if self.best.q_len == self.best.kv_len:
            self.lower("q_len", "kv_len")
        self.lower("q_len")
        self.lower("kv_len")
        self.lower_together()
        self.attempt(v_dim=self.best.dim)
        self.lower_dims()
        self.lower_reach()

    def drop(self, axis: str) -> None:
        for value in (DEFAULTS[axis], *_PLAINER.get(axis, ())):
            if getattr(self.best, axis) == value or self.attempt(**{axis: value}):
                return

    def lower(self, *axes: str) -> None:
        """Gives these axes the lowest value that is found to fail."""
        for size in _landmarks(getattr(self.best, axes[0])):
            if self.attempt(**dict.fromkeys(axes, size)):
                break
        # A threshold may lie between two landmarks.
        step = getattr(self.best, axes[0]) // 4
        while step:
            if not self.attempt(**dict.fromkeys(axes, max(getattr(self.best, axes[0]) - step, 1))):
                step //= 2

    def lower_together(self) -> None:
        """For faults that depend on the difference of the lengths."""
        q_len, kv_len = self.best.q_len, self.best.kv_len
        for size in _landmarks(shorter := min(q_len, kv_len)):
            if self.attempt(q_len=q_len - shorter + size, kv_len=kv_len - shorter + size):
                return

    def lower_heads(self) -> None:
        now = self.best
        pairs = {(kv * group, kv) for kv in (1, 2, 3, now.kv_heads) for group in (1, 2, 3, now.group)}
        pairs |= {(kv * now.group, kv) for kv in _landmarks(now.kv_heads)}
        for heads, kv_heads in sorted(pairs, key=lambda pair: (pair[0], -pair[1])):
            if (heads, -kv_heads) >= (now.heads, -now.kv_heads) or self.attempt(heads=heads, kv_heads=kv_heads):
                return

    def lower_dims(self) -> None:
        tied = self.best.dim == self.best.v_dim
        for axes in (("dim", "v_dim"),) if tied else (("dim",), ("v_dim",)):
            for size in (size for size in (16, 24, 32, 40, 64, 96, 128, 256) if size >= _MIN_DIM):
                if size >= getattr(self.best, axes[0]) or self.attempt(**dict.fromkeys(axes, size)):
                    break

    def lower_reach(self) -> None:
        for side in (0, 1):
            window = self.best.window
            for size in (OPEN, 0, *_landmarks(window[side])) if window[side] != OPEN else ():
                changed = (size, window[1]) if side == 0 else (window[0], size)
                if size == window[side] or self.attempt(window=changed):
                    break
        if self.best.chunk:
            self.lower("chunk")
        if self.best.paged and self.best.page_size > DEFAULTS["page_size"]:
            self.lower("page_size")


def _landmarks(below: int) -> Iterator[int]:
    """Sizes at which faults begin, ascending: small ones, those around each power of two, and this one's remainders."""
    powers = [2**n for n in range(3, below.bit_length() + 1)]
    sizes = {*range(1, _SMALL + 1)}
    for power in powers:
        sizes |= {power - 1, power, power + 1, power + power // 2, below % power, below % power + power}
    return (size for size in sorted(sizes) if 0 < size < below)
