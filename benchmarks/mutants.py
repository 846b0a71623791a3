"""Counts the mutants of a Triton kernel that `quick` catches, and those whose cause or line it gives rightly.

    python benchmarks/mutants.py KERNEL [--jobs N] [--seconds S] [--sample N] [--fuzz S] [--usual] [--out DIR]

KERNEL names a file of `mutation/`, beside which a TOML file holds the right answers. Each mutant gets one
`attncheck run`, which stops after a few failures. With `--fuzz`, a mutant that passes then gets that many seconds of
`attncheck fuzz`, as the kernel itself and the equivalent mutants do. A mutant is

    right    if a finding has a cause that is true of it, or a line that the mutated token reaches, and none is wrong
    wrong    if any finding has another cause or line
    absent   otherwise

A mutant that only raises, as when it does not compile, is left out of the figures. Any other that gets no verdict
counts as missed. With `--usual`, each mutant is also tested by FlashAttention's method on that library's grid, which
needs a GPU.

Mutants run in a seeded random order, so a run that is cut short is a sample. The same `--out` continues it.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mutation import usual
from mutation.operators import Mutant, dependent_lines, mutants_of

KERNELS = Path(__file__).parent / "mutation"
FAULTS = ("fail", "error", "crash", "timeout")
ONE_THREAD = {**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
FORKS = multiprocessing.get_context("forkserver")  # a mutant that crashes takes only its own process with it
ALONE_CASES, ALONE_SECONDS = 30, 120  # for each mutant under --usual, before it may share a process with others
GRID_JOBS = 2  # processes that share the whole grid's mutants. Each computes every reference, which fills a GPU
ORIGINAL = "original"  # the id of the kernel itself, which runs first and must pass


class Answers:
    def __init__(self, kernel):
        table = tomllib.loads((KERNELS / f"{kernel}.toml").read_text())
        self.source = (KERNELS / f"{kernel}.py").read_text()
        self.equivalent = {id: reason for reason, ids in table["equivalent"].items() for id in ids.split()}
        self._causes = table["causes"]

    def causes(self, mutant):
        if mutant.id in self.equivalent:
            return []
        return self._causes[mutant.id if mutant.id in self._causes else str(mutant.line)].split()

    def grade(self, mutant, findings):
        """Returns `right`, `wrong` or `absent`, and the causes and lines that were given."""
        causes = sorted({finding["cause"] for finding in findings if finding.get("cause")})
        found = (re.findall(r"kernel\.py:(\d+)", finding["example"].get("location", "")) for finding in findings)
        claims = [set(map(int, lines)) for lines in found if lines]  # several stores may be named together
        reached = dependent_lines(self.source, mutant.line)
        given = [*causes, *(f"line {line}" for line in sorted(set().union(*claims)))]
        if not set(causes) <= set(self.causes(mutant)) or not all(claim & reached for claim in claims):
            return "wrong", given
        return "right" if given else "absent", given


def run(mutant, folder, options, deadline):
    """Runs `quick` on a mutant and perhaps `fuzz`, unless its folder has a finished run or the time is up."""
    if (folder / "finished").exists() or time.monotonic() >= deadline:
        return
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "kernel.py").write_text(mutant.source)
    common = ["--backend", f"{folder}/kernel.py:attention", "--workers", "1", "--device", options.device]
    common += ["--max-failures", str(options.max_failures), "--diagnosis-seconds", str(options.diagnosis_seconds)]
    commands = [] if options.no_quick else [["run", "--config", "quick", "--out", folder / "run"]]
    if options.fuzz:
        budget = ["--seconds", str(options.fuzz), "--seed", str(options.seed)]
        commands.append(["fuzz", *budget, "--findings", folder / "findings.toml", "--out", folder / "fuzz"])
    started = time.monotonic()
    with (folder / "output.txt").open("w") as output:
        for command in commands:
            try:
                done = subprocess.run(
                    [sys.executable, "-m", "attncheck", *command, *common],
                    stdout=output,
                    stderr=output,
                    env=ONE_THREAD,
                    timeout=deadline - time.monotonic() if options.seconds else None,
                )
            except subprocess.TimeoutExpired:  # its workers end with it
                return
            if done.returncode:
                break
    (folder / "finished").write_text(f"{time.monotonic() - started:.1f}")


def run_usual(mutants, out, options, jobs):
    """Tests each mutant alone on the start of FlashAttention's grid, and then those that pass on all of it."""

    def passing(folders):
        return [folder for folder in folders if not (folder / "usual.txt").read_text()]

    def test(folders, cases=None):
        (process := FORKS.Process(target=usual.test, args=(options.kernel, folders, options.device, cases))).start()
        process.join(ALONE_SECONDS if cases else None)
        process.kill()
        if process.exitcode and 0 < len(left := passing(folders)) < len(folders):  # one has crashed
            test(left, cases)

    folders = [out / "usual" / mutant.id for mutant in mutants]
    for mutant, folder in zip(mutants, folders, strict=True):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "kernel.py").write_text(mutant.source)
        (folder / "usual.txt").write_text("crashed")
    list(jobs.map(lambda folder: test([folder], ALONE_CASES), folders))
    left = passing(folders)
    list(jobs.map(test, (left[start::GRID_JOBS] for start in range(min(GRID_JOBS, len(left))))))
    (out / "usual" / "finished").touch()


def listed(run_folder, key):
    report = run_folder / "report.json"
    return json.loads(report.read_text()).get(key, []) if report.exists() else []


def faults_in(run_folder):
    return [result for result in listed(run_folder, "results") if result["status"] in FAULTS]


def outcome(mutant, folder, answers):
    """Returns what became of a mutant, and a remark."""
    if not (folder / "finished").exists():
        return "unfinished" if folder.exists() else "not run", ""
    if not any(folder.glob("*/report.json")):
        output = (folder / "output.txt").read_text().strip()
        return "raises" if re.search("(Compilation|Interpreter)Error", output) else "missed", output.partition("\n")[0]
    faults = faults_in(folder / "run") or faults_in(folder / "fuzz")
    crashed = any(fault["status"] == "crash" for fault in faults)  # as even a load that is discarded can
    if mutant.id == ORIGINAL or (mutant.id in answers.equivalent and not crashed):
        if faults:
            return "false alarm", faults[0]["case"]
        return "passes" if mutant.id == ORIGINAL else "equivalent", answers.equivalent.get(mutant.id, "")
    if not faults:
        return "missed", ""
    if all(fault["status"] == "error" for fault in faults):
        return "raises", faults[0]["reason"]
    grade, given = answers.grade(mutant, listed(folder / "run", "findings") or listed(folder / "fuzz", "findings"))
    return grade, ", ".join(given)


def summarise(mutants, out, answers):
    outcomes = {mutant: outcome(mutant, out / mutant.id, answers) for mutant in mutants}
    for mutant, (word, remark) in sorted(outcomes.items(), key=lambda item: (item[1][0], item[0].line)):
        if word != "not run":
            print(f"{word:<11} {mutant}" + (f"   [{remark}]" if remark else ""))
    counts = Counter(word for word, _ in outcomes.values())
    caught = counts["right"] + counts["absent"] + counts["wrong"]
    print("\n" + ", ".join(f"{number} {word}" for word, number in counts.most_common()))
    if caught:
        changed = caught + counts["missed"]
        print(f"Caught {caught} of the {changed} that change behaviour ({caught / changed:.1%}).")
        graded = [mutant for mutant, (word, _) in outcomes.items() if word in ("right", "absent", "wrong")]
        fuzzed = [mutant.id for mutant in graded if not faults_in(out / mutant.id / "run")]
        if fuzzed and (out / fuzzed[0] / "run").exists():
            print(f"`quick` caught {caught - len(fuzzed)}, and only `fuzz` {len(fuzzed)}: {', '.join(fuzzed)}.")
        print("Of those:", ", ".join(f"{counts[word] / caught:.1%} {word}" for word in ("right", "absent", "wrong")))
        right = {mutant: remark.split(", ") for mutant, (word, remark) in outcomes.items() if word == "right"}
        named = [mutant for mutant, given in right.items() if not given[0].startswith("line")]
        own = sum(f"line {mutant.line}" in given for mutant, given in right.items() if mutant not in named)
        print(f"Right by a cause: {len(named)}. By a line alone: {len(right) - len(named)}, {own} the mutated line.")
    if (out / "usual" / "finished").exists():  # until then, a mutant that is being tested reads as crashed
        summarise_usual(outcomes, out)


def summarise_usual(outcomes, out):
    """Prints how many of the mutants that change behaviour FlashAttention's method catches."""
    files = {mutant: out / "usual" / mutant.id / "usual.txt" for mutant in outcomes}
    failures = {mutant: file.read_text() for mutant, file in files.items() if file.exists()}
    tested = {mutant: outcomes[mutant][0] for mutant in failures}
    if changed := [mutant for mutant, word in tested.items() if word in ("right", "absent", "wrong", "missed")]:
        missed = sorted((mutant for mutant in changed if not failures[mutant]), key=lambda mutant: mutant.line)
        caught = len(changed) - len(missed)
        print(f"FlashAttention's method catches {caught} of {len(changed)} ({caught / len(changed):.1%}).", end=" ")
        print(f"It misses {', '.join(mutant.id for mutant in missed) or 'none'}.")
    for mutant, word in tested.items():
        if word == "passes":
            print(
                f"It fails the kernel itself: {failures[mutant]}"
                if failures[mutant]
                else "It passes the kernel itself."
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernel", choices=sorted(path.stem for path in KERNELS.glob("*.toml")))
    parser.add_argument("--jobs", type=int, default=1, help="mutants at a time")
    parser.add_argument("--seconds", type=float, default=0, help="end after this long; 0 means no limit")
    parser.add_argument("--sample", type=int, help="only this many mutants")
    parser.add_argument("--only", nargs="+", metavar="ID", help="only these mutants")
    parser.add_argument("--seed", type=int, default=0, help="of the order, and of `fuzz`")
    parser.add_argument("--fuzz", type=float, default=0, metavar="S", help="seconds for each mutant that passes")
    parser.add_argument("--max-failures", type=int, default=12, help="for each mutant")
    parser.add_argument("--no-quick", action="store_true", help="judge with `fuzz` alone")
    parser.add_argument("--usual", action="store_true", help="test with FlashAttention's method too")
    parser.add_argument("--diagnosis-seconds", type=float, default=30, help="for each mutant; 0 looks for no cause")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, help="keeps each mutant's source and run here")
    parser.add_argument("--list", action="store_true", help="print the mutants and their labels, and run nothing")
    options = parser.parse_args()
    if options.no_quick and not options.fuzz:
        parser.error("--no-quick needs --fuzz")

    FORKS.set_forkserver_preload(["__main__", "triton"])
    answers = Answers(options.kernel)
    mutants = mutants_of(answers.source)
    if options.list:
        for mutant in mutants:
            print(f"{mutant}   [{answers.equivalent.get(mutant.id) or ' '.join(answers.causes(mutant))}]")
        return
    random.Random(options.seed).shuffle(mutants)
    mutants = [Mutant(ORIGINAL, 0, "", "", answers.source), *mutants[: options.sample]]
    mutants = [mutant for mutant in mutants if not options.only or mutant.id in options.only]
    deadline = time.monotonic() + (options.seconds or float("inf"))
    with tempfile.TemporaryDirectory() as temporary:
        out = (options.out or Path(temporary)).resolve()
        with ThreadPoolExecutor(options.jobs) as jobs:
            if options.usual:
                run_usual([mutant for mutant in mutants if mutant.id not in answers.equivalent], out, options, jobs)
            list(jobs.map(lambda mutant: run(mutant, out / mutant.id, options, deadline), mutants))
        summarise(mutants, out, answers)


if __name__ == "__main__":
    main()
