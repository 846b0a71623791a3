"""Adapters for `jax.nn.dot_product_attention`, which share tensors with JAX through DLPack."""

import functools
import importlib
from typing import Any

from torch import Tensor
from torch.utils.dlpack import from_dlpack

from attncheck.backends.base import Backend
from attncheck.backends.external.translate import HALF
from attncheck.inputs import Call, Outputs

_ARGUMENT_OF_GRADIENT = {"dq": "query", "dk": "key", "dv": "value", "dbias": "bias"}
_Arrays = dict[str, Any]


def _window(call: Call) -> tuple[int, int] | None:
    """Returns JAX's `local_window_size`. JAX cannot leave a side open, so an open side spans the whole sequence."""
    left, right = call.window
    if left < 0 and right < 0:
        return None
    return call.q.shape[1] if left < 0 else left, call.k.shape[1] if right < 0 else right


@functools.lru_cache(maxsize=64)
def _compiled(**options: Any) -> Any:
    import jax

    def attend(varied: _Arrays, fixed: _Arrays) -> tuple[Any, Any]:
        result = jax.nn.dot_product_attention(**varied, **fixed, **options)
        return result if options["return_residual"] else (result, None)

    def step(varied: _Arrays, fixed: _Arrays, do: Any) -> tuple[Any, Any, _Arrays]:
        """Returns the output, the LSE and, if there is a dO, the gradients of `varied`."""
        if do is None:
            return *attend(varied, fixed), {}
        out, pull_back, lse = jax.vjp(lambda arrays: attend(arrays, fixed), varied, has_aux=True)
        return out, lse, pull_back(do)[0]

    return jax.jit(step)


class _Jax(Backend):
    implementation: str
    features = ("dense", "padded", "gqa", "causal", "top_left", "window", "mask", "scale", "bias", "bias_grad")
    limits = {"layout!=contiguous|bshd; bias_layout!=contiguous": "JAX arrays have no strides"}  # noqa: RUF012
    lse_limits: dict[str, str] = {}  # noqa: RUF012
    backward_limits = {"do_layout!=contiguous": "JAX arrays have no strides"}  # noqa: RUF012
    check_limits = dict.fromkeys(("stream", "graph", "compile", "checkpoint"), "does not run inside torch")
    dead_lse = ()
    dead_output = "any"  # it masks with a finite number
    compiles_per_shape = True
    compile_seconds = 60
    packages = ("jax", "jaxlib")

    def setup(self) -> None:
        self._jax = importlib.import_module("jax")
        self._jax.devices("cpu" if self.device.type == "cpu" else "gpu")  # raises without the GPU plugin

    def _share(self, x: Tensor) -> Any:
        """Returns x as a JAX array. It is shared flat, because JAX can reject DLPack's strides for axes of size 1."""
        return self._jax.dlpack.from_dlpack(x.detach().flatten()).reshape(x.shape)

    def forward(self, call: Call) -> Outputs:
        tensors = {"query": call.q, "key": call.k, "value": call.v, "bias": call.bias, "mask": call.mask}
        tensors["key_value_seq_lengths"] = call.kv_lens
        fixed = {name: self._share(x) for name, x in tensors.items() if x is not None}
        names = {gradient: _ARGUMENT_OF_GRADIENT[gradient] for gradient in call.differentiable()}
        varied = {name: fixed.pop(name) for name in names.values()}
        step = _compiled(
            scale=call.scale,
            is_causal=call.is_causal,
            local_window_size=_window(call),
            implementation=self.implementation,
            return_residual=call.return_lse,
        )
        do = None if call.do is None else self._share(call.do)
        out, lse, grads = self._jax.tree.map(from_dlpack, self._jax.block_until_ready(step(varied, fixed, do)))
        gradients = {gradient: grads[name] for gradient, name in names.items() if name in grads}
        return Outputs(out, None if lse is None else lse.mT, state=gradients)

    def backward(self, call: Call, outputs: Outputs) -> Outputs:
        return outputs.replace(**outputs.state)


class Xla(_Jax):
    implementation = "xla"
    precision = "eager+half_lse"
    limits = _Jax.limits | {"scores>268435456": "keeps every score in memory"}
    deterministic_backward = "always"

    def setup(self) -> None:
        super().setup()
        if self.device.type == "cuda":
            self.precision += "+tf32"  # JAX's default for float32 products on a GPU
        else:
            self.limits = {"dtype=fp16": "XLA has no fp16 product with a float32 result on a CPU", **self.limits}


class JaxCudnn(_Jax):
    implementation = "cudnn"
    devices = ("cuda",)
    dtypes = HALF
    limits = _Jax.limits | {
        "dim>256; dim%8!=0": "dim is a multiple of 8, up to 256",
        "causal=none,window!=none,window_right!=0": "a window ends at the diagonal",
    }
    refusals = (
        "Unsupported sequence length",
        "The head dim must be",
        "doesn't support right window",
        "Bias must have same seq length",
        "No (valid )?(execution plans|engine configs)",
        r"cudnn_frontend.*(not supported|only supported|[Uu]nsupported)",
        "is only supported with",
    )
    precision = "fused+half_lse"
