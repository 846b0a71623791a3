"""Selects flash-attn's Triton back end, since its CUDA extension is not built."""

import os

os.environ["FLASH_ATTENTION_TRITON_AMD_ENABLE"] = "TRUE"
