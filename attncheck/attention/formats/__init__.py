"""Number formats: how values are rounded, encoded and decoded.

Generated scales have so few significant bits that code * scale is exact in fp16 and bf16. Quantisation is then only a
way to store a problem, and adds nothing to the error budget.
"""

import torch

from attncheck.attention.formats.cache import CacheFormat
from attncheck.attention.formats.floats import FloatFormat
from attncheck.attention.formats.fp8_rows import Fp8Rows
from attncheck.attention.formats.fp8_tensor import Fp8Tensor
from attncheck.attention.formats.int4 import Int4
from attncheck.attention.formats.nvfp4 import Nvfp4
from attncheck.attention.formats.power_of_two import Int8, Mxfp8

# By their word on the `dtype` axis.
FORMATS = {
    "fp32": FloatFormat(torch.float32),
    "fp16": FloatFormat(torch.float16),
    "bf16": FloatFormat(torch.bfloat16),
    "e4m3": FloatFormat(torch.float8_e4m3fn),
    "e5m2": FloatFormat(torch.float8_e5m2),
    "e4m3fnuz": FloatFormat(torch.float8_e4m3fnuz),
    "e5m2fnuz": FloatFormat(torch.float8_e5m2fnuz),
    "fp64": FloatFormat(torch.float64),
}
# By their word on the `cache` axis.
CACHES: dict[str, CacheFormat] = {
    "int4": Int4(groups=1),
    "int4_g8": Int4(groups=8),
    "fp8": Fp8Rows(),
    "e4m3": Fp8Tensor(),
    "int8": Int8(),
    "mxfp8": Mxfp8(),
    "nvfp4": Nvfp4(),
}

DTYPES = {name: each.dtype for name, each in FORMATS.items()}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
