"""`mask`: the keys that the kernel uses are the ones asked for, key by key."""

import torch

from attncheck import ref
from attncheck.checks.probes import block_starts, probe_outputs
from attncheck.checks.trial import Outcome, Trial
from attncheck.errors import CannotJudge

MAX_SCORES = 2**28  # the masks are held whole
_MAX_CALLS = 64
_MAX_INTERPRETED_CALLS = 8


def mask(trial: Trial) -> Outcome:
    problem = trial.problem
    if trial.case.scores > MAX_SCORES:
        raise CannotJudge("the mask is too large to read back")
    starts = list(block_starts(problem))
    calls = _MAX_INTERPRETED_CALLS if trial.backend.interpreted else _MAX_CALLS
    if len(starts) > calls:  # evenly spread, the first and last block among them
        starts = [starts[i * (len(starts) - 1) // (calls - 1)] for i in range(calls)]
    kv_len, width = problem.shape[3], problem.v.shape[-1]
    keys = [key for first in starts for key in range(first, min(first + width, kv_len))]

    blocks = [(block != 0, ~block.isfinite()) for block in probe_outputs(trial, starts)]
    seen, broken = (torch.cat(each, -1) for each in zip(*blocks, strict=True))
    asked = ref.visibility(problem)[..., keys]
    # What a row without keys gives is for `forward` to judge: NaN there would read as seeing everything.
    wrong = (seen != asked) & trial.expected.has_keys[..., None]
    figures: dict[str, float | None] = {"keys_read": len(keys)}
    if not wrong.any():
        remark = f"read {len(keys):,} of {kv_len:,} keys" if len(keys) < kv_len else ""
        return Outcome("pass", remark, figures=figures)
    if not (wrong & ~broken).any():  # NaN says nothing of which keys were used
        return Outcome("fail", "gives values that are not finite while its mask is read back", figures=figures)
    batch, head, row, column = wrong.nonzero()[0].tolist()
    extra, missed = int((wrong & seen).sum()), int((wrong & asked).sum())
    verb = "sees" if seen[batch, head, row, column] else "misses"
    reason = (
        f"uses {extra:,} hidden keys and misses {missed:,} visible ones; "
        f"query {row} {verb} key {keys[column]} (batch {batch}, head {head})"
    )
    return Outcome("fail", reason, figures=figures | {"extra": extra, "missed": missed})
