"""Serving signatures bind as they are, and a fault in their addressing still fails."""

import functools
import re
import textwrap

import pytest
import torch
from backends import serving_kernels as kernels
from backends.function_kernels import core
from backends.function_support import assert_statuses, case_of, load
from kit import cli, results_in, write
from torch.utils.checkpoint import checkpoint

import attncheck
from attncheck.backends.function.conventions import WORDS, Conventions
from attncheck.backends.function.near_names import near_role
from attncheck.backends.registry import load_backend
from attncheck.backends.spec import BackendSpec
from attncheck.errors import UsageError
from attncheck.inputs import build_problem, store

CAUSAL = "causal=bottom_right"
PACKED = f"storage=packed,batch=3,{CAUSAL}"
PAGED = f"storage=packed_paged,batch=3,heads=4,kv_heads=2,q_len=3,kv_len=90,{CAUSAL}"
SLOTS = f"{PAGED},page_size=1"
DECODE = "storage=paged,batch=3,heads=4,kv_heads=2,q_len=1,kv_len=40"
ONE_MODEL = f"{PACKED},dtype=bf16,heads=10,kv_heads=5,dim=40"
BLOCKS = f"index_lists=kv_head,topk=2,kv_heads=2,heads=32,{CAUSAL}"
LATENT = f"{DECODE},shared_kv=true,kv_heads=1,dim=576,v_dim=512,page_size=1"
LISTS = "index_lists=shared,topk=9"
WHOLE = f"{DECODE},shared_kv=true,kv_heads=1,dim=48,index_lists=shared"
APPEND = f"storage=padded,q_len=3,kv_len=30,lengths=extend,append=true,{CAUSAL}"

# What each must pass, and what it must decline.
FORMS = {
    "starts_and_lengths": (f"{PACKED};{CAUSAL}", f"{PACKED},kv_len=12;"),
    "csr_pages": (f"{PAGED};{PAGED},causal=none,lengths=empty;{PAGED},storage=paged,page_size=5", ""),
    "request_table": (f"{DECODE},page_size=1;{DECODE},page_size=1,{CAUSAL}", f"{DECODE};{SLOTS}"),
    "side_by_side": (f"{PAGED};invariance {PAGED}", f"{PAGED},v_dim=8"),
    "words_of_16_bytes": (f"{DECODE};{DECODE},dtype=bf16,page_size=8", f"{DECODE},dim=6"),
    "extend": (
        f"{SLOTS};lse {SLOTS};{SLOTS},window=4:0;{SLOTS},dtype=e4m3,scale=0.1;{SLOTS},q_len=9,kv_len=9",
        f"{SLOTS},kv_len=2;{SLOTS},window=0:0;{SLOTS},dtype=e4m3,descale=head",
    ),
    "with_scratch": (f"{DECODE},page_size=1;{DECODE},page_size=1,splits=7,v_dim=8", DECODE),
    "grouped_with_sinks": (
        f"sinks=true,heads=4,kv_heads=2,kv_len=14,{CAUSAL};sinks=true,causal=top_left,kv_len=14,window=2:0",
        f"{CAUSAL};sinks=true",
    ),
    "drafts": (f"{PAGED},storage=paged;{PAGED},storage=paged,window=5:0", f"{PAGED},storage=paged,causal=none"),
    "one_model": (f"{ONE_MODEL};lse {ONE_MODEL}", f"{ONE_MODEL},dim=64"),
    "lists_of_lengths": (PAGED, ""),
    "by_strides": (DECODE, f"{DECODE},q_len=2"),
    "rows_of_a_cache": (f"{PAGED},storage=padded;{CAUSAL},kv_len=20", PACKED),
    "head_first_keys": (f"{PACKED},kv_heads=1,v_dim=8", PAGED),
    "listed_pages": (f"{PAGED},{BLOCKS},kv_len=400,page_size=128,list_block=128,lengths=extend", PAGED),
    "wide_groups": (f"{BLOCKS},list_block=4;{BLOCKS},list_block=4,storage=packed,lengths=full", CAUSAL),
    "latent_pages": (f"{LATENT};lse {LATENT}", f"{DECODE};{LATENT},page_size=16"),
    "latent_lists": (f"{LATENT},index_lists=shared,topk=9,list_holes=anywhere,page_size=16", LATENT),
    "lists_without_a_head": (
        "batch=2,heads=4,kv_heads=1,shared_kv=true,index_lists=shared,topk=9",
        "kv_heads=1,v_dim=8,shared_kv=true,index_lists=shared,topk=9",
    ),
    "two_head_sizes": (f"{PACKED},dim=48,v_dim=24", PACKED),
    "appending": (f"{APPEND};append {APPEND}", PAGED),
    "offsets_on_the_host": (f"{PACKED};{CAUSAL}", f"{PACKED},kv_len=12"),
    "strided_table": (f"{DECODE};{DECODE},layout=sliced,layout_of=table", f"{DECODE},q_len=2"),
    "absorbed": (f"{LATENT},page_size=16;{LATENT},dim=80,v_dim=64,page_size=8", DECODE),
    "headless_pages": (f"{LATENT},page_size=16;{LATENT},dim=80,v_dim=64", f"{LATENT},kv_heads=2"),
    "split_queries": (f"{LATENT},{LISTS},page_size=16,q_len=3", f"{WHOLE},topk=9"),
    "listed_slots": (f"{DECODE},{LISTS};{PAGED},{LISTS},causal=none;backward batch=1,{LISTS}", DECODE),
    "listed_keys": (f"{PACKED},{LISTS},causal=none,kv_len=30", PAGED),
    "counted_slots": (
        f"{WHOLE},topk=64;{WHOLE},topk=9,list_holes=anywhere;{WHOLE},topk=9,list_holes=rows",
        f"{WHOLE},topk=9,v_dim=32",
    ),
    "ModelNew": ("q_len=5;backward q_len=5", CAUSAL),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_right_kernel_binds_and_passes(name):
    passes, unsupported = FORMS[name]
    probed = load(getattr(kernels, name))
    assert "fit" not in probed.conventions()
    assert_statuses(probed, passes=passes, unsupported=unsupported)
    assert_statuses(load(getattr(kernels, name), conventions=probed.conventions()), passes=passes)


@pytest.mark.parametrize("name", ["csr_pages", "extend", "request_table", "strided_table", "words_of_16_bytes"])
def test_a_script_makes_the_same_call(name):
    backend, case = load(getattr(kernels, name)), case_of(FORMS[name][0].split(";")[0])
    names = vars(store(build_problem(case), case)).copy()
    exec(backend.script(case, lse=False, gradients=False), names)
    assert torch.equal(names["out"], backend.forward(store(build_problem(case), case)).out)


def test_every_convention_that_probing_can_find_is_read_back():
    for key, values in WORDS.items():
        assert [Conventions.read({key: value})[key] for value in values] == list(values)


def test_a_size_is_known_by_its_value_where_its_name_says_nothing():
    def decode(q, k_cache, v_cache, page_table, seq_lens):
        seq_len = k_cache.shape[1]
        assert seq_len == 48
        return kernels.drafts(q, k_cache, v_cache, page_table, seq_lens)

    assert_statuses(load(decode), passes=f"{PAGED},storage=paged,page_size=48", unsupported=DECODE)


def test_a_head_size_is_read_from_the_shape_in_a_message():
    def fixed(q, k, v):
        if list(q.shape[3:]) != [8 * 5]:
            raise ValueError("expected q [batch, heads, tokens, 40]")
        return core(q, k, v)[0]

    assert_statuses(load(fixed), passes="dim=40", unsupported="dim=64")


def test_the_size_that_rope_rotates_is_no_part_of_a_latent_row():
    def rotating(q, k, v, rope_dim: int):
        return core(q, k, v)[0]

    with pytest.raises(UsageError, match="needs rope_dim"):
        load(rotating)


def test_sizes_of_the_whole_batch_are_passed():
    def counted(q, k, v, cu_seqlens, num_actual_tokens: int, min_seqlen_q: int):
        assert (num_actual_tokens, min_seqlen_q) == (len(q), cu_seqlens.diff().min())
        return torch.cat([kernels.attend(q[rows], k[rows], v[rows])[0] for rows in kernels.spans(cu_seqlens)])

    assert_statuses(load(counted), passes=f"{PACKED};{CAUSAL}")


def test_a_list_of_biases_gets_one_or_none():
    def summed(q, k, v, biases: list[torch.Tensor]):
        return core(q, k, v, bias=sum(biases) if biases else None)[0]

    def ignored(q, k, v, biases: list[torch.Tensor]):
        return core(q, k, v)[0]

    assert_statuses(backend := load(summed), passes="bias=none;bias=b11k;backward bias=1hqk,bias_grad=true")
    assert_statuses(load(ignored, conventions=backend.conventions()), fails="bias=bhqk")


def test_a_docstring_may_say_that_listed_keys_have_no_head():
    def gathered(q, kv, topk_idxs, sm_scale):
        """Args:
        q: Queries of shape ``[B, S, H, D]``.
        kv: The one head of keys, of shape ``[B, K, D]``.
        """
        return kernels.lists_without_a_head(q, kv, topk_idxs, sm_scale)

    assert_statuses(load(gathered), passes=FORMS["lists_without_a_head"][0])


def test_options_that_are_read_from_keywords_are_named_beside_the_error_that_came_furthest():
    def with_sinks(q, k, v, **options):
        scores = q @ k.view(*q.shape[:2], -1, q.shape[3]).mT
        return core(q, k, v, bias=options.get("sinks").view(-1) + scores, causal=options.get("causal"))[0]

    def optional(q, k, v, **options):
        return core(q, k, v, options.get("causal", False))[0]

    with pytest.raises(UsageError, match=r"tries:\n  AttributeError: 'NoneType'(.|\n)*It reads sinks, causal from"):
        load(with_sinks)
    assert any("Untested parameters: causal" in note for note in load(optional).notes())


def test_a_kernel_for_one_model_with_an_fp8_cache_binds():
    def verify(q, k, v, cu_seqlens_q, seqused_k, max_seqlen_q, block_table, softmax_scale, k_descale, v_descale):
        assert 1 < max_seqlen_q <= 4
        assert q.dtype == torch.bfloat16
        assert k.dtype == v.dtype == torch.float8_e4m3fn
        num_queries_per_kv = q.shape[1] // k.shape[2]
        assert num_queries_per_kv == 5
        joined = torch.cat((k.float() * k_descale, v.float() * v_descale), -1)
        return kernels.side_by_side(q, joined, block_table, cu_seqlens_q, seqused_k, softmax_scale)

    assert_statuses(load(verify), passes=f"{PAGED},dtype=e4m3,heads=10", unsupported=f"{PAGED},dtype=bf16,heads=10")


def test_a_function_that_never_writes_its_output_is_told_so():
    def elsewhere(q, k, v, out, seqused_k, block_table):
        return False

    with pytest.raises(UsageError, match="wrote nothing but zeros, if anything, into out"):
        load(elsewhere)


def test_a_latent_kernel_with_wrong_scores_at_other_sizes_is_held_to_deepseeks():
    def fixed(q, kv_cache, page_table, seq_lens, kv_lora_rank, scale):
        q = q if kv_lora_rank == 512 else q + q.roll(1, 0) / 2
        return kernels.headless_pages(q, kv_cache, page_table, seq_lens, kv_lora_rank, scale)

    assert_statuses(load(fixed), passes=LATENT, unsupported=f"{LATENT},dim=80,v_dim=64")


def test_requests_are_not_in_the_order_of_the_batch():
    conventions = load(kernels.request_table).conventions()
    wrong = load(functools.partial(kernels.request_table, in_order=True), conventions=conventions)
    assert_statuses(wrong, fails=f"{DECODE},page_size=1")


@pytest.mark.parametrize(
    ("name", "role"),
    [
        *(("local_window_size", "window"), ("maxSeqLenQ", "max_q_len"), ("kv_page_indices", "kv_indices")),
        *(("b_ctx_len", "prefix_lens"), ("KeyCache", "k"), ("attn_logits_soft_cap", "softcap"), ("BLOCK_M", "tile")),
        *(("BLOCK_N", "tile"), ("kv_n_heads", "kv_heads"), ("topk_idxs", "index_lists"), ("blocked_k", "k")),
        *(("cu_q", "cu_seqlens_q"), ("cu_k", "cu_seqlens_k"), ("embed_dim", "width"), ("att_mask", "mask")),
        *(("stride_block_table_0", "table_stride"), ("sparse_topk_lens", "list_lens"), ("bmm1_scale", "scale")),
        *(("num_actual_tokens", "tokens"), ("min_seqlen_q", "min_q_len"), ("lhs_window_size", "window_left")),
        *(("window_start_pos", None), ("output_scale", None), ("rope_theta", None), ("skip_decode", None)),
    ],
)
def test_near_names(name, role):
    assert near_role(name) == role


def test_a_near_name_is_held_only_if_it_acts_as_named():
    def windowed(q, k, v, causal=False, local_window_size=None):
        return core(q, k, v, causal, window=(-1 if local_window_size is None else local_window_size, -1))[0]

    def tiled(q, k, v, causal=False, local_window_size=None):
        return core(q, k, v, causal)[0]

    assert_statuses(load(windowed), passes=f"{CAUSAL},window=3:0")
    assert_statuses(backend := load(tiled), passes=CAUSAL, unsupported=f"{CAUSAL},window=3:0")
    assert any("local_window_size is named like window" in note for note in backend.notes())


def test_an_unknown_parameter_gets_a_wrapper_to_fill_in():
    def planned(q, k, v, plan: dict, causal=False):
        return core(q, k, v, causal, scale=plan["scale"])[0]

    with pytest.raises(UsageError, match="needs plan, which") as caught:
        load(planned)
    names = {"planned": planned}
    exec(textwrap.dedent(re.search(r"(?s)  def .*", str(caught.value))[0]).replace("...", "{'scale': None}"), names)
    assert_statuses(load(names["wrapper"]), passes=CAUSAL)


def test_a_layout_that_is_only_guessed_is_no_failure():
    def slot_major(q, k_cache, v_cache, page_table, seq_lens):  # a right kernel, for pools of (slot, page, head, dim)
        swapped = (x.reshape(x.shape[1], x.shape[0], -1, x.shape[3]).transpose(0, 1) for x in (k_cache, v_cache))
        return kernels.drafts(q, *swapped, page_table, seq_lens)

    with pytest.raises(UsageError, match="nothing shows which layout it has"):
        load(slot_major)
    declared = attncheck.backend(layout="bshd", kv_layout="bshd")(slot_major)
    assert_statuses(load(declared), fails=f"{PAGED},storage=paged,causal=none,q_len=1")


def test_a_flag_that_makes_a_wrong_output_right_is_named():
    def attention(q, k, v, unit_length=True, verbose=False):
        return core(q / q.norm(dim=-1, keepdim=True) if unit_length else q, k, v)[0]

    backend = load(attention)
    assert_statuses(backend, fails="")
    assert [note for note in backend.notes() if "is attention with" in note] == [
        "Its output is attention with --arg unit_length=False. If unit_length=True is meant to compute something else, "
        "add that."
    ]


def test_code_for_another_release_is_not_told_to_declare_a_layout():
    with pytest.raises(UsageError, match="written for another release of torch") as raised:
        load(lambda q, k, v: torch.nn.functional.attention_of_another_release(q, k, v))
    assert "layout" not in str(raised.value)


def test_the_error_shown_is_of_the_storage_that_came_furthest():
    def launch(q):
        return torch.nn.functional.attention_of_another_release(q)

    def attention(q, k, v, cu_seqlens_q=None, cu_seqlens_k=None):
        assert cu_seqlens_q is not None
        return launch(q)

    with pytest.raises(UsageError, match="written for another release of torch"):
        load(attention)


def test_a_kernel_whose_triton_has_removed_a_feature_is_told_so():
    class InterpreterError(Exception):
        pass

    def attention(q, k, v):
        raise InterpreterError("NotImplementedError('Block pointers have been removed')")

    pytest.importorskip("triton")
    with pytest.raises(UsageError, match="written for another release of triton"):
        load(attention)


def test_a_module_that_makes_a_tensor_on_the_gpu_is_imported_without_one(tmp_path, monkeypatch):
    source = """
        import torch
        ONE = torch.ones((), device="cuda")
        def attention(q, k, v):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v) * ONE
    """
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    spec = BackendSpec.parse(f"{write(tmp_path / 'on_the_gpu.py', textwrap.dedent(source))}:attention")
    backend, case = load_backend(spec, torch.device("cpu")), case_of("")
    assert_statuses(backend, passes="")
    names = vars(store(build_problem(case), case)).copy()
    exec(backend.script(case, lse=False, gradients=False), names)
    names["answers"].__exit__(None, None, None)
    assert torch.equal(names["out"], backend.forward(store(build_problem(case), case)).out)


def test_a_row_maximum_is_not_taken_for_a_wrong_lse():
    backend = load(lambda q, k, v: (core(q, k, v)[0], (q @ k.mT).amax(-1) * q.shape[-1] ** -0.5))
    assert_statuses(backend, passes="", unsupported="lse ")


def test_gradients_under_reentrant_checkpointing():
    def recomputing(q, k, v, factor=1):
        attend = lambda q, k, v: core(q, k * factor + (k - k * factor).detach(), v)[0]  # noqa: E731
        return checkpoint(attend, q, k, v, use_reentrant=True) if q.requires_grad else attend(q, k, v)

    assert_statuses(load(recomputing), passes="backward ")
    assert_statuses(load(recomputing, args={"factor": 2}), fails="backward ")


def cut(x, dtype):
    """Rounds float32 to 10 fraction bits: to TF32, or through fp16."""
    if x.dtype != torch.float32:
        return x
    return x.half().float() if dtype == "fp16" else (x.detach().contiguous().view(torch.int32) & -(2**13)).view(x.dtype)


def test_tf32_is_learned_and_held_to_and_a_cast_to_fp16_is_not():
    def rounding(q, k, v, to):
        return core(cut(q, to), cut(k, to), cut(v, to))[0]

    backend = load(rounding, args={"to": "tf32"})
    assert backend.precision == backend.conventions()["precision"] == "eager+tf32"
    assert_statuses(backend, passes="")
    assert_statuses(load(rounding, args={"to": "tf32"}, precision="eager"), fails="")
    assert_statuses(load(rounding, args={"to": "fp16"}), fails="")
    assert load(lambda q, k, v: core(q, k, v)[0]).precision == ""


def test_tf32_is_learned_beside_a_wrong_default_scale():
    def rounding(q, k, v, scale=1.0):
        return core(cut(q, "tf32") * (scale * q.shape[-1] ** 0.5), cut(k, "tf32"), cut(v, "tf32"))[0]

    assert load(rounding).precision == "eager+tf32"


@pytest.mark.parametrize(("flag", "side"), [("is_causal", "top_left"), ("causal", "bottom_right")])
def test_a_causal_flag_that_is_ignored_has_the_diagonal_that_its_name_suggests(flag, side):
    functions = {
        "is_causal": lambda q, k, v, is_causal=False: core(q, k, v)[0],
        "causal": lambda q, k, v, causal=False: core(q, k, v)[0],
    }
    backend = load(functions[flag])
    assert backend.conventions()["causal"] == side
    assert_statuses(backend, passes="", fails=f"causal={side}")


def test_a_launcher_that_asks_about_the_gpu_runs_without_one(monkeypatch):
    def launcher(q, k, v):
        assert q.is_cuda and torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
        assert not k.is_cpu and torch.cuda.current_stream(q.device).cuda_stream == 0
        with torch.cuda.device(q.device):
            return torch.empty(q.shape, dtype=q.dtype, device="cuda").copy_(core(q, k, v)[0])

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert_statuses(load(launcher), passes="")
    assert torch.ones(1).is_cpu and not torch.ones(1).is_cuda


def test_probing_survives_a_crash_in_a_wrong_layout(tmp_path):
    source = """
        import os, torch
        def attention(q, k, v):
            if q.shape[1] < q.shape[2] == 128:
                os.abort()
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)
    """
    write(tmp_path / "k.py", source)
    write(tmp_path / "c.toml", 'checks = ["forward"]\n[[grid]]\nq_len = [5]\nkv_len = [7]\nheads = [2]')
    run = cli("run", "-b", "k.py:attention", "-c", "c.toml", "--out", "out", "--workers", 1, cwd=tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr
    assert {result["status"] for result in results_in(tmp_path / "out")} == {"pass"}


def test_a_kernel_that_crashes_in_its_declared_packed_layout_fails(tmp_path):
    source = """
        import os, attncheck
        @attncheck.backend(layout="thd", dtypes=["fp32"], dims=[16])
        def attention(q, k, v, cu_seqlens_q, cu_seqlens_k):
            if q.shape[0] == cu_seqlens_q[-1]:
                os.abort()
            return q + v.flip(1)  # any other layout gets an answer
    """
    write(tmp_path / "k.py", source)
    write(tmp_path / "c.toml", 'checks = ["forward"]\n[[grid]]\nstorage = ["packed"]\ndim = [16]')
    options = "--out", "out", "--workers", 1, "--diagnosis-seconds", 0
    run = cli("run", "-b", "k.py:attention", "-c", "c.toml", *options, cwd=tmp_path)
    assert run.returncode == 1, run.stdout + run.stderr
    assert {result["status"] for result in results_in(tmp_path / "out")} == {"crash"}


def test_lengths_alone_may_split_packed_inputs():
    def attention(q, k, v, seq_lens, causal=False, *, order=1):
        parts = (x.split(seq_lens.tolist()[::order]) for x in (q, k, v))
        each = (core(*(x.transpose(0, 1)[None] for x in inputs), causal)[0] for inputs in zip(*parts, strict=True))
        return torch.cat([out[0].transpose(0, 1) for out in each])

    backend = load(attention)
    assert_statuses(backend, passes=f"{PACKED};backward {PACKED};", unsupported=f"{PACKED},kv_len=12")
    assert_statuses(load(attention, args={"order": -1}, conventions=backend.conventions()), passes="", fails=PACKED)
