"""The truth agrees with the test vectors of ONNX's Attention and RotaryEmbedding operators."""

import importlib

import pytest
import torch

from attncheck import assert_attention_close
from attncheck.attention.rotary import Rotary
from attncheck.inputs.tensor_files import from_array

onnx = pytest.importorskip("onnx", minversion="1.24")


def vectors(operator):
    """Returns each vector of an operator as its attributes, inputs and first output, under their names."""
    importlib.import_module(f"onnx.backend.test.case.node.{operator.lower()}")  # registers the vectors
    found = []
    for case in importlib.import_module("onnx.backend.test.case.node")._NodeTestCases:
        node, ((inputs, outputs),) = case.model.graph.node[0], case.data_sets
        if node.op_type == operator and "expanded" not in case.name:
            given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            given |= zip(filter(None, node.input), map(from_array, inputs), strict=True)
            found.append(pytest.param(given | {"out": from_array(outputs[0])}, id=case.name))
    assert found
    return found


def with_heads(x, heads):
    """Returns (B, H, S, D) from that, or from (B, S, H * D)."""
    return x if x.ndim == 4 else x.unflatten(-1, (heads, -1)).transpose(1, 2)


@pytest.mark.parametrize("given", vectors("Attention"))
def test_attention(given):
    q, out = (with_heads(given[name], given.get("q_num_heads")) for name in ("Q", "out"))
    k, v = (with_heads(given[name], given.get("kv_num_heads")) for name in "KV")
    past = given["past_key"].shape[2] if "past_key" in given else 0
    if past:
        k, v = torch.cat((given["past_key"], k), 2), torch.cat((given["past_value"], v), 2)
    options = {"scale": given.get("scale"), "softcap": given.get("softcap"), "kv_lens": given.get("nonpad_kv_seqlen")}
    if (mask := given.get("attn_mask")) is not None:  # a short mask hides the keys past its end
        is_bool = mask.dtype == torch.bool
        padded = torch.nn.functional.pad(mask, (0, k.shape[2] - mask.shape[-1]), value=0 if is_bool else -torch.inf)
        options["mask" if is_bool else "bias"] = padded

    left, right = given.get("left_window_size", -1), 0 if given.get("is_causal") else given.get("right_window_size", -1)
    if options["kv_lens"] is not None or past == k.shape[2] - q.shape[2]:
        options |= {"causal": "bottom_right" if given.get("is_causal") else False, "window": (left, right)}
    elif given.get("is_causal") and not past:
        options |= {"causal": "top_left", "window": (left, right)}
    elif (left, right) != (-1, -1):  # the diagonal is in neither corner
        left, right = (k.shape[2] if side < 0 else side for side in (left, right))
        options["mask_mod"] = lambda b, h, i, j: (j >= i + past - left) & (j <= i + past + right)
    assert_attention_close(out, q, k, v, layout="bhsd", **options)


@pytest.mark.parametrize("given", vectors("RotaryEmbedding"))
def test_rotary_embedding(given):
    x, out = (with_heads(given[name], given.get("num_heads")).transpose(1, 2) for name in ("input", "out"))
    positions = given.get("position_ids", torch.arange(x.shape[:2].numel()).view(x.shape[:2]))
    cos, sin = (given[name].flatten(0, -2) for name in ("cos_cache", "sin_cache"))
    rotary = Rotary(cos, sin, bool(given.get("interleaved")), 0, positions, positions)
    truth = rotary.rotate("q", x)
    assert ((out - truth).abs() <= 2.0**-23 * rotary.rounded_squares("q", truth).sqrt()).all()
    torch.testing.assert_close(rotary.rotate("q", truth, back=True), x.double())
