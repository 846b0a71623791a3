"""The kernel as a torch op: compilation, checkpointing, graphs, streams, merging and refusals."""

import math
import os
import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from attncheck.kernels import attention, attention_backward, merge

from .naive import E4M3


def leaves(device, dtype=torch.float32, length=12):
    torch.manual_seed(0)
    shapes = [(1, length, 2, 64), (1, length, 1, 64), (1, length, 1, 64), (length, length)]
    tensors = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
    return [x.requires_grad_() for x in (*tensors, torch.randn(2, device=device))]


def layer(q, k, v, bias, sinks, seed=5):
    options = {"causal": True, "window": (7, 0), "scale": 0.2, "dropout": 0.2, "seed": seed}
    return attention(q, k, v, bias=bias, sinks=sinks, return_lse=True, **options)


def results(function, inputs):
    torch.manual_seed(1)
    out, lse = function(*inputs)
    torch.autograd.backward((out, lse), (torch.ones_like(out), torch.ones_like(lse)))
    gradients = [x.grad for x in inputs]
    for x in inputs:
        x.grad = None
    return out, lse, *gradients


def assert_same(actual, wanted):
    assert all(torch.equal(a, b) for a, b in zip(actual, wanted, strict=True))


def test_compiles_to_one_graph_for_changing_lengths(device):
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for length in (12, 9):
        inputs = leaves(device, length=length)
        assert_same(results(compiled, inputs), results(layer, inputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_mask(reentrant, device):
    inputs = leaves(device)
    wanted = results(lambda *x: layer(*x, None), inputs)
    assert_same(results(lambda *x: checkpoint(layer, *x, None, use_reentrant=reentrant), inputs), wanted)


def test_selective_checkpointing_can_keep_the_result(device):
    inputs = leaves(device)

    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.attncheck.attention.default])

    wanted = results(layer, inputs)
    assert_same(results(lambda *x: checkpoint(layer, *x, use_reentrant=False, context_fn=contexts), inputs), wanted)


def test_a_second_derivative_is_refused(device):
    q, k, v = leaves(device)[:3]
    (dq,) = torch.autograd.grad(attention(q, k, v).square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        dq.sum().backward()


def test_explicit_backward_equals_autograd(device):
    q, k, v, bias, sinks = inputs = leaves(device)
    options = {"bias": bias, "sinks": sinks, "dropout": 0.5, "seed": 1}
    out, lse = attention(q, k, v, return_lse=True, **options)
    assert_same(attention_backward(q, q, k, v, out, lse, **options), torch.autograd.grad(out, inputs, q))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"splits": 3, "softcap": 9.0}, {"quantize": "e4m3"}])
def test_replays_in_a_cuda_graph(options, device):
    q, k, v = (x.detach() for x in leaves(device, torch.bfloat16, length=300)[:3])

    def step():
        out, lse = attention(q, k, v, causal=True, return_lse=True, **options)
        return out, *attention_backward(out, q, k, v, out, lse, causal=True, **options)[:3]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # captures on a stream of its own
        captured = step()
    q.normal_()
    graph.replay()
    assert_same(captured, step())


def test_merged_parts_equal_the_whole(device):
    q, k, v = inputs = leaves(device)[:3]

    def in_parts(q, k, v):
        parts = [attention(q, k[:, a:b], v[:, a:b], return_lse=True) for a, b in ((0, 5), (5, 5), (5, 12))]
        return merge(*zip(*parts, strict=True))

    whole = results(lambda *x: attention(*x, return_lse=True), inputs)
    torch.testing.assert_close(results(in_parts, [q, k, v]), whole, atol=2e-5, rtol=1e-5)


def test_merging_only_empty_parts_gives_no_nan():
    inputs = [torch.full((1, 3, 2, 4), math.nan), torch.full((1, 2, 3), -math.inf)]
    out, lse, *gradients = results(lambda o, x: merge([o, o], [x, x]), [x.requires_grad_() for x in inputs])
    assert (lse == -math.inf).all()
    assert all((x == 0).all() for x in (out, *gradients))


def test_merge_refuses_an_lse_in_the_wrong_layout():
    with pytest.raises(ValueError, match="an LSE"):
        merge([torch.zeros(1, 3, 2, 4)], [torch.zeros(1, 3, 2)])


def zeros(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


NEW = {"k_new": zeros(1, 4, 2, 8), "v_new": zeros(1, 4, 2, 8), "kv_lens": ints(6)}
FLAT_KEYS = {"k": zeros(6, 2, 8), "v": zeros(6, 2, 8)}
INVALID = [
    ({"v": zeros(1, 5, 2, 8)}, ValueError, "k and v must agree"),
    ({"q": zeros(1, 4, 3, 8)}, ValueError, "multiple of the 2 KV heads"),
    ({"q": zeros(2, 4, 2, 8)}, ValueError, "batch"),
    ({"q": zeros(1, 4, 2, 9)}, ValueError, "dim 9"),
    ({"q": zeros(4, 2, 8)}, ValueError, "q must be"),
    ({"v": zeros(1, 6, 2, 513)}, ValueError, "v_dim"),
    ({"q": zeros(1, 4, 2, 8, dtype=torch.bfloat16)}, TypeError, "share a dtype"),
    ({"k": zeros(1, 6, 2, 8).to("meta")}, ValueError, "k is on meta"),
    ({"k": None}, TypeError, "must be a tensor"),
    ({"causal": True}, ValueError, "alignment"),
    ({"causal": "lower"}, ValueError, "causal must be"),
    ({"window": 3}, ValueError, "pair"),
    ({"window": (-2, 0)}, ValueError, "left window"),
    ({"chunk": 1.5}, TypeError, "chunk"),
    ({"dropout": 1.0}, ValueError, "dropout"),
    ({"scale": math.nan}, ValueError, "scale"),
    ({"softcap": -1.0}, ValueError, "softcap"),
    ({"mask": zeros(4, 6)}, TypeError, "mask"),
    ({"bias": zeros(4, 5)}, ValueError, "broadcast"),
    ({"sinks": torch.zeros(3)}, ValueError, "sinks"),
    ({"q_descale": torch.ones(1)}, TypeError, "fp8 inputs"),
    ({"k": zeros(1, 6, 2, 8).to(E4M3), "v": zeros(1, 6, 2, 8).to(E4M3)}, TypeError, "k_scale"),
    ({"k": zeros(1, 6, 2, 4).int(), "v": zeros(1, 6, 2, 4).int()}, ValueError, "int4"),
    ({"page_table": ints([0])}, ValueError, "need kv_lens"),
    ({"page_table": ints([1]), "kv_lens": ints(2)}, ValueError, "outside the pool"),
    ({"kv_lens": ints(7)}, ValueError, "kv_lens"),
    ({**FLAT_KEYS, "cu_seqlens_k": ints(0, 5)}, ValueError, "token count"),
    ({**FLAT_KEYS, "cu_seqlens_k": ints(0, 6), "max_seqlen_k": 3}, ValueError, "below the longest"),
    ({**FLAT_KEYS, "kv_starts": ints(4), "kv_lens": ints(3)}, ValueError, "outside"),
    ({"kv_leftpad": ints(1)}, ValueError, "needs padded keys"),
    ({"kv_leftpad": ints(4), "kv_lens": ints(3)}, ValueError, "outside a row"),
    ({"shared_kv": True}, ValueError, "must be the view"),
    ({"shared_kv": True, "v": zeros(1, 6, 2, 9)}, ValueError, "cannot have 9"),
    ({"shared_kv": True, "dropout": 0.1}, ValueError, "dropout"),
    ({"index_lists": zeros(1, 4, 3, 5).int()}, ValueError, "index_lists must have shape"),
    ({"index_lists": zeros(1, 4, 1, 5).long()}, TypeError, "index_lists"),
    ({"list_block": 0}, ValueError, "list_block"),
    ({"tree": zeros(1, 3, 3).bool()}, ValueError, "at least 4"),
    ({**NEW, "v_new": None}, ValueError, "an append needs"),
    ({**NEW, "k_new": zeros(1, 3, 2, 8)}, ValueError, "k_new must have shape"),
    ({**NEW, "k_new": zeros(1, 4, 2, 8).requires_grad_()}, ValueError, "forward only"),
    ({**NEW, "kv_lens": ints(3)}, ValueError, "counts the new keys"),
    ({**NEW, "rotary_cos": zeros(6, 4)}, ValueError, "both"),
    ({**NEW, "rotary_cos": zeros(6, 5), "rotary_sin": zeros(6, 5)}, ValueError, "at most 4 pairs"),
    ({**NEW, "rotary_cos": zeros(5, 4), "rotary_sin": zeros(5, 4)}, ValueError, "5 positions"),
]


@pytest.mark.parametrize(("change", "error", "message"), INVALID)
def test_invalid_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        attention(**{"q": zeros(1, 4, 2, 8), "k": zeros(1, 6, 2, 8), "v": zeros(1, 6, 2, 8), **change})


def test_paged_backward_is_refused(device):
    q, k, v = leaves(device)[:3]
    out = attention(q, k, v, page_table=ints([0]).to(device), kv_lens=ints(9).to(device))
    with pytest.raises(ValueError, match="forward only"):
        out.sum().backward()


COMPILE_FOR_HOPPER = """
import pytest, torch
from triton.backends.compiler import GPUTarget
from attncheck.kernels import attention, attention_backward, append, backward, decode, forward, launch, ops, variants

q = torch.zeros(1, 128, 1, 128, dtype=torch.bfloat16)
with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
    attention(q, q, q)

def build(kernel, grid, device, args, cfg):
    compiled = launch.build(kernel, args, cfg, GPUTarget("cuda", 90, 32))
    assert compiled.metadata.shared <= variants.HOPPER_SHARED_BYTES
    assert "wgmma" in compiled.asm["ptx"] or kernel in (append.append_kernel, decode.decode_kernel)
    print(kernel.__name__)

forward.launch = backward.launch = decode.launch = append.launch = build
ops.require_runnable = append.require_runnable = lambda *tensors: None
attention_backward(q, q, q, q, *attention(q, q, q, return_lse=True))
attention(q, q, q, softcap=1.0)
new, ones = q[:, :1], torch.ones(1, 1, 1, 1, dtype=torch.int32)
options = {"k_new": new, "kv_lens": ones[0, 0, 0], "index_lists": ones, "tree": ones[0].bool()}
attention(new, q, q[..., :64], shared_kv=True, **options)
"""


def test_kernels_compile_for_hopper_and_need_the_interpreter_on_a_cpu(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", COMPILE_FOR_HOPPER], env=environment, capture_output=True, text=True)
    kernels = ["forward", "dq", "dkv", "forward", "append", "decode"]
    assert run.stdout.split() == [f"{name}_kernel" for name in kernels], run.stderr


def test_a_valid_call_vouches_for_no_other(device):
    q = torch.randn(1, 4, 2, 16, device=device)
    attention(q, q, q, chunk=2)
    with pytest.raises(TypeError, match="chunk must be an int"):
        attention(q, q, q, chunk=2.0)
    with pytest.raises(TypeError, match="share a dtype"):
        attention(q, q, q.half(), chunk=2)
    with pytest.raises(ValueError, match="must agree"):
        attention(q, q, q[:, :3], chunk=2)
