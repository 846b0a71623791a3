"""`attncheck repro`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from attncheck.commands import options
from attncheck.commands.output import console


def repro(
    case: Annotated[str, Argument(metavar="CASE_ID")],
    backend: Annotated[
        str, Option("--backend", "-b", metavar="NAME|FILE.py:FUNC|MODULE:FUNC", autocompletion=options.backend_names)
    ],
    check: options.Checks = None,
    device: options.Device = "auto",
    assume: options.Assume = "",
    arg: options.Args = None,
    autotune: options.Autotune = "first",
    rule: options.Rule = "",
    precision: options.Precision = "",
    contract: options.Contract = None,
    shrink: Annotated[bool, Option("--shrink", help="Find the smallest case that fails in the same way.")] = False,
    script: Annotated[Path | None, Option(metavar="FILE", help="Write a script that reproduces the failure.")] = None,
    save: Annotated[Path | None, Option(metavar="FILE", help="Save the tensors, for `attncheck judge`.")] = None,
) -> None:
    """Run one case in this process, so that a debugger works, with the full diagnosis."""
    from attncheck.results.summary import exit_status
    from attncheck.run.settings import Settings, read_args
    from attncheck.run.single import Reproduction

    settings = Settings(
        config={"cases": case},
        backends=[backend],
        checks=options.words(check),
        device=device,
        assume=assume,
        args=read_args(arg or ()),
        autotune=autotune,
        rule=rule,
        precision=precision,
        contract=contract,
    )
    reproduction = Reproduction(settings)
    report = reproduction.run(shrink=shrink, script=script)
    console().print(reproduction.describe(report))
    if save:
        from attncheck.judge import save_call

        save_call(save, *reproduction.tensors(), precision=report.backends[0].precision, rule=report.run.rule)
    raise typer.Exit(exit_status(report))
