"""Work in place on an input is a finding of its own, also where a wrong output's selector covers its cases."""

import pytest
from kit import TEXTBOOK, write

import attncheck

KERNEL = """
def attention(q, k, v):
    out = textbook(q, k, v) * (1.5 if k.shape[2] % 64 == 1 else 1)
    {write}
    return out
"""
SUITE = {"checks": ["forward", "bounds"], "grid": {"dtype": "fp32", "dim": 16, "q_len": 8, "kv_len": [64, 65, 70]}}


@pytest.mark.parametrize(
    ("statement", "checks"),
    [
        ("k.data.sub_(int(k.shape[2] % 64 == 1))", [["bounds"], ["forward"]]),
        ("k.data[0, 0, 0, 0] += k.shape[2] % 64 == 1", [["forward", "bounds"]]),
    ],
    ids=["all of K", "one stray element"],
)
def test_it_is_told_from_a_stray_store(statement, checks, tmp_path):
    path = write(tmp_path / "kernel.py", TEXTBOOK, KERNEL.format(write=statement))
    report = attncheck.check(f"{path}:attention", config=SUITE, workers=1)
    assert sorted(finding.checks for finding in report.findings) == checks
    assert report.summary["fail"] == sum(finding.results for finding in report.findings)
