"""`append`: the cache holds the new keys and values after the call, and no other slot has changed."""

import torch
from torch import Tensor

from attncheck.attention.tensors import bits
from attncheck.budget.noise import rotation_variance
from attncheck.checks.trial import Outcome, Trial
from attncheck.inputs import Problem
from attncheck.inputs.append import before_rope, new_keys
from attncheck.inputs.placements import RowMap
from attncheck.inputs.storage import with_batch_axis
from attncheck.text import count
from attncheck.tolerance import SIGMAS


def append(trial: Trial) -> Outcome:
    call = trial.store()
    before = {name: with_batch_axis(name, call).clone() for name in ("k" if call.shared_kv else "kv")}
    trial.execute(call)
    for name, cache in before.items():
        if reason := cache_fault(name, cache, with_batch_axis(name, call), call.rows[1], trial.problem):
            return Outcome("fail", reason)
    return Outcome("pass")


def allowed_error(problem: Problem, name: str) -> Tensor:
    """Returns how far each element of the written "k" or "v" may be from the truth. Only a rotation rounds."""
    return SIGMAS * rotation_variance(problem, name).sqrt() if name == "k" else torch.zeros_like(problem.v)


def cache_fault(name: str, before: Tensor, after: Tensor, rows: RowMap, problem: Problem) -> str:
    """Returns what is wrong with the written cache of "k" or "v", or "". Both tensors are (*room, Hk, D)."""
    faults = (
        _wrong_new_rows(name, rows.gather(before), rows.gather(after), problem),
        _stray_writes(before, after, rows, problem),
    )
    return f"in the {name.upper()} cache, {'; '.join(filter(None, faults))}" if any(faults) else ""


def _wrong_new_rows(name: str, before: Tensor, after: Tensor, problem: Problem) -> str:
    truth, is_new = getattr(problem, name).double(), new_keys(problem)
    error = (after.double() - truth).abs().where(truth.isfinite(), 0)
    wrong = is_new & ~(error <= allowed_error(problem, name)).flatten(2).all(-1)
    if not wrong.any():
        return ""
    sequence, key = wrong.nonzero()[0].tolist()
    how = f"are wrong, by up to {error[wrong].max():.3g}"
    if torch.equal(bits(after)[wrong], bits(before)[wrong]):
        how = "were not written"
    elif name == "k" and torch.allclose(after[wrong].double(), before_rope(problem, "k")[wrong].double()):
        how = "were written without their rotation"
    return (
        f"{int(wrong.sum()):,} of {count(int(is_new.sum()), 'new row')} {how} (first: key {key} of sequence {sequence})"
    )


def _stray_writes(before: Tensor, after: Tensor, rows: RowMap, problem: Problem) -> str:
    stray = (bits(after) != bits(before)).flatten(2).any(-1) & ~rows.only(new_keys(problem)).taken()
    if not stray.any():
        return ""
    first = f"the unused slot {stray.nonzero()[0].tolist()}"
    if (cached := rows.gather(stray[..., None])[..., 0]).any():
        sequence, key = cached.nonzero()[0].tolist()
        first = f"key {key} of sequence {sequence}"
    return f"{count(int(stray.sum()), 'other slot')} changed (first: {first})"
