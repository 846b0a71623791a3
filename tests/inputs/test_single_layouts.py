"""`layout_of` gives one tensor a layout, and offsets past 2^31 are then crossed by data that is in use."""

import pytest
from backends.function_support import case_of

from attncheck.inputs import build_problem, store

NAMES = {"q": ["q"], "k": ["k"], "v": ["v"], "kv": ["k", "v"], "out": ["out_buffer"], "mask": ["mask"]}
NAMES |= {"table": ["page_table", "index_lists"]}


def stored(axes):
    case = case_of(f"dtype=bf16,batch=3,kv_len=40,{axes}")
    return store(build_problem(case), case)


@pytest.mark.parametrize("tensor", NAMES)
def test_only_the_named_tensor_has_the_layout(tensor):
    plain = "storage=paged,mask=random,index_lists=shared"
    call, usual = stored(f"{plain},layout=sliced,layout_of={tensor}"), stored(plain)
    assert [name for name, x in call.tensors().items() if not x.is_contiguous()] == sorted(
        NAMES[tensor], key=list(call.tensors()).index
    )
    assert all(x.equal(getattr(call, name)) for name, x in usual.tensors().items())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("storage", "layout"), [("paged", "huge_batch"), ("gappy", "huge_seq")])
def test_a_row_in_use_lies_past_2_to_the_31(storage, layout, seed):
    call = stored(f"storage={storage},layout={layout},layout_of=kv,seed={seed}")
    last = call.rows[1].taken().nonzero()[-1][storage == "gappy"]
    assert last * call.k.stride(0) >= 2**31 and last * call.v.stride(0) >= 2**31
