"""Lets aiter's Triton kernels start without ROCm. This tests their source, not AMD's compiler or chips."""

from types import SimpleNamespace

from aiter.ops.triton.utils._triton import arch_info
from field_stubs import accept_amd_launches
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

accept_amd_launches()
# aiter has tile sizes only for AMD's chips. This one has the same fp8 types as NVIDIA's.
arch_info.get_arch = lambda: "gfx950"

try:
    driver.active.get_current_target()
except RuntimeError:  # there is no driver without a GPU, and aiter asks for the target on import
    driver.set_active(SimpleNamespace(get_current_target=lambda: GPUTarget("cpu", "interpreter", 32)))
