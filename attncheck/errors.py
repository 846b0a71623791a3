"""The exceptions that attncheck raises, and that adapters raise to talk to it."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UsageError(ValueError):
    """The request cannot be run as asked. The message names the cause; the CLI exits 2."""


class Unsupported(Exception):
    """The backend declines this call. The message is the reason shown in reports."""


class CannotJudge(Exception):
    """No verdict is possible, through no fault of the backend. The result is `skipped`."""

    def __init__(self, reason: str, code: str = "") -> None:
        super().__init__(reason)
        self.code = code  # as `Result.code`


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. torch raises its own type on a GPU, and a plain `RuntimeError` on a CPU."""
    refused = getattr(error, "errno", None) == errno.ENOMEM or "allocate memory" in str(error)
    return refused or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


@contextmanager
def within(place: object) -> Iterator[None]:
    """Has a `UsageError` name the file or key that it is about."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def suggest(word: str, valid: Iterable[str]) -> str:
    """The end of an error message about an unknown name: the nearest valid one, or else all of them."""
    names = list(valid)
    nearest = difflib.get_close_matches(word.lower(), names, n=1)
    if not names:
        return "there is nothing to choose from"
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"
