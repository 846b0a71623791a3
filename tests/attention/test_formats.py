"""Each fp8 format is generated, stored and judged through its row of the table."""

import pytest
import torch
from kit import Simple, outcome, scores_of

from attncheck.attention.formats import FORMATS

FP8 = [name for name, each in FORMATS.items() if each.is_fp8]


class Descaling(Simple):
    dtypes = tuple(FP8)
    features = ("dense", "descale")


def attend(q, k, v, call, read_as=None):
    q, k, v = (x.view(read_as or x.dtype).float() for x in (q, k, v))
    scores = q @ k.mT * (call.softmax_scale * call.q_descale * call.k_descale)
    p = (scores - scores.amax(-1, keepdim=True)).exp()
    rounded = (p * 128).to(call.q.dtype).float() / 128
    return (rounded @ v * call.v_descale / p.sum(-1, keepdim=True)).bfloat16()


@pytest.mark.parametrize("descale", ["tensor", "amax"])
@pytest.mark.parametrize("name", FP8)
def test_a_kernel_that_rounds_its_probabilities_passes(name, descale):
    assert outcome(Descaling(attend), f"dtype={name},descale={descale}").status == "pass"


def test_fnuz_codes_that_are_read_with_the_usual_exponent_bias_fail():
    wrong = Descaling(lambda *inputs: attend(*inputs, read_as=torch.float8_e4m3fn))
    assert outcome(wrong, "dtype=e4m3fnuz").status == "fail"


def test_float64_is_held_to_the_budget_of_float32():
    def through(dtype):
        backend = Simple(lambda q, k, v, call: scores_of(q, k, call).softmax(-1).to(dtype).double() @ v)
        backend.dtypes = ("fp64",)
        return outcome(backend, "dtype=fp64", "backward").status

    assert (through(torch.float32), through(torch.float16)) == ("pass", "fail")


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"fp64"}))
def test_the_unit_is_half_the_step_after_one(name):
    number_format = FORMATS[name]
    near_one = torch.tensor([1 + 0.99 * number_format.unit, 1 + 2 * number_format.unit], dtype=torch.float64)
    assert near_one.to(number_format.dtype).double().tolist() == [1, 1 + 2 * number_format.unit]
