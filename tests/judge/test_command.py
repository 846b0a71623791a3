import functools
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from judge.plain import attend, attend_packed, cli, normal, qkv, spoiled
from safetensors.torch import save_file

from attncheck import UsageError
from attncheck.cases import Case
from attncheck.expected import Expected
from attncheck.inputs import Outputs, build_problem, tensor_files
from attncheck.judge import save_call

FORMAT_1 = Path(__file__).parent / "data" / "format1"


@pytest.fixture
def call():
    q, k, v = qkv(kv_heads=2)
    return {"q": q, "k": k, "v": v, "out": attend(q, k, v, causal=True, scale=0.5).contiguous()}


def saved(tmp_path, entries, name="call.pt"):
    torch.save(entries, tmp_path / name)
    return tmp_path / name


def test_each_format_with_other_names_and_stored_options(call, tmp_path):
    named = dict(zip(("query", "Key", "value", "o"), call.values(), strict=True))
    torch.save({"inputs": named, "is_causal": True, "sm_scale": torch.tensor(0.5)}, tmp_path / "a.pt")
    np.savez(tmp_path / "a.npz", **{n: x.numpy() for n, x in named.items()}, causal="top_left", scale=0.5)
    save_file(named, tmp_path / "a.safetensors", {"causal": "True", "softmax_scale": "0.5", "format": "pt"})
    for suffix in ("pt", "npz", "safetensors"):
        status, text = cli(tmp_path / f"a.{suffix}")
        assert (status, "PASS  o" in text, "not read" in text) == (0, True, False)
        assert cli(tmp_path / f"a.{suffix}", "--scale", 0.3)[0] == 1


def test_tensors_in_files_of_their_own(call, tmp_path):
    for name, x in call.items():
        np.save(tmp_path / f"{name}.npy", x.transpose(1, 2).numpy())
    options = ("--layout", "bhsd", "--causal", "--scale", 0.5)
    assert cli(tmp_path, *options)[0] == 0
    both = saved(tmp_path, {"mine": call["out"].transpose(1, 2), "other": torch.zeros(1)})
    files = [word for name in "qkv" for word in (f"--{name}", tmp_path / f"{name}.npy")]
    assert cli(*files, "--output", f"{both}:mine", *options)[0] == 0
    with pytest.raises(UsageError, match="it holds mine, other"):
        cli(*files, "--output", both, *options)


@pytest.mark.parametrize(
    ("other", "status", "told"),
    [
        (lambda c: c["out"], 0, "identical"),
        (lambda c: attend(*(c[n].float() for n in "qkv"), causal=True, scale=0.5), 0, "differ only by rounding"),
        (lambda c: spoiled(c["out"]), 1, "out2 is wrong; out conforms"),
        (lambda c: attend(*(c[n] for n in "qkv"), scale=0.5), 1, "differ by convention"),
        (lambda c: attend(*(c[n] for n in "qkv"), causal=True), 1, "differ by convention"),
    ],
)
def test_two_outputs(call, tmp_path, other, status, told):
    result = cli(saved(tmp_path, call | {"out2": other(call), "causal": True, "scale": 0.5}))
    assert result[0] == status and told in result[1]


def test_two_outputs_in_two_files(call, tmp_path):
    good, bad = saved(tmp_path, call["out"], "good.pt"), saved(tmp_path, spoiled(call["out"]), "bad.pt")
    status, text = cli("--causal", saved(tmp_path, call), "--scale", 0.5, "--output", bad, "--output", good)
    assert status == 1 and f"{bad} is wrong; {good} conforms" in text


def test_two_outputs_that_agree_against_the_options(call, tmp_path):
    status, text = cli(saved(tmp_path, call | {"ref_out": call["out"], "scale": 0.5}))
    assert status == 1 and "agree with each other but not with the options given: causal=" in text


def test_unread_keys_are_listed_as_text(call, tmp_path):
    _, text = cli(saved(tmp_path, call | {"pad\x1b[2J": torch.ones(2)}))
    assert r"keys that were not read: pad\x1b[2J" in text


def test_a_checked_in_capture_opens():
    status, text = cli(FORMAT_1)
    assert status == 1
    assert "1 of 2 calls failed" in text and "The first bad layer is blocks.1," in text


def test_newer_formats_are_refused(call, tmp_path):
    save_file(call, tmp_path / "a.safetensors", {"attncheck": '{"format": 2, "layer": []}'})
    folder = shutil.copytree(FORMAT_1, tmp_path / "capture")
    (folder / "capture.json").write_text(json.dumps({"format": 2}))
    for path in (tmp_path / "a.safetensors", folder):
        with pytest.raises(UsageError, match=r"has format 2.*upgrade"):
            cli(path)


def test_a_folder_is_judged_in_the_order_of_its_numbers(call, tmp_path):
    for name in ("layer10.pt", "layer2.pt"):
        saved(tmp_path, call, name)
    assert "first bad layer is layer2," in cli(tmp_path)[1]


@pytest.mark.parametrize(
    "axes",
    [
        "dtype=bf16,heads=4,kv_heads=2,causal=bottom_right,window=9:0,softcap=5,alibi=batch,sinks=true",
        "dtype=fp16,storage=packed,lengths=empty,causal=top_left,scale=0.4,chunk=8",
        "dtype=fp32,bias=1hqk,bias_grad=true,mask=rows",
        "dtype=e4m3,descale=head,heads=2",
        "dtype=bf16,storage=packed,v_dim=8,shared_kv=true,index_lists=shared,topk=3,list_block=4",
        "dtype=bf16,storage=paged,cache=fp8,v_dim=8",
        "dtype=fp32,causal=bottom_right,tree=binary",
        "dtype=fp32,index_lists=kv_head,list_block=4",
        "dtype=fp32,v_dim=8,shared_kv=true",
    ],
)
def test_a_saved_call_needs_no_flags(axes, tmp_path):
    problem = build_problem(Case.parse(f"batch=3,q_len=12,kv_len=20,dim=16,{axes}"))
    got = Outputs(**Expected(problem).baseline.tensors())
    got.out = got.out.to(problem.out_dtype)
    save_call(path := tmp_path / "call.safetensors", problem, got)
    status, text = cli(path)
    assert status == 0 and all(f"\n  {name} " in text for name in got.tensors())
    save_call(path, problem, got.replace(out=got.out + 4))
    assert cli(path)[0] == 1


KERNELS = """
import attncheck, torch.nn.functional as F

class AssumesContiguous(attncheck.Backend):
    features = ("dense", "gqa", "causal", "scale")

    def forward(self, call):
        v = call.v.as_strided(call.v.shape, call.v.contiguous().stride())
        q, k, v = (x.transpose(1, 2) for x in (call.q, call.k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=call.is_causal, scale=call.scale, enable_gqa=True)
        return attncheck.Outputs(out.transpose(1, 2))

class Raises(AssumesContiguous):
    def forward(self, call):
        raise KeyError("boom")
"""


def test_a_replay_keeps_the_strides(call, tmp_path):
    (kernels := tmp_path / "replayed_kernels.py").write_text(KERNELS)
    call |= {"causal": True, "scale": 0.5, "out": spoiled(call["out"])}
    assert cli(saved(tmp_path, call), "--backend", f"{kernels}:AssumesContiguous")[0] == 0
    call["v"] = call["v"].transpose(1, 2).contiguous().transpose(1, 2)
    assert cli(saved(tmp_path, call), "--backend", f"{kernels}:AssumesContiguous")[0] == 1
    assert cli(FORMAT_1, "--backend", f"{kernels}:AssumesContiguous")[0] == 1
    assert cli(FORMAT_1, "--backend", "sdpa-math")[0] == 0
    status, text = cli(saved(tmp_path, call), "--backend", f"{kernels}:Raises")
    assert status == 1 and "boom" in text


def test_a_replay_judges_gradients(call, tmp_path):
    status, text = cli(saved(tmp_path, call | {"do": normal(*call["q"].shape, seed=5)}), "--backend", "sdpa-math")
    assert status == 0 and "\n  dk " in text


def test_a_replay_of_packed_and_paged_calls(tmp_path):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("on a CPU, this kernel needs the interpreter")
    q, k, v = (x[0] for x in qkv(batch=1, q_len=6, kv_len=32, heads=1, kv_heads=1))
    out = attend_packed(q, k, v, [0, 2, 6], [0, 16, 32])
    packed = {"q": q, "k": k, "v": v, "out": out, "cu_seqlens_q": [0, 2, 6], "cu_seqlens_k": [0, 16, 32]}
    pages = {"k": k.view(2, 16, 1, 16), "v": v.view(2, 16, 1, 16), "block_table": [[1], [0]], "seqused_k": [9, 16]}
    for entries in (packed, packed | pages | {"cu_seqlens_k": None}):
        assert cli(saved(tmp_path, entries), "--backend", "triton")[0] == 0


def test_a_declined_replay_is_no_pass(call, tmp_path):
    with pytest.raises(UsageError, match="nothing of sdpa-math could be judged"):
        cli(saved(tmp_path, call), "--softcap", 5, "--backend", "sdpa-math")


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_pickled_code_is_not_run(tmp_path):
    payload = Payload(tmp_path / "ran")
    torch.save({"q": payload}, tmp_path / "a.pt")
    (tmp_path / "b.pt").write_bytes(pickle.dumps(payload, protocol=2))
    np.savez(tmp_path / "c.npz", q=np.array([payload], dtype=object))
    for name in ("a.pt", "b.pt", "c.npz"):
        with pytest.raises(UsageError, match="pickled objects"):
            cli(tmp_path / name)
    assert not payload.marker.exists()


@pytest.mark.parametrize("suffix", ["pt", "npz", "safetensors"])
def test_damaged_and_huge_files(call, tmp_path, monkeypatch, suffix):
    path = tmp_path / f"call.{suffix}"
    {"pt": torch.save, "safetensors": save_file, "npz": lambda c, p: np.savez(p, **c)}[suffix](call, path)
    whole = path.read_bytes()
    for content, message in ((b"", "is empty"), (whole[:-200], "truncated"), (b"q = 1\n" * 9, "damaged")):
        path.write_bytes(content)
        with pytest.raises(UsageError, match=f"call.{suffix}: .*{message}"):
            cli(path)
    path.write_bytes(whole)
    monkeypatch.setattr(tensor_files, "MAX_BYTES", 1000)
    with pytest.raises(UsageError, match="the limit is"):
        cli(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"a": c["q"], "k": c["k"], "v": c["v"]}, "found no q, out among k, v, a"),
        (lambda c: c | {"query": c["q"]}, "both 'q' and 'query'"),
        (lambda c: [1, 2], "holds a list"),
        (lambda c: {"qeury" if n == "q" else n: x for n, x in c.items()}, "Is 'qeury' meant to be 'q'"),
        (lambda c: c | {"casual": True}, "call.pt: unknown key 'casual'; did you mean 'causal'"),
        (lambda c: c | {"sliding_window": 4}, "did you mean 'window'"),
        (lambda c: {"a": c, "b": {"q": -c["q"]}}, r"both 'a\.q' and 'b\.q'"),
        (lambda c: c | {"path": Path()}, r"pickled objects \(pathlib"),
        (lambda c: c | {"mask": c["q"].to(torch.float8_e4m3fn)}, "call.pt: mask has dtype torch.float8_e4m3fn"),
        (lambda c: c | {"mask": torch.ones(1, dtype=torch.cfloat)}, "mask has dtype torch.complex64"),
        (lambda c: c | {"mask": functools.reduce(lambda x, _: [x, x], range(40), 1)}, "nested over 16 deep"),
        (lambda c: c | {"mask": [[[0] * 999] * 999] * 999}, "hold over 1,048,576 entries"),
        (lambda c: dict.fromkeys(c, torch.ones(1).expand(1, 2**19, 1, 1)), "the limit on a CPU"),
        (lambda c: c | {"q": torch.ones(1).expand(2**20, 2**20)}, "the limit is 16 GiB"),
        (lambda c: c | {"kwargs": {"mask": torch.ones(1).expand(2**20, 2**20)}}, "the limit is 16 GiB"),
        (lambda c: c | {"q": c["q"].to("meta")}, "meta tensor"),
        (lambda c: c | {"dropout_p": 0.1}, "dropout"),
        (lambda c: c | {"causal": [1, 2]}, "causal: expected one value"),
    ],
)
def test_wrong_contents(call, tmp_path, change, message):
    with pytest.raises(UsageError, match=message):
        cli(saved(tmp_path, change(call)), "--device", "cpu")


def test_nothing_to_open(tmp_path):
    for words, message in (([], "give a file"), ([tmp_path], "holds no file"), ([tmp_path / "a.pt"], "No such file")):
        with pytest.raises(UsageError, match=message):
            cli(*words)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda c: {"layers": {"0": {"inputs": {n: c[n] for n in "qkv"}, "out": c["out"]}}},
        lambda c: {f"model.layers.0.attn.{n}": x for n, x in c.items()} | {"model.layers.0.attn.o_proj.bias": c["k"]},
        lambda c: {f"layer0_{n}": x for n, x in c.items()},
        lambda c: c | {"grads": {n: -x for n, x in c.items()} | {"softcap": 2.0}},
        lambda c: c | {"q_len": 3, "shape": c["q"].shape, "sliding_window": None, "window_left": -1},
    ],
)
def test_one_call_is_found_wherever_it_lies(call, tmp_path, arrange):
    for out, status in ((call["out"], 0), (spoiled(call["out"]), 1)):
        assert cli(saved(tmp_path, arrange(call | {"out": out}) | {"causal": True, "scale": 0.5}))[0] == status


def test_each_of_several_calls_in_a_file_is_judged_under_its_own_options(call, tmp_path):
    plain = call | {"out": attend(*(call[n] for n in "qkv"), scale=0.5)}
    layers = [plain, call | {"causal": True}, plain | {"out": spoiled(plain["out"])}]
    status, text = cli(saved(tmp_path, {"layers": layers, "config": {"scale": 0.5}}))
    assert status == 1 and "1 of 3 calls failed" in text and "first bad layer is layers.2," in text


def test_unnamed_tensors_are_listed_under_keys_that_the_flags_take(call, tmp_path):
    path = saved(tmp_path, {"args": tuple(call[n] for n in "qkv"), "result": call["out"]})
    with pytest.raises(UsageError, match=r"call\.pt: found no q, k, v among result, args\.0, args\.1, args\.2"):
        cli(path)
    flags = [word for index, name in enumerate("qkv") for word in (f"--{name}", f"{path}:args.{index}")]
    assert cli(path, *flags, "--causal", "--scale", 0.5)[0] == 0
    with pytest.raises(UsageError, match=r"has no tensor 'reslt'; did you mean 'result'"):
        cli(path, *flags, "--output", f"{path}:reslt")


def test_a_wrong_output_is_explained_beside_an_fp8_cache_or_a_huge_input(tmp_path):
    q, k, v = (x.float().contiguous() for x in qkv())
    out = spoiled(attend(q, k, v))
    huge = k.clone()
    huge[0, 0, 0, 0] = 1e38
    for keys in (k.to(torch.float8_e4m3fn), huge):
        status, text = cli(saved(tmp_path, {"q": q, "k": keys, "v": v, "out": out}))
        assert status == 1 and "cause" in text


def test_the_content_decides_the_format(call, tmp_path):
    save_file(call, tmp_path / "a.pt")
    torch.save(call, tmp_path / "b.safetensors")
    torch.save(call, tmp_path / "c.bin", _use_new_zipfile_serialization=False)
    assert [cli(path, "--causal", "--scale", 0.5)[0] for path in tmp_path.iterdir()] == [0] * 3


@pytest.mark.parametrize("value", [None, np.ones(2, complex), np.zeros(2, "V2")])
def test_an_array_that_cannot_be_read_is_named(tmp_path, value):
    np.savez(tmp_path / "a.npz", mask=value)
    with pytest.raises(UsageError, match=r"a\.npz: 'mask' "):
        cli(tmp_path / "a.npz")


def test_a_lack_of_memory_is_not_taken_for_damage(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**56,)})
    with pytest.raises(UsageError, match="not enough memory"):
        cli(tmp_path / "a.npy")
