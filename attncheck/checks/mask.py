"""`mask`: the keys that the kernel uses are the ones asked for, key by key."""

from attncheck import ref
from attncheck.checks.probes import sample_keys
from attncheck.checks.trial import Outcome, Trial
from attncheck.errors import CannotJudge

MAX_SCORES = 2**28  # the masks are held whole
_MAX_CALLS = 64


def mask(trial: Trial) -> Outcome:
    problem = trial.problem
    if trial.case.scores > MAX_SCORES:
        raise CannotJudge("the mask is too large to read back")
    keys, given = sample_keys(trial, _MAX_CALLS)
    seen, broken, kv_len = given != 0, ~given.isfinite(), problem.shape[3]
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
