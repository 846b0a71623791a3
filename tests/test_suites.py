"""The shipped suites."""

import functools
import os
import subprocess
import sys

import pytest

from attncheck.cases import Case
from attncheck.cases.axes import AXES
from attncheck.cases.config import load_suite, shipped_names
from attncheck.cases.features import FEATURES, features_of

NAMES = "aiter decode dropout flash-attn-3 fp8 full long-context models quick serving standard xformers"
suite = functools.cache(load_suite)


def test_the_documented_suites_are_shipped():
    assert set(shipped_names()) >= set(NAMES.split())


@pytest.mark.parametrize("name", shipped_names())
def test_each_loads_by_name_from_any_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert suite(name).description
    assert suite(name).cases
    assert all(Case.parse(case.id) == case for case in list(suite(name).cases)[::7])


def test_quick_touches_every_axis_feature_and_value_family():
    cases = suite("quick").cases
    assert [axis for axis in AXES if len({getattr(case, axis) for case in cases}) < 2] == ["seed"]
    assert {feature for case in cases for feature in features_of(case)} == FEATURES.keys()
    for axis in ("dtype", "storage", "cache", "layout", "do_layout", "values"):
        assert {getattr(case, axis) for case in cases} == set(AXES[axis].read.words)


def test_larger_suites_hold_the_smaller():
    assert suite("serving").cases.keys() <= suite("standard").cases.keys()
    assert suite("quick").cases.keys() <= suite("standard").cases.keys() <= suite("full").cases.keys()


def test_flash_attn_3_has_the_2304_half_precision_cases_of_the_original():
    half = {case: work for case, work in suite("flash-attn-3").cases.items() if not case.fp8}
    assert len(half) == 2304
    assert all(("backward" in work.checks) == (case.dim <= 128) for case, work in half.items())


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_another_process_plans_the_same_cases_without_torch(hash_seed):
    names = ("quick", "xformers")
    script = (
        "import sys; from attncheck.cases.config import load_suite\n"
        f"for name in {names}: print(list(load_suite(name).cases.items()))\n"
        "assert 'torch' not in sys.modules"
    )
    environment = os.environ | {"PYTHONHASHSEED": hash_seed}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.splitlines() == [str(list(suite(name).cases.items())) for name in names]
