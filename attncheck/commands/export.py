"""Defines `attncheck export`, and judges an export's outputs for `attncheck judge`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Option

from attncheck.commands import options
from attncheck.commands.output import conclude


def export(
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    config: options.Config = None,
    select: options.Select = "",
    check: options.Checks = None,
    seed: options.Seed = 0,
) -> None:
    """Write a suite's inputs as files, for a program in any language. `attncheck judge DIR` judges its outputs."""
    from attncheck.judge.exports.writing import write_export
    from attncheck.run.plan import make_plan
    from attncheck.run.settings import Settings
    from attncheck.text import count, one_line

    # A config's own backends play no part here, and need not exist.
    settings = Settings(config=config, backends=["sdpa-math"], select=select, checks=options.words(check), seed=seed)
    written = write_export(make_plan(settings), out)
    print(one_line(f"Wrote the inputs of {count(written.cases, 'case')} ({written.size / 1e6:,.1f} MB) to {out}."))
    for reason, number in written.left_out.items():
        print(f"Left out {count(number, 'case')} with {reason}.")
    print(one_line(f"Write NNNNN.out.safetensors beside each NNNNN.in.safetensors, then run: attncheck judge {out}"))


def judge_export(folder: Path, out: Path | None, *, device: str, rule: str, precision: str) -> None:
    """Runs the export's suite on the stored outputs, prints the report and exits with its status."""
    from attncheck.commands.progress import Progress
    from attncheck.judge.exports.outputs import plan_for
    from attncheck.run.folder import default_folder
    from attncheck.run.session import Session
    from attncheck.run.settings import Settings

    with nullcontext(out) if out else default_folder(folder.resolve().name, resume=False) as reports:
        plan = plan_for(folder, Settings(device=device, rule=rule, out=reports), precision)
        with Progress(plan.suite.name) as progress:
            report = Session(plan, progress).run()
    conclude(report, reports)
