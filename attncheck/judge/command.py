"""Implements `attncheck judge` for one call with one or more outputs, and for a folder or file of calls."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from attncheck.backends.base import Backend
from attncheck.backends.devices import read_device
from attncheck.backends.registry import load_backend
from attncheck.backends.spec import BackendSpec
from attncheck.checks.trial import BackendError
from attncheck.errors import CannotJudge, Unsupported, UsageError
from attncheck.inputs.storage import Malformed
from attncheck.judge.arguments import DESCALES, KEYWORDS, RESULTS, Arguments, name_of, read_arguments, resembled
from attncheck.judge.captured import Notes, as_meant, undecided, unread_in_words
from attncheck.judge.comparing import conclusion
from attncheck.judge.judgement import Judge, Judgement, describe, on_device
from attncheck.judge.mistakes import read
from attncheck.judge.reading import Reading
from attncheck.judge.replay import replay
from attncheck.judge.saved import Saved, listed, load_call, load_calls, load_one, located, tensor_files_in
from attncheck.loading import prefer_siblings
from attncheck.text import count, figure, one_line
from attncheck.tolerance import Verdict

Show = Callable[[str], None]

# These options change the answer, so a key that looks like a misspelling of one is an error.
_DECISIVE = {*KEYWORDS, "scale", "page_table", "layout", "cu_seqlens_q", "cu_seqlens_k", *DESCALES}


@dataclass
class JudgeOptions:
    path: Path | None = None
    files: Mapping[str, str] = field(default_factory=dict)  # an argument's name to FILE or FILE:KEY
    outputs: Sequence[str] = ()  # FILE, FILE:KEY, or a key of `path`
    options: Mapping[str, Any] = field(default_factory=dict)  # they override those in the files
    backends: Sequence[BackendSpec] = ()
    device: str = "auto"
    ignored: Sequence[str] = ()  # arguments of a captured function that do not change its result


def judge_files(request: JudgeOptions, show: Show) -> bool:
    """Shows each verdict as it is reached, and returns whether all conform. Raises `UsageError` if none was reached."""
    session = _Session(request, show)
    path = request.path
    if path is None:
        return session.one(Saved())
    if not path.is_dir():
        calls = load_calls(path)
        return session.one(calls[0]) if len(calls) == 1 else session.several(((path, call) for call in calls), Notes())
    files = tensor_files_in(path)
    if set("qkv") <= {name_of(file.stem) for file in files}:
        return session.one(load_call(*files))
    notes = Notes(path, len(files))
    return session.several(((file, call) for file in files for call in load_calls(file)), notes)


class _Session:
    def __init__(self, request: JudgeOptions, show: Show) -> None:
        self.request, self.show = request, show
        self.options, self.device = read_arguments(request.options), read_device(request.device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device.index or 0)
        self.backends: dict[str, Backend] = {}
        if request.backends and self.device.type == "cpu":  # the CPU may be chosen on a machine with a GPU
            os.environ.setdefault("TRITON_INTERPRET", "1")
        for spec in request.backends:
            try:
                self.backends[spec.name] = load_backend(spec, self.device)
            except Unsupported as error:
                raise UsageError(f"backend {spec.name} is not available: {error}") from None

    def one(self, saved: Saved) -> bool:
        notes = Notes()
        with located(self.request.path):
            description, judgements = self._judge(saved, notes, explain=True)
        self.show(one_line(" ".join(filter(None, (saved.header.layer, description)))))
        for note in notes.lines(counted=False):
            self.show(note)
        for judgement in judgements:
            self.show(f"\n{judgement}")
        if len(judged := [judgement for judgement in judgements if not judgement.empty]) > 1:
            self.show(f"\n{one_line(conclusion(judged))}")
        return _all_conform(judgements)

    def several(self, calls: Iterable[tuple[Path, Saved]], notes: Notes) -> bool:
        if self.request.files or self.request.outputs:
            raise UsageError(
                f"{self.request.path}: holds several calls, each with its own tensors; options that name a tensor go"
                " with one call"
            )
        everything: list[Judgement] = []
        first_bad, bad, total = "", 0, 0
        for file, saved in calls:
            total, part = total + 1, f":{saved.part}" if saved.part else ""
            with located(f"{file}{part}"):
                _, judgements = self._judge(saved, notes, explain=not bad)
            layer = saved.header.layer or saved.part or file.stem
            for judgement in judgements:
                self.show(
                    _summary(judgement, file.stem + part + (f"  {judgement.name}" if len(judgements) > 1 else ""))
                )
                judgement.got = judgement.expected = None  # a folder can be larger than memory
            if wrong := [judgement for judgement in judgements if not judgement.ok]:
                heading = one_line(f"The first bad layer is {layer}, in {file}")
                first_bad, bad = first_bad or "\n".join([heading, *map(str, wrong)]), bad + 1
            everything += judgements
        tally = f"{bad:,} of {count(total + notes.left_out, 'call')} failed"
        if skipped := sum(judgement.empty for judgement in everything) + notes.left_out:
            tally += f"; {skipped:,} not judged"
        self.show("\n".join(["", *notes.lines(), f"{tally}.", *(["", first_bad] if first_bad else [])]))
        return _all_conform(everything)

    def _judge(self, saved: Saved, notes: Notes, *, explain: bool) -> tuple[str, list[Judgement]]:
        """Returns a description of the call, and the judgement of each output and each replay."""
        given, outputs = self._arguments(saved)
        if "out" in saved.outputs and "window" not in self.options:
            given = as_meant(given | on_device({"out": saved.outputs["out"]}, self.device), saved.header)
        notes.add(saved, given)
        unread = unread_in_words(saved.header, self.request.ignored)
        judgements: list[Judgement] = []
        judge = None
        for name, out in outputs.items():
            # The LSE and the gradients belong to the first output.
            call = {key: x for key, x in given.items() if judge is None or key not in RESULTS} | {"out": out}
            try:
                reading = read(call)
            except UsageError as error:
                if not unread:
                    raise
                return "", [undecided(name, str(error), unread)]
            judge = judge or Judge(reading, explain=explain and not unread)
            found = judge.judgement(name, reading.outputs(), call)
            judgements.append(undecided(name, found.verdict.reason, unread) if unread and not found.ok else found)
        for spec in self.request.backends:
            prefer_siblings(spec.text)
            reading = read(given, outputs=False)
            judgements.append(_replayed(spec.name, self.backends[spec.name], reading, saved, explain=explain))
        return describe(reading.problem), judgements

    def _arguments(self, saved: Saved) -> tuple[Arguments, Arguments]:
        """Returns the call's arguments, and its outputs by name. A replay replaces the outputs in the file."""
        request = self.request
        named = read_arguments({name: load_one(text, name) for name, text in request.files.items()})
        given = saved.arguments | named | self.options
        outputs = {} if self.backends or request.outputs else saved.outputs
        for text in request.outputs:
            out = saved.outputs.get(text, saved.unread.get(text))
            outputs[text] = read_arguments({"out": load_one(text, "out") if out is None else out})["out"]
        missing = [name for name in "qkv" if name not in given]
        if not outputs and not self.backends:
            missing.append("out")
        if missing:
            raise UsageError(_missing(missing, saved, in_file=request.path is not None))
        for key, x in saved.unread.items():
            is_off = x is None or (type(x) is int and x == -1)
            if (name := resembled(key)) in _DECISIVE and name not in given and not is_off:
                raise UsageError(f"unknown key {key!r}; did you mean {name!r}? Save it as that, or remove it")
        return on_device(given, self.device), on_device(outputs, self.device)


def _missing(names: list[str], saved: Saved, *, in_file: bool) -> str:
    flags = ", ".join("--output (or --backend)" if name == "out" else f"--{name}" for name in names)
    if not in_file:
        return f"give a file, or pass {flags} as FILE or FILE:KEY"
    near = {resembled(key): key for key in saved.unread}
    asked = "".join(f" Is {near[name]!r} meant to be {name!r}?" for name in names if name in near)
    held = listed([*saved.arguments, *saved.outputs, *saved.unread])
    return f"found no {', '.join(names)} among {held}.{asked} Use those keys, or pass {flags} as FILE:KEY"


def _replayed(name: str, backend: Backend, reading: Reading, saved: Saved, *, explain: bool) -> Judgement:
    try:
        got = replay(backend, reading, saved.header.strides)
    except (Unsupported, CannotJudge) as error:
        return Judgement(name, Verdict(), [("reason", str(error))], empty=True)
    except (BackendError, Malformed) as error:
        reason = f"raised {error}" if isinstance(error, BackendError) else str(error)
        return Judgement(name, Verdict(failures={"out": reason}), [("reason", reason)])
    return Judge(reading, precision=backend.precision, explain=explain).judgement(name, got)


def _all_conform(judgements: list[Judgement]) -> bool:
    if not all(judgement.ok for judgement in judgements):
        return False
    if number := sum(judgement.is_undecided for judgement in judgements):
        raise UsageError(
            f"{count(number, 'call')} could not be judged because of arguments that were not read; if an argument"
            " does not change the result, pass --ignore NAME"
        )
    if unjudged := sorted({f.name for f in judgements} - {f.name for f in judgements if not f.empty}):
        raise UsageError(f"nothing of {' or '.join(unjudged)} could be judged")
    return True


def _summary(judgement: Judgement, label: str) -> str:
    sigmas = [m.sigmas for m in judgement.verdict.measurements.values() if m.sigmas is not None]
    text = judgement.verdict.reason or (f"worst {figure(max(sigmas))} sigma" if sigmas and not judgement.empty else "")
    remarks = [remark for kind, remark in judgement.lines if judgement.ok and kind in ("reason", "note")]
    return one_line(f"{judgement.status}  {label}  {'; '.join(filter(None, (text, *remarks, *judgement.warnings)))}")
