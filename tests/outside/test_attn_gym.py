"""The truth and the budget agree with attn-gym's gather attention, and with its functions under FlexAttention."""

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from attncheck import assert_attention_close, ref
from attncheck.cases import Case
from attncheck.inputs import build_problem

gather = pytest.importorskip("attn_gym.sparse.gather_attn")
masks, mods = pytest.importorskip("attn_gym.masks"), pytest.importorskip("attn_gym.mods")
pytestmark = pytest.mark.filterwarnings(
    "error:assert_attention_close", "ignore:flex_attention called without", "ignore:There is a performance drop"
)

HEADS, LENGTH = 4, 64


@pytest.mark.parametrize("holes", ["end", "rows"])
@pytest.mark.parametrize("axes", ["kv_heads=1,sinks=true", "list_order=repeats,scale=0.3", "topk=70"])
def test_gather_attention_in_float64_with_its_gradients(axes, holes):
    plain = "dtype=fp64,batch=2,q_len=20,kv_len=50,heads=4,dim=16,shared_kv=true,index_lists=shared"
    problem = build_problem(Case.parse(f"{plain},list_holes={holes},{axes}"))
    q, kv = (x.transpose(1, 2).clone().requires_grad_() for x in (problem.q, problem.k))
    sinks = None if problem.sinks is None else problem.sinks.double().requires_grad_()
    options = {"sliding_window_size": 0, "scale": problem.scale, "return_aux": gather.AuxRequest(lse=True)}
    unseen = kv.new_zeros(*kv.shape[:2], *q.shape[2:])
    out, aux = gather.gather_attn(q, unseen, kv, problem.index_lists[:, :, 0], sinks, impl="reference", **options)
    out.backward(problem.do.transpose(1, 2))
    theirs = {name: x.transpose(1, 2) for name, x in (("out", out), ("dq", q.grad), ("dk", kv.grad))}
    theirs |= {"lse": aux.lse} | ({} if sinks is None else {"dsinks": sinks.grad})
    torch.testing.assert_close(ref.truth(problem).tensors(), theirs, rtol=1e-10, atol=1e-12)


def random(*shape):
    return torch.randn(shape, generator=torch.manual_seed(sum(shape)))


def distances():
    return mods.shortest_path_distances(random(2, LENGTH, LENGTH) > 1.5, 5)


SCORE_MODS = {
    "alibi": lambda: mods.generate_alibi_bias(HEADS),
    "softcap": lambda: mods.generate_tanh_softcap(5),
    "approximate softcap": lambda: mods.generate_tanh_softcap(30, approx=True),
    "sandwich": lambda: mods.generate_sandwich_bias(HEADS, LENGTH),
    "graphormer": lambda: mods.generate_graphormer_spatial_bias(random(HEADS, 7), distances()),
    "gelu": lambda: mods.generate_activation_score_mod(),
    "relu": lambda: mods.generate_activation_score_mod(torch.relu),
    "sigmoid": lambda: mods.generate_activation_score_mod(torch.sigmoid),
    "MLA's RoPE part": lambda: mods.generate_mla_rope_score_mod(
        random(2, HEADS, LENGTH, 8), random(2, 1, LENGTH, 8), HEADS, 0.2
    ),
}
MASK_MODS = {
    "causal": lambda: masks.causal_mask,
    "sliding window": lambda: masks.generate_sliding_window(9),
    "dilated window": lambda: masks.generate_dilated_sliding_window(12, 3),
    "global window": lambda: masks.generate_global_sliding_window(5, random(LENGTH) > 1),
    "prefix": lambda: masks.generate_prefix_lm_mask(20),
    "documents": lambda: masks.generate_doc_mask_mod(masks.causal_mask, torch.tensor([0, 5, 40, LENGTH])),
    "block diffusion": lambda: masks.generate_block_diffusion_mask(LENGTH // 2, 4),
    "neighbourhood": lambda: masks.generate_natten(8, 8, 3, 3),
    "batchified": lambda: masks.batchify_mask_mod(masks.causal_mask, 16),
    "tree training": lambda: masks.generate_jetspec_training_mask_mod(16, 8),
}
FUNCTIONS = [
    pytest.param(keyword, make, id=name)
    for keyword, table in (("score_mod", SCORE_MODS), ("mask_mod", MASK_MODS))
    for name, make in table.items()
]


def inputs(dtype, gain):
    return [x.to(dtype) for x in random(4, 2, HEADS, LENGTH, 32) * gain]


@pytest.mark.parametrize(("keyword", "make"), FUNCTIONS)
def test_eager_flex_attention_conforms_with_the_function_and_not_without(keyword, make):
    function = make()
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        q, k, v, _ = inputs(dtype, 2)
        option = {"score_mod": function}
        if keyword == "mask_mod":
            option = {"block_mask": create_block_mask(function, 2, HEADS, LENGTH, LENGTH, "cpu")}
        torch.compiler.reset()
        out, aux = flex_attention(q, k, v, **option, return_aux=AuxRequest(lse=True))
        assert_attention_close(out, q, k, v, layout="bhsd", lse=aux.lse, **{keyword: function})
        if dtype == torch.float32:
            with pytest.raises(AssertionError):
                assert_attention_close(out, q, k, v, layout="bhsd")


@pytest.mark.parametrize("gain", [1, 3])
@pytest.mark.parametrize(("keyword", "make"), FUNCTIONS)
def test_the_gradients_of_autograd_conform(keyword, make, gain):
    """FlexAttention has no backward on a CPU, so this is its arithmetic: float32 scores, with P rounded."""
    function, index = make(), torch.cartesian_prod(*map(torch.arange, (2, HEADS, LENGTH, LENGTH))).unbind(1)
    for dtype in (torch.float32, torch.bfloat16):
        q, k, v, do = inputs(dtype, gain)
        scores = q.requires_grad_().float() @ k.requires_grad_().float().mT * 32**-0.5
        if keyword == "score_mod":
            scores = torch.vmap(function)(scores.flatten(), *index).view(scores.shape)
        else:
            scores = scores.where(torch.vmap(function)(*index).view(scores.shape), -torch.inf)
        out = scores.softmax(-1).to(dtype) @ v.requires_grad_()
        grads = dict(zip(("dq", "dk", "dv"), torch.autograd.grad(out, (q, k, v), do), strict=True))
        assert_attention_close(out, q, k, v, layout="bhsd", do=do, **grads, **{keyword: function})


def test_a_tree_is_the_mask_of_jetspec():
    tree = masks.build_tree_ancestor_matrix([-1, 0, 0, 1, 1, 2, 5], "cpu")
    q, k, v, _ = inputs(torch.float32, 1)
    block_mask = create_block_mask(
        masks.generate_jetspec_tree_causal_mask_mod(LENGTH - 7, tree), 2, HEADS, 7, LENGTH, "cpu"
    )
    out = flex_attention(q[:, :, :7], k, v, block_mask=block_mask)
    assert_attention_close(out, q[:, :, :7], k, v, layout="bhsd", tree=tree.bool())
