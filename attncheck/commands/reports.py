"""`attncheck diff`, `merge` and `report`. None of them imports torch."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from attncheck.commands.output import conclude, console

Baseline = Annotated[Path | None, Option(metavar="REPORT", help="Compare with this run; fail only on regressions.")]


def diff(
    old: Annotated[Path, Argument(help="A run's folder or report.json, or a capture.")],
    new: Annotated[Path, Argument(help="The later run's folder or report.json, or another capture.")],
) -> None:
    """Compare two runs or two captures. Exits 1 if the new run regressed, or if the captures differ."""
    if any((path / "capture.json").is_file() for path in (old, new)):
        from attncheck.judge.diffing.command import diff_captures

        raise typer.Exit(0 if diff_captures(old, new, typer.echo) else 1)
    from attncheck.report.terminal import print_diff
    from attncheck.results.diff import diff as compare
    from attncheck.results.store import load_report

    changes = compare(load_report(old), load_report(new))
    print_diff(changes, console())
    raise typer.Exit(int(changes.regressed))


def merge(
    shards: Annotated[list[Path], Argument(metavar="DIR...", help="The folder of every shard.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the whole run's reports go.")],
    baseline: Baseline = None,
    backends: Annotated[bool, Option("--backends", help="Join runs of one suite on different backends.")] = False,
) -> None:
    """Join the shards of one run."""
    from attncheck.report.store import write_report
    from attncheck.results.merge import copy_scripts, side_by_side
    from attncheck.results.merge import merge as join
    from attncheck.results.store import load_report

    whole = (side_by_side if backends else join)([load_report(shard) for shard in shards])
    earlier = load_report(baseline) if baseline else None
    copy_scripts(shards, out)
    write_report(whole, out, baseline=earlier)
    conclude(whole, out, earlier)


def report(
    run: Annotated[Path, Argument(metavar="DIR", help="A run's folder or report.json.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="Write the reports here. [default: in place]")] = None,
    baseline: Baseline = None,
    known: Annotated[list[Path] | None, Option(metavar="FILE", help="Apply these known faults instead.")] = None,
    matrix: Annotated[bool, Option("--matrix", help="Only print the conformance matrix, in Markdown.")] = False,
) -> None:
    """Render a stored run again. Exits as that run did."""
    from attncheck.report import markdown
    from attncheck.report.store import write_report
    from attncheck.results.known import apply_known
    from attncheck.results.known_file import load_known, shipped_known_path
    from attncheck.results.store import load_report
    from attncheck.results.summary import finish

    stored, earlier = load_report(run), load_report(baseline) if baseline else None
    if known:
        stored = finish(apply_known(stored, load_known([shipped_known_path(), *known])))
    if matrix:
        print(markdown.matrix(stored))
        return
    folder = out or (run if run.is_dir() else run.parent)
    write_report(stored, folder, baseline=earlier)
    conclude(stored, folder, earlier)
