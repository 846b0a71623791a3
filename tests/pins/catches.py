"""For each fault of the self-test, a case and check of `standard` or `invalid` that catch it."""

import torch

from attncheck.cases import Case
from attncheck.cases.checks import CHECKS
from attncheck.cases.config import load_suite
from attncheck.checks import Trial, run_check
from attncheck.selftest import run_selftest
from attncheck.selftest.catalogue import CORRECT, FAULTS

CPU_FAULTS = [name for name, fault in FAULTS.items() if not fault.gpu]
SUITES = {"include": ["standard", "invalid"]}
# These faults must be caught by this check, with these words in the reason, so that every check has a catch.
WANTED = {
    "one-padding-key": ("forward", "out"),
    "lse-in-base2": ("lse", "lse"),
    "backward-other-alignment": ("backward", "dq"),
    "append-not-kept": ("append", "not written"),
    "bf16-max-starts-at-sentinel": ("forward", "no weighted mean"),
    "heads-share-mask": ("dropout", "heads"),
    "window-one-long": ("mask", "hidden keys"),
    "plan-keeps-scale": ("determinism", "another scale"),
    "dq-accumulator-not-cleared": ("bounds", "recycled memory"),
    "q-scaled-in-place": ("bounds", "overwrote q"),
    "decode-groups-round-robin": ("invariance", "chunks"),
    "merge-of-empty-parts-nan": ("merge", "not finite"),
    "traced-path-scales-twice": ("compile", "torch.compile"),
    "seed-ignores-generator": ("checkpoint", "generator"),
    "short-v-accepted": ("refusal", "unequal length"),
}
OPTIONAL = {name for name, check in CHECKS.items() if check.is_optional}
_SEEDS = 3  # a catch must hold under this many, so that it does not rest on one machine's rounding


def why_not_caught(name, case, check):
    """Returns "" if, with fresh kernels, the fault fails the check and the kernel that it was made from passes."""
    fault, (_, words) = FAULTS[name], WANTED.get(name, (check, ""))
    outcomes, gradients = [], check not in ("forward", "lse")
    for backend in (CORRECT[fault.base](), fault.backend()):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(case.seed)
            outcomes.append(run_check(Trial(backend, case, gradients_wanted=gradients), check))
    base, faulty = outcomes
    if base.status != "pass":
        return f"the correct kernel {fault.base} ends in {base.status}: {base.reason}"
    if faulty.status != "fail" or words not in faulty.reason:
        return f"the fault ends in {faulty.status}: {faulty.reason}"
    return ""


def _caught_on(case, check, names):
    """Returns those of the faults that this check catches under every seed."""
    names = [name for name in names if WANTED.get(name, (check,))[0] == check]
    names = [name for name in names if FAULTS[name].needs == check or not {FAULTS[name].needs, check} & OPTIONAL]
    if not names:
        return []
    report = run_selftest(config={"cases": [case.id], "checks": [check]}, only=names, peers=False)
    reseeded = [case.replace(seed=case.seed + step) for step in range(_SEEDS)]
    return [name for name in report.same_cases[0].caught if not any(why_not_caught(name, c, check) for c in reseeded)]


def current(known=None):
    """Searches the suites from their smallest case up. Catches in `known` that still hold are kept."""
    cases = load_suite(SUITES).cases
    found = {}
    for name, catch in (known or {}).items():
        case, check = Case.parse(catch["case"]), catch["check"]
        if name in FAULTS and case in cases and check in cases[case].checks and not why_not_caught(name, case, check):
            found[name] = catch
    for case in sorted(cases, key=lambda case: case.scores + case.elements):
        for check in cases[case].checks:
            for name in _caught_on(case, check, [name for name in CPU_FAULTS if name not in found]):
                found[name] = {"check": check, "case": case.id}
    return {name: found[name] for name in CPU_FAULTS if name in found}
