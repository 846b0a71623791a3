"""Counts the right and the wrong causes. In tests/, run `python -m diagnose.survey COUNT [SEED]`."""

import collections
import random
import statistics
import sys
import time

import torch
from diagnose.mistaken import LISTED, UNLISTED, Mistaken, with_axes

from attncheck.cases import Case
from attncheck.cases.checks import CHECKS
from attncheck.checks import Trial, run_check
from attncheck.diagnose import diagnose

AXES = {
    "dtype": ["fp32", "fp16", "bf16"],
    "batch": [1, 2],
    "q_len": [1, 7, 40, 64, 113],
    "kv_len": [19, 33, 64, 100, 130],
    "heads": ["1,kv_heads=1", "2,kv_heads=2", "4,kv_heads=2"],
    "dim": [16, 32, 64],
    "causal": ["none", "none", "top_left", "bottom_right"],
    "values": ["normal"] * 5
    + ["normal3", "uniform", "peaked", "outliers", "low", "rising", "sink", "repeated", "one_hot"],
    "seed": range(1000),
}


def survey(count, seed):
    rng, tally, seconds = random.Random(seed), collections.Counter(), []
    faults = LISTED | {bug: ("", axes) for bug, axes in UNLISTED.items()}
    for bug, (cause, axes) in faults.items():
        for _ in range(count):
            base = ",".join(f"{axis}={rng.choice(values)}" for axis, values in AXES.items())
            trial = Trial(Mistaken(bug), Case.parse(with_axes(base, axes)))
            checks = [check for check in ("forward", "lse", "backward", "dropout") if CHECKS[check].applies(trial.case)]
            # The first check that fails; the others repeat its diagnosis.
            outcomes = ((check, run_check(trial, check)) for check in checks)
            for check, outcome in ((check, outcome) for check, outcome in outcomes if outcome.status == "fail"):
                start = time.process_time()
                found = diagnose(trial, check, outcome)
                seconds.append(time.process_time() - start)
                verdict = "unnamed" if not found.cause else "named" if found.cause == cause else "WRONG"
                tally["listed" if cause else "unlisted", verdict] += 1
                if verdict != ("named" if cause else "unnamed"):
                    print(verdict, bug, check, trial.case, found.text)
                break
    print(dict(sorted(tally.items())), f"median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s")


if __name__ == "__main__":
    torch.set_num_threads(1)  # on tensors this small, more threads only wait for each other
    survey(int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0)
