"""Adapters for ONNX Runtime's attention operators on a CPU. Each call runs a graph of one node."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from attncheck.backends.base import Backend
from attncheck.backends.external.translate import FORWARD_ONLY
from attncheck.errors import Unsupported
from attncheck.inputs import Call, Outputs

_CONTRIB = "com.microsoft"
_IR_VERSION = 10
# Attention has a window from opset 25 on. There, ONNX Runtime 1.32 runs the standard's definition and not its kernel.
_KERNEL_OPSET, _WINDOW_OPSET = 24, 25
_FATAL = 4  # a log level: every error is raised too
_ONE_MASK = {"mask!=none,bias!=none": "takes a mask or a bias, not both"}
_Signature = tuple[tuple[Any, int] | None, ...]  # each input's numpy dtype and rank; None for one that is left out


@functools.lru_cache(maxsize=64)
def _session(operator: str, domain: str, opset: int, signature: _Signature, outputs: int, **attributes: Any) -> Any:
    import onnxruntime
    from onnx import helper

    def value(name: str, dtype: Any, rank: int | None) -> Any:
        shape = None if rank is None else [None] * rank
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

    inputs = {f"input{index}": form for index, form in enumerate(signature) if form}
    names = [f"input{index}" if form else "" for index, form in enumerate(signature)]
    while not names[-1]:
        names.pop()
    results = [f"output{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, domain=domain, **attributes)],
        operator,
        [value(name, *form) for name, form in inputs.items()],
        [value(name, inputs["input0"][0], None) for name in results],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(_CONTRIB, 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), _FATAL
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _key_counts(call: Call, dtype: torch.dtype) -> Tensor:
    return torch.tensor([keys for _, keys in call.lengths], dtype=dtype)


def _by_query_and_key(x: Tensor | None, call: Call) -> Tensor | None:
    """Returns a mask or bias with its last two axes in full, since the operators broadcast only the first two."""
    return None if x is None else x.expand(-1, -1, call.q.shape[1], call.k.shape[1])


class _Operator(Backend):
    operator: str
    domain, _opset = _CONTRIB, _KERNEL_OPSET
    dtypes: tuple[str, ...] = ("fp32", "fp16")
    limits = {  # noqa: RUF012
        "layout!=contiguous; bias_layout!=contiguous": "ONNX tensors have no strides",
        "dtype!=fp32,bias!=none,bias_dtype=fp32": "a bias has the dtype of the inputs",
        "scores>268435456": "keeps every score in memory",
    }
    backward_limits = FORWARD_ONLY
    check_limits = dict.fromkeys(("stream", "graph", "compile", "checkpoint"), "does not run inside torch")
    refusals = ("INVALID_ARGUMENT", "NOT_IMPLEMENTED", "scale must be greater than 0")
    packages = ("onnxruntime", "onnx")

    def setup(self) -> None:
        importlib.import_module("onnxruntime").disable_telemetry_events()
        importlib.import_module("onnx")
        if self.device.type != "cpu":
            raise Unsupported("only its CPU provider is covered; pass --device cpu")

    def _run(self, call: Call, inputs: list[Tensor | None], outputs: int = 1, **attributes: Any) -> Tensor:
        """Returns the operator's first output. An attribute that is None is left at its default."""
        arrays = [None if x is None else x.contiguous().numpy() for x in inputs]
        signature = tuple(None if x is None else (x.dtype, x.ndim) for x in arrays)
        attributes |= {"scale": call.scale, "softcap": call.softcap or None}
        given = {name: value for name, value in attributes.items() if value is not None}
        self._opset = _WINDOW_OPSET if given.keys() & {"left_window_size", "right_window_size"} else _KERNEL_OPSET
        session = _session(self.operator, self.domain, self._opset, signature, outputs, **given)
        feed = {f"input{index}": x for index, x in enumerate(arrays) if x is not None}
        return torch.from_numpy(session.run(["output0"], feed)[0])


class Attention(_Operator):
    """The standard operator. Given each sequence's length it is aligned bottom-right, and otherwise top-left."""

    operator, domain, layout = "Attention", "", "bhsd"
    precision = "eager"  # the standard computes the scores in the dtype of the inputs
    features = ("dense", "padded", "gqa", "v_dim", "causal", "top_left", "bottom_right", "window")
    features += ("mask", "bias", "scale", "softcap")  # type: ignore[assignment]
    limits = _Operator.limits | _ONE_MASK | {"storage=padded,causal=top_left": "padded keys are aligned bottom-right"}

    def forward(self, call: Call) -> Outputs:
        is_aligned_right = call.causal == "bottom_right" or (call.case.windowed and not call.is_causal)
        lengths = _key_counts(call, torch.int64) if is_aligned_right or call.kv_lens is not None else None
        mask = _by_query_and_key(call.bias if call.mask is None else call.mask, call)
        left, right = (None if side < 0 else side for side in call.window)
        out = self._run(
            call,
            [*(x.transpose(1, 2) for x in (call.q, call.k, call.v)), mask, None, None, lengths],
            is_causal=int(call.is_causal),
            left_window_size=left,
            right_window_size=None if call.is_causal else right,
        )
        return Outputs(out.transpose(1, 2))

    def dispatched(self) -> str:
        return f"opset {self._opset}"


class MultiHeadAttention(_Operator):
    """Its diagonal starts after the past keys, so a bottom-right call hands over all but the last Sq keys as past."""

    operator = "MultiHeadAttention"
    dtypes = ("fp32",)
    features = ("dense", "padded", "v_dim", "causal", "top_left", "bottom_right", "mask", "bias", "scale")
    limits = _Operator.limits | {
        "storage=padded,causal=bottom_right": "all sequences have one number of past keys",
        "storage=padded,mask!=none": "takes lengths or a mask, not both",
    }
    dead_output = "any"  # it masks with a finite number

    def forward(self, call: Call) -> Outputs:
        (batch, q_len, heads, _), past = call.q.shape, 0
        if call.causal == "bottom_right" and (past := call.k.shape[1] - q_len) < 0:
            raise Unsupported("has no bottom-right alignment with more queries than keys")
        mask = _by_query_and_key(call.mask, call)
        if mask is not None and mask.shape[1] > 1:
            raise Unsupported("has one mask for all heads")
        inputs = [call.q.flatten(2), *(x[:, past:].flatten(2) for x in (call.k, call.v)), None]
        inputs += [call.kv_lens if mask is None else mask[:, 0].expand(batch, -1, -1).int()]
        inputs += [_by_query_and_key(call.bias, call)]
        inputs += [x[:, :past].transpose(1, 2) for x in (call.k, call.v) if past]
        out = self._run(call, inputs, 3 if past else 1, num_heads=heads, unidirectional=int(call.is_causal))
        return Outputs(out.unflatten(2, (heads, -1)))


class GroupQueryAttention(_Operator):
    """It appends a new key for each query to a cache, so it gets each sequence's last Sq keys as the new ones."""

    operator = "GroupQueryAttention"
    features = ("dense", "padded", "gqa", "causal", "bottom_right", "window", "bias", "scale", "softcap", "sinks")
    limits = _Operator.limits | {
        "causal=none,window!=none": "has a window only under a causal mask",
        "causal=none,storage=padded,q_len>1": "takes several queries over a padded cache only under a causal mask",
    }

    def forward(self, call: Call) -> Outputs:
        (batch, q_len, heads, _), counts = call.q.shape, _key_counts(call, torch.int32)
        if counts.min() < q_len:
            raise Unsupported("needs a key for each query")
        is_new = torch.arange(q_len) + (counts - q_len)[:, None]
        has_past = call.k.shape[1] > q_len
        inputs: list[Tensor | None] = [call.q.flatten(2)]
        inputs += [x[torch.arange(batch)[:, None], is_new].flatten(2) for x in (call.k, call.v)]
        inputs += [_past(x, counts - q_len) if has_past else None for x in (call.k, call.v)]
        inputs += [counts - 1, torch.tensor(call.k.shape[1], dtype=torch.int32), None, None, None]
        inputs += [_by_query_and_key(call.bias, call), None if call.sinks is None else call.sinks.to(call.q.dtype)]
        if has_past and q_len > 1 and batch > 1 and call.is_causal:  # a batch of chunks needs `query_seqlens`
            inputs += [None, None, None, None, torch.full((batch,), q_len, dtype=torch.int32)]
        out = self._run(
            call,
            inputs,
            3,
            num_heads=heads,
            kv_num_heads=call.k.shape[2],
            causal=None if call.is_causal else 0,
            local_window_size=call.window[0] + 1 if call.window[0] >= 0 else None,  # it counts the query's own key
        )
        return Outputs(out.unflatten(2, (heads, -1)))


def _past(x: Tensor, counts: Tensor) -> Tensor:
    """Returns a cache (B, Hk, Sk, D) that holds only each sequence's first keys."""
    return x.masked_fill((torch.arange(x.shape[1]) >= counts[:, None])[..., None, None], 0).transpose(1, 2)
