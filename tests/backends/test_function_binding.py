"""Parameters, declarations, refusals and reproducers of bare functions."""

import functools
import pickle
import re
import sys
import textwrap
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from backends import function_kernels as kernels
from backends.function_kernels import core, t
from backends.function_support import assert_statuses, case_of, load, outcome

import attncheck
from attncheck.backends.function.roles import ROLE_OF_NAME
from attncheck.backends.registry import load_backend
from attncheck.backends.spec import BackendSpec
from attncheck.checks import Trial
from attncheck.errors import UsageError
from attncheck.loading import load_object

GUIDE = Path(__file__).parents[2] / "docs" / "your-kernel.md"


def tuned(q, k, v, tile, mode="fast", **rest):
    assert tile == 32 and rest in ({}, {"extra": 1})
    return core(q, k, v)[0]


def test_unknown_required_parameter_names_the_arg_to_add():
    with pytest.raises(UsageError, match="--arg tile=VALUE"):
        load(tuned)
    backend = load(tuned, args={"tile": 32, "extra": 1})
    assert_statuses(backend, passes="", unsupported="scale=0.3")
    assert "Untested parameters: mode." in backend.notes()[-1]


def test_function_that_cannot_be_called_shows_its_own_error():
    with pytest.raises(UsageError, match=r"(?s)AssertionError: .* == 32.*--arg mode=VALUE"):
        load(attncheck.backend(layout="bhsd", dtypes="fp32", dims=16)(tuned), args={"tile": 1})


def misspelt(q, k, v):
    return partial(core)(q, k, v)  # noqa: F821


def placeholder(q, k, v):
    raise NotImplementedError


def on_the_gpu_only(q, k, v):
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)[0]


@pytest.mark.parametrize(
    ("function", "words"),
    [(misspelt, "not at fault"), (placeholder, "may be a placeholder"), (on_the_gpu_only, "Run it on a GPU")],
)
def test_an_error_that_no_call_avoids_is_not_answered_with_declarations(function, words):
    with pytest.raises(UsageError, match=rf"(?s)test_function_binding.py:\d+.*{words}") as caught:
        load(attncheck.backend(layout="bhsd", dtypes="fp32", dims=16)(function))
    assert "Declare" not in str(caught.value)


def test_the_wrapper_for_a_class_gives_the_constructor_its_arguments():
    class Layer(torch.nn.Module):
        def __init__(self, num_heads, flavour: str):
            super().__init__()

        def forward(self, q, k, v):
            return core(q, k, v)[0]

    with pytest.raises(UsageError, match=r"Layer\(num_heads=num_heads, flavour=flavour\)\(q=q, k=k, v=v\)"):
        load(Layer)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (kernels.flash, {"args": {"softcapp": 1}}, "did you mean 'softcap'"),
        (lambda x: x, {}, "no parameter for k"),
        (3, {}, "not a function"),
        (kernels.Tiled.forward, {}, "its apply"),
        (kernels.bhsd, {"autotune": "evry"}, "did you mean 'every'"),
        (kernels.bhsd, {"conventions": {"out_item": "; print(1)"}}, "recorded convention"),
        (torch.nn.MultiheadAttention(64, 2), {}, "has weights"),
    ],
)
def test_bad_target_is_a_usage_error(target, options, message):
    with pytest.raises(UsageError, match=message):
        load(target, **options)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"layuot": "bshd"}, "did you mean 'layout'"),
        ({"layout": "bssd"}, "unknown layout"),
        ({"dtypes": ["bf61"]}, "did you mean 'bf16'"),
        ({"causal": True}, "top_left"),
        ({"assume": "kv_length=1"}, "did you mean 'kv_len'"),
        ({"precision": "fuzed"}, "did you mean 'fused'"),
        ({"names": {"t": "scael"}}, "did you mean 'scale'"),
        ({"dead_lse": float("nan")}, "expected numbers"),
        ({"backward": "yes"}, "expected a function"),
    ],
)
def test_decorator_validates_at_once(declared, message):
    with pytest.raises(UsageError, match=message):
        attncheck.backend(**declared)


def test_decorated_function_is_callable_picklable_and_declared():
    @attncheck.backend(
        dtypes=[torch.float32], dims=[16, 32], assume="kv_len%3=0", precision="fused", names={"c": "scale"}
    )
    def mine(q, k, v, c):
        assert q.shape[-1] != 32 and q.shape[1] == k.shape[1]
        return core(q, k, v, scale=c)[0]

    x = torch.ones(1, 1, 2, 16)
    assert torch.equal(mine(x, x, x, 1.0), x)
    backend = load(pickle.loads(cloudpickle.dumps(mine)))
    assert backend.precision == "fused"
    # The refusal of groups is about nothing that was declared; that of dim=32 breaks the declaration.
    assert_statuses(backend, passes="scale=0.3", unsupported="dtype=fp16;dim=8;kv_len=8;kv_heads=1", error="dim=32")


def test_refusals_are_unsupported_and_accidents_are_errors():
    def picky(q, k, v):
        if q.shape[2] == 3:
            raise ValueError("three rows are too few")
        {9: 0, 128: 0, 0: 0}[q.shape[2]] / q.shape[2]
        return core(q, k, v)[0]

    backend = load(picky)
    assert outcome(backend, "q_len=3").reason == "ValueError: three rows are too few"
    assert_statuses(backend, unsupported="q_len=3;q_len=0", error="q_len=4")


def test_function_that_works_in_place_has_no_backward():
    def in_place(q, k, v):
        p = (q @ k.mT * q.shape[-1] ** -0.5).exp()
        p /= p.sum(-1, keepdim=True)
        return p @ v

    assert_statuses(load(in_place), passes=";bounds ", unsupported="backward ")


def test_recorded_conventions_are_held_without_a_call():
    calls = []

    def counted(q, k, v, is_causal=False):
        calls.append(q.shape)
        return kernels.bhsd(q, k, v, is_causal)

    recorded = load(counted).conventions()
    assert len(calls) <= 5
    calls.clear()
    held = load(counted, conventions=recorded | {"causal": "bottom_right"})
    guessed = load(counted, conventions={"probe": "crashed"})
    assert not calls
    assert_statuses(held, fails="kv_len=14,causal=bottom_right")
    assert_statuses(guessed, passes="backward kv_len=14,causal=top_left")
    assert "crashed" in guessed.notes()[0]
    assert_statuses(load(kernels.flash, conventions={"probe": "crashed"}), passes="kv_len=14,causal=bottom_right")


def test_deterministic_parameter_is_a_promise():
    def noisy(q, k, v, deterministic=False):
        q.requires_grad and q.register_hook(lambda grad: grad.nextafter(torch.randn_like(grad)))  # one ulp
        return core(q, k, v)[0]

    assert_statuses(load(noisy), passes="determinism ", fails="determinism deterministic=true")


@pytest.mark.parametrize(("factor", "status"), [(1, "passes"), (2, "fails")])
def test_separate_backward_is_judged(factor, status):
    def backward(dout, q, k, v, out, softmax_lse, dq, causal):
        assert out.shape == q.shape and softmax_lse.ndim == 3
        grads = t(*kernels.gradients(*t(dout, q, k, v), causal))
        dq += grads[0]
        return None, grads[1] * factor, grads[2]

    backend = load(attncheck.backend(backward=backward)(kernels.flash))
    assert_statuses(backend, **{status: "backward kv_len=14,causal=bottom_right,kv_heads=1"})


DECORATED = """
import attncheck
from backends.function_kernels import core, gradients

def backward(do, q, k, v, causal):
    return gradients(do, q, k, v, causal)

@attncheck.backend(backward=backward, args={"tile": 4})
def attention(q, k, v, tile, causal):
    out, lse = core(q, k, v, causal)
    return out, lse.mT * 1.4426950408889634
"""


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("flash", "window=3:1,scale=0.3"),
        ("varlen", "storage=packed"),
        ("serving", "storage=packed_paged,causal=bottom_right"),
        ("Tiled", "causal=top_left"),
        ("Layer", "mask=random"),
        ("decorated", "causal=top_left"),
    ],
)
def test_script_gives_the_same_bits_without_attncheck(name, changes, tmp_path, monkeypatch):
    text = f"{kernels.__file__}:{name}"
    if name == "decorated":
        (tmp_path / "decorated.py").write_text(DECORATED)
        text = f"{tmp_path}/decorated.py:attention"
    monkeypatch.setattr(sys, "path", list(sys.path))
    backend, case = load_backend(BackendSpec.parse(text), torch.device("cpu")), case_of(changes)
    wanted = {"return_lse": not backend.unsupported(case, lse=True), "gradients": name == "decorated"}
    source = backend.script(case, lse=wanted["return_lse"], gradients=wanted["gradients"])
    trial = Trial(backend, case)
    expected, variables = trial.execute(trial.store(**wanted)).tensors(), vars(trial.store(**wanted))

    monkeypatch.setitem(sys.modules, "attncheck", None)  # it cannot be imported
    exec(source, variables)
    assert all(torch.equal(variables[name], x) for name, x in expected.items())


def test_lambda_has_no_script():
    assert load(lambda q, k, v: core(q, k, v)[0]).script(case_of(""), lse=False, gradients=False) is None


def test_guide_lists_every_role():
    assert set(ROLE_OF_NAME.values()) <= set(re.findall(r"`(\w+)`", GUIDE.read_text()))


def on_arrays(q, k, v):
    scores = np.matmul(q, np.swapaxes(k, -1, -2)) / np.sqrt(q.shape[-1])
    weights = np.exp(scores - np.max(scores, -1, keepdims=True))
    return np.matmul(weights / np.sum(weights, -1, keepdims=True), v)


def test_numpy_function_binds_as_it_is():
    assert_statuses(load(on_arrays), passes=";dtype=fp16", unsupported="backward ;dtype=bf16;heads=4,kv_heads=2")
    assert_statuses(load(lambda q, k, v: on_arrays(np.array(q) * 2, k, v)), fails="")


class Dropping(torch.nn.Module):
    def forward(self, q, k, v):
        return torch.nn.functional.dropout(core(q, k, v)[0], 0.5, self.training)


@pytest.mark.parametrize(
    "wrap",
    [attncheck.backend(), functools.partial, lambda m: m.forward, lambda m: attncheck.backend()(functools.partial(m))],
)
def test_wrapped_module_leaves_training_mode(wrap):
    assert_statuses(load(wrap(Dropping())), passes="backward ")


def test_function_that_reads_more_of_its_module_is_given_a_wrapper_that_works():
    def sinking(module, query, key, value, attention_mask, scaling):
        scores = query @ key.mT * scaling + (0 if attention_mask is None else attention_mask)
        sinks = module.sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
        return torch.cat((scores, sinks), -1).softmax(-1)[..., :-1].to(value) @ value

    with pytest.raises(UsageError, match=r"reads module\.sinks") as caught:
        load(attncheck.backend(layout="bhsd", dtypes="fp32", dims=16)(sinking))
    names = {"sinking": sinking}
    exec(textwrap.dedent(re.search(r"  def .*\n.*\n.*", str(caught.value))[0]), names)
    assert_statuses(load(names["with_sinks"]), passes="backward sinks=true", unsupported="")


def test_compiled_function_is_warned_of_the_fallback_to_eager():
    def noted(function):
        return "recompile_limit" in " ".join(load(function, conventions={"layout": "bhsd"}).notes())

    assert noted(torch.compile(on_arrays, backend="eager")) and not noted(on_arrays)


def test_decoder_without_a_causal_flag_takes_causal_decoding():
    def decode(out, q, k, v):
        out.copy_(torch.einsum("bhk,bkhd->bhd", (torch.einsum("bhd,bkhd->bhk", q, k) / 4).softmax(-1), v))

    backend = load(attncheck.backend(dims=16)(decode))
    assert_statuses(
        backend, passes="q_len=1,causal=bottom_right", unsupported="q_len=1,causal=top_left;causal=bottom_right"
    )
    assert "one query for each sequence" in " ".join(backend.notes())


def test_guide_examples_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    blocks = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    (tmp_path / "guide.py").write_text("\n".join(blocks))
    for name in ("attention", "declared", "trainable", "Mine"):
        backend = load_backend(BackendSpec.parse(f"{tmp_path}/guide.py:{name}"), torch.device("cpu"))
        assert_statuses(backend, passes="backward dtype=bf16,dim=64,causal=top_left")
    assert callable(load_object(f"{tmp_path}/guide.py:declared"))


@pytest.mark.parametrize("name", ["eager", "sdpa"])
def test_transformers_functions(name):
    pytest.importorskip("transformers", reason="needs transformers, which attncheck does not depend on")
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.models.llama.modeling_llama import eager_attention_forward

    backend = load({"eager": eager_attention_forward, "sdpa": sdpa_attention_forward}[name])
    assert (backend.conventions()["layout"], backend.conventions()["out_layout"]) == ("bhsd", "bshd")
    assert_statuses(
        backend, passes="backward kv_heads=1,scale=0.3;backward mask=rows,dtype=fp16;bias=b1qk", unsupported="lse "
    )


def test_no_declaration_is_advised_when_memory_runs_out():
    def starved(q, k, v):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(UsageError, match="Memory ran out") as caught:
        load(starved)
    assert "Declare" not in str(caught.value)
