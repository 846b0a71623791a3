"""`junit.xml`: one suite for each backend, one test for each case and check."""

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from attncheck.report.failure import as_text, describe_failure
from attncheck.report.findings import finding_lines, heading_of
from attncheck.results.diff import REGRESSIONS, Diff, entries
from attncheck.results.model import FAULTS, PASSED, BackendInfo, Report, Result
from attncheck.results.summary import tallies
from attncheck.text import one_line

_MAX_MESSAGE = 500  # characters
_COUNTERS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render(report: Report, changes: Diff | None = None) -> str:
    root = Element("testsuites", name="attncheck", time=f"{report.run.seconds:.3f}")
    # Against a baseline, only what fails the gate is red.
    new = {(c.backend, c.case, c.check) for c in changes.new_failures + changes.worse} if changes else None
    for tally in tallies(report):
        suite = SubElement(root, "testsuite", name=one_line(tally.info.name))
        suite.set("time", f"{sum(result.seconds for result in tally.results):.3f}")
        for result in tally.results:
            test = _test(suite, f"{result.backend}.{result.check}", result.case)
            test.set("time", f"{result.seconds:.3f}")
            if result.status in FAULTS and new is not None and result.key not in new:
                _outcome(test, "skipped", "known", f"also fails in the baseline: {result.reason}")
            else:
                _describe(test, result, tally.info, report)
        if tally.findings:
            texts = (as_text(heading_of(finding), finding_lines(finding, report)) for finding in tally.findings)
            SubElement(suite, "system-out").text = "\n\n".join(texts)
    _add_gate(root, report, changes)
    for element in (*root, root):
        tags = Counter(child.tag for child in element.iter())
        element.set("tests", str(tags["testcase"]))
        element.attrib.update({name: str(tags[tag]) for name, tag in _COUNTERS.items()})
    del root.attrib["skipped"]  # the schema of Jenkins's xUnit plugin allows it only on a single suite
    indent(root, " ")
    return '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, encoding="unicode") + "\n"


def _test(suite: Element, classname: str, name: str) -> Element:
    return SubElement(suite, "testcase", classname=one_line(classname), name=one_line(name))


def _outcome(test: Element, tag: str, kind: str, message: str) -> Element:
    return SubElement(test, tag, type=kind, message=one_line(message, _MAX_MESSAGE))


def _describe(test: Element, result: Result, info: BackendInfo, report: Report) -> None:
    if result.status in FAULTS or result.harness_fault:
        tag = "failure" if result.status == "fail" else "error"
        outcome = _outcome(test, tag, "harness" if result.harness_fault else result.status, result.reason)
        text = describe_failure(result, info, report.run, device=report.environment.device)
        outcome.text = f"{heading_of(report.findings[result.finding - 1])}\n\n{text}" if result.finding else text
    elif result.status not in PASSED:
        _outcome(test, "skipped", result.status, f"{result.status}: {result.known or result.reason}")


def _add_gate(root: Element, report: Report, changes: Diff | None) -> None:
    """Adds a test for each reason for failing the run that is not a single result's fault."""
    problems = report.obstacles
    regressions = [entry for entry in entries(changes) if entry.label in REGRESSIONS] if changes else []
    if not problems and not regressions:
        return
    suite = SubElement(root, "testsuite", name="attncheck")
    for problem in problems:
        _outcome(_test(suite, "attncheck.run", problem), "error", "run", problem)
    for entry in regressions:
        test = _test(suite, "attncheck.baseline", f"{entry.label} {entry.backend} {entry.check} {entry.case}")
        _outcome(test, "failure", "regression", f"{entry.extent}: {entry.detail}")
