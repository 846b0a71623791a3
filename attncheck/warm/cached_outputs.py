"""Checks that a kernel computes every call anew, and keeps no output by shape, by address or after many calls."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from attncheck.checks import outcome_of
from attncheck.checks.trial import Outcome, Trial, same_bits
from attncheck.inputs import Call, gather

_IN_PLACE = 3  # the number of the call that gets the tensors of the call before it, filled with other values


def cached_outputs(trials: Sequence[Trial], calls: int) -> Outcome:
    """Calls the kernel on these trials in turn, which differ only in their seeds, and judges every output."""
    return outcome_of(lambda: _first_wrong_call(trials, calls))


def _first_wrong_call(trials: Sequence[Trial], calls: int) -> Outcome:
    first_calls: list[Call] = []  # they are kept, so that no other call gets their addresses by chance
    outputs: dict[Trial, Tensor] = {}
    for number in range(1, calls + 1):
        trial = trials[(number - 1) % len(trials)]
        trial.require(trial.case)
        call = trial.store()
        if number == _IN_PLACE:
            _move_into(call, first_calls[-1])
        if number < _IN_PLACE:
            first_calls.append(call)
        got = gather(trial.execute(call), call, trial.problem)
        if not (verdict := trial.judge(got)).ok:
            where = "the same addresses" if number == _IN_PLACE else "the same shapes"
            reason = f"in call {number} with {where} and other values, {verdict.reason}"
            is_stale = any(other is not trial and same_bits(got.out, out) for other, out in outputs.items())
            return Outcome("fail", reason, verdict.measurements, code="stale_output" if is_stale else "")
        outputs[trial] = got.out.clone()
    return Outcome("pass")


def _move_into(call: Call, earlier: Call) -> None:
    """Puts a call's values into the tensors of an earlier call, wherever they fit."""
    for name in (field.name for field in dataclasses.fields(Call)):
        new, old = getattr(call, name), getattr(earlier, name)
        if isinstance(new, Tensor) and isinstance(old, Tensor) and new.shape == old.shape:
            setattr(call, name, old.copy_(new))
