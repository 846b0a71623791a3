"""The checks that need a GPU."""

import pytest
import torch
from kit import Simple, outcome, scores_of

CASE = "dtype=bf16,batch=2,heads=2,dim=64"


def attention(q, k, v, call):
    return (scores_of(q, k, call).softmax(-1) @ v.float()).to(q.dtype)


def on_default_stream(q, k, v, call):
    with torch.cuda.stream(torch.cuda.default_stream()):
        return attention(q, k, v, call)


def caching_v():
    cache = {}
    return lambda q, k, v, call: attention(q, k, cache.setdefault(id(call.case), {}).setdefault(call, v.clone()), call)


def uncleared(q, k, v, call):
    torch.zeros_like(q)  # the block that the next line gets, in an ordinary call
    return torch.empty_like(q).add_(attention(q, k, v, call))


def overrunning(q, k, v, call):
    out = torch.empty_like(q)
    beyond = torch._C._construct_storage_from_data_pointer(out.data_ptr() + out.nbytes, out.device, 16)
    if call.q.storage_offset():  # only between guard bands, where the neighbour is the harness's own
        torch.empty(0, dtype=torch.uint8, device=out.device).set_(beyond).zero_()
    return out.copy_(attention(q, k, v, call))


def on_gpu(function):
    backend = Simple(function)
    backend.device = torch.device("cuda")
    return backend


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("check", "faulty"),
    [("stream", on_default_stream), ("graph", caching_v()), ("bounds", uncleared), ("bounds", overrunning)],
)
def test_a_right_kernel_passes_and_a_faulty_one_does_not(check, faulty):
    assert outcome(on_gpu(attention), CASE, check).status == "pass"
    assert outcome(on_gpu(faulty), CASE, check).status == "fail"


@pytest.mark.parametrize("check", ["stream", "graph"])
def test_they_are_skipped_on_a_cpu(check):
    assert outcome(Simple(attention), CASE, check).reason == "needs a GPU"
