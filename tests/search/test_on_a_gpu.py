"""Findings of a real function on a GPU, held against fresh cases that really run."""

import random
from itertools import islice

import pytest
import torch
from search.planted import Planted, fresh_cases

import attncheck
from attncheck.backends.registry import load_backend
from attncheck.backends.spec import BackendSpec
from attncheck.cases import Selector
from attncheck.checks import Trial, run_check

DEVICE = "cuda"


def attention(q, k, v):
    """Needs equal heads, one head size and a last stride of 1, unchecked. Its bug is one key past a tile."""
    out = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), enable_gqa=True)
    is_limited = k.shape[1] != q.shape[1] or v.shape[3] != q.shape[3] or any(x.stride(3) != 1 for x in (q, k, v))
    is_wrong = is_limited or (k.shape[2] - q.shape[2]) % 64 == 1
    return (out.flip(3) if is_wrong else out).to(q.dtype)


@pytest.mark.gpu
def test_three_limits_and_a_bug_are_four_findings_that_hold_on_fresh_cases(tmp_path):
    name, contract, options = f"{__file__}:attention", tmp_path / "k.toml", {"workers": 1, "device": DEVICE}
    findings = attncheck.check(name, write_contract=contract, **options).findings
    assert [each.kind for each in findings] == ["bug", "limit", "limit", "limit"]
    assert [each.selector for each in attncheck.check(name, contract=contract, **options).findings] == [
        findings[0].selector
    ]

    backend = load_backend(BackendSpec.parse(name), torch.device(DEVICE))
    selectors = [Selector(each.selector) for each in findings]
    for selector in selectors:
        others = [each for each in selectors if each is not selector]
        drawn = fresh_cases(Planted("dense", {}, refuses="layout=huge_seq; values!=normal"), random.Random(0))
        plain = (case.replace(causal="none", window=(-1, -1), softcap=0, scale=None) for case in drawn)
        cases = list(islice((case for case in plain if not any(each.matches(case) for each in others)), 200))
        failed = [case for case in cases if run_check(Trial(backend, case), "forward").status == "fail"]
        assert failed and failed == list(filter(selector.matches, cases))
