"""`attncheck backends`, `cases` and `init`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument

from attncheck.commands import options
from attncheck.commands.output import console, machine
from attncheck.errors import UsageError


def backends(device: options.Device = "auto") -> None:
    """List the backends, and how to get the missing ones."""
    from attncheck.backends.spec import entries
    from attncheck.run.plan import make_plan
    from attncheck.run.session import start_pool
    from attncheck.run.settings import Settings
    from attncheck.text import one_line
    from attncheck.workers.pool import WorkerPool

    known = entries()
    plan = make_plan(Settings(config={"cases": "batch=1"}, backends=list(known), device=device))
    with closing(WorkerPool()) as pool:
        infos = start_pool(pool, plan)
    out, width, environment = console(), max(map(len, infos)), pool.environment
    out.print(one_line(machine(environment)))
    for name, info in infos.items():
        facts = [", ".join(f"{package} {version}" for package, version in info.versions.items()), *info.notes]
        if environment.device not in known[name].by_default_on:
            facts.append("runs only when named")
        facts = [info.unavailable] if info.unavailable else facts
        detail = "; ".join(fact for fact in (*facts, known[name].untested) if fact)
        state = "unavailable" if info.unavailable else "available"
        line = f"{one_line(name):<{width}}  {state:<11}  {one_line(detail)}"
        out.print(line.rstrip(), style="dim" if info.unavailable else "")


def cases(
    config: options.Config = None, select: options.Select = "", seed: options.Seed = 0, shard: options.Shard = ""
) -> None:
    """Print the ids of a suite's cases, one a line."""
    from attncheck.run.plan import make_plan
    from attncheck.run.settings import Settings, read_shard

    # A config's own backends play no part here, and need not exist yet.
    settings = Settings(config=config, backends=["sdpa-math"], select=select, seed=seed, shard=read_shard(shard))
    sys.stdout.writelines(f"{id}\n" for id in make_plan(settings).core.by_id)


def init(folder: Annotated[Path, Argument(help="Where the files go.")] = Path()) -> None:
    """Write a commented config and adapter to start from."""
    from attncheck.disk import write_atomically

    templates = Path(__file__).parent / "starter"
    files = {folder / path.name.removesuffix(".txt"): path for path in sorted(templates.glob("*.txt"))}
    if existing := [str(path) for path in files if path.exists()]:
        raise UsageError(f"{' and '.join(existing)} would be overwritten; choose another folder")
    for path, template in files.items():
        write_atomically(path, template.read_bytes())
        print(f"wrote {path}")
    print(f"next: attncheck run --config {folder / 'attncheck.toml'}")
