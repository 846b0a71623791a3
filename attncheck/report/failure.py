"""The labelled lines that describe a failure, the same in every report."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from attncheck.cases.checks import DEFAULT_CHECKS
from attncheck.results.ids import case_of
from attncheck.results.model import BackendInfo, Measurement, Result, RunInfo
from attncheck.results.symptom import failed_tensors, place_of
from attncheck.text import figure, one_line, visible

Line = tuple[str, str]  # a label and its text
COMMANDS = ("rerun",)  # labels of the lines that are meant to be pasted
_MAX_TEXT = 1500  # characters of a reason or diagnosis; report.json has all of it
_MAX_EFFECT = 120


def effect_of(fault: Result) -> str:
    """Returns what a fault does, in a few words."""
    states = failed_tensors(fault)
    if not states:
        return one_line(fault.reason, _MAX_EFFECT)
    effects = {"wrong": "wrong values", "not_finite": "NaN or infinity", "zeros": "zeros"}
    return effects[next(iter(states.values()))] + ("" if "out" in states else f" in {', '.join(states)}")


def result_lines(
    result: Result, info: BackendInfo | None, run: RunInfo, *, device: str = "", folder: Path | None = None
) -> list[Line]:
    wrong = {name: each for name, each in result.measurements.items() if not each.ok}
    shrunk = result.smallest and result.smallest != result.case
    # Where every wrong tensor has its figures, the reason only repeats them.
    has_figures = wrong and all(each.sigmas is not None for each in wrong.values())
    lines = [
        ("cause", result.diagnosis),
        ("seen", result.context if has_figures else ""),
        ("where", result.location),
        ("smallest", result.smallest),
        ("measured" if shrunk else "case", "" if result.smallest == result.case else result.case),
        *((name, measured(each)) for name, each in wrong.items()),
        ("reason", "" if has_figures else result.reason),
        ("raised", place_of(result)),
        ("order", "it did not recur alone in a fresh process" if result.order_dependent else ""),
        ("kernel", result.kernel),
        ("known", result.known),
        ("differs", result.differs),
        ("script", str(folder / result.script) if folder and result.script else result.script),
    ]
    shown = [(one_line(label), one_line(text, _MAX_TEXT)) for label, text in lines if text]
    command = rerun_line(result, info, run, device)
    return [*shown, ("rerun", command)] if command else shown


def measured(measurement: Measurement) -> str:
    return ", ".join(_figures(measurement)) or "wrong"


def _figures(m: Measurement) -> Iterator[str]:
    if m.max_error is None and m.sigmas is None:
        yield "not finite"
    if m.sigmas is not None:
        yield f"{figure(m.sigmas)}x its rounding budget"
    if m.max_ratio is not None:
        yield f"{figure(m.max_ratio)}x PyTorch's error"
    if m.share is not None:
        yield f"{m.share:.2%} of elements beyond the tolerance"
    at = f" at {list(m.worst)}" if m.worst is not None else ""
    if m.max_error is not None:
        yield f"worst {m.max_error:.3g}{at}"
    elif at:
        yield f"worst{at}"


def rerun_line(result: Result, info: BackendInfo | None, run: RunInfo, device: str = "") -> str:
    """Returns the shell command that runs this case again, or an empty text if the case has no id."""
    if case_of(result.case) is None:
        return ""
    options = rerun_options(info.spec if info else result.backend, result.check, run, device)
    return f"attncheck repro {_quote(result.smallest or result.case)} {options}"


def rerun_options(spec: str, check: str, run: RunInfo, device: str) -> str:
    words = ["--backend", spec]
    if check not in (*DEFAULT_CHECKS, "dropout"):
        words += ["--check", check]
    for name, value in run.args.items():
        words += ["--arg", f"{name}={value}"]
    if run.precision:
        words += ["--precision", run.precision]
    if run.contract:
        words += ["--contract", run.contract]
    if run.rule != "default":
        words += ["--rule", run.rule]
    if device == "cpu":  # the default on a machine with a GPU is the GPU
        words += ["--device", device]
    return " ".join(map(_quote, words))


def _quote(word: str) -> str:
    """Quotes a word for a POSIX shell, on one line."""
    if one_line(word) == word:
        return shlex.quote(word)
    escaped = visible(re.sub(r"['\\]", r"\\\g<0>", word))
    return "$'" + escaped.replace("\n", "\\n").replace("\t", "\\t") + "'"


def as_text(heading: str, lines: list[Line]) -> str:
    return "\n".join([one_line(heading), *(f"  {label:<8}  {text}" for label, text in lines)])


def describe_failure(result: Result, backend_info: BackendInfo | None, run_info: RunInfo, *, device: str = "") -> str:
    """Returns one result as plain text, with its traceback."""
    heading = f"{result.status.upper()}  {result.backend}  {result.check}"
    text = as_text(heading, result_lines(result, backend_info, run_info, device=device))
    return f"{text}\n\n{visible(result.traceback).rstrip()}" if result.traceback else text
