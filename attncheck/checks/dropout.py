"""`dropout`, as a black box: read the mask from the kernel, judge the results under it, and test that it is random."""

import torch
from torch import Tensor

from attncheck import ref
from attncheck.cases.rng import stable_hash
from attncheck.checks import binomial
from attncheck.checks.mask import MAX_SCORES
from attncheck.checks.probes import block_starts, forward_only, probe_problem, read_mask, seed_generators, used_keys
from attncheck.checks.trial import Outcome, Trial
from attncheck.errors import CannotJudge, Unsupported
from attncheck.expected import Expected
from attncheck.inputs import Outputs, gather

DRAWS_PER_POSITION = 1000
_MAX_BLOCKS = 512  # calls spent on reading one mask
_CALL_BUDGET = {"cpu": 2**23, "cuda": 2**28}  # scores spent on repeated draws
_INTERPRETED_CALLS = 4


def dropout(trial: Trial) -> Outcome:
    problem = trial.problem
    if trial.case.scores > MAX_SCORES:
        raise CannotJudge("the dropout mask is too large to read back")
    gradients = _has_backward(trial)
    visible = ref.visibility(problem)
    seed = case_seed(trial)

    if reseeding_repeats(trial, gradients):
        got, expected = run_under_mask(trial, gradients)
        remark = ""
    else:
        got, expected = _single_probe(trial, gradients)
        remark = "reseeding does not repeat the mask, so only one block of it was judged"
    keep = expected.problem.keep
    assert keep is not None
    width = keep.shape[-1] if not remark else min(problem.v.shape[-1], keep.shape[-1])

    seed_generators(seed + 1)
    reason, figures = _statistics(trial, keep[..., :width], visible, gradients)
    outcome = Outcome.of(trial.judge(got, expected=expected), got, expected, "under the mask that the forward used")
    outcome.figures = figures
    if outcome.status == "fail":
        if "out" not in [n for n, m in outcome.measurements.items() if not m.ok] and _masks_differ(trial, visible):
            outcome.context = "the backward draws another mask than the forward"
            outcome.reason = f"{outcome.context}; {outcome.reason}"
    elif reason:
        outcome.status, outcome.reason = "fail", reason
    else:
        outcome.reason = remark or _rate_remark(figures, problem.dropout)
    return outcome


def case_seed(trial: Trial) -> int:
    return stable_hash("dropout", trial.case.id) % 2**31


def _has_backward(trial: Trial) -> bool:
    if trial.problem.do is None or trial.declined(trial.case, gradients=True):
        return False
    try:
        return trial.training_outputs.dq is not None
    except Unsupported:
        return False


def reseeding_repeats(trial: Trial, gradients: bool) -> bool:
    """Returns whether one seed always gives one mask. All scores are equal, so every key shows in the output."""
    problem = probe_problem(trial.problem, 0).replace(v=trial.problem.v)
    outs = []
    for _ in range(3):
        call = trial.store(problem, gradients=gradients)
        seed_generators(case_seed(trial))
        outs.append(forward_only(trial, call, problem).out.nan_to_num())
    return all(torch.equal(outs[0], out) for out in outs[1:])


def run_under_mask(trial: Trial, gradients: bool) -> tuple[Outputs, Expected]:
    """Returns the results of a seeded call on the real inputs, and the reference under that seed's mask."""
    problem, seed = trial.problem, case_seed(trial)

    def seeded_run(return_keep: bool) -> Outputs:
        call = trial.store(gradients=gradients).replace(return_keep=return_keep)
        seed_generators(seed)
        return gather(trial.execute(call), call, problem)

    got = seeded_run(False)
    # The library's mask is asked for in a second call, which shows too that asking does not change the first.
    keep = seeded_run(True).keep if trial.backend.returns_keep else None
    if keep is None:
        if len(block_starts(problem)) > _MAX_BLOCKS:
            raise CannotJudge("the dropout mask has too many keys to read back")
        keep = read_mask(trial, seed=seed, gradients=gradients)
    return got, Expected(problem.replace(keep=keep, do=problem.do if gradients else None))


def _single_probe(trial: Trial, gradients: bool) -> tuple[Outputs, Expected]:
    """Makes one call whose output shows the first block of its mask. Later keys have V = 0 and an unjudged dV."""
    problem = probe_problem(trial.problem, 0)
    gradients = gradients and trial.case.do_layout != "broadcast"
    got = trial.run(problem, gradients=gradients)
    first_block = used_keys(got.out, problem, 0)
    keep = torch.ones(problem.shape, dtype=torch.bool, device=first_block.device)
    keep[..., : first_block.shape[-1]] = first_block
    expected = Expected(problem.replace(keep=keep, do=problem.do if gradients else None))
    if got.dv is not None and expected.truth.dv is not None:
        unread = torch.arange(problem.shape[3], device=keep.device)[:, None, None] >= first_block.shape[-1]
        got.dv = torch.where(unread, expected.truth.dv, got.dv)
    return got, expected


def _masks_differ(trial: Trial, visible: Tensor) -> bool:
    """Returns whether one call's output and its dV show different masks, in their first corner or their last."""
    if trial.case.do_layout == "broadcast":
        return False
    (_, _, q_len, kv_len), side = trial.problem.shape, trial.problem.v.shape[-1]
    for first_query, first_key in dict.fromkeys([(0, 0), (max(q_len - side, 0), max(kv_len - side, 0))]):
        problem = probe_problem(trial.problem, first_key, first_query)
        rows, keys = slice(first_query, first_query + side), slice(first_key, first_key + side)
        got = trial.run(problem, gradients=True)
        assert got.dv is not None
        forward = (used_keys(got.out, problem, first_key) & visible[..., keys])[:, :, rows]
        forward = forward.unflatten(1, (-1, problem.group)).any(2)  # a KV head's dV sums over its group
        if not torch.equal(forward, (got.dv != 0).permute(0, 2, 3, 1)[:, :, : forward.shape[2], keys]):
            return True
    return False


def _statistics(trial: Trial, keep: Tensor, visible: Tensor, gradients: bool) -> tuple[str, dict[str, float | None]]:
    """Tests one whole mask (B, H, Sq, keys) within itself, and its first block over many calls."""
    draws = _repeated_draws(trial, gradients)  # (calls, B, H, Sq, keys)
    drawn = visible[..., : draws.shape[-1]].expand_as(draws)
    dropped = drawn & ~draws
    once_drawn = visible[..., : keep.shape[-1]]
    once_dropped = once_drawn & ~keep

    total_dropped, total_drawn = dropped.sum() + once_dropped.sum(), drawn.sum() + once_drawn.sum()
    # Dependence comes first: it also skews the rates, and is then the better explanation.
    families = list(binomial.lag_tests(dropped, drawn, 0, "calls"))
    masks = [(once_dropped, once_drawn), (dropped, drawn)]
    for axis, what in ((-4, "sequences"), (-3, "heads"), (-2, "rows"), (-1, "keys")):
        families += [test for mask in masks for test in binomial.lag_tests(*mask, axis, what)]
    families += binomial.diagonal_tests(once_dropped, once_drawn)
    dependent = len(families)
    families.append(binomial.Counts("the drop rate is off", total_dropped, total_drawn))
    families += binomial.rate_tests(dropped, drawn, {"at one position": (0, 1, 2)})
    by_line = {"in one head": (2, 3), "in one row": (0, 1, 3), "of one key": (0, 1, 2)}
    families += binomial.rate_tests(once_dropped, once_drawn, by_line)

    figures = binomial.keep_rate(int(total_dropped), int(total_drawn))
    figures["draws_per_position"] = draws.shape[:3].numel()
    p, step = trial.problem.dropout, trial.backend.dropout_step
    if not (reason := binomial.first_rejection(families, p, step)):
        return "", figures
    # Under a wrong rate every test fails. Dependence is named only if it stands at the rate that was measured.
    measured = 1 - (figures["keep_rate"] or 0.0)
    for tests, rate in ((families[:dependent], measured), (families[dependent:], p)):
        if clearer := binomial.first_rejection(tests, rate, step):
            return clearer.replace(f"p = {rate:g}", f"p = {p:g}"), figures
    return reason, figures


def _repeated_draws(trial: Trial, gradients: bool) -> Tensor:
    """Returns the first block of the mask in consecutive calls, with no reseeding between them."""
    problem = probe_problem(trial.problem, 0)
    batch, heads, _, _ = problem.shape
    affordable = _CALL_BUDGET.get(problem.q.device.type, 0) // trial.case.scores
    if trial.backend.interpreted:
        affordable = min(affordable, _INTERPRETED_CALLS)
    calls = max(min(-(-DRAWS_PER_POSITION // (batch * heads)), affordable), 2)
    call = trial.store(problem, gradients=gradients)
    return torch.stack([used_keys(forward_only(trial, call, problem).out, problem, 0) for _ in range(calls)])


def _rate_remark(figures: dict[str, float | None], p: float) -> str:
    """Returns a remark if the rate is accepted but measurably differs from the one asked for."""
    low, high = figures.get("keep_rate_low"), figures.get("keep_rate_high")
    if low is None or high is None or low - (high - low) / 2 <= 1 - p <= high + (high - low) / 2:
        return ""
    return f"keeps {figures['keep_rate']:.4f} ({low:.4f} to {high:.4f}) for p = {p:g}"
