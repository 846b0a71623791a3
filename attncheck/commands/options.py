"""Options that several commands have."""

import glob
from pathlib import Path
from typing import Annotated

from typer import Option


def _configs(incomplete: str) -> list[str]:
    """Completes shipped suites and config files. A shell would offer files only if nothing else matched."""
    from attncheck.cases.config import shipped_names

    files = glob.glob(f"{glob.escape(incomplete)}*")
    return [*shipped_names(), *sorted(name for name in files if name.endswith((".toml", ".yaml", ".yml")))]


def backend_names(incomplete: str) -> list[str]:
    from attncheck.backends.spec import entries

    return [*entries(), *sorted(glob.glob(f"{glob.escape(incomplete)}*.py"))]


def _checks() -> list[str]:
    from attncheck.cases.checks import CHECKS

    return [*CHECKS, "all"]


Config = Annotated[
    str | None,
    Option(
        "--config",
        "-c",
        metavar="FILE_OR_NAME",
        help="A TOML or YAML file, or a shipped suite. [default: quick]",
        autocompletion=_configs,
    ),
]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")]
Select = Annotated[str, Option(metavar="SELECTOR", help="Only these cases, as in 'dtype=bf16,dim<=128'.")]
Assume = Annotated[str, Option(metavar="SELECTOR", help="The kernel's limits: other cases count as unsupported.")]
Checks = Annotated[
    list[str] | None,
    Option("--check", metavar="NAME", help="Run this check; repeatable, or 'all'.", autocompletion=_checks),
]
Args = Annotated[list[str] | None, Option("--arg", metavar="NAME=VALUE", help="An argument for a bare function.")]
Autotune = Annotated[str, Option(metavar="MODE", help="Which Triton autotune configs run: first, every or native.")]
Rule = Annotated[
    str,
    Option(
        metavar="RULE", help="default, flash-attn, xformers, aiter or 'allclose,atol=A,rtol=R'.", show_default=False
    ),
]
Precision = Annotated[
    str, Option(metavar="CLASS", help="Hold the backends to this class, as in 'fused+tf32'.", show_default=False)
]
Contract = Annotated[Path | None, Option(metavar="FILE", help="Hold the backends to this contract.")]
Seed = Annotated[int, Option(help="Added to every case's seed.")]
Shard = Annotated[str, Option(metavar="I/N", help="Only the I-th of N parts of the suite, I from 1.")]


def words(values: list[str] | None) -> list[str]:
    """Splits a repeatable option's values at commas, so that `--check a,b` is `--check a --check b`."""
    return [word for value in values or () for word in value.split(",") if word.strip()]
