"""`attncheck fuzz`."""

import dataclasses
import inspect
import secrets
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from attncheck.commands import options
from attncheck.commands.output import conclude, console
from attncheck.commands.run import run
from attncheck.errors import UsageError
from attncheck.text import count, one_line

_NOT_TAKEN = ("seed", "watch")  # of `run`: the seed has another meaning here, and a fuzzing run is not repeated
_SEEDS = 10**6  # a chosen seed is short enough to type


def fuzz(
    seconds: Annotated[float | None, Option(help="Draw cases for this long, for each backend.")] = None,
    cases: Annotated[int | None, Option(help="Draw this many cases, for each backend.")] = None,
    seed: Annotated[int | None, Option(help="With --cases, it repeats a run. [default: a new one]")] = None,
    findings: Annotated[Path, Option(metavar="FILE", help="Findings are saved here, and replayed first.")] = Path(
        "reports/fuzz-findings.toml"
    ),
    **of_run: Any,
) -> None:
    """Judge backends on cases drawn inside their domains."""
    from attncheck.commands.fuzz_progress import FuzzProgress
    from attncheck.fuzz.session import Effort, FuzzSession, fuzzing_plan
    from attncheck.run.folder import default_folder
    from attncheck.run.settings import Settings, read_args, read_shard

    effort = Effort(seconds, cases)
    if seed is None and (of_run["resume"] or of_run["shard"]):
        raise UsageError("--resume and --shard need the run's --seed")
    settings = Settings(
        backends=of_run.pop("backend") or (),
        checks=options.words(of_run.pop("check")),
        args=read_args(of_run.pop("arg") or ()),
        known=of_run.pop("known") or (),
        shard=read_shard(of_run.pop("shard")),
        seed=secrets.randbelow(_SEEDS) if seed is None else seed,
        **of_run,
    )
    with nullcontext(settings.out) if settings.out else default_folder("fuzz", resume=settings.resume) as folder:
        plan = fuzzing_plan(dataclasses.replace(settings, out=folder))
        with FuzzProgress(f"fuzz with seed {settings.seed}") as progress:
            session = FuzzSession(plan, effort, findings, progress)
            report = session.run()
    if session.newly_saved:
        console().print(one_line(f"Saved {count(session.newly_saved, 'new finding')} in {findings}"))
    conclude(report, folder, plan.baseline, None if report.run.stopped else settings.write_contract)


def _take_options_of_run() -> None:
    """Puts the options of `run` in the place of `**of_run`, in the signature that typer reads."""
    *own, _ = inspect.signature(fuzz).parameters.values()
    inherited = (each for name, each in inspect.signature(run).parameters.items() if name not in _NOT_TAKEN)
    fuzz.__signature__ = inspect.Signature([*own, *inherited])  # type: ignore[attr-defined]


_take_options_of_run()
