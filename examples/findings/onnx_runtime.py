"""Faults and undocumented conventions in the attention operators of ONNX Runtime 1.32 on a CPU.

V is the identity, so each row of an output is that query's weights.
"""

import os
import tempfile

import numpy as np
from common import main

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnxruntime
from onnx import helper
from onnx.reference import ReferenceEvaluator

DIM = 8
onnxruntime.set_default_logger_severity(4)  # errors are raised too


def run(operator, inputs, outputs=1, evaluator=onnxruntime.InferenceSession, opset=24, **attributes):
    """Runs a graph of one node, and returns its first output's weights."""
    names = ["" if x is None else f"input{index}" for index, x in enumerate(inputs)]
    feed = {name: x for name, x in zip(names, inputs, strict=True) if name}
    domain = "" if operator == "Attention" else "com.microsoft"
    graph = helper.make_graph(
        [helper.make_node(operator, names, [f"output{n}" for n in range(outputs)], domain=domain, **attributes)],
        operator,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feed.items()],
        [helper.make_tensor_value_info("output0", helper.np_dtype_to_tensor_dtype(inputs[0].dtype), None)],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return evaluator(model.SerializeToString()).run(None, feed)[0].reshape(-1, DIM).round(2)


def qkv(q_len, products):
    """Returns q, k and v of one head, (1, S, D), where each query's product with key j is products[j]."""
    q, k = np.zeros((1, q_len, DIM), np.float32), np.zeros((1, len(products), DIM), np.float32)
    q[..., 0], k[..., 0] = 1, products
    return q, k, np.eye(len(products), DIM, dtype=np.float32)[None]


def unidirectional_last_query():
    """MultiHeadAttention masks top-left, but not its last query. That shows if there are more keys than queries."""
    for q_len in (2, 3):
        q, k, v = qkv(q_len, [0] * 6)
        print(f"{q_len} queries, 6 keys\n", run("MultiHeadAttention", [q, k, v], num_heads=1, unidirectional=1))
    past = [x[None, :, :3] for x in (k, v)]
    inputs = [q, k[:, 3:], v[:, 3:], None, None, None, *past]
    print("control, with 3 of them as past keys\n", run("MultiHeadAttention", inputs, 3, num_heads=1, unidirectional=1))
    full = np.ones((1, 3, 6), np.int32)
    print("with a 3-D mask of ones\n", run("MultiHeadAttention", [q, k, v, None, full], num_heads=1, unidirectional=1))


def finite_mask():
    """MultiHeadAttention adds mask_filter_value, -10000 by default, so a padding key with a larger score is seen."""
    for score, lengths in ((9000, [2]), (11000, [2]), (0, [0])):
        inputs = [*qkv(1, [0, 0, score]), None, np.array(lengths, np.int32)]
        print(
            f"{lengths[0]} of 3 keys, the last with score {score}",
            run("MultiHeadAttention", inputs, num_heads=1, scale=1.0),
        )


def zero_scale():
    """The two contrib operators read a scale of 0 as the default one."""
    q, k, v = qkv(2, [0, 4])
    lengths = [None, None, np.array([1], np.int32), np.array(2, np.int32)]
    for scale in (1e-30, 0.0):
        print("scale", scale)
        print(" MultiHeadAttention ", run("MultiHeadAttention", [q, k, v], num_heads=1, scale=scale)[-1])
        gqa = run("GroupQueryAttention", [q, k, v, *lengths], 3, num_heads=1, kv_num_heads=1, scale=scale)
        print(" GroupQueryAttention", gqa[-1])


def opset_25_is_expanded():
    """At opset 25, Attention does not reach its kernel: it is expanded into the standard's definition, node by node."""
    for opset in (24, 25):
        with tempfile.TemporaryDirectory() as folder:
            options = onnxruntime.SessionOptions()
            options.optimized_model_filepath = f"{folder}/model.onnx"

            def session(model, options=options):
                return onnxruntime.InferenceSession(model, options)

            run("Attention", [x[None] for x in qkv(1, [0, 4])], 1, session, opset)
            nodes = [node.op_type for node in onnx.load(f"{folder}/model.onnx").graph.node]
            print("opset", opset, "runs", nodes if len(nodes) == 1 else f"{len(nodes)} nodes")


def negative_scale():
    """Attention's kernel refuses a negative scale. The standard takes its square root, so opset 25 gives NaN."""
    inputs = [x[None] for x in qkv(1, [0, 4])]
    print("opset 25        ", run("Attention", inputs, opset=25, scale=-0.5))
    print("ONNX's reference", run("Attention", inputs, 1, ReferenceEvaluator, scale=-0.5))
    print("opset 24        ", run("Attention", inputs, scale=-0.5))


if __name__ == "__main__":
    main(unidirectional_last_query, finite_mask, zero_scale, opset_25_is_expanded, negative_scale)
