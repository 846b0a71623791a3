"""Finds results that a kernel never writes, by filling the tensors that it allocates with a marker."""

import math
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from attncheck.checks import Trial
from attncheck.checks.trial import same_bits
from attncheck.diagnose.evidence import Evidence
from attncheck.diagnose.fitting import Fit
from attncheck.inputs import gather

MARKER = -23552.0  # exact in every dtype of two bytes or more, and far from any result
# A wild result can equal the first marker by chance, and one that is added to it can be rounded away.
_SECOND_MARKER = 23 * 2.0**-14
_REPEATS = 2
_EMPTY = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_FULL = ("full", "full_like", "new_full")
_ZEROS = ("zeros", "zeros_like", "new_zeros")


class FilledAllocations(TorchDispatchMode):
    """Fills each new float tensor that is empty or all NaN. With `zeros`, it fills those that are all zero instead."""

    supports_higher_order_operators = True  # such as FlexAttention

    def __init__(self, value: float, *, zeros: bool = False) -> None:
        super().__init__()
        self._value, self._zeros = value, zeros

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would import its compiler, which takes seconds

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # a compiled function would otherwise fall back to eager code

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__.partition(".")[0]
        is_blank = name in _EMPTY or (name in _FULL and math.isnan(args[-1]))
        if (name in _ZEROS if self._zeros else is_blank) and takes_marker(result):
            result.fill_(self._value)
        return result


def takes_marker(x: Tensor) -> bool:
    return x.is_floating_point() and x.element_size() > 1


def _targets(trial: Trial, e: Evidence, value: float, *, zeros: bool = False) -> dict[str, Tensor]:
    call = trial.store(gradients=e.backward, return_lse=e.targets == ["lse"])
    with FilledAllocations(value, zeros=zeros):
        outputs = trial.execute(call)
    results = gather(outputs, call, trial.problem).tensors()
    return {name: results[name] for name in e.targets}


def _unwritten(trial: Trial, e: Evidence, marked: dict[str, Tensor], *, zeros: bool) -> Fit | None:
    suspects = {name: (x == MARKER) & (e.excess[name] > 1) for name, x in marked.items()}
    if not any(suspect.any() for suspect in suspects.values()):
        return None
    again, wholly, partly = _targets(trial, e, _SECOND_MARKER, zeros=zeros), [], []
    for name, suspect in suspects.items():
        wrong, unwritten = int((e.excess[name] > 1).sum()), int((suspect & (again[name] == _SECOND_MARKER)).sum())
        if unwritten and unwritten == wrong:
            wholly.append(name)
        elif unwritten:
            partly.append(f"{name} ({unwritten:,})")
    shares = (("the wrong", wholly), ("some", partly))
    texts = [f"{share} elements of {', '.join(names)}" for share, names in shares if names]
    text = f"{' and '.join(texts)} are never written: they keep what the buffer held"
    return Fit("never_written", text, 0.0) if texts else None


def unwritten_memory(trial: Trial, e: Evidence) -> Fit | None:
    """Returns a cause if the wrong elements are never written, or come from memory that is never written."""
    marked = _targets(trial, e, MARKER)
    if found := _unwritten(trial, e, marked, zeros=False):
        return found

    def conforms(results: dict[str, Tensor]) -> bool:
        return all(e.rule.passes(name, x, e.expected, e.precision) for name, x in results.items())

    def equals_marked(results: dict[str, Tensor]) -> bool:
        return all(same_bits(x, marked[name]) for name, x in results.items())

    if equals_marked({name: e.wrong[name].got for name in marked}) or conforms(marked):
        return None
    # A race or a read past a tensor's end varies between calls too, but does not follow the fill.
    for _ in range(_REPEATS):
        if not conforms(_targets(trial, e, 0.0)) or not equals_marked(_targets(trial, e, MARKER)):
            return None
    text = "it reads memory that it allocates and never writes: the result conforms when new tensors hold zeros"
    return Fit("uninitialised_memory", text, 0.0)


def unwritten_zeros(trial: Trial, e: Evidence) -> Fit | None:
    """Returns a cause if the wrong elements are the zeros with which the kernel's own buffer was made."""
    if any(e.wrong[name].value[e.excess[name] > 1].any() for name in e.targets):
        return None
    # Adding 0 to a marker leaves it as it is, but turns -0 into 0.
    signed = _targets(trial, e, -0.0, zeros=True)
    marked = {name: x.where(signed[name].signbit(), 0) for name, x in _targets(trial, e, MARKER, zeros=True).items()}
    return _unwritten(trial, e, marked, zeros=True)
