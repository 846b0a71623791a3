"""The shipped suites plan the stored cases, and each id of `quick` has its stored inputs."""

import pytest
from pins import inputs, stored, suites

from attncheck.cases import Case
from attncheck.cases.config import shipped_names

INPUTS = stored.read("inputs")


@pytest.mark.parametrize("name", sorted({*shipped_names(), *stored.read("suites")}))
def test_a_suite_has_its_stored_ids_and_checks(name):
    wanted = stored.read("suites").get(name)
    assert suites.summarise(name) == wanted, "if this is meant, run: python -m tests.pins suites"


def test_an_id_keeps_its_inputs():
    """Stored reports, known-fault files and reproducers rest on these, so they are never regenerated."""
    assert INPUTS
    assert {case: inputs.summarise(Case.parse(case)) for case in INPUTS} == INPUTS


def test_an_id_keeps_its_spelling():
    assert [Case.parse(case).id for case in INPUTS] == list(INPUTS)
