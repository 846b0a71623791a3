"""Reads the requests of `attncheck serve`, and puts reports into its answers."""

import dataclasses
import json
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attncheck.errors import UsageError
from attncheck.report.findings import summary_of
from attncheck.results.model import Finding, Report
from attncheck.results.summary import exit_status, verdict
from attncheck.run.plan import make_plan
from attncheck.run.settings import Settings
from attncheck.tables import instance_reader, read_fields
from attncheck.text import count, one_line
from attncheck.warm.engine import Engine

_VERDICTS = ("conforms", "fails", "inconclusive")  # by the exit status of a run
_MAX_FEEDBACK = 2000  # characters
_SEED = re.compile(r",seed=\d+")  # in a case's id


def _read_seed(value: object) -> object:
    return instance_reader(int, "a whole number")(str(value) if isinstance(value, bool) else value)


_READERS = {
    "backend": instance_reader(str, "text such as file.py:function"),
    "config": instance_reader(str | Mapping, "a file, a suite's name or an object with a config's keys"),
    "contract": instance_reader(str, "a file's path"),
    "select": instance_reader(str, "a selector"),
    "seed": _read_seed,
}


def answer(engine: Engine, defaults: Settings, line: bytes, *, is_seed_secret: bool) -> dict[str, Any]:
    """Returns the answer to one line. A request that cannot be carried out is `inconclusive`."""
    started = time.monotonic()
    try:
        request = _read(line)
        is_seed_secret &= "seed" not in request
        report = engine.judge(make_plan(dataclasses.replace(defaults, **request))).report
        word, findings, feedback = _VERDICTS[exit_status(report)], report.findings, _feedback(report)
    except UsageError as error:
        word, findings, feedback = "inconclusive", [], f"It could not be judged: {error}"

    def shown(text: str) -> str:
        return _SEED.sub("", text) if is_seed_secret else text

    return {
        "verdict": word,
        "findings": [{key: shown(text) for key, text in _fields(finding).items()} for finding in findings],
        "feedback": one_line(shown(feedback), _MAX_FEEDBACK),
        "seconds": round(time.monotonic() - started, 3),
    }


def _read(line: bytes) -> dict[str, Any]:
    """Returns the settings that a request gives."""
    try:
        raw = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the request is not JSON: {error}") from None
    if not isinstance(raw, dict) or raw.get("backend") is None:
        raise UsageError('a request is an object with a backend, such as {"backend": "file.py:function"}')
    request = read_fields({key: value for key, value in raw.items() if value is not None}, _READERS)
    if any("\0" in value for value in request.values() if isinstance(value, str)):
        raise UsageError("the request holds a null character")
    request["backends"] = [request.pop("backend")]
    if "contract" in request:
        request["contract"] = Path(request["contract"])
    return request


def _fields(finding: Finding) -> dict[str, str]:
    example = finding.example
    return {
        "kind": finding.kind,
        "summary": summary_of(finding),
        "selector": finding.selector,
        "case": example.case,
        "check": example.check,
        "status": example.status,
        "reason": example.reason,
        "cause": finding.cause,
        "location": example.location,
        "traceback": example.traceback,
    }


def _feedback(report: Report) -> str:
    """Returns a sentence for whoever writes the next candidate."""
    if report.obstacles or not report.findings:
        return verdict(report)
    first = report.findings[0]
    if first.kind == "bug":
        example = first.example
        what = example.diagnosis if first.cause else example.reason
        where = f" ({example.location})" if example.location else ""
        return f"It fails the {example.check} check on {example.case}: {what.rstrip('.')}{where}."
    limits = "; ".join(f"{limit.selector} ({summary_of(limit).rstrip('.')})" for limit in report.findings)
    return f"It has {count(len(report.findings), 'unchecked limit')}, to be mended or refused: {limits}."
