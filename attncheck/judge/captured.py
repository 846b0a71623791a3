"""Judges a call with regard to what capture could not read, and says what a capture leaves unjudged."""

from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from attncheck.judge.arguments import Arguments, read_arguments
from attncheck.judge.judgement import Judge, Judgement
from attncheck.judge.mistakes import try_reading
from attncheck.judge.saved import Saved, listed
from attncheck.judge.storing import MANIFEST, Header, Manifest, decode
from attncheck.text import count, one_line
from attncheck.tolerance import Verdict

_MAX_NOTE = 500  # characters


def as_meant(given: Arguments, header: Header) -> Arguments:
    """Returns the arguments under the first of the header's alternatives with which the output conforms, if any."""
    for changes in [{}, *header.alternatives] if header.alternatives else []:
        candidate = given | read_arguments(changes)
        if (reading := try_reading(candidate)) and Judge(reading, explain=False).conforms(candidate):
            return candidate
    return given


def unread_in_words(header: Header, ignored: Collection[str] = ()) -> str:
    return ", ".join(f"{name} ({value})" for name, value in header.unread.items() if name not in ignored)


def undecided(name: str, reason: str, unread: str) -> Judgement:
    """Returns the judgement of a call that looks wrong, perhaps only because some of its arguments were not read."""
    text = f"not judged: these arguments were not read: {unread}. Without them, {reason}"
    return Judgement(name, Verdict(), [("reason", text)], empty=True, is_undecided=True)


class Notes:
    """Collects what is to be said about some calls and their folder, each thing once."""

    def __init__(self, folder: Path | None = None, files: int = 0) -> None:
        path = folder / MANIFEST if folder else None
        self.manifest = decode(path.read_bytes(), Manifest, path) if path and path.is_file() else None
        self._files = files
        self._of_calls: Counter[str] = Counter()

    @property
    def left_out(self) -> int:
        return sum(self.manifest.skipped.values()) if self.manifest else 0

    def add(self, saved: Saved, given: Arguments | None = None) -> None:
        header = saved.header
        self._of_calls.update(header.notes)
        if header.no_gradients:
            self._of_calls[f"gradients were not judged: {header.no_gradients}"] += 1
        if header.unread:
            self._of_calls[f"arguments that were not read: {listed(list(header.unread))}"] += 1
        if header.alternatives and given and "window" in given:
            self._of_calls["a window of one number was read as {}:{} keys".format(*given["window"])] += 1
        if saved.unread:
            self._of_calls[f"keys that were not read: {listed(list(saved.unread))}"] += 1

    def lines(self, *, counted: bool = True) -> list[str]:
        own = (f"in {count(n, 'call')}, {note}" if counted else note for note, n in self._of_calls.items())
        return [one_line(f"note: {note}", _MAX_NOTE) for note in (*self._of_folder(), *own)]

    def _of_folder(self) -> Iterator[str]:
        if (manifest := self.manifest) is None:
            return
        if not manifest.complete:
            yield "the capture was cut short"
        elif manifest.calls != self._files:
            yield f"{count(manifest.calls, 'call')} were captured, and the folder holds {self._files:,}"
        for why, number in manifest.skipped.items():
            yield f"{count(number, 'call')} not captured: {why}"
        yield from manifest.notes
