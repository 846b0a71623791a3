"""Our two kernels decline a format that they were not written for."""

import pytest

from attncheck.backends.own_kernel import OwnKernel
from attncheck.cases import Case
from attncheck.selftest.catalogue import CORRECT


def with_future_value(axis, value):
    """Returns a case with a value that the axis does not have yet."""
    case = Case(dtype="fp16")
    object.__setattr__(case, axis, value)
    return case


@pytest.mark.parametrize("make", [OwnKernel, CORRECT["flash"]])
@pytest.mark.parametrize(("axis", "value"), [("dtype", "e2m1"), ("cache", "int4_g2"), ("quantize", "e2m1")])
def test_a_new_format_is_declined(make, axis, value):
    assert not make().unsupported(Case(dtype="fp16"))
    assert make().unsupported(with_future_value(axis, value))
