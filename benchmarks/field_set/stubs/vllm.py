"""Stands in for vLLM's settings, logger and platform: an NVIDIA GPU if torch sees one, and otherwise a CPU."""

import logging
import pkgutil

import torch
from field_stubs import module


class Platform:
    @property
    def device_type(self):
        return "cuda" if self.is_cuda() else "cpu"

    def is_cuda(self):
        return torch.cuda.is_available()

    is_cuda_alike = is_cuda

    def is_rocm(self):
        return False

    def is_xpu(self):
        return False

    def fp8_dtype(self):
        return torch.float8_e4m3fn

    def get_device_capability(self):
        return torch.cuda.get_device_capability() if self.is_cuda() else None

    def has_device_capability(self, capability):
        return self.is_cuda() and self.get_device_capability() >= divmod(capability, 10)

    def is_device_capability_family(self, capability):
        return self.is_cuda() and self.get_device_capability()[0] == capability // 10

    def is_arch_support_pdl(self):
        return self.has_device_capability(90)


class Logger(logging.Logger):
    # The launchers only announce which of their paths they take.
    debug_once = info_once = warning_once = logging.Logger.debug


def shared_memory(gpu=0):
    return torch.cuda.get_device_properties(gpu).shared_memory_per_block_optin


envs = module(  # vLLM's defaults
    "vllm.envs",
    VLLM_BATCH_INVARIANT=False,
    VLLM_TRITON_FORCE_FIRST_CONFIG=False,
    VLLM_TRITON_USE_TD=None,
)
_custom_ops = module("vllm._custom_ops")
module("vllm.logger", init_logger=lambda name: Logger(name, logging.WARNING))
module("vllm.platforms", current_platform=Platform())
module("vllm.platforms.rocm", on_rdna=lambda: False, use_rocm_custom_paged_attention=lambda *shape: False)
module("vllm.triton_utils.importing", HAS_TRITON=True, TritonLanguagePlaceholder=None, TritonPlaceholder=None)
module("vllm.utils.import_utils", resolve_obj_by_qualname=pkgutil.resolve_name)
module("vllm.utils.mem_utils", get_max_shared_memory_bytes=shared_memory)
module("vllm.utils.torch_utils", get_dtype_size=lambda dtype: dtype.itemsize)
