import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from report.samples import CASES, report, result, results

from attncheck.cases import Selector
from attncheck.errors import UsageError
from attncheck.results.known import apply_known
from attncheck.results.known_file import KnownFault
from attncheck.results.merge import copy_scripts, merge, shard_of, side_by_side
from attncheck.results.model import BackendInfo
from attncheck.results.summary import exit_status, finish

SOME = CASES[::25]
INFOS = [BackendInfo("mine", "mine", versions={"lib": "1"}, source_hash="a"), BackendInfo("other", "other")]
KNOWN = [KnownFault("bug", selectors=(Selector("dtype=bf16,q_len>128"),))]


def shards(listed, total, known=()):
    parts = (
        report([r for r in listed if shard_of(r.case, total) == number], backends=INFOS, shard=(number, total))
        for number in range(1, total + 1)
    )
    return [finish(apply_known(part, known)) for part in parts]


@given(
    st.lists(st.sampled_from(["pass"] * 4 + ["fail", "unsupported"]), min_size=len(SOME), max_size=len(SOME)),
    st.integers(1, 6).flatmap(lambda total: st.permutations(range(total))),
)
def test_merged_shards_are_the_whole_run(statuses, order):
    listed = [*map(result, SOME, statuses), *results(cases=SOME, backend="other")]
    parts = shards(listed, len(order), KNOWN)
    assert merge([parts[index] for index in order]) == finish(apply_known(report(listed, backends=INFOS), KNOWN))


def test_shards_never_move():
    assert [shard_of(f"seed={seed}", 4) for seed in range(8)] == [4, 2, 2, 1, 2, 1, 3, 4]


def test_a_backend_that_no_shard_judged_is_caught_when_merged():
    parts = shards(results(), 2)
    assert [exit_status(each) for each in (*parts, merge(parts))] == [0, 0, 2]


def with_run(part, **changes):
    return replace(part, run=replace(part.run, **changes))


def with_backend(part, **changes):
    return replace(part, backends=[replace(INFOS[0], **changes), INFOS[1]])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a, b: [], "no report"),
        (lambda a, b: [a], "missing shard 2/2"),
        (lambda a, b: [a, b, a], "shard 1/2 is given twice"),
        (lambda a, b: [a, with_run(b, shard=None)], "report 2 is not a shard"),
        (lambda a, b: [a, with_run(b, shard=(2, 3))], "into 2 and 3"),
        (lambda a, b: [a, with_run(b, stopped="interrupted")], "2/2 is partial"),
        (lambda a, b: [a, with_run(b, suite_hash="x")], "the suite"),
        (lambda a, b: [a, with_run(b, rule="xformers")], "the rule: default in shard 1, xformers in shard 2"),
        (lambda a, b: [a, with_run(b, seed=1)], "the seed"),
        (lambda a, b: [a, with_run(b, args={"BLOCK": "64"})], "--arg BLOCK"),
        (lambda a, b: [a, with_backend(b, source_hash="b")], "the source of mine"),
        (lambda a, b: [a, with_backend(b, versions={"lib": "2"})], "mine's version of lib"),
        (lambda a, b: [a, with_backend(b, unavailable="no")], "the backends"),
        (lambda a, b: [a, replace(b, environment=replace(b.environment, device="cpu"))], "the device"),
        (lambda a, b: [a, replace(b, results=a.results)], "has 2 results"),
    ],
)
def test_shards_that_do_not_belong_together_are_refused(spoil, message):
    with pytest.raises(UsageError, match=message):
        merge(spoil(*shards(results(cases=SOME), 2)))


def test_scripts_are_gathered_and_never_overwrite_each_other(tmp_path):
    for folder, name in (("a", "1.py"), ("b", "2.py"), ("c", "1.py")):
        (tmp_path / folder / "repro").mkdir(parents=True)
        (tmp_path / folder / "repro" / name).write_text(folder)
    copy_scripts([tmp_path / "a", tmp_path / "b", tmp_path], tmp_path / "a")
    assert {path.name: path.read_text() for path in (tmp_path / "a/repro").iterdir()} == {"1.py": "a", "2.py": "b"}
    with pytest.raises(UsageError, match="differs from another shard's"):
        copy_scripts([tmp_path / "a", tmp_path / "c"], tmp_path / "out")


def test_runs_on_different_backends_join_side_by_side():
    mine, other = report(results(cases=SOME)), report(results(cases=SOME[:2], backend="other"), select="dim=64")
    other.environment.versions["triton"] = "3.9.0"
    joined = side_by_side([mine, other])
    assert joined.summary["pass"] == len(SOME) + 2
    assert [(info.notes, info.versions) for info in joined.backends] == [
        ([], {}),
        (["ran with --select dim=64"], {"triton": "3.9.0"}),
    ]
    with pytest.raises(UsageError, match="mine is in 2 of the reports"):
        side_by_side([mine, mine])
    with pytest.raises(UsageError, match="another suite, rule or device"):
        side_by_side([mine, report(results(cases=SOME, backend="other"), rule="aiter")])
