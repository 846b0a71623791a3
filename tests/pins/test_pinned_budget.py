"""The truth, the baseline and σ are as stored, and a change to a term of the budget would show."""

import runpy
from pathlib import Path

import pytest
from pins import budget, stored
from pins.budget_cases import PINS

STORED = stored.read("budget")
MUTATION = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/budget_mutants.py"))
# Parts of labels: σ of dbias and of dsinks, ALiBi's term, fp8's terms, and one each of the other kinds.
SAMPLE = [
    "self._summed(self.dbias), times 10",
    "self._summed(self.dsinks), times 10",
    "* slopes).square(), removed",
    "DOT8: 2.0 ** (-11), removed",
    "FP8_P_GAIN: 256, over 10",
    "units.p * self.problem.fp8, removed",
    "INT8: 1 / 254, times 10",
    "self._tanh_variance(step, units)[1], times 10",
    "_underflow(ds, units.ds_tiny), times 10",
    "same_signed.square_(), removed",
    "total.square() / total[..., -1:], times 10",
    "score_error[..., 0] > 1: 1, times 10",
]


@pytest.mark.parametrize("pin", PINS, ids=lambda pin: pin.id)
def test_a_problem_has_its_stored_summaries(pin):
    assert budget.differences(pin, STORED) == [], "if this is meant, run: python -m tests.pins budget"


def test_every_stored_problem_is_still_pinned():
    assert list(STORED) == [pin.id for pin in PINS]


def test_the_pins_notice_a_sample_of_the_mutants():
    mutants = MUTATION["mutants"]()
    labels = "\n".join(mutant.label for mutant in mutants)
    assert [part for part in (*SAMPLE, *MUTATION["EQUIVALENT"]) if part not in labels] == []
    chosen = [mutant for mutant in mutants if any(part in mutant.label for part in SAMPLE)]
    assert [(str(mutant), fate) for mutant, fate in MUTATION["fates"](chosen) if fate != "noticed"] == []
