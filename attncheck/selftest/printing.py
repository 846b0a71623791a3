"""Prints the self-test's report on a terminal."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from attncheck.selftest.catalogue import FAULTS
from attncheck.selftest.scores import REQUIRED_SHARE, Alarm, Score, SelftestReport
from attncheck.text import count, one_line, percent

_LISTED = 10  # findings; the JSON report has them all


def print_selftest(report: SelftestReport, console: Console) -> None:
    def say(text: str, style: str = "") -> None:
        console.print(Text(text, style), soft_wrap=True)

    ours = report.same_cases[0]
    kernels = f"{count(len(report.faults), 'faulty kernel')} and {len(report.correct)} correct"
    seeds = f"seed {report.seeds[0]}" + (f" to {report.seeds[-1]}" if len(report.seeds) > 1 else "")
    say(f"{kernels}, on {report.device}, {seeds}, in {report.seconds:.0f} s")
    if report.needs_gpu:
        say(
            f"Left out because they need a GPU: {count(len(report.needs_gpu), 'fault')} ({', '.join(report.needs_gpu)})"
        )

    say(f"\nEach rule on the {count(ours.cases, 'case')} of {one_line(ours.suite)}", "bold")
    console.print(_table(report, report.same_cases))
    if report.own_grids:
        say("\nEach peer's rule on its own grid and inputs, forward and backward", "bold")
        console.print(_table(report, report.own_grids))
    for score in report.own_grids:
        if score.cases < score.suite_cases:
            untried = f"; only larger ones can show {', '.join(score.untried)}" if score.untried else ""
            share = f"{score.cases} of {score.suite_cases:,} cases"
            say(f"{score.suite}: a seeded sample under a size cap, {share}{untried}")

    say("")
    if len(report.faults) <= _LISTED:
        for alarm in ours.caught.values():
            say(f"caught       {_described(alarm)}")
    for name in report.escapes(ours):
        say(f"escaped      {name}: {FAULTS[name].description}", "yellow")
    for alarm in ours.false_alarms[:_LISTED]:
        say(f"false alarm  {_described(alarm)}", "red")
    for score in report.same_cases[1:]:
        if names := [name for name in report.escapes(score) if name in ours.caught]:
            say(f"Also escaped the {score.rule} rule on the same cases: {', '.join(names)}", "dim")
    verdict = (
        f"the default rule caught {len(ours.caught)} of {count(len(report.faults), 'fault')} ({REQUIRED_SHARE:.0%} are "
        f"required), with {count(len(ours.false_alarms), 'false alarm')} in {count(ours.judged, 'judged run')}"
    )
    say(f"{'PASS' if report.ok else 'FAIL'}  {verdict}", "bold green" if report.ok else "bold red")


def _described(alarm: Alarm) -> str:
    return one_line(f"{alarm.kernel}: {alarm.check} on {alarm.case}: {alarm.reason}")


def _table(report: SelftestReport, scores: list[Score]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
    for heading in ("faults", *(score.rule for score in scores)):
        table.add_column(heading, justify="right")
    tallies = [report.by_class(score) for score in scores]
    for fault_class, (_, total) in tallies[0].items():
        table.add_row(fault_class, str(total), *(str(tally[fault_class][0]) for tally in tallies))
    if total := len(report.faults):
        caught = (f"{len(score.caught)} ({percent(len(score.caught), total)})" for score in scores)
        table.add_row("Caught", str(total), *caught, style="bold")
    table.add_row("False alarms", "", *(f"{len(score.false_alarms):,}" for score in scores), style="bold")
    table.add_row("in judged runs", "", *(f"{score.judged:,}" for score in scores))
    return table
