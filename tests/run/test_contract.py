"""Contracts: the file, and the way from findings to a contract and back, through real workers."""

import re
from pathlib import Path

import pytest
from kit import TEXTBOOK, write
from msgspec.structs import replace
from report.samples import CASES, report, result
from typer.testing import CliRunner

import attncheck
from attncheck.backends.spec import BackendSpec
from attncheck.cli import app
from attncheck.errors import UsageError
from attncheck.results.contract import Terms, load_contract, write_contract
from attncheck.results.diff import diff, entries
from attncheck.results.model import BackendInfo
from attncheck.results.store import load_report
from attncheck.run.contracts import drafted, under_contract
from attncheck.run.plan import make_plan
from attncheck.run.settings import Settings

KERNEL = """
    import os

    def attention(q, k, v):
        if k.shape[1] != q.shape[1]:
            os.abort()
        out = textbook(q.float(), k.float(), v.float()).to(q.dtype)
        limited = {limit} or v.shape[3] != q.shape[3]
        return out.flip(3) if limited or (k.shape[2] - q.shape[2]) % 64 == 1 else out
"""
CONFIG = {
    "top_up": True,
    "checks": "forward",
    "grid": {"dtype": "fp16", "q_len,kv_len": [[9, 9], [3, 68], [40, 12]], "heads,kv_heads": [[2, 2], [4, 2]]},
    "cases": ["dtype=fp16,q_len=5,kv_len=9,v_dim=16"],
}
HEAD = 'format = 1\n[[backend]]\nname = "sdpa-math"\n'


TOKENS = """
    import torch

    def attention(q, k, v, cu_seqlens_q, cu_seqlens_k):
        k = k.as_strided(k.shape, {strides})
        ends = zip(cu_seqlens_q.tolist(), cu_seqlens_q[1:].tolist(), cu_seqlens_k.tolist(), cu_seqlens_k[1:].tolist())
        parts = [[x.transpose(0, 1)[None].float() for x in (q[a:b], k[c:d], v[c:d])] for a, b, c, d in ends]
        return torch.cat([textbook(*part)[0].transpose(0, 1) for part in parts]).to(q.dtype)
"""


@pytest.mark.parametrize(
    ("strides", "kind"),
    [("torch.empty(k.shape).stride()", "limit"), ("(k.stride(0), min(k.stride(1), q.stride(1)), k.stride(2))", "bug")],
)
def test_strides_reach_a_kernel_that_takes_its_batch_as_tokens(tmp_path, strides, kind):
    kernel = write(tmp_path / "k.py", TEXTBOOK, TOKENS.format(strides=strides))
    options = {"select": "layout=sliced,batch=1,storage=dense", "workers": 1, "device": "cpu"}
    assert [each.kind for each in attncheck.check(f"{kernel}:attention", "quick", **options).findings] == [kind]


def test_from_four_findings_to_a_contract_and_a_limit_that_has_gone(tmp_path):
    kernel = write(tmp_path / "k.py", TEXTBOOK, KERNEL.format(limit="q.shape[2] > k.shape[2]"))
    contract, options = tmp_path / "k.toml", {"workers": 1, "device": "cpu", "out": tmp_path / "out"}
    first = attncheck.check(f"{kernel}:attention", CONFIG, write_contract=contract, **options)
    bug, *limits = first.findings
    assert (bug.kind, bug.selector) == ("bug", "(kv_len-q_len)%64==1")
    assert {(each.kind, each.selector) for each in limits} == {
        ("limit", text) for text in ("group>1", "q_len>kv_len", "v_dim!=dim")
    }
    assert first.summary["crash"] == 1 and {r.code for r in first.results if r.status == "skipped"} == {"inside_limit"}
    scripts = {(tmp_path / "out" / each.example.script).read_text() for each in first.findings}
    assert len(scripts) == 4 and not any("import attncheck" in script for script in scripts)
    assert load_report(tmp_path / "out").findings == first.findings

    write(kernel, TEXTBOOK, KERNEL.format(limit="False"))
    second = attncheck.check(f"{kernel}:attention", CONFIG | {"contract": contract}, **options)
    assert [each.selector for each in second.findings] == [bug.selector]
    assert "its contract leaves out group>1" in {each.reason for each in second.results}
    assert [re.findall("inside (.*);", text) for text in second.warnings] == [["q_len>kv_len"]]
    assert f"--contract {contract}" in repr(second)


def test_a_contract_keeps_other_backends_and_reads_back_whatever_it_holds(tmp_path):
    odd = 'a "b"\n[c] # d\\'
    first = Terms(odd, "eager+tf32", {"dim<16": "NaN"}, {"n": 3}, {"layout": "bhsd", "bind a b": "q"})
    write_contract(tmp_path / "c.toml", [first, Terms("other")])
    write_contract(tmp_path / "c.toml", [Terms("other", limits={"group>1": ""})])
    assert load_contract(tmp_path / "c.toml") == [first, Terms("other", limits={"group>1": ""})]


def test_arguments_return_as_they_were_and_an_offered_extra_counts_once_it_is_uncommented(tmp_path):
    args = {"a": None, "b": (1, 2), "c": "NHD", "d": "3", "e": True, "f": 0.5}
    text = 'matches the rounding of Q and K; if that is meant, precision="eager+int8_scores" makes it conform'
    made = report([result(CASES[0], "fail", cause="precision", diagnosis=text)])
    path, spec = tmp_path / "c.toml", BackendSpec("mine", "k.py:f")
    write_contract(path, drafted(made, [BackendSpec("mine", "k.py:f", args=args)]))
    (held,) = under_contract([spec], path)
    assert (held.args, held.precision, held.limits, held.conventions) == (args, "", {}, {})
    path.write_text(path.read_text().replace("# extras", "extras"))
    assert under_contract([spec], path)[0].precision == "eager+int8_scores"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is no contract"),
        ("format = 2\nnew = 1", "has format 2, newer"),
        ('format = 1\nprecision = "fused"', r"precision belongs in a \[\[backend\]\] table"),
        ("format = 1\n[[backend]]\nprecision = 'fused'", "backend 1: needs a name"),
        (HEAD + "precison = 'fused'", "did you mean 'precision'"),
        (HEAD + "extras = 'tf23'", "sdpa-math: precision: unknown precision 'tf23'; did you mean 'tf32'"),
        (HEAD + "[backend.limits]\n'dimm<16' = ''", "limits: selector 'dimm<16': unknown axis 'dimm'"),
        (HEAD + "[backend.limits]\ndim<16 = ''", "not valid TOML.*dim<16"),
        (HEAD + "[backend.limits]\n' ' = ''", "would leave out every case"),
        (HEAD + "[backend.conventions]\nlayout = ['a']", "conventions: layout: expected a word"),
        (HEAD + HEAD.partition("\n")[2], "sdpa-math is listed twice"),
        (HEAD.replace("sdpa-math", "x") + "[[backend]]\nname = 'y'", "a contract of x, y, and this run has none"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, message):
    with pytest.raises(UsageError, match=rf"c\.toml.*{message}"):
        make_plan(Settings(backends=["sdpa-math"], contract=write(tmp_path / "c.toml", text)))


def test_another_kind_of_file_is_not_replaced(tmp_path):
    with pytest.raises(UsageError, match="will not replace this file"):
        make_plan(Settings(backends=["sdpa-math"], write_contract=write(tmp_path / "c.toml", "[[grid]]\ndim = 8")))


def test_the_manuals_contract_loads(tmp_path):
    page = (Path(__file__).parents[2] / "docs/contract.md").read_text(encoding="utf-8")
    (terms,) = load_contract(write(tmp_path / "c.toml", re.search(r"(?s)```toml\n(.*?)```", page)[1]))
    assert terms.limits and terms.precision and any(key.startswith("bind ") for key in terms.conventions)


def test_the_gate_fails_when_the_precision_gains_an_extra():
    plain = report([result(CASES[0])])
    wider = replace(plain, backends=[BackendInfo("mine", "k", precision="eager+tf32")])
    changes = diff(plain, wider)
    assert changes.regressed and [(each.label, each.detail) for each in entries(changes)] == [
        ("WIDER", "eager -> eager+tf32")
    ]
    assert not diff(wider, plain).regressed and not diff(wider, wider).regressed


def test_precision_pins_a_class_and_stands_in_the_rerun_line(tmp_path):
    kernel = write(tmp_path / "k.py", TEXTBOOK, "attention = textbook\n")
    command = ["repro", "dtype=bf16,values=normal3", "-b", f"{kernel}:attention", "--check=forward", "--device=cpu"]
    assert CliRunner().invoke(app, command).exit_code == 0
    pinned = CliRunner().invoke(app, [*command, "--precision", "fused"])
    assert pinned.exit_code == 1 and "--precision fused" in pinned.output
    with pytest.raises(UsageError, match="--precision: unknown precision 'fussed'"):
        make_plan(Settings(backends=["sdpa-math"], precision="fussed"))
