"""The command line: parse, call, print. Each command imports what it needs when it runs, so `--help` is quick."""

import errno
import io
import os
import signal
import sys
import traceback
from contextlib import suppress
from typing import Annotated

import typer

import attncheck
from attncheck.commands import export, fuzz, judge, listing, reports, repro, run, selftest, serve
from attncheck.commands.output import complain
from attncheck.errors import UsageError

_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)

app = typer.Typer(
    help="The conformance harness for attention kernels.\n\n"
    "Exit status: 0 conforms, 1 does not (or regressed), 2 could not run as asked.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    *(run.run, fuzz.fuzz, serve.serve, repro.repro, judge.judge, export.export),
    *(reports.diff, reports.merge, reports.report),
    *(listing.backends, listing.cases, listing.init, selftest.selftest),
):
    app.command(cls=judge.JudgeCommand if command is judge.judge else None)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"attncheck {attncheck.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # If a standard stream is closed, its number would go to the next file opened, such as a worker's pipe.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled CI job leaves a report too
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as in workers, for the commands that compute in process
    if isinstance(sys.stdout, io.TextIOWrapper):  # a log in ASCII has no ✓
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="attncheck")
    except UsageError as error:
        complain(str(error))
    except SystemExit as ending:  # typer and rich exit 1 when the reader of a pipe has left
        if not isinstance(ending.__context__, BrokenPipeError | typer.Abort):
            raise
    except Exception as error:  # never 1, which would blame the kernel
        if isinstance(error, OSError) and error.errno in _UNWRITABLE:
            complain(f"cannot write {error.filename or 'the output'}: {error.strerror}")
        else:
            with suppress(OSError):
                traceback.print_exc()
            complain("attncheck itself failed; please report the traceback above")
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python's own exit would try again, and exit 120
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(2)
