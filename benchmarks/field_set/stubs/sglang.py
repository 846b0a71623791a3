"""Stands in for SGLang's runtime. Its kernels read settings only on AMD's GPUs."""

import torch
from field_stubs import module


def core_count(device=0):
    return torch.cuda.get_device_properties(device).multi_processor_count if torch.cuda.is_available() else 0


module("sglang.srt.environ", envs=None)
module(
    "sglang.srt.utils",
    get_device_core_count=core_count,
    is_cuda=lambda: torch.cuda.is_available(),
    is_hip=lambda: False,
    is_gfx95_supported=lambda: False,
    is_gfx1250_supported=lambda: False,
)
