from kit import Simple, scores_of, search_on

from attncheck.cases import Selector
from attncheck.cases.config import load_suite
from attncheck.errors import Unsupported
from attncheck.search.top_up import extra_cases

QUICK = load_suite("quick").cases


def attention(q, k, v, call):
    return (scores_of(q, k, call).softmax(-1) @ v.float()).to(q.dtype)


def whole_tiles(q, k, v, call):
    if call.case.dtype != "fp16" or q.shape[3] != 128 or q.shape[2] != k.shape[2] or q.shape[2] % 64:
        raise Unsupported("fp16, dim 128, equal lengths in whole tiles")
    return attention(q, k, v, call)


def test_a_narrow_kernel_meets_the_suites_values_and_layouts():
    extra = extra_cases(search_on(Simple(whole_tiles)), QUICK, learn=True)
    assert all(Selector("dtype=fp16,dim=128,q_len=kv_len,q_len%64=0").matches(case) for case in extra)
    assert {"negative", "repeated", "rising", "alternating"} <= {case.values for case in extra}
    assert {"strided", "qkv", "unaligned"} <= {case.layout for case in extra}


def test_declared_limits_count_too():
    assume = "dtype=bf16,kv_len%128=0"
    extra = extra_cases(search_on(Simple(attention), assume), QUICK, learn=False)
    assert len(extra) > 50
    assert all(Selector(assume).matches(case) for case in extra)


def test_a_kernel_for_one_query_meets_them_too():
    def decode(q, k, v, call):
        if q.shape[2] != 1:
            raise Unsupported("one query")
        return attention(q, k, v, call)

    extra = extra_cases(search_on(Simple(decode)), QUICK, learn=True)
    assert {case.q_len for case in extra} == {1}
    assert {"negative", "repeated", "rising", "alternating"} <= {case.values for case in extra}
