"""Stands in for diffusers' utilities, with torch as the only attention library installed."""

import functools
import logging

import torch
from field_stubs import module
from packaging.specifiers import Specifier

__version__ = "0.43.0"
ABSENT = ("flash_attn", "flash_attn_3", "kernels", "sageattention", "torch_npu", "torch_xla", "xformers")

module(
    "diffusers.utils",
    get_logger=logging.getLogger,
    is_torch_version=lambda operator, version: torch.__version__ in Specifier(operator + version),
    **{f"is_{library}_{query}": lambda *version: False for library in ABSENT for query in ("available", "version")},
)
module(  # diffusers' defaults
    "diffusers.utils.constants",
    DIFFUSERS_ATTN_BACKEND="native",
    DIFFUSERS_ATTN_CHECKS=False,
    DIFFUSERS_TRUST_REMOTE_KERNELS=False,
)
module("diffusers.utils.torch_utils", lru_cache_unless_export=functools.lru_cache, maybe_allow_in_graph=lambda f: f)

try:
    import huggingface_hub  # noqa: F401
except ImportError:  # it is needed only to download kernels
    module("huggingface_hub", get_organization_overview=None)
    module("huggingface_hub.constants", HF_HUB_OFFLINE=True)
