"""A made-up backend with planted faults, which needs no tensors. `python -m search.planted N` surveys triage."""

import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from attncheck.cases import Case, Selector
from attncheck.cases.checks import CHECKS
from attncheck.cases.config import Work, load_suite
from attncheck.cases.lengths import sequence_lengths
from attncheck.results.model import FAULTS, BackendInfo, Measurement, Report, Result
from attncheck.results.summary import finish
from attncheck.search.depth import deeper_cases
from attncheck.search.engine import Observation, Search
from attncheck.search.limits import Domain
from attncheck.search.triage import Triage

QUICK = load_suite("quick").cases
GRID = {
    Case("fp16", 2, q_len, kv_len, 2, dim=64): Work(("forward",)) for q_len in (1, 64, 100) for kv_len in (64, 65, 100)
}
_HALF = "dtype=fp16|bf16,cache=none,quantize=none,dropout=0,mask=none,bias=none,chunk=0,splits=0,scores>0,layout!=3d|5d"
# What each kind of kernel declares, and the case that probing would find.
KINDS = {
    "dense": (
        _HALF.replace("fp16|", "fp32|fp16|") + ",storage=dense,alibi=none,sinks=false,causal!=top_left",
        "dtype=fp32,batch=2,heads=3,dim=64",
    ),
    "masked": (
        _HALF.replace("mask=none,", "") + ",storage=dense,alibi=none,sinks=false,causal!=top_left",
        "dtype=fp16,batch=2,heads=3,dim=64",
    ),
    "varlen": (
        _HALF + ",storage=dense|packed,alibi=none,causal!=top_left",
        "dtype=fp16,batch=2,heads=3,dim=64",
    ),
    "paged": (
        _HALF + ",storage=packed_paged,causal=bottom_right",
        "dtype=fp16,batch=2,heads=3,dim=64,causal=bottom_right,storage=packed_paged,lengths=full",
    ),
}


def some(holds):
    """Returns the test of whether some sequence's queries and keys, and the case, meet a condition."""
    return lambda c: any(holds(c, queries, keys) for queries, keys in sequence_lengths(c))


# By family, so that three of different families are three findings.
LIMITS = {
    "lengths": {
        "unequal": some(lambda c, q, k: q != k),
        "more queries": some(lambda c, q, k: q > k),
        "unequal if causal": some(lambda c, q, k: q != k and c.causal != "none"),
    },
    "tiles": {
        "key tiles of 64": some(lambda c, q, k: k % 64),
        "tiles of 16": some(lambda c, q, k: k % 16 or q % 16),
        "query tiles of 32": some(lambda c, q, k: q % 32),
    },
    "groups": {"grouped": lambda c: c.group > 1},
    "v_dim": {"v_dim": lambda c: c.v_dim != c.dim},
    "head size": {
        "power of two": lambda c: c.dim & (c.dim - 1),
        "over 128": lambda c: c.dim > 128,
        "multiple of 8": lambda c: c.dim % 8,
    },
    "dtype": {"bf16": lambda c: c.dtype == "bf16"},
    "strides": {"last stride": lambda c: c.layout in ("strided", "v_transposed")},
    "offsets": {"offsets": lambda c: c.layout.startswith("huge")},
}
BUGS = {
    "one key past a tile": some(lambda c, q, k: k % 64 == 1 and k > 1),
    "difference": some(lambda c, q, k: (k - q) % 64 == 1),
    "decode window": lambda c: c.window_left > 0 and c.q_len == 1,
    "long": lambda c: c.kv_len > 200,
    "longer, causal": lambda c: c.kv_len >= 300 and c.causal != "none",
    "many queries": lambda c: c.q_len > 150,
    "batch": lambda c: c.batch > 2,
    "softcap in fp16": lambda c: c.softcap > 0 and c.dtype == "fp16",
    "one dim": lambda c: c.dim == 128 and c.dtype == "fp16",
    "scale": lambda c: c.scale is not None and c.heads > 1,
    "group of 3": lambda c: c.group == 3,
    "large values": lambda c: c.values in ("large", "negative"),
    "few keys": lambda c: c.kv_len < 40 and c.batch > 1,
    "wide window": lambda c: c.window_left >= 64,
    "heads": lambda c: c.heads > 4,
    "band": lambda c: 100 <= c.kv_len < 120,
    "late remainder": some(lambda c, q, k: q % 32 > 16 and c.dtype == "fp16"),
}


@dataclass
class Planted:
    """A driver. `faults` maps a name to a condition, and `statuses` a name to another status than `fail`."""

    kind: str
    faults: dict
    statuses: dict = field(default_factory=dict)
    refuses: str = "batch<0"  # only when it is called
    contract: tuple = ()
    sigmas: Callable = lambda case: 1000.0  # of a failure
    causes: frozenset = frozenset()  # that fit every failure
    named: Callable = lambda case: ""  # the cause of a failure
    width: int = 1
    calls: Counter = field(default_factory=Counter)

    def declined(self, cases, check):
        listed = [Selector.cached(text) for text in self.contract]
        takes = Selector.cached(KINDS[self.kind][0])
        lacks = check not in ("forward", "lse")
        return ["no" if lacks or not takes.matches(c) or any(s.matches(c) for s in listed) else "" for c in cases]

    def result(self, case, check="forward"):
        if self.declined([case], check)[0] or Selector.cached(self.refuses).matches(case):
            return Result("b", case.id, check, "unsupported", "no")
        status = next((self.statuses.get(name, "fail") for name, holds in self.faults.items() if holds(case)), "pass")
        self.calls[status] += 1
        measured = (
            {"out": Measurement(status == "pass", 1.0, sigmas=self.sigmas(case))} if status in ("pass", "fail") else {}
        )
        cause = self.named(case) if status == "fail" else ""
        return Result("b", case.id, check, status, "" if status == "pass" else "wrong", measured, cause=cause)

    def observe(self, experiments, deadline, avoided):
        in_time = (e for e in experiments if time.monotonic() < deadline)
        return {e: Observation(self.result(e.case, e.check), self.causes) for e in in_time}

    def renew(self):
        self.calls["renewed"] += 1


class Gradients(Planted):
    """It spoils dV on long keys and on broadcast ones, and else dQ."""

    def result(self, case, check="forward"):
        found = super().result(case, check)
        name = "dv" if case.kv_len > 200 or case.layout == "broadcast" else "dq"
        return replace(found, measurements=dict.fromkeys([name], *found.measurements.values()))


def run(backend, cases=QUICK, *, deep=True, seconds=60):
    """Returns the report of a run, with its findings."""
    search = Search(backend)
    domain = Domain(search, Case.parse(KINDS[backend.kind][1]), cases)
    if deep:
        domain.survey()
        witnesses = {Case.parse(limit.witness.case): Work(("forward",)) for limit in domain.limits}
        cases = {**deeper_cases(domain, cases), **witnesses, **cases}
    results = [backend.result(case, check) for case, work in cases.items() for check in work.checks]
    findings = []
    with search.at_most(seconds):
        for finding, members in Triage(domain, results).run():
            findings.append(finding)
            for member in members:
                member.finding = len(findings)
    return finish(Report(backends=[BackendInfo("b", "b")], results=results, findings=findings))


def found(report):
    assert sum(finding.results for finding in report.findings) == sum(r.status in FAULTS for r in report.results)
    return [(finding.kind, finding.selector) for finding in report.findings]


def fresh_cases(backend, rng):
    """Yields cases that the backend takes, from a distribution that shares no code with the search's."""
    while True:
        tile = rng.choice([1, 1, 16, 64])
        q_len, kv_len = (max(rng.choice([1, rng.randint(2, 70), rng.randint(2, 400)]) // tile, 1) * tile for _ in "qk")
        kv_len = max(rng.choice([kv_len, kv_len, q_len, q_len + 65]), 2)
        kv_heads, dim = rng.choice([1, 2, 3]), rng.choice([16, 32, 64, 64, 128, 128, 72, 96, 256, 20])
        axes = {
            "dtype": rng.choice(["fp32", "fp16", "bf16"]),
            "batch": rng.randint(1, 4),
            "heads": kv_heads * rng.choice([1, 1, 1, 2, 3, 4]),
            "v_dim": rng.choice([dim] * 5 + [32]),
            "causal": rng.choice(["none", "bottom_right"]),
            "window": rng.choice([(-1, -1), (-1, -1), (rng.randint(0, 130), 0)]),
            "softcap": rng.choice([0, 0, 20]),
            "scale": rng.choice([None, None, 0.2]),
            "storage": rng.choice(["dense", "packed", "packed_paged"]),
            "lengths": rng.choice(["full", "ragged", "extend"]),
            "layout": rng.choice(["contiguous"] * 9 + ["strided", "sliced", "huge_seq"]),
            "values": rng.choice(["normal"] * 5 + ["large", "negative", "peaked"]),
        }
        case = Case().changed({"q_len": q_len, "kv_len": kv_len, "dim": dim, "kv_heads": kv_heads} | axes)
        if case and CHECKS["forward"].applies(case) and backend.result(case).status != "unsupported":
            yield case


def mistakes(backend, report, number=200):
    """Returns, for each planted fault, the fresh cases on which the best finding's selector is wrong.

    They are drawn from the cases on which no other fault shows, since there none can be told.
    """
    wrong = {}
    for name, holds in backend.faults.items():
        others = [other for key, other in backend.faults.items() if key != name]
        drawn = zip(range(20 * number), fresh_cases(backend, random.Random(name)), strict=False)
        cases = []
        for _, case in drawn:
            if not any(other(case) for other in others) and cases.append(case) is None and len(cases) == number:
                break
        kind = "bug" if name in BUGS else "limit"
        selectors = [Selector(each.selector) for each in report.findings if each.kind == kind and each.isolated]
        errors = ([case for case in cases if each.matches(case) != bool(holds(case))] for each in selectors)
        wrong[name] = min(errors, key=len, default=cases)
    return wrong


def drawn(seed):
    """Returns a backend with three limits and a bug that shows outside them in the suite's own domain."""
    rng = random.Random(seed)
    while True:
        limits = dict(rng.choice(list(LIMITS[family].items())) for family in rng.sample(list(LIMITS), 3))
        name = rng.choice(list(BUGS))
        backend = Planted(rng.choice(["dense", "varlen", "paged"]), limits | {name: BUGS[name]})
        inside = (c for _, c in zip(range(1500), fresh_cases(backend, rng), strict=False))
        shows = [bool(BUGS[name](c)) for c in inside if not any(holds(c) for holds in limits.values())]
        if 3 <= sum(shows) < 0.8 * len(shows):
            backend.calls.clear()
            return backend


if __name__ == "__main__":
    tally = Counter()
    for seed in range(int(sys.argv[2]) if len(sys.argv) > 2 else 0, int(sys.argv[1])):
        backend, started = drawn(seed), time.process_time()
        report = run(backend)
        seconds, calls = time.process_time() - started, backend.calls.total()
        wrong = {name: cases for name, cases in mistakes(backend, report).items() if cases}
        kinds = sorted(finding.kind for finding in report.findings)
        tally.update(
            runs=1, four=kinds == ["bug", "limit", "limit", "limit"], exact=not wrong, missed="bug" not in kinds
        )
        if wrong or len(kinds) != 4:
            print(seed, backend.kind, list(backend.faults), f"{seconds:.1f} s, {calls} calls")
            print(*(f"    {f.kind} {f.selector or f.isolated} ({f.results})" for f in report.findings), sep="\n")
            print(*(f"    {name}: {len(cases)} wrong, as {cases[0]}" for name, cases in wrong.items()), sep="\n")
    print(dict(tally))
