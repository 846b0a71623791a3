"""Number formats: how values are rounded, encoded and decoded.

Generated scales have three significant bits, so code * scale is exact in fp16 and bf16. Quantisation is then only a way
to store a problem, and adds nothing to the error budget.
"""

import torch

from attncheck.attention.formats.cache import CacheFormat
from attncheck.attention.formats.floats import FloatFormat
from attncheck.attention.formats.fp8_rows import Fp8Rows
from attncheck.attention.formats.int4 import Int4

# By their word on the `dtype` axis.
FORMATS = {
    "fp32": FloatFormat(torch.float32),
    "fp16": FloatFormat(torch.float16),
    "bf16": FloatFormat(torch.bfloat16),
    "e4m3": FloatFormat(torch.float8_e4m3fn),
    "e5m2": FloatFormat(torch.float8_e5m2),
    "e4m3fnuz": FloatFormat(torch.float8_e4m3fnuz),
}
# By their word on the `cache` axis.
CACHES: dict[str, CacheFormat] = {"int4": Int4(groups=1), "int4_g8": Int4(groups=8), "fp8": Fp8Rows()}

DTYPES = {name: each.dtype for name, each in FORMATS.items()}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
