"""Every fault has exactly one finding, also where no experiment was made."""

import shlex
from collections import Counter

import pytest
import torch
from backends.function_support import load, outcome
from msgspec.structs import replace
from report.samples import CASES, report, result, results

from attncheck.report.failure import describe_failure
from attncheck.results.findings import either, with_findings
from attncheck.results.known import apply_known
from attncheck.results.known_file import load_known
from attncheck.results.merge import merge, shard_of
from attncheck.results.model import FAULTS, BackendInfo, Finding, Measurement, RunInfo
from attncheck.results.summary import finish, tallies, verdict


def off_tile(case):
    return case.kv_len % 64 != 0


def summary(made):
    """Returns each finding's kind, selector, cause and count, once the counts are seen to be right."""
    numbers = Counter(each.finding for each in made.results if each.status in FAULTS)
    assert numbers == {number: finding.results for number, finding in enumerate(made.findings, 1)}
    assert not any(each.finding for each in made.results if each.status not in FAULTS)
    assert with_findings(made) == made
    return [(finding.kind, finding.selector, finding.cause, finding.results) for finding in made.findings]


def tiles(selector="kv_len%64!=0"):
    return Finding("mine", "limit", selector, "", 0, result(CASES[0], "fail"), True, family="tiles", words="a tile")


def test_without_experiments_there_is_no_selector_and_checks_are_joined():
    made = report(results(off_tile) + results(off_tile, check="backward", tensors=("dq",)))
    assert summary(made) == [("bug", "", "", 336)]
    assert (made.findings[0].checks, made.findings[0].isolated) == (["forward", "backward"], False)


def test_causes_part_faults_but_only_ordinary_values_vouch_for_one():
    special = CASES[3].replace(values="one_hot")
    listed = [result(case, "fail", cause=cause, diagnosis=cause) for case, cause in zip(CASES, "aab", strict=False)]
    made = report([*listed, result(special, "fail", cause="fake", diagnosis="fake")])
    assert summary(made) == [("bug", "", "a", 3), ("bug", "", "b", 1)]
    (alone,) = report([result(special, "fail", cause="fake", diagnosis="fake")]).findings
    assert (alone.cause, alone.example.diagnosis) == ("", "")


def test_a_failure_that_no_cause_fits_is_not_put_under_one():
    listed = results(off_tile, cause="padding", diagnosis="padding", cases=CASES[:-1])
    assert summary(report([*listed, result(CASES[-1], "fail", location="all over")]))[1] == ("bug", "", "", 1)


def test_an_overflow_and_a_fault_of_dropout_do_not_hide_among_wrong_gradients():
    overflow = {"measurements": {"dq": Measurement(False)}, "check": "backward"}
    listed = [
        result(CASES[0], "fail", check="backward", tensors=("dq",)),
        result(CASES[1], "fail", **overflow),
        result(CASES[2].replace(values="negative"), "fail", **overflow),
        result(CASES[3].replace(dropout=0.1), "fail", check="dropout", tensors=("dq",)),
    ]
    assert [finding.results for finding in report(listed).findings] == [2, 1, 1]


def test_nan_that_is_read_from_outside_is_no_overflow():
    nan = {"measurements": {"out": Measurement(False)}, "check": "bounds"}
    listed = [result(CASES[0].replace(values=values), "fail", **nan) for values in ("normal", "peaked")]
    assert [finding.results for finding in report(listed).findings] == [2]


def test_exceptions_are_grouped_by_message_without_numbers():
    messages = ["bad shape [1, 64] at 0x7f3a", "bad shape [2, 113, 4] at 0xbeef", "no kernel image"]
    made = report([result(case, "error", reason=text) for case, text in zip(CASES, messages, strict=False)])
    assert [finding.results for finding in made.findings] == [2, 1]


def test_a_limit_takes_its_faults_and_costs_no_grade():
    made = report(results(off_tile))
    made = finish(replace(made, findings=[tiles()], results=[replace(each, finding=0) for each in made.results]))
    assert summary(made) == [("limit", "kv_len%64!=0", "", 168)]
    assert tallies(made)[0].grade == "fused"
    assert verdict(made) == (
        "Does not conform: 224 passed, 168 failed; 1 unchecked limit. "
        "Elsewhere it conforms within: fp16, bf16; dim 64; dense; not causal; gqa; forward"
    )


def test_the_domain_leaves_out_what_passes_only_by_luck_inside_a_bug():
    def domain(selector, check):
        listed = results(lambda c: c.group > 1 and c.kv_len > 64, check=check) + results(lambda c: False, check="lse")
        bug = Finding("mine", "bug", selector, "", 0, result(CASES[0], "fail"), True)
        made = replace(report(listed), findings=[bug], results=[replace(each, finding=0) for each in listed])
        return verdict(finish(made)).partition("within: ")[2]

    assert domain("group>1", "forward").endswith("not causal; forward, lse")
    assert domain("", "forward") == ""
    assert domain("", "backward").endswith("gqa; lse")


def test_shards_share_their_findings():
    def shard(number, selector):
        own = results(lambda c: off_tile(c) or c.q_len == 640, cases=[c for c in CASES if shard_of(c.id, 2) == number])
        return finish(
            replace(
                report([], backends=[BackendInfo("mine", "k")], shard=(number, 2)),
                results=own,
                findings=[tiles(selector)],
            )
        )

    whole = merge([shard(1, "kv_len%64!=0"), shard(2, "kv_len%64!=0,causal=none")])
    assert summary(whole) == [("bug", "", "", 32), ("limit", "kv_len%64!=0", "", 168)]


def test_a_finding_whose_faults_are_all_known_is_dropped(tmp_path):
    (tmp_path / "known.toml").write_text('format = 1\n[[fault]]\nstatus = "error"\nreason = "r"')
    made = report([result(CASES[0], "error"), result(CASES[1], "error"), result(CASES[2], "fail")])
    listed = finish(apply_known(made, load_known([tmp_path / "known.toml"])))
    assert summary(listed) == [("bug", "", "", 1)] and listed.findings[0].example.status == "fail"
    assert len(summary(finish(apply_known(listed, [])))) == 2


def test_a_failure_says_how_its_call_differed():
    def attention(q, k, v):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
        return out + out.detach() * q.requires_grad

    found = outcome(load(attention), "backward ")
    failure = replace(result(CASES[0], "fail"), context=found.context, measurements=found.measurements)
    assert "  seen      when gradients are asked for" in describe_failure(failure, None, RunInfo())


def test_the_rerun_line_survives_a_shell():
    failure = result(CASES[9], "fail", check="mask", smallest="dtype=bf16,q_len=1,kv_len=65,dim=64")
    run = RunInfo(rule="allclose,atol=1e-3", args={"note": "it's $HOME"})
    line = describe_failure(failure, BackendInfo("mine", "my dir/k.py:f"), run, device="cpu").splitlines()[-1]
    assert shlex.split(line) == [
        *("rerun", "attncheck", "repro", failure.smallest, "--backend", "my dir/k.py:f", "--check", "mask"),
        *("--arg", "note=it's $HOME", "--rule", "allclose,atol=1e-3", "--device", "cpu"),
    ]


@pytest.mark.parametrize(
    ("first", "second", "joined"),
    [
        ("dtype=fp32; dtype=bf16,causal!=none", "dtype=fp32|bf16", "dtype=fp32|bf16"),
        ("layout!=contiguous|unaligned", "layout=strided", "layout!=contiguous|unaligned"),
        ("layout!=contiguous|unaligned", "layout=unaligned", "layout!=contiguous|unaligned; layout=unaligned"),
        ("kv_len>64", "kv_len=64; kv_len=65", "kv_len>64; kv_len=64"),
        ("q_len==kv_len", "q_len!=1", "q_len==kv_len; q_len!=1"),
    ],
)
def test_a_joined_selector_drops_only_the_alternatives_that_another_holds(first, second, joined):
    assert either(first, second) == joined
