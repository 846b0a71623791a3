"""`attncheck run`."""

import dataclasses
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Option

from attncheck.commands import options, serve
from attncheck.commands.output import conclude


def run(
    config: options.Config = None,
    backend: Annotated[
        list[str] | None,
        Option(
            "--backend",
            "-b",
            metavar="NAME|FILE.py:FUNC|MODULE:FUNC",
            help="Repeatable. [default: the config's, or else all that are available]",
            autocompletion=options.backend_names,
        ),
    ] = None,
    device: options.Device = "auto",
    select: options.Select = "",
    assume: options.Assume = "",
    check: options.Checks = None,
    arg: options.Args = None,
    autotune: options.Autotune = "first",
    rule: options.Rule = "",
    seed: options.Seed = 0,
    repeat: Annotated[int, Option(help="Run each case with this many consecutive seeds.")] = 1,
    workers: Annotated[int, Option(help="Worker processes, spread over the GPUs. 0 means automatic.")] = 0,
    timeout: Annotated[float, Option(help="Seconds for one call of a kernel; four times that if it may compile.")] = 30,
    max_failures: Annotated[int, Option(help="Stop after this many failures. 0 never stops.")] = 0,
    diagnosis_seconds: Annotated[float, Option(help="Time to explain failures; isolating gets 3x to 10x.")] = 30,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run's folder. [default: a new one in reports/]")
    ] = None,
    baseline: Annotated[
        Path | None, Option(metavar="REPORT", help="Replay this run; fail only on regressions.")
    ] = None,
    known: Annotated[list[Path] | None, Option(metavar="FILE", help="Known faults; repeatable.")] = None,
    write_known: Annotated[Path | None, Option(metavar="FILE", help="Add this run's faults to a file.")] = None,
    precision: options.Precision = "",
    contract: options.Contract = None,
    write_contract: Annotated[
        Path | None, Option(metavar="FILE", help="Write what was learned, with the limits.")
    ] = None,
    shard: options.Shard = "",
    resume: Annotated[bool, Option("--resume", help="Keep the results in the run's folder that still hold.")] = False,
    ray: Annotated[str, Option(metavar="ADDRESS", help="Run on a Ray cluster; 'local' starts one.")] = "",
    watch: Annotated[bool, Option("--watch", help="Judge one backend again whenever its files are saved.")] = False,
) -> None:
    """Judge backends on a suite of cases."""
    from attncheck.commands.progress import Progress
    from attncheck.run.folder import default_folder
    from attncheck.run.plan import make_plan
    from attncheck.run.session import Session
    from attncheck.run.settings import Settings, read_args, read_shard

    settings = Settings(
        config=config,
        backends=backend or (),
        device=device,
        select=select,
        assume=assume,
        checks=options.words(check),
        args=read_args(arg or ()),
        autotune=autotune,
        rule=rule,
        seed=seed,
        repeat=repeat,
        workers=workers,
        timeout=timeout,
        max_failures=max_failures,
        diagnosis_seconds=diagnosis_seconds,
        out=out,
        baseline=baseline,
        known=known or (),
        write_known=write_known,
        precision=precision,
        contract=contract,
        write_contract=write_contract,
        shard=read_shard(shard),
        resume=resume,
        ray=ray,
    )
    if watch:
        serve.watch(settings)
        return
    name = config or ("replay" if baseline else "quick")
    with nullcontext(out) if out else default_folder(name, resume=resume) as folder:
        plan = make_plan(dataclasses.replace(settings, out=folder))
        with Progress(plan.suite.name) as progress:
            report = Session(plan, progress).run()
    conclude(report, folder, plan.baseline, None if report.run.stopped else write_contract)
