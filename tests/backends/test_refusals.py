"""A refusal depends on shapes, dtypes, strides and options. Every other exception is an error."""

import pytest
import torch
from backends.function_support import assert_statuses, load, outcome
from kit import Simple, scores_of
from kit import outcome as outcome_of

import attncheck
from attncheck import Case, UsageError
from attncheck.backends.registry import load_backend
from attncheck.backends.spec import BackendSpec


def textbook(q, k, v, causal=False):
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    if causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -torch.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


def test_an_assert_on_the_kernels_own_overflow_is_an_error():
    def no_maximum(q, k, v):
        weights = (q @ k.mT * q.shape[-1] ** -0.5).exp()
        out = weights / weights.sum(-1, keepdim=True) @ v
        assert (out.abs() < 1e30).all()
        return out

    backend = load(no_maximum)
    assert_statuses(backend, passes="", error="values=large")
    assert "depends on the values" in outcome(backend, "values=large").reason


def test_an_assert_on_nan_that_every_value_gives_is_an_error():
    def unguarded(q, k, v, mask=None):
        scores = q @ k.mT * q.shape[-1] ** -0.5
        out = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1) @ v
        assert not out.isnan().any()
        return out

    assert_statuses(load(unguarded), passes="mask=random", error="mask=rows")


def test_checking_the_inputs_for_nan_does_not_spoil_a_refusal():
    def careful(q, k, v):
        assert q.isfinite().all()
        assert q.shape[-1] >= 16
        return textbook(q, k, v)

    assert_statuses(load(careful), unsupported="dim=8")


def test_a_debugging_comparison_is_an_error():
    def checked(q, k, v):
        whole = max(k.shape[-2] // 8 * 8, 1)
        out = textbook(q, k[..., :whole, :], v[..., :whole, :])
        if (out - textbook(q, k, v)).abs().max() > 1e-3:
            raise ValueError("the two differ")
        return out

    assert_statuses(load(checked), passes="kv_len=16", error="kv_len=9")


def with_backward(backward):
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            ctx.save_for_backward(q, k, v)
            return textbook(q, k, v)

        @staticmethod
        def backward(ctx, do):
            return backward(*ctx.saved_tensors, do)

    return load(Attention)


def right_gradients(*tensors):
    *inputs, do = (x.detach() for x in tensors)
    with torch.enable_grad():
        return torch.autograd.grad(textbook(*(x.requires_grad_() for x in inputs)), inputs, do)


def raising(error):
    def backward(q, k, v, do):
        raise error

    return backward


def only_in_fp16(q, k, v, do):
    assert q.dtype == torch.float16
    return right_gradients(q, k, v, do)


@pytest.mark.parametrize(
    ("backward", "status"),
    [
        (lambda q, k, v, do: (q, k.mT, v), "error"),
        (lambda q, k, v, do: (q, k), "error"),
        (raising(RuntimeError("boom")), "error"),
        (raising(NotImplementedError()), "unsupported"),
        (raising(RuntimeError("the backward is not supported yet")), "unsupported"),
        (only_in_fp16, "unsupported"),
        (right_gradients, "pass"),
    ],
)
def test_a_backward_that_raises(backward, status):
    assert outcome(with_backward(backward), "backward ").status == status


def test_a_size_mismatch_is_an_error_unless_it_is_on_a_whole_class_of_calls():
    def tiled(q, k, v, causal=False):
        if causal:
            (q @ k.mT)[..., :32, :32] * torch.ones(32, 32)
        return textbook(q, k, v, causal)

    assert_statuses(load(tiled), passes="", unsupported="heads=4,kv_heads=2", error="causal=true")


def test_a_wrapper_has_the_origin_of_what_it_wraps():
    def wrapped(q, k, v, causal=False):
        try:
            {16: 1, 64: 2}[q.shape[-1]]
        except KeyError:
            raise ValueError("bad head size") from None
        try:
            return missing_kernel(q, k, v) if causal else textbook(q, k, v)  # noqa: F821
        except Exception as error:
            raise RuntimeError(f"the kernel failed: {error}") from error

    assert_statuses(load(wrapped), passes="", unsupported="dim=8", error="causal=true")


def test_a_compilers_crash_is_an_error():
    def crashing_compiler(graph, inputs):
        if all(x.shape[2] == 9 for x in inputs):
            raise RuntimeError("no lowering must be missing")
        return graph

    compiled = torch.compile(
        lambda q, k, v: (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v, backend=crashing_compiler, dynamic=False
    )
    torch.compiler.reset()
    backend = load(lambda q, k, v: compiled(q, k, v), conventions={"layout": "bhsd"})
    assert_statuses(backend, error="", passes="q_len=8")


@pytest.mark.parametrize(
    ("message", "status"),
    [("softcap is not supported", "unsupported"), ("CUDA error: operation not supported", "error")],
)
def test_a_listed_pattern_never_outranks_a_device_fault(message, status):
    def fail(q, k, v, call):
        raise RuntimeError(message)

    backend = Simple(fail)
    backend.refusals = ("not supported",)
    assert outcome_of(backend, "dim=8").status == status


def test_an_autotuner_passes_over_a_config_that_asserts_statically():
    triton = pytest.importorskip("triton")
    import triton.language as tl

    globals()["tl"] = tl

    @triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 64})], key=["DIM"])
    @triton.jit
    def copy(source, target, DIM: tl.constexpr, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK >= DIM)
        at = tl.program_id(0) * DIM + tl.arange(0, BLOCK)
        inside = tl.arange(0, BLOCK) < DIM
        tl.store(target + at, tl.load(source + at, mask=inside), mask=inside)

    def attention(q, k, v):
        out = textbook(q, k, v).contiguous()
        result = torch.empty_like(out)
        copy[(out.numel() // out.shape[-1],)](out, result, out.shape[-1])
        return result

    if not torch.cuda.is_available():
        backend = load(attention, conventions={"layout": "bhsd", "interpreted": "yes"})
        assert_statuses(backend, passes="dim=32,q_len=2", unsupported="dim=128,q_len=2")


class Misspelt(attncheck.Backend):
    features = ("dense", "casual")


def test_a_misspelt_declaration_is_an_error():
    with pytest.raises(UsageError, match=r"Misspelt\.features.*'casual'.*'causal'"):
        load_backend(BackendSpec.parse(f"{__file__}:Misspelt"), torch.device("cpu"))


def test_python_values_of_axes_mean_what_they_say():
    assert Case(causal=False, mask=False, bias=None, window=None, dtype=torch.float16) == Case(dtype="fp16")
    assert Case(causal=True) == Case().replace(causal=True) == Case(causal="top_left")
    with pytest.raises(UsageError, match="causal"):
        Case(causal="bottom")


def test_a_size_limit_does_not_weaken_the_mask_check():
    def loses_a_key(q, k, v, call):
        scores = scores_of(q, k, call)
        scores[..., 8] = -torch.inf
        return scores.softmax(-1) @ v

    backend = Simple(loses_a_key)
    backend.max_scores = 2**20
    assert outcome_of(backend, "q_len=2,kv_len=512,dim=8", "mask").status == "fail"
