"""A tree mask works over paged keys, in checks, bare functions and reproducers."""

import pytest
import torch
from backends.function_support import assert_statuses, case_of, load

from attncheck.diagnose.script.reference import reference_source
from attncheck.inputs import build_problem, store
from attncheck.ref import truth

PAGED = "storage=paged,page_size=4,q_len=6,kv_len=23"


def right(q, k_cache, v_cache, block_table, kv_lens, tree=None):
    outs = []
    for b, keys in enumerate(kv_lens.tolist()):
        k, v = (x[block_table[b].long()].flatten(0, 1)[:keys].transpose(0, 1) for x in (k_cache, v_cache))
        scores = q[b].transpose(0, 1) @ k.mT * q.shape[-1] ** -0.5
        if tree is not None:
            drafts = min(keys, q.shape[1])
            scores[..., keys - drafts :].masked_fill_(~tree[b, :, q.shape[1] - drafts :], -torch.inf)
        outs.append((scores.softmax(-1).nan_to_num(0) @ v).transpose(0, 1))
    return torch.stack(outs)


def sees_its_siblings(q, k_cache, v_cache, block_table, kv_lens, tree=None):
    return right(q, k_cache, v_cache, block_table, kv_lens, tree if tree is None else torch.ones_like(tree).tril())


def test_a_draft_sees_itself_and_its_ancestors():
    tree = build_problem(case_of("tree=binary,q_len=6")).tree[0]
    assert [row.nonzero().flatten().tolist() for row in tree] == [[0], [0, 1], [0, 2], [0, 1, 3], [0, 1, 4], [0, 2, 5]]


@pytest.mark.parametrize("tree", ["random", "binary"])
def test_a_right_kernel_passes_and_a_wrong_one_fails(tree):
    case = f"{PAGED},tree={tree}"
    assert_statuses(load(right), passes=";".join(f"{check} {case}" for check in ("forward", "mask", "invariance")))
    assert_statuses(load(sees_its_siblings), passes=PAGED, fails=f"{case}; mask {case}")


def test_a_reproducer_has_the_same_truth():
    case = case_of(f"{PAGED},tree=random,batch=3")
    problem = build_problem(case)
    call = store(problem, case)
    names = vars(call) | {"torch": torch, "device": "cpu"}
    exec(reference_source(call, dead_rows_count=True), names)
    torch.testing.assert_close(names["truth"]["out"], truth(problem).out.flatten(0, 1))
