"""Shared K and V, index lists, trees and append, judged by attncheck's own checks."""

import pytest
import torch
from kit import cli, named, outcome, results_in

from attncheck.cases import Case
from attncheck.kernels import attention

MLA = "dtype=bf16,dim=576,v_dim=512,shared_kv=true,scale=0.1352,kv_heads=1,storage=paged"
SMALL = "batch=2,heads=2,kv_heads=1,lengths=extend"
TOKENS = "index_lists=shared,topk=40,list_order=repeats,list_holes=rows,list_invalid=past"
BLOCKS = "index_lists=kv_head,topk=2,list_block=24,list_order=future,causal=bottom_right"

CASES = {
    "mla": (f"{MLA},heads=20,q_len=1,kv_len=70,splits=2,sinks=true", "lse"),
    "pages of a size that is not compiled in": (f"{MLA},batch=2,heads=2,q_len=1,kv_len=70,page_size=24", "forward"),
    "token lists": (f"{MLA},{TOKENS},heads=3,q_len=2,kv_len=50", "bounds"),
    "block lists": (f"{BLOCKS},heads=2,q_len=1,kv_len=100,dim=20,softcap=5,splits=2", "forward"),
    "more heads than a tile": ("index_lists=shared,heads=18,kv_heads=1,q_len=2,kv_len=30,alibi=head", "forward"),
    "tree": (f"{SMALL},dtype=fp16,dim=64,q_len=9,kv_len=70,storage=packed_paged,tree=random", "forward"),
    "append": (f"{SMALL},dim=72,q_len=3,kv_len=20,storage=indexed,append=true,rope=halves", "append"),
    "left padding": (f"{SMALL},q_len=2,kv_len=20,storage=left_padded,append=true", "forward"),
    "rope in the tail": (f"{MLA},heads=2,q_len=2,kv_len=9,lengths=extend,append=true,rope=interleaved", "forward"),
}


@pytest.mark.parametrize("name", CASES)
def test_conforms_across_tiles(name, device, gpu_tiles):
    result = outcome(named("triton", device), *CASES[name])
    assert result.status == "pass", result.reason


def test_the_append_op_declares_what_it_writes(device):
    q, k, v, new = (torch.randn(1, length, 1, 8, device=device) for length in (1, 4, 4, 1))
    lengths, angles = torch.tensor([3], dtype=torch.int32, device=device), torch.rand(4, 4, device=device)

    def step(k, v):
        return attention(q, k, v, k_new=new, v_new=-new, kv_lens=lengths, rotary_cos=angles, rotary_sin=angles)

    traced = k.clone(), v.clone()
    out = torch.compile(step, fullgraph=True, backend="aot_eager")(*traced)
    torch.testing.assert_close((out, *traced), (step(k, v), k, v), atol=0, rtol=0)
    assert torch.equal(v[:, 2:3], -new)


def test_a_backward_pass_is_refused(device):
    q = torch.randn(1, 2, 1, 8, device=device, requires_grad=True)
    with pytest.raises(ValueError, match="forward only"):
        attention(q, q, q, shared_kv=True).sum().backward()


@pytest.mark.parametrize("other", ["dtype=e4m3", "dtype=bf16,storage=paged,cache=fp8", "dropout=0.1"])
def test_the_adapter_declines_what_the_decode_kernel_lacks(other):
    backend = named("triton")
    assert not backend.unsupported(Case.parse(other))
    assert backend.unsupported(Case.parse(f"{other},tree=binary"))


@pytest.mark.gpu
def test_passes_the_serving_suite(tmp_path):
    run = cli("run", "--backend", "triton", "--config", "serving", "--out", "run", cwd=tmp_path, timeout=1800)
    assert run.returncode == 0, run.stdout
    passed = " ".join(result["case"] for result in results_in(tmp_path / "run") if result["status"] == "pass")
    assert all(f"{axis}=" in passed for axis in ("shared_kv", "index_lists", "list_block", "tree", "append", "rope"))
