"""The labels of the mutation benchmark belong to its kernels as they are, and its grading is strict."""

import importlib
from pathlib import Path

import pytest
import torch


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("mutants")


@pytest.mark.parametrize(("kernel", "count"), [("dense", 338), ("packed", 278)])
def test_every_mutant_changes_one_line_and_has_a_label(benchmark, kernel, count):
    answers = benchmark.Answers(kernel)
    mutants = benchmark.mutants_of(answers.source)
    assert len(mutants) == count
    assert set(answers.equivalent) <= {mutant.id for mutant in mutants}
    for mutant in mutants:
        answers.causes(mutant)  # raises without a label
        pairs = zip(answers.source.split("\n"), mutant.source.split("\n"), strict=True)
        assert [number for number, (a, b) in enumerate(pairs, 1) if a != b] == [mutant.line]


@pytest.mark.parametrize(("kernel", "wrong"), [("dense", "102.2"), ("packed", "49.3")])
def test_flash_attentions_method_passes_a_kernel_and_fails_a_mutant(benchmark, kernel, wrong, monkeypatch, tmp_path):
    pytest.importorskip("triton")
    case = {name: values[-1] for name, values in benchmark.usual.GRIDS[kernel].items()}
    monkeypatch.setattr(benchmark.usual, "BATCH", 2)
    monkeypatch.setattr(benchmark.usual, "cases_of", lambda _: [case | {"lengths": (30, 50), "dtype": torch.float16}])
    source = benchmark.Answers(kernel).source
    mutant = next(mutant for mutant in benchmark.mutants_of(source) if mutant.id == wrong)
    folders = {tmp_path / "right": source, tmp_path / "wrong": mutant.source}
    for folder, text in folders.items():
        folder.mkdir()
        (folder / "kernel.py").write_text(text)
    benchmark.usual.test(kernel, folders, "auto")
    assert ["errs by" in (folder / "usual.txt").read_text() for folder in folders] == [False, True]


def test_a_change_at_the_end_of_a_loop_reaches_its_start(benchmark):
    source = benchmark.Answers("packed").source
    lines = [line.strip() for line in source.split("\n")]
    reached = {lines[number - 1] for number in benchmark.dependent_lines(source, lines.index("j = j + N") + 1)}
    assert any(line.startswith("k = tl.load") for line in reached)
    assert not any(line.startswith("q = tl.load") for line in reached)


@pytest.mark.parametrize(
    ("faults", "grade"),
    [
        ([{"cause": "misread_k"}, {}], "right"),
        ([{"location": "kernel.py:51 loads from outside K"}], "right"),
        ([{"cause": "misread_k"}, {"cause": "scale"}], "wrong"),
        ([{"cause": "misread_k", "location": "kernel.py:41 loads from outside Q"}], "wrong"),
        ([{"location": "out: 20% of its elements"}], "absent"),
    ],
)
def test_one_wrong_claim_makes_a_mutant_wrong(benchmark, faults, grade):
    answers = benchmark.Answers("dense")
    mutant = next(mutant for mutant in benchmark.mutants_of(answers.source) if mutant.id == "51.3")
    assert (mutant.before, mutant.after) == ("k_sb", "k_sh")
    assert answers.grade(mutant, [fault | {"example": fault} for fault in faults])[0] == grade


@pytest.mark.parametrize(("output", "word"), [("CompilationError: at 3:4", "raises"), ("was not judged", "missed")])
def test_a_mutant_that_runs_and_gets_no_verdict_is_missed(benchmark, output, word, tmp_path):
    answers = benchmark.Answers("dense")
    mutant = next(mutant for mutant in benchmark.mutants_of(answers.source) if mutant.id == "51.3")
    (tmp_path / "finished").touch()
    (tmp_path / "output.txt").write_text(output)
    assert benchmark.outcome(mutant, tmp_path, answers)[0] == word
