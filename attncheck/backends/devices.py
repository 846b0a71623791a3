"""The device of a command that runs kernels in its own process."""

import re

import torch

from attncheck.errors import UsageError
from attncheck.text import count


def read_device(text: str) -> torch.device:
    if text == "auto":
        text = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", text):
        raise UsageError(f"unknown device {text!r}; choose from auto, cpu, cuda, cuda:N")
    device = torch.device(text)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"there is no device {text}; torch sees {count(torch.cuda.device_count(), 'GPU')}")
    return device
