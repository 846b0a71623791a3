"""The repaired interpreter computes in bf16 and fp8 as torch does, for kernels that are not ours."""

import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from attncheck.kernels import attention, interpreter, narrow_floats

pytestmark = pytest.mark.skipif(not interpreter.active(), reason="needs Triton's interpreter")


@pytest.fixture(autouse=True)
def repaired():
    assert interpreter.repair() == frozenset()


@triton.jit
def convert(source, target, N: tl.constexpr, ROUNDING: tl.constexpr = None):
    x = tl.load(source + tl.arange(0, N))
    tl.store(target + tl.arange(0, N), x.to(target.dtype.element_ty, fp_downcast_rounding=ROUNDING))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_casts_round_to_nearest_even(dtype):
    source = (torch.arange(2**17, dtype=torch.int32) << 15).view(torch.float32)  # every bf16 value and every tie
    narrow, back = torch.empty_like(source, dtype=dtype), torch.empty_like(source)
    convert[(1,)](source, narrow, 2**17)
    convert[(1,)](narrow, back, 2**17)
    limit = torch.finfo(dtype).max if dtype.itemsize == 1 else torch.inf
    torch.testing.assert_close(back, source.clamp(-limit, limit).to(dtype).float(), rtol=0, atol=0, equal_nan=True)


def test_truncation_and_integer_casts():
    target = torch.empty(2, dtype=torch.bfloat16)
    convert[(1,)](torch.tensor([1.999, -1.999]), target, 2, "rtz")
    assert target.tolist() == [2 - 2**-7, -2 + 2**-7]
    convert[(1,)](torch.tensor([-3, 257]), target, 2)
    assert target.tolist() == [-3, 256]


@triton.jit
def mixed(source, target, total, factor):
    i = tl.arange(0, 8)
    x = tl.load(source + i, mask=i < 7, other=-2.5)
    tl.store(target + i, tl.where((x > -1) & (x < 1), -x, x * x + 0.75))
    tl.store(target + 8 + i, x * factor)
    tl.store(target + 16 + i, tl.cumsum(x, 0))
    tl.store(target + 24, tl.sum(x))
    tl.store(target + 25, tl.argmax(x, 0))
    tl.atomic_add(total + i % 2, x)


def test_arithmetic_reductions_and_atomics_in_bf16():
    x = torch.tensor([0.5, -3, 1.25, 7, -0.25, 2, -6, -2.5], dtype=torch.bfloat16)
    target, total = torch.empty(26), torch.ones(2, dtype=torch.bfloat16)
    before = interpreter.launches()
    mixed[(1,)](x, target, total, 0.3)
    assert interpreter.launches() == before + 1
    wanted = [torch.where(x.abs() < 1, -x, x * x + 0.75), x.float() * 0.3, x.cumsum(0), x.sum()[None], x.argmax()[None]]
    assert torch.equal(target, torch.cat([part.float() for part in wanted]))
    assert torch.equal(total, 1 + x.view(4, 2).sum(0))


log2, tanh = tl.log2, tl.extra.cuda.libdevice.tanh


@triton.jit
def with_extras(source, target):
    i = tl.arange(0, 4)
    tl.extra.cuda.gdc_wait()
    x = tl.load(source + i)
    tl.store(target + i, libdevice.fast_dividef(tanh(x), log2(x)))


def test_libdevice_and_other_names_of_builtins():
    x, target = torch.tensor([0.5, 2, 3, 40]), torch.empty(4)
    with_extras[(1,)](x, target)
    torch.testing.assert_close(target, x.tanh() / x.log2())


def test_a_broken_interpreter_is_found_and_its_dtype_refused(monkeypatch):
    nearest = narrow_floats._round
    monkeypatch.setattr(narrow_floats, "_round", lambda data, dtype: nearest(data * 0.998, dtype))
    assert torch.bfloat16 in narrow_floats.unreliable()
    monkeypatch.setattr(interpreter, "repair", lambda: frozenset({torch.bfloat16}))
    with pytest.raises(TypeError, match="gets it wrong"):
        attention(*torch.zeros(3, 1, 1, 1, 1, dtype=torch.bfloat16))


def test_importing_the_module_does_not_import_triton():
    code = "import sys, attncheck.kernels.interpreter; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


HALF = tl.constexpr(4)


@triton.jit
def constant_first(target):
    at = tl.arange(0, HALF)
    early = HALF > 2 * at  # noqa: SIM300
    tl.store(target + (HALF + at)[None, :], ((HALF * at).to(tl.float32) + early.to(tl.float32))[None, :])
    tl.store(target + at, HALF * HALF - at)


def test_a_constant_of_the_module_may_stand_left_of_a_tensor():
    target = torch.zeros(8)
    constant_first[(1,)](target)
    assert target.tolist() == [16, 15, 14, 13, 1, 5, 8, 12]
