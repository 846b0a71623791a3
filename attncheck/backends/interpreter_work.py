"""Gives up a launch that would keep Triton's interpreter busy for long, so that a slow kernel is not called a hang.

A kernel with a program for each token and head takes minutes on cases that others finish in a second. Work is counted
in loads and not in seconds, so that a case has the same result on any machine. A program that never ends is still a
hang, since the count is read only between programs.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from attncheck.errors import CannotJudge
from attncheck.results.model import TOO_SLOW

MAX_LOADS = 10_000  # in one launch. Real kernels take 0.3 to 1 ms for each load and the arithmetic around it
_SAMPLE = 0.05  # of that many, from which the whole launch is estimated
TOO_LARGE = "too large for Triton's interpreter; a GPU runs it"


class _Abandoned(BaseException):
    """It is no `Exception`, so that neither the interpreter nor the kernel's launcher catches it."""


@dataclass
class _Launch:
    is_bounded: bool = False
    programs: int = 0  # that have ended
    loads: int = 0


_launch = _Launch()


@functools.cache
def count_loads() -> None:
    """Patches the interpreter, once, for every kernel in this process."""
    from triton.runtime.interpreter import InterpreterBuilder

    set_grid, set_program = InterpreterBuilder.set_grid_dim, InterpreterBuilder.set_grid_idx
    load = InterpreterBuilder.create_masked_load

    def start_launch(builder: Any, *grid: int) -> None:
        _launch.programs = _launch.loads = 0
        set_grid(builder, *grid)

    def start_program(builder: Any, *index: int) -> None:
        is_sampled = _launch.is_bounded and _launch.loads > _SAMPLE * MAX_LOADS
        if is_sampled and _launch.loads * math.prod(builder.grid_dim) > MAX_LOADS * _launch.programs:
            raise _Abandoned
        _launch.programs += 1
        set_program(builder, *index)

    def counted_load(*arguments: Any, **options: Any) -> Any:
        _launch.loads += 1
        return load(*arguments, **options)

    InterpreterBuilder.set_grid_dim, InterpreterBuilder.set_grid_idx = start_launch, start_program
    InterpreterBuilder.create_masked_load = counted_load


@contextmanager
def bounded() -> Iterator[None]:
    """Raises `CannotJudge` in place of a launch that is too much work. It has no effect before `count_loads`."""
    before, _launch.is_bounded = _launch.is_bounded, True
    try:
        yield
    except _Abandoned:
        raise CannotJudge(TOO_LARGE, TOO_SLOW) from None
    finally:
        _launch.is_bounded = before
