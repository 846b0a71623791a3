import io

import msgspec
import pytest
from rich.console import Console

from attncheck.cases import Case
from attncheck.checks import Trial, run_check
from attncheck.errors import UsageError
from attncheck.selftest import SelftestReport, print_selftest, run_selftest
from attncheck.selftest.catalogue import CORRECT, FAULTS
from attncheck.selftest.multi_rule import VerdictCache, run_under
from attncheck.selftest.peers import PEERS, sample
from attncheck.selftest.scores import Alarm, Score
from attncheck.tolerance import Rule

CASE = "dtype=bf16,q_len=8,kv_len=200,dim=32"


def selftest(only, cases=(CASE,), **options):
    return run_selftest(config={"cases": list(cases)}, only=only, peers=False, **options)


def printed(report):
    console = Console(file=io.StringIO(), width=200)
    print_selftest(report, console)
    return console.file.getvalue()


def report_of(caught, total=20, alarms=0, judged=100):
    names = list(FAULTS)[:total]
    alarm = Alarm("flash", CASE, "forward", "fail", "[red]out[/red] is wrong")
    score = Score("default", "quick", 5, 5, dict.fromkeys(names[:caught], alarm), [alarm] * alarms, judged)
    return SelftestReport("cpu", [0], {name: FAULTS[name].fault_class for name in names}, ["flash"], [], [score], [])


def test_ok_needs_95_percent_and_no_false_alarm():
    assert report_of(19).ok
    assert not report_of(18).ok
    assert not report_of(20, alarms=1).ok
    assert not report_of(20, judged=0).ok


def test_classes_add_up_and_escapes_are_named():
    report = report_of(18, alarms=1)
    score = report.same_cases[0]
    assert [sum(column) for column in zip(*report.by_class(score).values(), strict=True)] == [18, 20]
    assert report.escapes(score) == list(FAULTS)[18:20]
    text = printed(report)
    assert "18 (90%)" in text
    assert "1 false alarm in 100 judged runs" in text
    assert "[red]out[/red] is wrong" in text
    assert all(f"escaped      {name}" in text for name in report.escapes(score))


def test_a_run_counts_catches_escapes_and_gpu_faults():
    report = selftest(["lse-in-base2", "softcap-dropped", "default-stream", "eager"])
    score = report.same_cases[0]
    assert {name: alarm.check for name, alarm in score.caught.items()} == {"lse-in-base2": "lse"}
    assert report.escapes(score) == ["softcap-dropped"]
    assert report.needs_gpu == ["default-stream"]
    assert (score.judged, score.false_alarms) == (4, [])  # eager's three checks, and the base's LSE
    assert msgspec.json.decode(msgspec.json.encode(report), type=SelftestReport) == report


def test_a_fault_is_not_caught_where_its_base_fails(monkeypatch):
    monkeypatch.setitem(CORRECT, "flash", FAULTS["lse-in-base2"].backend)
    report = selftest("lse-in-base2")
    assert not report.same_cases[0].caught
    assert [alarm.kernel for alarm in report.same_cases[0].false_alarms] == ["flash"]


def test_a_class_selects_its_faults():
    chosen = selftest("index-overflow").faults
    assert chosen.keys() == {name for name, fault in FAULTS.items() if fault.fault_class == "Index overflow"}


def test_repeats_use_new_seeds():
    once, twice = (selftest("lse-in-base2", seed=5, repeat=repeat) for repeat in (1, 2))
    assert twice.seeds == [5, 6]
    assert twice.same_cases[0].judged == 2 * once.same_cases[0].judged
    assert twice.same_cases[0].caught["lse-in-base2"].case.endswith("seed=5")


def test_judging_under_all_rules_at_once_equals_judging_under_each():
    rules, case, cache = ["default", *PEERS], Case.parse("dtype=fp32,q_len=8,kv_len=200,dim=32"), VerdictCache()
    disagreements = 0
    for name in ("undeclared-tf32", "short-log2e", "softcap-dropped"):
        for check in ("forward", "backward"):
            together = run_under(rules, Trial(FAULTS[name].backend(), case), check, cache)
            alone = {rule: run_check(Trial(FAULTS[name].backend(), case, Rule(rule)), check) for rule in rules}
            for rule in rules:
                assert (together[rule].status, together[rule].reason) == (alone[rule].status, alone[rule].reason)
            disagreements += len({outcome.status for outcome in alone.values()}) > 1
    assert disagreements


def test_a_peers_sample_is_seeded_and_reaches_each_faults_conditions():
    fault = FAULTS["decode-groups-round-robin"]
    drawn = sample("aiter", [fault], "cpu", 0)
    assert drawn == sample("aiter", [fault], "cpu", 0)
    assert drawn.cases != sample("aiter", [fault], "cpu", 1).cases
    assert sum(map(fault.where.matches, drawn.cases)) >= 4
    assert len(drawn.cases) < drawn.suite_cases


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"only": "lse-in-base-2"}, "did you mean 'lse-in-base2'"),
        ({"only": "default-stream"}, "only on a GPU"),
        ({"device": "tpu"}, "unknown device"),
        ({"device": "cuda:99"}, "no device"),
        ({"repeat": 0}, "repeat"),
    ],
)
def test_bad_requests_are_named(options, words):
    with pytest.raises(UsageError, match=words):
        run_selftest(**options)
