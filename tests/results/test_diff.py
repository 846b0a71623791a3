import numpy as np
import pytest
from msgspec.structs import replace
from report.samples import CASES, good, report, result, results

from attncheck.cases import Case
from attncheck.results.diff import diff, entries
from attncheck.results.merge import shard_of
from attncheck.results.model import BackendInfo, Measurement
from attncheck.run.plan import make_plan
from attncheck.run.recorder import run_info
from attncheck.run.settings import Settings

OLD = report(results())


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        ("pass", "fail", "new_failures"),
        ("unsupported", "crash", "new_failures"),
        (None, "error", "new_failures"),
        ("pass", "unsupported", "lost"),
        ("fixed", "skipped", "lost"),
        ("pass", None, "lost"),
        ("fail", "pass", "fixes"),
        ("known", "fixed", "fixes"),
        ("fail", "fail", None),
        ("known", "fail", None),
        ("pass", "known", None),
        ("fail", "unsupported", None),
        ("unsupported", None, None),
        (None, "pass", None),
    ],
)
def test_each_change_of_status(before, after, kind):
    old, new = (report([result(CASES[1])] + ([result(CASES[0], s)] if s else [])) for s in (before, after))
    found = diff(old, new)
    assert [name for name in ("new_failures", "lost", "fixes", "grown") if getattr(found, name)] == [kind] * bool(kind)
    assert found.regressed == (kind in ("new_failures", "lost"))


@pytest.mark.parametrize(("code", "regressed"), [("too_slow", False), ("", True)])
def test_a_case_that_is_too_much_for_the_interpreter_is_not_lost(code, regressed):
    skipped = [replace(r, status="skipped", code=code) if r is OLD.results[0] else r for r in OLD.results]
    assert diff(OLD, report(skipped)).regressed == regressed


def test_a_new_assert_is_lost_coverage_with_its_selector():
    (entry,) = entries(diff(OLD, report(results(lambda case: case.group > 1, "unsupported", reason="no GQA"))))
    assert (entry.label, entry.extent, entry.detail) == (
        "LOST",
        "196 cases with group>1",
        "pass -> unsupported: no GQA",
    )


def test_cases_outside_the_shard_or_selection_are_not_missing():
    cases = [case for case in CASES if shard_of(case.id, 3) == 2 and case.dtype == "bf16"]
    assert not diff(OLD, report(results(cases=cases), shard=(2, 3), select="dtype=bf16")).regressed
    assert len(diff(OLD, report(results(cases=cases[1:]), shard=(2, 3), select="dtype=bf16")).lost) == 1


def test_checks_that_were_not_asked_for_are_not_missing():
    dropout = result(CASES[0].replace(dropout=0.5), check="dropout")  # it stands in for `forward`
    old = report([result(CASES[0]), result(CASES[0], check="backward"), dropout])
    run = run_info(make_plan(Settings({"cases": CASES[0].id}, backends=["sdpa-math"], checks=["Forward"])))
    assert not diff(old, report([result(CASES[0]), dropout], checks=run.checks)).regressed
    assert [change.check for change in diff(old, report([], checks=run.checks)).lost] == ["forward", "dropout"]


def test_two_single_backends_are_compared_whatever_their_names():
    found = diff(OLD, report(results(lambda case: case == CASES[0], backend="theirs")))
    assert (len(found.new_failures), found.lost) == (1, [])
    assert found.notes == ["comparing mine in the old report with theirs in the new"]


def test_conventions_and_the_environment_are_shown():
    old = report(results(), backends=[BackendInfo("mine", "mine", conventions={"lse": "ln"}, source_hash="a")])
    new = report(results(), backends=[BackendInfo("mine", "mine", conventions={"lse": "log2"}, source_hash="b")])
    new.environment.versions["torch"] = "2.13.0"
    found = diff(old, new)
    assert list(map(str, found.conventions)) == ["mine lse: ln -> log2"]
    assert list(map(str, found.environment)) == ["torch: 2.11.0+cu130 -> 2.13.0", "mine source: a -> b"]


def noisy_run(seed, cases, factor=lambda case: 1):
    """Every element is rounded anew, which is the most that atomics can do. Rows differ widely in size."""
    rng, listed = np.random.default_rng(seed), []
    for case in cases:
        sizes = np.arange(1, case.q_len + 1)[:, None] ** -0.5
        errors = 1e-4 * factor(case) * sizes * np.abs(rng.standard_normal((case.q_len, case.dim)))
        measured = Measurement(True, float(errors.max()), float(errors.mean()), sigmas=1.5)
        listed.append(result(case, check="backward", measurements={"dq": measured}))
    return report(listed)


SHAPES = [Case(q_len=q, dim=dim, seed=seed) for q in (1, 2, 7, 64, 113) for dim in (1, 8, 64) for seed in range(20)]


def test_runs_that_round_anew_never_differ():
    runs = [noisy_run(seed, SHAPES) for seed in range(7)]
    assert not any(diff(old, new).regressed for old in runs for new in runs)


def test_a_doubled_error_fails_the_gate_on_one_case_or_on_all():
    old, one = noisy_run(0, SHAPES), Case(q_len=113, dim=64)
    found = diff(old, noisy_run(1, SHAPES, lambda case: 2 if case == one else 1))
    assert found.regressed
    assert [change.case for change in found.grown] == [one.id]
    assert len(diff(old, noisy_run(1, SHAPES, lambda case: 2)).grown) > 0.7 * len(SHAPES)
    assert not diff(noisy_run(1, SHAPES, lambda case: 2), old).regressed


def test_small_tensors_show_a_doubling_together_but_not_alone():
    small = [case for case in SHAPES if case.q_len == 1 and case.dim == 8]
    assert diff(noisy_run(0, small), noisy_run(1, small, lambda case: 2)).regressed
    assert not diff(noisy_run(0, small[:1]), noisy_run(1, small[:1], lambda case: 2)).regressed


@pytest.mark.parametrize(
    ("before", "after", "grew"),
    [
        (good(0.0, 0, 0), good(0.0, 0, 0), False),
        (good(0.0, 0, 0), good(1e-9, 0.2, 0.2), False),
        (good(1e-12, 1e-4, 1e-4), good(1e-11, 1e-3, 1e-3), False),
        (good(0.0, 0, 0), good(1e-4), True),
        (good(1e-8, 0.1, 0.1), good(2e-8, 0.2, 0.2), True),
        (good(1e-8), replace(good(3e-8), max_error=1e-3), False),  # one element's last bit
    ],
)
def test_tiny_and_zero_errors(before, after, grew):
    old, new = (report([result(CASES[-1], measurements={"out": each})]) for each in (before, after))
    assert [entry.label for entry in entries(diff(old, new))] == ["GREW"] * grew
