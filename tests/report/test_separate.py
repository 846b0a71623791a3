"""The selectors that describe a diff's changes."""

import itertools
import random

import pytest
from report.samples import CASES

from attncheck.cases import Case, Selector
from attncheck.results.separate import Separator


def separated(fails, cases=CASES):
    separator = Separator(case.id for case in cases)
    passes = separator.set_of(case.id for case in cases if not fails(case))
    return separator.separate([case.id for case in cases if fails(case)], passes)


@pytest.mark.parametrize(
    "text",
    [
        "kv_len%64!=0",
        "q_len>kv_len",
        "q_len!=kv_len",
        "group>1",
        "kv_len>128",
        "q_len=1",
        "q_len=64|192",
        "dtype=bf16,group>1",
        "q_len=640,kv_len=128,deterministic=true",
        "q_len%64!=0;kv_len%64!=0",
    ],
)
def test_the_simplest_selector_is_found(text):
    found = separated(Selector(text).matches)
    assert (found.text, found.passing) == (text, 0)


def varied_cases(rng, number):
    axes = {
        "dtype": ["fp16", "bf16", "fp32"],
        "q_len": [1, 17, 64, 128, 256, 300],
        "kv_len": [1, 17, 64, 128, 256, 300],
        "heads": [4],
        "kv_heads": [1, 2, 4],
        "v_dim": [32, 48],
        "scale": [None, 0.5, -1e-7],
        "softcap": [0.0, 30.0],
        "window": [(-1, -1), (64, 0), (3, -1)],
        "causal": ["none", "top_left", "bottom_right"],
        "layout": ["contiguous", "strided"],
        "sinks": [False, True],
    }
    return list(dict.fromkeys(Case(**{a: rng.choice(v) for a, v in axes.items()}) for _ in range(number)))


def test_what_is_said_of_a_selector_is_true_of_any_failures():
    rng = random.Random(0)
    cases = varied_cases(rng, 200)
    clauses = "dtype!=fp32 q_len<kv_len kv_len%32!=0 group=4 v_dim!=dim scale!=default softcap>0 window_left>=0"
    clauses = [*clauses.split(), "causal!=none", "layout=strided", "sinks=false", "q_len>=128", "window=64:0"]
    for trial in range(90):
        truth = Selector(";".join(",".join(rng.sample(clauses, rng.randint(1, 3))) for _ in range(1 + trial % 2)))
        flaky = trial % 3 == 0
        failing = {case for case in cases if truth.matches(case) and not (flaky and rng.random() < 0.3)}
        found = separated(failing.__contains__, cases)
        selected = set(filter(Selector(found.text).matches, cases))
        assert failing <= selected
        assert len(selected - failing) == found.passing
        assert not found.passing or flaky or trial % 2, truth


def test_scales_that_are_not_positive_are_named_together_beside_another_fault():
    axes = itertools.product((None, 0.3, 1.0, 0.0, -0.125), ("contiguous", "strided", "sliced"), (16, 32, 64))
    cases = [Case(scale=scale, layout=layout, q_len=q_len) for scale, layout, q_len in axes]
    found = separated(Selector("scale<=0;layout=strided").matches, cases)
    assert set(found.text.split(";")) == {"scale=-0.125|0", "layout=strided"}
