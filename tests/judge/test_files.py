"""Files as people save them."""

import collections
import os
import pickle

import numpy as np
import pytest
import torch
from judge.plain import attend, cli, gradients, normal, qkv, spoiled

from attncheck import UsageError
from attncheck.inputs.tensor_files import load_entries


@pytest.fixture
def call():
    q, k, v = qkv(kv_heads=2)
    return {"q": q, "k": k, "v": v, "out": attend(q, k, v, scale=0.5).contiguous()}


def dump(content, path, protocol=None):
    path.write_bytes(pickle.dumps(content, protocol))


SAVERS = {
    "a.pt": lambda tensors, path: torch.save(tuple(tensors), path),
    "nested.pt": lambda tensors, path: torch.save({"dump": list(tensors), "step": 3}, path),
    "layers.pt": lambda tensors, path: torch.save([tuple(tensors)] * 2, path),
    "a.npz": lambda tensors, path: np.savez(path, *tensors),
    "a.pkl": lambda tensors, path: dump(tuple(x.numpy() for x in tensors), path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_tuple_is_q_k_v_and_out(call, tmp_path, name):
    for out, status in ((call["out"], 0), (spoiled(call["out"]), 1)):
        SAVERS[name]((call | {"out": out}).values(), tmp_path / name)
        assert cli(tmp_path / name, "--scale", 0.5)[0] == status


@pytest.mark.parametrize("save", [torch.save, dump, lambda x, path: dump(np.asarray(x), path)])
def test_a_folder_of_pickles(call, tmp_path, save):
    for name in "qkv":
        save(call[name], tmp_path / f"{name}.pkl")
    assert cli(tmp_path, "--backend", "sdpa-math")[0] == 0
    save(call["out"], tmp_path / "out.pkl")
    assert cli(tmp_path)[0] == 1
    save(0.5, tmp_path / "sm_scale.pkl")
    assert cli(tmp_path)[0] == 0


def test_another_pickle_beside_the_calls_is_passed_over(call, tmp_path):
    torch.save(call, tmp_path / "layer0.pt")
    dump(collections.Counter(), tmp_path / "counts.pkl")
    assert cli(tmp_path, "--scale", 0.5)[0] == 0


@pytest.mark.parametrize("protocol", [None, 2, 3, 4, 5])
def test_pickled_values_are_read_exactly(tmp_path, protocol):
    block = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    arrays = [block, block.T, block.transpose(1, 0, 2), block[:, ::2], block.astype(">f8"), block > 5, block[:0]]
    tensors = [normal(3, 4, dtype=torch.bfloat16).T[1:], torch.nn.Parameter(normal(2))]
    plain = {"scale": np.float32(0.5), "causal": np.True_, "torch": torch.__version__, "dtype": torch.bfloat16}
    content = collections.OrderedDict(plain, arrays=arrays, tensors=tensors)
    path = tmp_path / "a.pkl"
    torch.save(content, path) if protocol is None else dump(content, path, protocol)
    entries = load_entries(path)
    assert {name: entries[name,] for name in plain} == plain
    assert [entries["arrays", str(n)].tolist() for n in range(len(arrays))] == [x.tolist() for x in arrays]
    assert all(torch.equal(entries["tensors", str(n)], x) for n, x in enumerate(tensors))


def test_a_numpy_scalar_is_an_option_and_a_version_is_not_read(call, tmp_path):
    torch.save(call | {"scale": np.float64(0.5), "version": torch.__version__}, tmp_path / "a.pt")
    status, text = cli(tmp_path / "a.pt")
    assert status == 0 and "keys that were not read: version" in text


@pytest.mark.parametrize("prefix", ["", "layers.0.", "layer0_", "folder"])
def test_gradients_named_after_their_tensors(call, tmp_path, prefix):
    grads = gradients(call["q"], call["k"], call["v"], normal(*call["out"].shape, seed=7), scale=0.5)
    named = call | {"q.grad": grads["dq"], "k.grad": grads["dk"], "out.grad": grads["do"]}
    for dv, status in ((grads["dv"], 0), (spoiled(grads["dv"]), 1)):
        entries = named | {"v.grad": dv}
        files = entries if prefix == "folder" else {"all": {prefix + name: x for name, x in entries.items()}}
        for name, content in files.items():
            torch.save(content, tmp_path / f"{name}.pt")
        result = cli(tmp_path if prefix == "folder" else tmp_path / "all.pt", "--scale", 0.5)
        assert result[0] == status and "not read" not in result[1]


class Calls:
    """Pickles as a call of a function."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("save", [torch.save, dump])
def test_code_is_not_run_wherever_it_lies(tmp_path, save):
    payload = Calls(os.mkdir, str(tmp_path / "ran"))
    in_a_storage = Calls(torch.storage._load_from_bytes, pickle.dumps(payload, 2))
    for content in (payload, np.array([payload], dtype=object), np.zeros(1, "f4,O"), in_a_storage):
        save({"q": content}, tmp_path / "q.pkl")
        with pytest.raises(UsageError, match="pickled objects"):
            cli(tmp_path / "q.pkl")
    assert not (tmp_path / "ran").exists()


def test_a_cut_pickle_is_named(call, tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(call)[:-300])
    with pytest.raises(UsageError, match=r"a\.pkl: is truncated"):
        cli(tmp_path / "a.pkl")
