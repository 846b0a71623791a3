"""What the generators of shared K and V, index lists and append hand to a backend."""

import math

import pytest
import torch
from backends.function_support import case_of, load
from kit import named
from torch.utils._python_dispatch import TorchDispatchMode

from attncheck import fused_ref
from attncheck.budget.precision import FUSED
from attncheck.cases import Case
from attncheck.errors import UsageError
from attncheck.expected import Expected
from attncheck.inputs import build_problem, store
from attncheck.inputs.append import before_rope, new_rows
from attncheck.inputs.storage import logical_rows

LISTS = "batch=3,q_len=12,kv_len=90,heads=4,kv_heads=2,storage=paged,lengths=extend,index_lists=kv_head"
APPEND = "dtype=bf16,batch=3,q_len=5,kv_len=40,storage=paged,lengths=extend,append=true"


def made(axes, **options):
    case = case_of(axes)
    problem = build_problem(case)
    return problem, store(problem, case, **options)


def test_a_shared_v_is_a_view_through_which_k_gets_both_gradients():
    _, call = made("shared_kv=true,v_dim=8", gradients=True)
    assert call.v.data_ptr() == call.k.data_ptr() and call.v.stride() == call.k.stride()
    assert list(call.differentiable()) == ["dq", "dk"]
    (gradient,) = torch.autograd.grad(call.v.sum() + call.k.sum(), call.k)
    assert gradient[0, 0, 0].tolist() == [2] * 8 + [1] * 8


@pytest.mark.parametrize("order", ["shuffled", "sorted"])
def test_plain_lists_are_distinct_causal_and_full_up_to_their_holes(order):
    problem, _ = made(f"{LISTS},causal=bottom_right,topk=3,list_block=16,list_order={order}")
    for b, offset in enumerate(problem.offsets):
        for query, lists in enumerate(problem.index_lists[b].tolist()):
            own = (query + offset) // 16
            for entries in lists:
                valid, holes = entries[: own + 1], entries[own + 1 :]
                assert own == max(valid) and min(valid) >= 0 and len(set(valid)) == len(valid) and set(holes) <= {-1}
                assert order == "shuffled" or valid == sorted(valid)


def test_each_unusual_kind_of_list_occurs():
    def lists(axes):
        return made(f"{LISTS},lengths=full,causal=bottom_right,{axes}")[1].index_lists

    holes = lists("list_holes=anywhere") < 0
    assert holes[..., 0].any() and holes[..., :8].all(-1).any() and holes[..., -1].any() and not holes.all(-1).any()
    assert (lists("list_holes=rows") < 0).all(-1).any()
    assert (lists("list_order=repeats").sort().values.diff() == 0).any(-1).all()
    assert (lists("list_order=future")[:, 0] > 90 - 12).any()
    pool = 3 * 96 + 2 * 16
    past = lists("list_holes=anywhere,list_invalid=past")
    assert set(past[(past < 0) | (past >= 90)].tolist()) == {-1, pool, pool + 2**20}


def test_the_documented_slots_are_the_only_ones_without_nan():
    _, call = made(f"{LISTS},q_len=2,topk=5,list_holes=anywhere,list_invalid=past", guarded=True, unused=math.nan)
    lists, b, page = call.index_lists, torch.arange(3).view(-1, 1, 1, 1), call.k.shape[1]
    valid = (lists >= 0) & (lists < call.kv_lens[b])
    key = lists.where(valid, 0).long()
    slots = (call.page_table[b, key // page] * page + key % page).where(valid, lists)
    finite = call.v.flatten(0, 1).isfinite().flatten(1).all(1)
    assert finite.nonzero().flatten().tolist() == slots[valid].unique().tolist()
    assert not finite[0] and not finite[-1]


def test_lists_need_no_tensor_of_queries_by_keys():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Largest() as largest:
        problem, _ = made("batch=1,heads=1,q_len=2048,kv_len=2048,index_lists=shared,causal=true", guarded=True)
        Expected(problem.replace(do=None)).budget(FUSED)
    assert largest.elements <= 2048**2 / 8


@pytest.mark.parametrize("rope", ["none", "interleaved", "halves"])
def test_the_new_keys_are_apart_from_the_cache_and_not_yet_rotated(rope):
    plain, _ = made(APPEND)
    problem, call = made(f"{APPEND},rope={rope}", unused=-3.0)
    assert torch.equal(call.q, plain.q) and torch.equal(call.k_new, new_rows(plain, plain.k))
    assert torch.equal(before_rope(problem, "k"), plain.k)
    assert (new_rows(plain, logical_rows("k", call.k, call)) == -3).all()
    assert [keys - queries for queries, keys in call.lengths].count(0) == 1


@pytest.mark.parametrize(
    "axes",
    [
        "shared_kv=true,v_dim=32",
        "append=true",
        "append=true,storage=paged",
        "append=true,storage=padded,lengths=full,rope=halves,rope_dim=7",
        "append=true,storage=padded,lengths=full,rope=halves,shared_kv=true",
        "index_lists=shared,list_order=future",
        "storage=packed,lengths=extend,q_len=10",
    ],
)
def test_a_contradiction_is_no_case(axes):
    with pytest.raises(UsageError):
        case_of(axes)


def test_an_axis_without_effect_is_reset():
    assert Case.parse("topk=7,list_block=4,rope=halves,rope_dim=8") == Case()


@pytest.mark.parametrize(
    "axes",
    [
        "shared_kv=true",
        "index_lists=shared",
        "storage=packed,mask=random",
        "storage=packed,bias=bhqk",
        "storage=indexed",
        "storage=left_padded",
        "storage=padded,lengths=full,append=true",
    ],
)
def test_a_backend_that_does_not_list_a_feature_declines_it(axes, without_serving_features):
    case = case_of(f"dtype=bf16,{axes}")
    flex, bare = without_serving_features
    assert bare.unsupported(case)
    assert bool(flex.unsupported(case)) == (not case.shared_kv)


@pytest.fixture(scope="module")
def without_serving_features():
    def bare(q, k, v, mask=None, indices=None, cu_seqlens_q=None, cu_seqlens_k=None):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)

    return named("flex-eager"), load(bare)


@pytest.mark.parametrize("axes", ["shared_kv=true", "index_lists=shared", f"{APPEND},rope=halves"])
def test_the_fused_reference_leaves_it_to_the_plain_one(axes):
    assert fused_ref.covers(made("dtype=bf16")[0])
    assert not fused_ref.covers(made(f"dtype=bf16,{axes}")[0])
