"""Measures how near right kernels come to the limits, for docs/verdict.md: `python benchmarks/margins.py`."""

from collections import defaultdict
from pathlib import Path

import torch

from attncheck.backends.registry import load_backend
from attncheck.backends.spec import BackendSpec
from attncheck.cases import Case
from attncheck.cases.config import load_suite
from attncheck.checks import Trial, run_check
from attncheck.results.store import load_report
from attncheck.selftest.catalogue import CORRECT

BASELINE = Path(__file__).parents[1] / "reports/baseline"
_ALIKE = ("repeated", "sink", "equal_keys", "uniform")

# The tensors whose σ a constant helps to set, as a test of the case, the declared class and the tensor's name.
GROUPS = {
    "all": lambda case, declared, name: True,
    "float32 arithmetic": lambda case, declared, name: _is_float32(case, declared),
    "float32 arithmetic, from 2,048 keys": lambda case, declared, name: (
        _is_float32(case, declared) and case.kv_len >= 2048
    ),
    "float32 arithmetic, ALiBi": lambda case, declared, name: _is_float32(case, declared) and case.alibi != "none",
    "fp8, the LSE": lambda case, declared, name: case.fp8 and name == "lse",
    "fp8, the rest": lambda case, declared, name: case.fp8 and name != "lse",
    "half_splits": lambda case, declared, name: "half_splits" in declared and name in ("out", "dq"),
    "half_grads": lambda case, declared, name: "half_grads" in declared and name in ("dq", "dk", "dv"),
    "rows that nearly repeat": lambda case, declared, name: case.values in _ALIKE,
}


def _is_float32(case, declared):
    return case.dtype == "fp32" and "tf32" not in declared


def _in_the_baseline(report):
    declared = {backend.name: backend.precision for backend in report.backends}
    for result in report.results:
        if result.status == "pass":
            for name, measurement in result.measurements.items():
                yield result.backend, declared[result.backend], Case.parse(result.case), name, measurement, None


def _on_this_cpu():
    backends = {name: make() for name, make in CORRECT.items()}
    backends["sdpa-flash"] = load_backend(BackendSpec.parse("sdpa-flash"), torch.device("cpu"))
    for case, work in load_suite("quick").cases.items():
        expected = None
        for kernel, backend in backends.items():
            trial = Trial(backend, case)
            if kernel in CORRECT:  # these have the same conventions, so one reference serves them all
                trial.expected = expected = expected or trial.expected
            for check in (check for check in ("forward", "lse", "backward") if check in work.checks):
                outcome = run_check(trial, check)
                if outcome.status != "fail" or kernel in CORRECT:  # torch's kernel has known faults
                    for name, measurement in outcome.measurements.items():
                        yield (
                            kernel,
                            backend.precision,
                            case,
                            name,
                            measurement,
                            _over_pytorch(trial, name, measurement),
                        )


def _over_pytorch(trial, name, found):
    """Returns the ratio that the rule's third test limits, where it applies. A report does not hold all its parts."""
    if (found.fused_sigmas or 0) <= 6 or found.pytorch_error is None:
        return None
    sigma = getattr(trial.expected.budget(trial.precision).sigma, name)
    return found.max_error / max(found.pytorch_error, sigma[trial.expected.judged(name)].max().item())


def _print_largest(title, tensors):
    figures = defaultdict(list)
    for kernel, declared, case, name, found, over_pytorch in tensors:
        where = f"{kernel} {name} {case}"
        for group, holds in GROUPS.items():
            if found.sigmas is not None and holds(case, declared, name):
                figures[f"error over σ: {group}"].append((found.sigmas, where))
        if over_pytorch is not None:
            figures["error over PyTorch's, where beyond `fused`"].append((over_pytorch, where))
        if found.share is not None:
            figures["share beyond the fp8 tolerances"].append((found.share, where))
    print(title)
    for label, values in sorted(figures.items()):
        values.sort()
        (largest, where), high = values[-1], values[len(values) * 999 // 1000][0]
        print(f"  {label}: {len(values):,} tensors, 99.9% up to {high:.3g}, largest {largest:.3g} ({where})")


def main():
    report = load_report(BASELINE)
    _print_largest(f"Passing results of the baseline, on an {report.environment.hardware}", _in_the_baseline(report))
    failed = [result for result in report.results if result.observed == "fail"]
    sigmas = [[found.sigmas for found in result.measurements.values() if not found.ok] for result in failed]
    near = sum(bool(each) and None not in each and max(each) <= 12 for each in sigmas)
    print(f"  {near:,} of its {len(failed):,} failures are within 12σ")
    _print_largest("The self-test's correct kernels and sdpa-flash, on `quick`, on this CPU", _on_this_cpu())


if __name__ == "__main__":
    main()
