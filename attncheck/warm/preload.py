"""The template of warm workers imports this, so that no worker waits for what the harness and torch import late.

Nothing here may compute with torch: a process that has started its threads cannot be forked.
"""

import importlib
import importlib.util
import os
import pkgutil
from unittest import mock

from attncheck import checks
from attncheck.backends import interpreted

_OWN = ["attncheck.warm.references", "attncheck.warm.rehearsal", "attncheck.warm.requests"]
_CHECKS = [f"{checks.__name__}.{module.name}" for module in pkgutil.iter_modules(checks.__path__)]
# The first backward, the first checkpoint and the dropout check import these.
_LATE = ["torch.fx.experimental.symbolic_shapes", "torch.utils.checkpoint", "torch._dynamo", "scipy.special"]

# Asking CUDA itself whether there is a GPU would leave it unusable in every forked worker.
with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
    for name in (*_OWN, *_CHECKS, *_LATE):
        importlib.import_module(name)

if importlib.util.find_spec("triton"):
    importlib.import_module("triton.experimental.gluon.nvidia.hopper")  # the first launch of any kernel does
    if interpreted.enabled():
        importlib.import_module("triton.runtime.interpreter")
    else:
        importlib.import_module("triton.runtime.cache").triton_key()  # it hashes Triton's own files
