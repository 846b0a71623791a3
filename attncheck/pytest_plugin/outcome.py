"""Turns the results of one test item into a pytest outcome."""

from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from attncheck.report.failure import as_text, describe_failure
from attncheck.report.findings import condition_of, summary_of
from attncheck.results.diff import REGRESSIONS, diff, entries
from attncheck.results.findings import selects
from attncheck.results.known import apply_known
from attncheck.results.model import FAULTS, PASSED, Report, Result
from attncheck.run.plan import Plan
from attncheck.text import one_line

_MAX_REASON = 300  # characters, for a skip or an xfail
_MAX_SHOWN = 5  # failures of one item; the top-up may have hundreds

Outcome = Literal["pass", "fail", "xfail", "skip"]


def outcome_of(plan: Plan, report: Report) -> tuple[Outcome, str]:
    """Returns the outcome of an item's worst result, and its text. `report` holds one backend and those results."""
    (info,), results = report.backends, apply_known(report, plan.known).results
    failures = [result for result in results if result.status in FAULTS]
    regressions: list[str] = []
    if plan.baseline:
        keys = {result.key for result in results}
        earlier = (r for case in {r.case for r in results} for r in plan.earlier(info.name).get(case, ()))
        old = replace(report, results=[result for result in earlier if result.key in keys])
        changes = diff(old, replace(report, results=results))
        failures = [change.new for change in changes.new_failures + changes.worse if change.new]
        regressions = [
            as_text(f"{e.label}  {e.backend}  {e.check}", [("case", e.case), ("change", e.detail)])
            for e in entries(changes)
            if e.label in REGRESSIONS
        ]
    limits = [limit for limit in report.findings if any(selects(limit, result.case) for result in failures)]
    texts = [
        f"Unchecked limit  {condition_of(limit)}  {summary_of(limit)}; a contract can accept it" for limit in limits
    ]
    texts += [describe_failure(r, info, report.run, device=report.environment.device) for r in failures[:_MAX_SHOWN]]
    if len(failures) > _MAX_SHOWN:
        texts.append(
            f"... and {len(failures) - _MAX_SHOWN:,} more. The suite's summary has one finding for each fault."
        )
    if texts := [*texts, *regressions, *_harness_faults(results)]:
        return "fail", "\n\n".join(texts)
    if expected := [result for result in results if result.status in (*FAULTS, "known")]:
        return "xfail", _joined([r.known or f"also fails in the baseline: {r.reason}" for r in expected])
    if any(result.status in PASSED for result in results):
        return "pass", ""
    return "skip", _joined([f"{result.status}: {result.reason}" for result in results])


def _harness_faults(results: list[Result]) -> Iterator[str]:
    for result in results:
        if result.harness_fault:
            heading = f"HARNESS  {result.backend}  {result.check}   a fault of attncheck itself"
            yield as_text(heading, [("case", result.case), ("reason", one_line(result.reason))])


def _joined(reasons: list[str]) -> str:
    return one_line("; ".join(dict.fromkeys(reasons)), _MAX_REASON)
