"""An envelope passes only what the rule itself passes, and a kept reference comes back from its file unchanged."""

import pytest
import torch

from attncheck.budget.precision import EAGER
from attncheck.cases import Case
from attncheck.checks.trial import CaseReference, same_bits
from attncheck.inputs import Outputs
from attncheck.tolerance import Rule
from attncheck.warm import archive
from attncheck.warm.references import EnvelopeRule, compute
from attncheck.workers.messages import Wanted

CPU = torch.device("cpu")
CASES = [
    "dtype=bf16,q_len=9,kv_len=20,heads=2,dim=16,causal=top_left",
    "dtype=fp16,q_len=9,kv_len=5,dim=16,causal=bottom_right,values=large",
    "dtype=fp32,batch=3,q_len=7,kv_len=7,dim=8,storage=packed",
    "dtype=bf16,q_len=3,kv_len=20,dim=16,values=huge",
    "dtype=e4m3,q_len=5,kv_len=20,dim=16",
]


def references(case_id, rule="default"):
    case = Case.parse(case_id)
    return compute(Wanted(case, True, "eager", rule, False), CPU), CaseReference(case, CPU).expected


@pytest.mark.parametrize("rule", ["default", "default,sigmas=2", "flash-attn", "allclose,atol=1e-4,rtol=0"])
def test_the_rule_passes_the_corners_of_every_envelope(rule):
    generator, tried = torch.Generator().manual_seed(0), 0
    for case_id in CASES:
        kept, whole = references(case_id, rule)
        for name, envelope in kept.envelopes.items():
            mixed = torch.where(torch.rand(envelope.low.shape, generator=generator) < 0.5, *envelope)
            for corner in filter(envelope.holds, (*envelope, mixed)):
                assert Rule.parse(rule).passes(name, corner, whole), (case_id, name)
                tried += 1
    assert tried


def test_a_right_output_passes_without_the_truth():
    kept, whole = references(CASES[0])
    kept.fetch_whole = lambda: pytest.fail("the truth was fetched")
    got = Outputs(whole.truth.out.bfloat16(), dq=whole.truth.dq.bfloat16())
    assert EnvelopeRule().judge(got, kept, EAGER).ok


@pytest.mark.parametrize("value", [0.25, torch.nan, torch.inf])
def test_one_wrong_element_gets_the_rules_own_failure(value):
    kept, whole = references(CASES[0])
    kept.fetch_whole = lambda: whole
    got = Outputs(whole.truth.out.bfloat16())
    got.out[0, 8, 1, 3] += value
    verdict = EnvelopeRule().judge(got, kept, EAGER)
    assert not verdict.ok and verdict == Rule().judge(got, whole, EAGER)


def test_an_envelope_is_not_used_for_a_stricter_rule():
    kept, whole = references(CASES[0])
    kept.fetch_whole = lambda: whole
    assert not EnvelopeRule.parse("default,sigmas=1").judge(Outputs(kept.envelopes["out"].high), kept, EAGER).ok


def test_a_file_gives_back_views_and_functions_and_is_not_changed_through_them(tmp_path):
    case = Case.parse("dtype=bf16,q_len=3,kv_len=5,dim=24,v_dim=16,shared_kv=true,mask=prefix")
    problem, path = CaseReference(case, CPU).problem, str(tmp_path / "kept")
    archive.save((problem, torch.empty(0, 3)), path)
    loaded, empty = archive.load(path, CPU)
    assert same_bits(loaded.v, problem.v) and loaded.v.data_ptr() == loaded.k.data_ptr() and empty.shape == (0, 3)
    assert loaded.predicate(0, 0, 0, 18) and not loaded.predicate(0, 0, 0, 19)
    loaded.q.zero_()
    assert same_bits(archive.load(path, CPU)[0].q, problem.q)
