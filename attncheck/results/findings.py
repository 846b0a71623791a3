"""Gives every fault of a report exactly one finding, whether or not experiments have explained it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from attncheck.cases import Selector
from attncheck.cases.checks import check_order
from attncheck.results.ids import case_of, cost_of
from attncheck.results.model import FAULTS, Finding, Report, Result
from attncheck.results.symptom import failed_tensors
from attncheck.text import without_numbers

_ONLY_NAN = ("empty_rows", "hidden_first_block", "hidden_split", "softcap_overflow")  # these leave all else right


def manner(fault: Result) -> str:
    """Returns a fault's status. Work in place on an input has one of its own, since no wrong value leads to it."""
    return fault.code if fault.code == "in_place" else fault.status


def wrong_part(fault: Result) -> tuple[str, str]:
    """Returns the status, with the first kind of tensor that is wrong or else the kind of message.

    A fault of dropout and an overflow on special values each count as another kind, so that neither hides in a finding
    of ordinary wrong values.
    """
    states = failed_tensors(fault)
    if not states:
        return fault.status, without_numbers(fault.reason) if fault.status in ("fail", "error") else ""
    part = next((name for name in ("out", "lse") if name in states), "gradients")
    if fault.check == "dropout":
        return fault.status, f"{part} under dropout"
    # Under `bounds` the ordinary call has passed, so a NaN was read from outside.
    overflows = "not_finite" in states.values() and not _is_ordinary(fault) and fault.check != "bounds"
    return fault.status, f"{part} overflowing" if overflows else part


def has_odd_strides(fault: Result) -> bool:
    """Returns whether a fault's smallest case has an input or a dO that is not contiguous."""
    case = case_of(fault.smallest or fault.case)
    return case is not None and {case.layout, case.do_layout} != {"contiguous"}


def may_repeat(fault: Result, example: Result) -> bool:
    """Returns whether a fault may be that of a finding without a selector.

    It has the same symptom, and what that finding needs: odd strides, the special values on which its cause showed, or
    the NaN that its cause makes.
    """
    lacks_strides = bool(example.smallest) and has_odd_strides(example) and not has_odd_strides(fault)
    lacks_values = bool(example.cause) and not _is_ordinary(example) and _is_ordinary(fault)
    lacks_nan = example.cause in _ONLY_NAN and "not_finite" not in failed_tensors(fault).values()
    return wrong_part(fault) == wrong_part(example) and not (lacks_strides or lacks_values or lacks_nan)


def without_cause(result: Result) -> Result:
    return replace(result, cause="", diagnosis="")


def selects(finding: Finding, case_id: str) -> bool:
    """Returns whether a finding has a selector that holds for the case."""
    case = case_of(case_id) if finding.isolated else None
    return case is not None and Selector.cached(finding.selector).matches(case)


@dataclass(eq=False)
class _Group:
    finding: Finding
    members: list[Result] = field(default_factory=list)
    is_new: bool = False  # no experiment made it, so its example is chosen from its members


def with_findings(report: Report) -> Report:
    """Returns the report with each fault under one finding, bugs first. Findings without a fault are dropped.

    Findings of one fault, as from several shards, are joined. Faults that have none are grouped by their cause or
    their symptom, and get no selector, since none was tested.
    """
    groups: dict[object, _Group] = {}
    numbered = {n: _joined(groups, each) for n, each in enumerate(report.findings, 1) if _was_investigated(each)}
    loose: dict[str, list[Result]] = defaultdict(list)
    for result in report.results:
        if result.status in FAULTS:
            group = numbered.get(result.finding)
            (group.members if group and group.finding.backend == result.backend else loose[result.backend]).append(
                result
            )
    every = list(groups.values())
    for backend, faults in loose.items():
        every += _placed(faults, [group for group in groups.values() if group.finding.backend == backend])

    position = {info.name: index for index, info in enumerate(report.backends)}
    kept = sorted((group for group in every if group.members), key=lambda group: _rank(group, position))
    number = {id(member): index for index, group in enumerate(kept, 1) for member in group.members}
    results = [r if r.finding == (own := number.get(id(r), 0)) else replace(r, finding=own) for r in report.results]
    return replace(report, results=results, findings=list(map(_counted, kept)))


def _was_investigated(finding: Finding) -> bool:
    """Returns whether a finding holds more than its results do. Any other is grouped afresh."""
    return finding.isolated or bool(finding.example.smallest or finding.example.script)


def _rank(group: _Group, position: dict[str, int]) -> tuple[object, ...]:
    finding = group.finding
    backend = position.get(finding.backend, len(position)), finding.backend
    return backend, finding.kind != "bug", not finding.isolated, -len(group.members), finding.selector, finding.cause


def _joined(groups: dict[object, _Group], finding: Finding) -> _Group:
    """Returns the group of a finding, which may be that of an earlier finding of the same fault."""
    example = finding.example
    key = (
        finding.family
        or finding.cause
        or ((finding.selector, example.check) if finding.isolated else has_odd_strides(example), wrong_part(example))
    )
    group = groups.setdefault((finding.backend, finding.kind, key), _Group(finding))
    if group.finding is not finding and finding.isolated:
        first = group.finding if group.finding.isolated else finding
        better = max(first, finding, key=lambda each: bool(each.example.script))
        words = ", ".join(dict.fromkeys(filter(None, [*first.words.split(", "), *finding.words.split(", ")])))
        group.finding = replace(better, selector=either(first.selector, finding.selector), words=words)
    return group


def either(first: str, second: str) -> str:
    """Returns the selector of the cases in either, without alternatives that only narrow another."""
    texts = dict.fromkeys(text.strip() for text in f"{first};{second}".split(";"))
    kept: list[str] = []
    for text in texts:
        if not any(_narrows(text, other) for other in kept):
            kept = [*(other for other in kept if not _narrows(other, text)), text]
    return "; ".join(kept)


def _narrows(text: str, wider: str) -> bool:
    """Returns whether one alternative's cases all lie in another, as far as their clauses show it one by one."""
    ours, theirs = ([c for each in Selector(t).alternatives for c in each.clauses] for t in (text, wider))
    return all(any(clause.implies(other) for clause in ours) for other in theirs)


def _is_ordinary(fault: Result) -> bool:
    case = case_of(fault.case)
    return case is None or case.values == "normal"


def _placed(faults: list[Result], known: list[_Group]) -> list[_Group]:
    """Adds each of a backend's faults to a group. Returns the groups that had to be made."""
    groups = sorted(known, key=lambda group: group.finding.kind != "limit")
    by_case = {(member.case, manner(member)): group for group in groups for member in group.members}
    # Only ordinary values can vouch for a cause, so faults that have both come first.
    for fault in sorted(faults, key=lambda r: (check_order(r.check), not (r.cause and _is_ordinary(r)))):
        group = by_case.get((fault.case, manner(fault))) or next(_homes(fault, groups), None)
        if group is None:
            example = fault if _is_ordinary(fault) else without_cause(fault)
            groups.append(group := _Group(Finding(fault.backend, "bug", "", example.cause, 0, example), is_new=True))
        group.members.append(fault)
        by_case[fault.case, manner(fault)] = group
    return groups[len(known) :]


def _homes(fault: Result, groups: list[_Group]) -> Iterator[_Group]:
    """Yields the groups that a fault may belong to, the likeliest first."""
    for group in groups:
        finding, example = group.finding, group.finding.example
        is_alike = manner(example) == manner(fault) and example.check in ("forward", fault.check)
        if (finding.kind == "limit" or is_alike) and selects(finding, fault.case):
            yield group
    bugs = [group for group in groups if group.finding.kind == "bug"]
    yield from (group for group in bugs if fault.cause and group.finding.cause == fault.cause)
    if fault.cause and _is_ordinary(fault):
        return
    was_examined = bool(fault.location) and _is_ordinary(fault)  # and no cause fits, so it joins none that has one
    for group in bugs:
        finding = group.finding
        if not finding.isolated and not (finding.cause and was_examined) and may_repeat(fault, finding.example):
            yield group


def _counted(group: _Group) -> Finding:
    finding = group.finding
    if group.is_new:
        own = [r for r in group.members if r.cause == finding.cause and _is_ordinary(r)] or group.members
        lead = min(
            own, key=lambda r: (not (r.smallest or r.script), check_order(r.check), not r.location, cost_of(r.case))
        )
        finding = replace(finding, example=lead if finding.cause else without_cause(lead))
    checks = sorted({member.check for member in group.members}, key=check_order)
    differs = next((each.differs for each in group.members if each.differs), "")
    example = replace(finding.example, differs=differs, finding=0)
    return replace(finding, example=example, results=len(group.members), checks=checks)


def concatenated(reports: Iterable[Report]) -> tuple[list[Result], list[Finding]]:
    """Returns the results and the findings of several reports, with each result still pointing at its finding."""
    results: list[Result] = []
    findings: list[Finding] = []
    for report in reports:
        results += [replace(r, finding=r.finding + len(findings)) if r.finding else r for r in report.results]
        findings += report.findings
    return results, findings


def by_reason(results: Iterable[Result]) -> list[list[Result]]:
    """Groups results that give the same reason but for its numbers, the most common first."""
    alike: dict[tuple[str, str, str], list[Result]] = defaultdict(list)
    for result in results:
        alike[result.backend, result.status, result.known or without_numbers(result.reason)].append(result)
    return sorted(alike.values(), key=len, reverse=True)
