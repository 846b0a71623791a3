"""The reference against things that share no code with it: a naive version under autograd, mpmath, closed forms."""

import itertools
import math
import random

import mpmath
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from attncheck import ref
from attncheck.cases import Case
from attncheck.inputs import Problem, build_problem

F64 = torch.float64


def sees(p, b, h, i, j):
    """Whether query i sees key j, and how far the key is from its diagonal: in words, one pair at a time."""
    queries = p.q.shape[1] if p.q_lens is None else p.q_lens[b]
    keys = p.k.shape[1] if p.kv_lens is None else p.kv_lens[b]
    diagonal = i if p.causal == "top_left" else i + keys - queries
    hidden = (
        i >= queries
        or j >= keys
        or (p.causal != "none" and j > diagonal)
        or 0 <= p.window[0] < diagonal - j
        or 0 <= p.window[1] < j - diagonal
        or (p.chunk and math.floor(j / p.chunk) != math.floor(diagonal / p.chunk))
    )
    return not hidden, abs(diagonal - j)


def geometry(p):
    pairs = [sees(p, *index) for index in itertools.product(*map(range, p.shape))]
    visible, distance = torch.tensor(pairs, dtype=F64).view(*p.shape, 2).unbind(-1)
    visible = visible.bool() if p.mask is None else visible.bool() & p.mask
    return visible if p.bias is None else visible & ~p.bias.isneginf(), distance


def naive(p):
    given = {"dq": p.q, "dk": p.k, "dv": p.v, "dbias": p.bias, "dsinks": p.sinks}
    x = {name: t.detach().double().requires_grad_() for name, t in given.items() if t is not None}
    k, v = (x[name].repeat_interleave(p.q.shape[2] // p.k.shape[2], 2) for name in ("dk", "dv"))
    visible, distance = geometry(p)
    s = torch.einsum("bihd,bjhd->bhij", x["dq"], k) * (1 / math.sqrt(k.shape[3]) if p.scale is None else p.scale)
    if p.softcap:
        s = p.softcap * (s / p.softcap).tanh()
    if p.bias is not None:
        s = s + x["dbias"]
    if p.alibi is not None:
        s = s - p.alibi[..., None, None].double() * distance
    weights = torch.where(visible, s, -math.inf).exp()
    total = weights.sum(-1) + (0 if p.sinks is None else x["dsinks"].exp()[:, None])
    probabilities = weights / torch.where(total > 0, total, 1)[..., None]
    if p.keep is not None:
        probabilities = probabilities * p.keep / (1 - p.dropout)
    out = torch.einsum("bhij,bjhd->bihd", probabilities, v)
    if not p.bias_grad:
        x.pop("dbias", None)
    gradients = torch.autograd.grad(out, list(x.values()), p.do.double())
    return {"out": out.detach(), "lse": total.detach().log(), **dict(zip(x, gradients, strict=True))}


def random_problem(seed, dtype=F64):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    pick = rng.choice

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=F64).to(dtype)

    def sometimes(make):
        return make() if rng.random() < 0.4 else None

    def size(largest):
        return 0 if rng.random() < 0.03 else rng.randint(1, largest)

    batch, q_len, kv_len, kv_heads, dim, v_dim = size(3), size(9), size(11), pick([1, 2]), pick([1, 4]), pick([3, 4])
    heads = kv_heads * pick([1, 2, 3])
    shape = batch, heads, q_len, kv_len

    def broadcast():
        return normal(*(pick([n, n, 1]) for n in shape))

    bias = sometimes(lambda: (x := broadcast()).masked_fill(x < pick([-9, -0.5]), -math.inf))
    keep = sometimes(lambda: normal(*shape) > -0.5)
    return Problem(
        q=normal(batch, q_len, heads, dim),
        k=normal(batch, kv_len, kv_heads, dim),
        v=normal(batch, kv_len, kv_heads, v_dim),
        do=normal(batch, q_len, heads, v_dim),
        dtype=dtype,
        q_lens=sometimes(lambda: tuple(rng.randint(0, q_len) for _ in range(batch)) or None),
        kv_lens=sometimes(lambda: tuple(rng.randint(0, kv_len) for _ in range(batch)) or None),
        causal=pick(["none", "top_left", "bottom_right"]),
        window=sometimes(lambda: (pick([-1, 0, 1, 4, 20]), pick([-1, 0, 2, 20]))) or (-1, -1),
        chunk=pick([0, 0, 0, 1, 3, 4]),
        mask=sometimes(lambda: broadcast() > -0.7),
        scale=pick([None, None, 0.7, -0.3, 0.0]),
        softcap=pick([0.0, 1.5]),
        bias=bias,
        bias_grad=bias is not None and rng.random() < 0.8,
        alibi=sometimes(lambda: normal(*pick([(heads,), (batch, heads)])).abs().float()),
        sinks=sometimes(lambda: normal(heads).float()),
        dropout=0.0 if keep is None else 0.3,
        keep=keep,
    )


def force_blocks(monkeypatch, scores, rows):
    monkeypatch.setitem(ref.BLOCK_SCORES, "cpu", scores)
    monkeypatch.setattr(ref, "_MIN_ROWS", rows)


@pytest.mark.parametrize(("scores", "rows"), [(1, 1), (1, 2), (64, 3), (700, 1), (2**18, 16)])
def test_truth_and_baseline_match_autograd_on_a_naive_version(monkeypatch, scores, rows):
    force_blocks(monkeypatch, scores, rows)
    seen = set()
    for seed in range(scores * 100 + rows * 10_000, scores * 100 + rows * 10_000 + 70):
        problem = random_problem(seed, torch.float32)
        expected, visible = naive(problem), geometry(problem)[0]
        torch.testing.assert_close(ref.truth(problem).tensors(), expected, rtol=1e-11, atol=1e-11)
        torch.testing.assert_close(ref.baseline(problem).tensors(), expected, rtol=1e-4, atol=1e-4, check_dtype=False)
        assert torch.equal(ref.visibility(problem), visible)
        assert torch.equal(ref.rows_with_keys(problem), visible.any(-1))
        seen |= expected.keys() | {"dead" if not visible.any(-1).all() else "live" if visible.numel() else "empty"}
    assert seen >= {"dbias", "dsinks", "dead", "live"}


@pytest.mark.parametrize("axes", list(itertools.product([False, True], repeat=4)))
def test_bias_gradient_in_each_broadcast_shape(monkeypatch, axes):
    force_blocks(monkeypatch, 1, 2)
    problem = build_problem(Case(batch=2, q_len=5, kv_len=7, heads=4, kv_heads=2, dim=3, window=(2, 1), softcap=2.0))
    shape = [size if full else 1 for size, full in zip(problem.shape, axes, strict=True)]
    bias = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    problem = problem.replace(bias=bias.masked_fill(bias < -1, -math.inf), bias_grad=True)
    torch.testing.assert_close(ref.truth(problem).tensors(), naive(problem), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("empty", ["batch", "q_len", "kv_len"])
@pytest.mark.parametrize("sinks", [False, True])
def test_empty_tensors(empty, sinks):
    case = Case(batch=2, q_len=3, kv_len=4, heads=2, dim=4, bias="bhqk", bias_grad=True, sinks=sinks)
    problem = build_problem(case.replace(**{empty: 0}))
    for reference in (ref.truth, ref.baseline):
        torch.testing.assert_close(reference(problem).tensors(), naive(problem), check_dtype=False)


@pytest.mark.parametrize("values", ["normal", "large", "negative"])
def test_truth_matches_mpmath(values):
    """Gradients come from differentiating numerically at 60 digits, so no formula for them is shared."""
    cap = 3.0 if values == "normal" else 0.0
    case = Case(q_len=4, kv_len=5, dim=2, causal="bottom_right", bias="bhqk", bias_grad=True, softcap=cap, sinks=True)
    problem = build_problem(case.replace(values=values, scale=0.75))
    got = ref.truth(problem).tensors()
    inputs = {"dq": problem.q, "dk": problem.k, "dv": problem.v, "dbias": problem.bias, "dsinks": problem.sinks[None]}
    matrices = {name: mpmath.matrix(x.reshape(-1, x.shape[-1]).tolist()) for name, x in inputs.items()}
    do = problem.do.flatten().tolist()

    def forward(dq, dk, dv, dbias, dsinks):
        raw, out, lse = dq * dk.T * 0.75, [], []
        for i in range(4):
            capped = [cap * mpmath.tanh(raw[i, j] / cap) if cap else raw[i, j] for j in range(i + 2)]
            weights = [mpmath.exp(score + dbias[i, j]) for j, score in enumerate(capped)]
            total = sum(weights) + mpmath.exp(dsinks[0])
            out += [sum(w * dv[j, d] for j, w in enumerate(weights)) / total for d in range(2)]
            lse.append(mpmath.log(total))
        return out, lse

    def slope(name, index):
        moved, step = matrices[name].copy(), mpmath.mpf(10) ** -25
        moved[index] += step
        return (mpmath.fdot(forward(**matrices | {name: moved})[0], do) - mpmath.fdot(expected["out"], do)) / step

    with mpmath.workdps(60):
        expected = dict(zip(("out", "lse"), forward(**matrices), strict=True))
        for name, x in matrices.items():
            expected[name] = [slope(name, index) for index in itertools.product(range(x.rows), range(x.cols))]
    for name, numbers in expected.items():
        exact = torch.tensor([float(number) for number in numbers], dtype=F64)
        # A score of 16,384 has an ulp of 4e-12, and q and k carry it into their gradients times 128.
        tolerance = 1e-13 if values == "normal" else 1e-9
        torch.testing.assert_close(got[name].flatten(), exact, rtol=tolerance, atol=tolerance)


def test_zero_scale_gives_running_means_and_log_counts():
    problem = build_problem(Case(q_len=600, kv_len=600, dim=4, causal="top_left", scale=0.0))
    got, counts = ref.truth(problem), torch.arange(1, 601, dtype=F64)
    torch.testing.assert_close(got.out, problem.v.double().cumsum(1) / counts[:, None, None])
    torch.testing.assert_close(got.lse[0, 0], counts.log())
    torch.testing.assert_close(got.dv, (problem.do / counts[:, None, None]).flip(1).cumsum(1).flip(1))
    assert not got.dq.any()


def test_one_visible_key_is_copied():
    problem = build_problem(Case(q_len=40, kv_len=50, dim=8, window=(0, 0)))
    got = ref.truth(problem)
    assert torch.equal(got.out, problem.v[:, 10:].double())
    assert torch.equal(got.dv[:, 10:], problem.do.double())
    assert got.dq.abs().max() < 1e-14


def test_alibi_alone_gives_a_geometric_series():
    problem = build_problem(Case(q_len=1, kv_len=30, dim=4, scale=0.0, alibi="head"))
    ratio = math.exp(-problem.alibi.item())
    assert ref.truth(problem).lse.item() == pytest.approx(math.log((1 - ratio**30) / (1 - ratio)), rel=1e-13)


@pytest.mark.parametrize("reference", [ref.truth, ref.baseline])
def test_rows_without_keys_give_zero(reference):
    got = reference(build_problem(Case(q_len=40, kv_len=7, dim=4, causal="bottom_right")))
    assert not got.out[:, :33].any()
    assert not got.dq[:, :33].any()
    assert got.lse[..., :33].isneginf().all()
    assert all(x.isfinite().all() for x in (got.out, got.lse[..., 33:], got.dq, got.dk, got.dv))


@pytest.mark.parametrize("reference", [ref.truth, ref.baseline])
@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "alibi", "sinks", "do"])
def test_nan_in_an_input_is_never_turned_into_a_number(reference, name):
    problem = build_problem(Case(q_len=6, kv_len=6, dim=4, causal="top_left", bias="bhqk", alibi="head", sinks=True))
    poisoned = getattr(problem, name).clone()
    poisoned.view(-1)[0] = math.nan
    got = reference(problem.replace(**{name: poisoned}))
    assert got.out[0, 0, 0, 0].isnan() == (name != "do")
    assert got.dq[0, 0].isnan().all()


@pytest.mark.parametrize("reference", [ref.truth, ref.baseline])
def test_rows_past_a_sequence_s_end_are_never_read(reference):
    problem = build_problem(Case(batch=3, q_len=9, kv_len=12, dim=4, storage="packed"))
    used = dict.fromkeys(("q", "do"), problem.used_queries()) | dict.fromkeys("kv", problem.used_keys())
    poisoned = {n: getattr(problem, n).masked_fill(~rows[..., None, None], math.nan) for n, rows in used.items()}
    assert all(x.isnan().any() for x in poisoned.values())
    torch.testing.assert_close(reference(problem.replace(**poisoned)).tensors(), reference(problem).tensors())


@pytest.mark.parametrize(
    ("axes", "share"),
    [
        ({}, 1.0),
        ({"causal": "top_left"}, 0.52),
        ({"window": (64, 64)}, 0.05),
        ({"chunk": 128}, 0.04),
        ({"causal": "bottom_right", "kv_len": 512}, 0.13),
    ],
)
def test_hidden_blocks_are_skipped(axes, share):
    problem = build_problem(Case(q_len=4096, kv_len=4096, dim=1).replace(**axes))
    visited = sum((b.rows.stop - b.rows.start) * (b.keys.stop - b.keys.start) for b in ref.blocks(problem))
    assert 0 < visited <= share * math.prod(problem.shape)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, torch.Tensor):
                self.elements = max(self.elements, x.untyped_storage().nbytes() // x.element_size())
        return result


@pytest.mark.parametrize("reference", [ref.truth, ref.baseline, ref.rows_with_keys])
def test_no_tensor_grows_with_both_lengths(monkeypatch, reference):
    force_blocks(monkeypatch, 1, 16)
    options = "causal=bottom_right,alibi=head,softcap=5,sinks=true,bias=b11k,bias_grad=true,mask=padding"

    def largest(length):
        problem = build_problem(Case.parse(f"q_len={length},kv_len={length},dim=2,storage=padded,{options}"))
        with LargestTensor() as watch:
            reference(problem)
        return watch.elements

    assert 0 < largest(256) <= 4 * largest(64) < 256**2 / 8


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("causal", ["none", "top_left"])
def test_baseline_is_textbook_half_precision_pytorch(dtype, causal):
    problem = build_problem(Case(dtype, batch=2, q_len=48, kv_len=48, heads=2, dim=24, causal=causal))
    q, k, v = (x.transpose(1, 2).clone().requires_grad_() for x in (problem.q, problem.k, problem.v))
    scores = (q @ k.mT) * 24**-0.5
    if causal != "none":
        scores = scores.masked_fill(torch.ones(48, 48, dtype=torch.bool).triu(1), -math.inf)
    out = scores.softmax(-1) @ v
    textbook = (out, *torch.autograd.grad(out, (q, k, v), problem.do.transpose(1, 2)))
    got, exact = ref.baseline(problem).tensors(), ref.truth(problem).tensors()
    for name, x in zip(("out", "dq", "dk", "dv"), textbook, strict=True):
        expected = x.detach().transpose(1, 2).float()
        # Only the order of the sums inside a product differs, which now and then moves a last bit.
        assert (got[name] == expected).float().mean() > 0.95
        assert (got[name] - expected).norm() < 0.25 * (expected - exact[name]).norm()


def precision_state():
    def read(getter):
        try:
            return getter()
        except RuntimeError:
            return "the two APIs disagree"

    cuda = torch.backends.cuda.matmul
    older = read(lambda: cuda.allow_tf32), read(torch.get_float32_matmul_precision)
    return cuda.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision, *older


LESS_PRECISION = {
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "cuda": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "mkldnn": lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
    "global": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


@pytest.fixture
def default_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    for switch in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        switch.fp32_precision = "none"


@pytest.mark.usefixtures("default_precision")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("how", LESS_PRECISION)
def test_true_float32_undoes_each_way_to_lose_precision(how, device):
    problem = build_problem(Case(dim=64), device)
    expected = ref.baseline(problem).tensors()
    LESS_PRECISION[how]()
    before = precision_state()
    with ref.true_float32():
        assert precision_state() == ("ieee", "ieee", False, "highest")
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        torch.testing.assert_close(ref.baseline(problem).tensors(), expected, rtol=0, atol=0)
    assert precision_state() == before


@pytest.mark.usefixtures("default_precision")
def test_true_float32_leaves_an_inherited_setting_inherited():
    LESS_PRECISION["global"]()
    with ref.true_float32():
        pass
    torch.backends.fp32_precision = "ieee"
    assert precision_state()[:2] == ("ieee", "ieee")
