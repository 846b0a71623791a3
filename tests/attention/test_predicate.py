"""A mask that is a function is never written out for the reference, nor for a backend that does not ask."""

from attncheck import ref
from attncheck.cases import Case
from attncheck.inputs import build_problem, store


def test_documents_at_131072_tokens_need_nothing_quadratic():
    case = Case.parse("q_len=131072,kv_len=131072,dim=8,mask=documents")
    problem = build_problem(case)
    call = store(problem, case)
    assert problem.mask is None and call.predicate is not None
    assert max(x.numel() for x in call.tensors().values()) == 131072 * 8
    assert max(block.keys.stop - block.keys.start for block in ref.blocks(problem)) <= 8192
