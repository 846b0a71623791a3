"""Defines the options of `attncheck judge`."""

import os
import shutil
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from attncheck.commands import options
from attncheck.commands.export import judge_export
from attncheck.errors import UsageError


class JudgeCommand(TyperCommand):
    """Lets `--causal` stand alone for `--causal true`: typer has no options whose value is optional."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        following = [*args[1:], "--"]
        words = [
            "--causal=true" if word == "--causal" and (after.startswith("-") or os.path.exists(after)) else word
            for word, after in zip(args, following, strict=False)
        ]
        return super().parse_args(ctx, words)


def _tensor(what: str, *names: str) -> Any:
    return typer.Option(*names, metavar="FILE[:KEY]", help=what)


def judge(
    path: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE_OR_DIR]", help="A file with q, k, v and out, a capture, or an export."),
    ] = None,
    q: Annotated[str | None, _tensor("The queries.", "--q")] = None,
    k: Annotated[str | None, _tensor("The keys.", "--k")] = None,
    v: Annotated[str | None, _tensor("The values.", "--v")] = None,
    output: Annotated[list[str] | None, _tensor("An output; give two to learn which is wrong.", "--output")] = None,
    mask: Annotated[str | None, _tensor("True where a key is visible.", "--mask")] = None,
    bias: Annotated[str | None, _tensor("Added to the scores.", "--bias")] = None,
    layout: Annotated[
        str | None, typer.Option(help="One letter an axis: bshd (the default), bhsd, thd, bsd...")
    ] = None,
    kv_layout: Annotated[str | None, typer.Option(help="Of k and v, if it differs.")] = None,
    out_layout: Annotated[str | None, typer.Option(help="Of the output, if it differs.")] = None,
    causal: Annotated[
        str | None, typer.Option(help="top_left, bottom_right, none, or true where the lengths are equal.")
    ] = None,
    scale: Annotated[float | None, typer.Option(help="Of the scores; the default is 1/sqrt(dim).")] = None,
    window: Annotated[str | None, typer.Option(help="Visible keys as LEFT:RIGHT, with -1 for all.")] = None,
    softcap: Annotated[float | None, typer.Option(help="Scores become softcap * tanh(score / softcap).")] = None,
    cu_seqlens_q: Annotated[str | None, typer.Option(help="Offsets of packed queries, as in 0,1,2,3.")] = None,
    cu_seqlens_k: Annotated[str | None, typer.Option(help="Offsets of packed keys.")] = None,
    kv_lens: Annotated[str | None, typer.Option(help="Used keys of each sequence in a cache, as in 16,32,64.")] = None,
    max_seqlen_q: Annotated[int | None, typer.Option(help="As the kernel was told.")] = None,
    max_seqlen_k: Annotated[int | None, typer.Option(help="As the kernel was told.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="In which the kernel ran, if the tensors were widened since.")
    ] = None,
    backend: Annotated[
        list[str] | None,
        typer.Option("--backend", "-b", help="Replay the inputs through NAME or file.py:function, and judge that."),
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A captured argument that does not change the result.")
    ] = None,
    arg: options.Args = None,
    device: options.Device = "auto",
    rule: options.Rule = "",
    precision: Annotated[str | None, typer.Option(help="Roundings allowed: eager (default), fused, +tf32...")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where an export's reports go.")] = None,
) -> None:
    """Judge your own tensors: is a difference rounding, a convention or a bug? Options override what a file says."""
    if backend and (device == "cpu" or not (shutil.which("nvidia-smi") or shutil.which("rocm-smi"))):
        os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it on import, and torch may import Triton
    from attncheck.backends.spec import read_specs
    from attncheck.judge.command import JudgeOptions, judge_files
    from attncheck.run.settings import read_args

    specs = read_specs(backend or (), read_args(arg or ()))
    files = {name: text for name, text in {"q": q, "k": k, "v": v, "mask": mask, "bias": bias}.items() if text}
    call = {
        "layout": layout,
        "kv_layout": kv_layout,
        "out_layout": out_layout,
        "causal": causal,
        "scale": scale,
        "window": window,
        "softcap": softcap,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "kv_lens": kv_lens,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
        "dtype": dtype,
    }
    if path and (path / "export.json").is_file():
        given = files | call | {"output": output, "backend": backend, "ignore": ignore, "arg": arg}
        if flags := [f"--{name.replace('_', '-')}" for name, value in given.items() if value is not None]:
            raise UsageError(f"{flags[0]} does not go with an export, whose cases have their own options")
        judge_export(path, out, device=device, rule=rule, precision=precision or "")
    if out:
        raise UsageError("--out is for the reports of an export; to name an output tensor, use --output")
    call |= {"rule": rule or None, "precision": precision}
    conforms = judge_files(
        JudgeOptions(path, files, output or (), call, specs, device, options.words(ignore)), typer.echo
    )
    raise typer.Exit(0 if conforms else 1)
