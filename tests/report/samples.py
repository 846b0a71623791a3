"""Made-up reports, for testing what is done with them."""

import itertools

from attncheck.cases import Case
from attncheck.results.model import BackendInfo, Environment, Measurement, Report, Result, RunInfo
from attncheck.results.summary import finish

LENGTHS = (1, 64, 113, 128, 192, 203, 640)
CASES = [
    Case(dtype=dtype, q_len=q, kv_len=kv, heads=4, kv_heads=kv_heads, dim=64, deterministic=deterministic)
    for dtype, q, kv, kv_heads, deterministic in itertools.product(
        ("fp16", "bf16"), LENGTHS, LENGTHS, (4, 2), (False, True)
    )
]


def good(mean=1e-4, sigmas=2.0, fused_sigmas=2.0):
    return Measurement(True, 8 * mean, mean, 1e-3, 0.8, 0.7, sigmas, fused_sigmas, 1.0, 0.0)


def bad():
    return Measurement(False, 0.31, 0.02, 3e-3, 96.0, 80.0, 212.0, 300.0, 0.9, 0.0, worst=(0, 0, 0, 17))


def result(case, status="pass", *, backend="mine", check="forward", tensors=("out",), **fields):
    if status in ("pass", "fail"):
        fields.setdefault("measurements", {name: good() if status == "pass" else bad() for name in tensors})
    if status != "pass":
        fields.setdefault("reason", f"{status} for a reason")
    return Result(backend, str(case), check, status, **fields)


def results(fails=lambda case: False, status="fail", cases=CASES, **fields):
    shared = {key: fields[key] for key in ("backend", "check", "tensors") if key in fields}
    return [result(case, status, **fields) if fails(case) else result(case, **shared) for case in cases]


def report(listed, *, backends=None, **run):
    names = dict.fromkeys(each.backend for each in listed)
    infos = backends if backends is not None else [BackendInfo(name, f"{name}.py:attention") for name in names]
    environment = Environment("cuda", "NVIDIA H100 80GB HBM3", "linux", {"torch": "2.11.0+cu130", "triton": "3.6.0"})
    return finish(Report(environment=environment, run=RunInfo(**run), backends=infos, results=listed))
