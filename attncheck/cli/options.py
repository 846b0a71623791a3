"""Options that several commands have."""

from typing import Annotated

from typer import Option

Config = Annotated[
    str | None,
    Option("--config", "-c", metavar="FILE_OR_NAME", help="A TOML or YAML file, or a shipped suite. [default: quick]"),
]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")]
Select = Annotated[str, Option(metavar="SELECTOR", help="Only these cases, as in 'dtype=bf16,dim<=128'.")]
Assume = Annotated[str, Option(metavar="SELECTOR", help="The kernel's limits: other cases count as unsupported.")]
Checks = Annotated[list[str] | None, Option("--check", metavar="NAME", help="Run this check; repeatable, or 'all'.")]
Args = Annotated[list[str] | None, Option("--arg", metavar="NAME=VALUE", help="An argument for a bare function.")]
Autotune = Annotated[str, Option(metavar="MODE", help="Which Triton autotune configs run: first, every or native.")]
Rule = Annotated[
    str,
    Option(
        metavar="RULE", help="default, flash-attn, xformers, aiter or 'allclose,atol=A,rtol=R'.", show_default=False
    ),
]
Seed = Annotated[int, Option(help="Added to every case's seed.")]
Shard = Annotated[str, Option(metavar="I/N", help="Only the I-th of N parts of the suite, I from 1.")]


def words(values: list[str] | None) -> list[str]:
    """`--check a,b` is `--check a --check b`."""
    return [word for value in values or () for word in value.split(",") if word.strip()]
