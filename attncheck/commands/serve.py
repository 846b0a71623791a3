"""`attncheck serve`, and the printing of `attncheck run --watch`."""

from __future__ import annotations

import json
import os
import secrets
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Option

from attncheck.commands import options
from attncheck.commands.output import console, machine

if TYPE_CHECKING:
    from attncheck.run.settings import Settings
    from attncheck.warm.watching import Round

_SEED_BITS = 48


def serve(
    config: options.Config = None,
    device: options.Device = "auto",
    seed: Annotated[int | None, Option(help="Added to every case's seed. [default: a secret one]")] = None,
    workers: Annotated[int, Option(help="Worker processes for one candidate. 0 means automatic.")] = 0,
    timeout: Annotated[float, Option(help="Seconds for one call of a kernel; four times that if it may compile.")] = 30,
) -> None:
    """Judge kernels for a program: one JSON request a line on stdin, one answer a line on stdout."""
    from attncheck.cases.config import load_suite
    from attncheck.run.settings import Settings
    from attncheck.warm.engine import Engine
    from attncheck.warm.serving import answer

    drawn = secrets.randbits(_SEED_BITS) if seed is None else seed
    defaults = Settings(config=config, device=device, seed=drawn, workers=workers, timeout=timeout)
    if config:
        load_suite(config)
    with suppress(KeyboardInterrupt), Engine(defaults) as engine:
        engine.settle()
        print(f"ready on {machine(engine.environment)}, with seed {drawn}", file=sys.stderr, flush=True)
        for line in filter(bytes.strip, sys.stdin.buffer):
            print(json.dumps(answer(engine, defaults, line, is_seed_secret=seed is None)), flush=True)


def watch(settings: Settings) -> None:
    """Prints a verdict after each save, until Ctrl-C."""
    from attncheck.text import count
    from attncheck.warm.engine import Engine
    from attncheck.warm.watching import Watch, require_watchable

    require_watchable(settings)
    with suppress(KeyboardInterrupt), Engine(settings) as engine:
        console().print(f"Judging on {machine(engine.environment)}. The first verdict computes the references.")
        watched = Watch(engine, settings)
        for latest in watched.rounds():
            _print_round(latest)
            console().print(f"Watching {count(len(watched.files), 'file')}; Ctrl-C ends.\n", style="dim")


def _print_round(latest: Round) -> None:
    from attncheck.report.failure import as_text
    from attncheck.report.findings import finding_lines, label_of, summary_of
    from attncheck.results.summary import verdict
    from attncheck.text import one_line, visible
    from attncheck.warm.candidate import CACHING

    out, report = console(), latest.report
    if latest.saved:
        out.print(one_line(f"Saved: {', '.join(map(os.path.relpath, latest.saved))}"), style="bold")
    if report is None:
        out.print(visible(f"It could not be judged: {latest.error}"), style="bold")
        return
    for finding in latest.mended:
        place = finding.selector or f"{finding.example.check} on {finding.example.case}"
        out.print(one_line(f"MENDED {label_of(finding)}  {place}: {summary_of(finding)}"), style="green")
    for finding in report.findings:
        is_new = finding in latest.new
        heading = f"{'NEW' if is_new else 'STILL'} {label_of(finding)}  {finding.selector or finding.example.check}"
        lines = finding_lines(finding, report) if is_new or finding.kind == "bug" else []
        # `attncheck repro` does not have the check for cached outputs.
        lines = [line for line in lines if line[0] != "rerun" or finding.example.check != CACHING]
        out.print(as_text(heading, lines))
    out.print(one_line(f"{verdict(report)} ({report.run.seconds:.2f} s)"), style="bold")
