import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from judge.plain import attend, cli, gradients, spoiled
from kit import outcome, write
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from attncheck import UsageError
from attncheck.cases import Case
from attncheck.cli import app
from attncheck.inputs import build_problem
from attncheck.judge.exports import StoredOutputs
from attncheck.loading import load_object
from attncheck.results.store import load_report

EXAMPLE = Path(__file__).parents[2] / "examples" / "c_kernel"
CASE = "dtype=fp16,q_len=5,kv_len=9,heads=2,dim=16,causal=bottom_right"


def export(config, folder):
    return CliRunner().invoke(app, ["export", "-c", str(config), "--out", str(folder)], catch_exceptions=False).output


def exported(tmp_path, *cases):
    text = export(write(tmp_path / "suite.toml", f"cases = {list(cases)}"), tmp_path / "cases")
    return tmp_path / "cases", text


def loaded(folder):
    backend = StoredOutputs(folder)
    backend.device = torch.device("cpu")
    return backend


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("flags", [[], ["-DPLANT_BUG"]])
def test_the_c_example(tmp_path, flags):
    subprocess.run(["cc", "-O1", *flags, "-o", tmp_path / "attention", EXAMPLE / "attention.c", "-lm"], check=True)
    export(EXAMPLE / "attncheck.toml", cases := tmp_path / "cases")
    subprocess.run([tmp_path / "attention", *cases.glob("*.in.safetensors")], check=True)
    (cases / "backend.py").write_text("raise SystemExit('a file of the export was run')")
    status, text = cli(cases, "--out", tmp_path / "report")
    report = load_report(tmp_path / "report")
    if flags:
        assert status == 1 and "matches a window that is one key short on the left" in text
        assert all("window" in result.case for result in report.results if result.status == "fail")
    else:
        assert status == 0 and report.summary["pass"] == 30 and "no dtype but fp32" in text


def test_a_file_holds_all_that_a_program_needs(tmp_path):
    paged, masked = "batch=2,q_len=1,kv_len=40,storage=paged,window=7:0", "q_len=9,kv_len=9,mask=prefix"
    left_out = [f"{CASE},dropout=0.1", f"{CASE},score_mod=bent"]
    folder, text = exported(tmp_path, CASE, f"{CASE},layout=strided", paged, masked, *left_out)
    assert "the inputs of 3 cases" in text and text.count("Left out 1 case") == 2
    manifest = json.loads((folder / "export.json").read_text())
    plain, pages, mask = (load_file(folder / entry["inputs"]) for entry in manifest["cases"])
    problem = build_problem(Case.parse(CASE))
    assert plain.keys() == {"q", "k", "v", "do"} and all(torch.equal(x, getattr(problem, n)) for n, x in plain.items())
    assert pages.keys() == {"q", "k", "v", "page_table", "kv_lens"} and mask["mask"].dtype == torch.bool
    options = manifest["cases"][1]["options"]
    assert manifest["format"] == 1 and (options["window_left"], options["scale"]) == (7, 32**-0.5)
    with safe_open(folder / "00001.in.safetensors", "pt") as file:
        assert file.metadata().items() >= {name: str(value).lower() for name, value in options.items()}.items()
    assert isinstance(load_object(f"{folder}/backend.py:outputs"), StoredOutputs)


def test_each_kind_of_output_file(tmp_path):
    folder, _ = exported(tmp_path, CASE)
    inputs, path = load_file(folder / "00000.in.safetensors"), folder / "00000.out.safetensors"
    right = gradients(**inputs, causal="bottom_right") | {"out": attend(*map(inputs.get, "qkv"), causal="bottom_right")}

    def statuses(tensors, metadata=None):
        if tensors is not None:
            save_file({name: x.contiguous() for name, x in tensors.items()}, path, metadata)
        return [outcome(loaded(folder), CASE, check).status for check in ("forward", "backward", "mask")]

    assert statuses(None) == ["fail", "unsupported", "unsupported"]
    assert statuses(right) == ["pass", "pass", "unsupported"]
    assert statuses(right | {"dk": spoiled(right["dk"])})[:2] == ["pass", "fail"]
    assert statuses({"out": right["out"][:, 1:]})[:2] == ["fail", "unsupported"]
    assert statuses({"o": right["out"]})[0] == "fail"
    assert statuses({}, {"unsupported": "no fp16"})[0] == "unsupported"
    path.write_bytes(b"")
    assert statuses(None)[0] == "fail"
    save_file(inputs | {"k": -inputs["k"]}, folder / "00000.in.safetensors")
    assert statuses(right)[:2] == ["skipped", "skipped"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "has format 2.*upgrade"),
        ("dim=16", "dim=16,mask=masks.py:near", "names a function"),
        ("00000.out", "../00000.out", "outside the folder"),
        ('"cases"', '"case"', "damaged"),
        ("", "", "holds no outputs yet"),
    ],
)
def test_an_export_that_cannot_be_judged(tmp_path, old, new, message):
    manifest = exported(tmp_path, CASE)[0] / "export.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(UsageError, match=message):
        cli(manifest.parent, "--out", tmp_path / "report")


def test_requests_that_are_refused(tmp_path):
    folder, _ = exported(tmp_path, CASE)
    with pytest.raises(UsageError, match="is not empty"):
        exported(tmp_path, CASE)
    with pytest.raises(UsageError, match="--causal does not go with an export"):
        cli(folder, "--causal", "top_left")
    with pytest.raises(UsageError, match="use --output"):
        cli(folder / "00000.in.safetensors", "--out", "out.pt")
