"""Gives a device name to LightLLM, which asks for one on import, where torch has none to give."""

import torch

try:
    torch.cuda.get_device_name(0)
except (AssertionError, RuntimeError):
    torch.cuda.get_device_name = lambda device=None: "CPU"
