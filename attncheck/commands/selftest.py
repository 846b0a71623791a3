"""`attncheck selftest`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from attncheck.commands import options
from attncheck.commands.output import console


def selftest(
    config: options.Config = None,
    device: Annotated[str, Option(metavar="NAME", help="cpu or cuda.")] = "cpu",
    seed: options.Seed = 0,
    repeat: Annotated[int, Option(min=1, help="Run with this many seeds; a fault must be caught under each.")] = 1,
    only: Annotated[list[str] | None, Option(metavar="NAME", help="Only this kernel or class; repeatable.")] = None,
    peers: Annotated[bool, Option(help="Also measure the peers' rules on their own grids.")] = True,
    json: Annotated[Path | None, Option(metavar="FILE", help="Write the figures here too.")] = None,
) -> None:
    """Measure the harness: faults caught and false alarms."""
    import msgspec
    from rich.text import Text

    from attncheck.disk import require_writable, write_atomically
    from attncheck.selftest import print_selftest, run_selftest
    from attncheck.text import one_line

    if json:
        require_writable(json.parent)
    with console(stderr=True).status("starting") as status:
        report = run_selftest(
            config=config or "quick",
            device=device,
            seed=seed,
            repeat=repeat,
            only=options.words(only),
            peers=peers,
            progress=lambda suite, done, total: status.update(Text(one_line(f"{suite}: case {done:,} of {total:,}"))),
        )
    print_selftest(report, console())
    if json:
        write_atomically(json, msgspec.json.format(msgspec.json.encode(report)))
    raise typer.Exit(0 if report.ok else 1)
